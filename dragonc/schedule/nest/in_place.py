"""Decides whether a kernel may read the argument that it updates.

It may if each program reads just the elements that it writes. Where data picks those elements, as in
`pool[slot[b], i]`, two values of `b` may pick the same ones. Then the kernel runs twice: first for each `b` whose write
a later one replaces, without that write, and then for the others.
"""

from dragonc.ir.nodes import Axis, Expr, Update
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import linear_form
from dragonc.ir.traverse import subexpressions
from dragonc.schedule.nest.nodes import DoesNotFuse, Fetch, Fold, Nest, ScanState, SharedTargets, TensorWrite

# Every pair of rows is compared.
_MOST_ROWS = 2**14


def settle_updates(nest: Nest, sizes: SizeFacts) -> None:
    for write in nest.writes:
        if isinstance(update := write.tensor, Update):
            used = frozenset[Axis]().union(*(index.free for index in write.indices))
            # A store has no lane that its indices lack.
            nest.limits.update({variable: (1, 1) for variable in write.spans if variable not in used})
            fetches = [p for p in subexpressions(*nest.goals) if isinstance(p, Fetch) and p.tensor is update.base]
            if fetches:
                _check_own_elements(nest, write, fetches)
                _note_shared_targets(nest, write, sizes)


def _check_own_elements(nest: Nest, write: TensorWrite, fetches: list[Fetch]) -> None:
    if nest.serial or any(fetch.indices != write.indices for fetch in fetches):
        raise DoesNotFuse
    # Programs that differ in another variable would read the same elements.
    nest.whole.update({variable: None for variable in nest.grid if variable not in write.spans})


def _note_shared_targets(nest: Nest, write: TensorWrite, sizes: SizeFacts) -> None:
    distinct = {variable for index in write.indices for variable in _told_apart(index)}
    rows = [variable for variable in write.spans if variable not in distinct]
    if not rows:
        return
    keys = tuple(index for index in write.indices if rows[0] in index.free)
    is_plain = not any(isinstance(part, Fold | ScanState) for part in subexpressions(*keys))
    if rows[1:] or nest.shared_targets or not is_plain or any(len(key.free) > 1 for key in keys):
        raise DoesNotFuse
    (row,) = rows
    if row in nest.whole or sizes.estimate(row.size) > _MOST_ROWS or any(row not in w.spans for w in nest.writes):
        raise DoesNotFuse
    nest.limits[row], nest.shared_targets = (1, 1), SharedTargets(row, keys, nest.writes.index(write))


def _told_apart(index: Expr) -> list[Axis]:
    """Return the variables whose values the index gives away: one alone, or the two parts of one that is split."""
    terms = {term: abs(step) for term, step in linear_form(index)[0].items() if term.free}
    match sorted(terms, key=terms.__getitem__):
        case [Axis() as alone] if terms[alone] == 1:
            return [alone]
        case [Axis() as inner, Axis() as outer] if (terms[inner], terms[outer]) == (1, inner.size):
            return [inner, outer]
    return []
