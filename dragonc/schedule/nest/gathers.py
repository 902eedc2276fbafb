"""Keeps the conditions on a gathered row in its index, where they become the mask of the access itself.

before: where(c[r], x[rows[r], e], 0)
after:  x[where(c[r], rows[r], -1), e]

So a matrix operand whose rows are gathered still goes straight from memory to its instruction.
"""

from functools import lru_cache

from dragonc.ir.analysis.zeros import masked
from dragonc.ir.nodes import Apply, Const, Expr
from dragonc.ir.scalars import TRUE, all_of, conjuncts, where
from dragonc.ir.traverse import subexpressions
from dragonc.schedule.nest.nodes import Fetch

_NOWHERE = Const(-1)


def unguarded(index: Expr) -> tuple[Expr, Expr]:
    """Return the condition outside which the index is -1, and the index where that holds."""
    condition: Expr = TRUE
    while isinstance(index, Apply) and index.op == "where" and index.args[2] is _NOWHERE:
        condition, index = all_of([condition, index.args[0]]), index.args[1]
    return condition, index


def masked_access(condition: Expr, value: Expr) -> Expr:
    """Return `where(condition, value, 0)`."""
    if condition is TRUE or not isinstance(value, Fetch):
        return masked(condition, value)
    position = next((place for place, index in enumerate(value.indices[:-1]) if is_gathered(index)), None)
    if position is None:
        return masked(condition, value)
    known, index = unguarded(value.indices[position])
    own = [part for part in conjuncts(condition) if part.free <= value.indices[position].free]
    indices = list(value.indices)
    indices[position] = where(all_of([known, *own]), index, _NOWHERE)
    fetch = Fetch(value.tensor, tuple(indices), all_of([value.support, *own]))
    return masked(all_of(part for part in conjuncts(condition) if part not in own), fetch)


def with_guard_in_index(expr: Expr) -> Expr:
    match expr:
        case Apply("where", (condition, Fetch(indices=indices) as value, Const(0))) if any(
            map(is_gathered, indices[:-1])
        ):
            return masked_access(condition, value)
    return expr


@lru_cache(maxsize=2**12)
def is_gathered(index: Expr) -> bool:
    return any(isinstance(part, Fetch) and part.free for part in subexpressions(index))
