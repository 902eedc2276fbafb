"""Runs a product whose operand is gathered by each row's key, and its weights' gradient, as grouped matrix products.

    before: y[m, o] = sum[i](x[m, i] * w[chosen[m], i, o])
    after:  grouped[c, r, o] = sum[i](x[row[L * c + r], i] * w[key[c], i, o])
            y[m, o] = grouped[slot[m] // L, slot[m] % L, o]

    before: d_w = scatter[m, i, o](x[m, i] * d_y[m, o] at [chosen[m], i, o])
    after:  d_w[e, i, o] = sum[j](where(j < count[e], x[row[first[e] + j], i] * d_y[row[first[e] + j], o], 0))

Numerical condition: none. Terms are reordered, and none meets another group's. A pick out of range selects, so a NaN
that it multiplies by 0 is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dragonc.ir.analysis.products import MATRIX_SIDE, is_matrix_product
from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Node, Note, Read, Reduce, Scatter, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scalars import all_of, apply, conjuncts, fresh_axis, guarded, in_range, promote, sum_of
from dragonc.ir.tensors import compute, fresh_axes, is_inlinable, open_reduction, reduction, unfold
from dragonc.ir.traverse import all_tensors, subexpressions, substitute, transform
from dragonc.rewrite.grouping.cost import GroupingCosts
from dragonc.rewrite.grouping.keys import Key, depends_on_data
from dragonc.rewrite.grouping.slots import Slots, is_member_axis
from dragonc.rewrite.products import ProductChain, addends, flatten, is_sum, points, reads_within

_DEEPEST_GATHER = 3
_SHORT_SUM = 128


class _Gathered(NamedTuple):
    """A sum's term, whose weights `key` picks. Each row sums over `summed`, and has results along `columns`."""

    key: Key
    term: ProductChain
    summed: tuple[Axis, ...]
    columns: tuple[Axis, ...]


def group_products(roots: Sequence[Tensor], costs: GroupingCosts) -> list[Tensor]:
    """It runs after the last derivative, where the weights' gradient is a scatter."""
    return transform(roots, _Grouper(costs).rule)


def will_be_grouped(total: Reduce, costs: GroupingCosts) -> bool:
    return _as_gathered(total, costs) is not None


def grouped_forms(program: Program) -> list[tuple[Note, str]]:
    """Return each grouped product of a rewritten program, and how it runs."""
    totals = (tensor for tensor in all_tensors(program.roots) if isinstance(tensor, Reduce))
    return [
        (total.note, "a sum along each group" if axis in total.over else f"tiles of {axis.size} sorted rows")
        for total in totals
        for axis in filter(is_member_axis, total.axes + total.over)
    ]


def gather_before_summing(roots: Sequence[Tensor], costs: GroupingCosts) -> list[Tensor]:
    """Turn `every[m, chosen[m], o]`, where `every` holds the products with all weights, into the picked product."""

    def rule(node: Node) -> Node | None:
        if not (isinstance(node, Read) and is_sum(node.tensor) and any(map(depends_on_data, node.indices))):
            return None
        if points(node.free, costs.sizes) >= costs.sizes.elements(node.tensor.shape):
            return None
        inside, over, body = open_reduction(node, ())
        rows_first = subexpressions(*sorted(node.indices, key=depends_on_data, reverse=True))
        picked = Reduce("sum", tuple(a for a in rows_first if isinstance(a, Axis)), over, body, node.tensor.note)
        return guarded(inside, Read(picked, picked.axes)) if will_be_grouped(picked, costs) else None

    return transform(roots, rule)


def _gathers(expr: Expr) -> list[tuple[Read, Key]]:
    """Return the reads of a matrix for each row."""
    wide = [node for node in subexpressions(expr) if isinstance(node, Read) and len(node.free) > 2]
    keyed = [(node, Key.of(node.indices, node.tensor.shape)) for node in wide]
    return [(node, key) for node, key in keyed if key and len(node.free - set(key.axes)) > 1]


def _with_gathers_unfolded(body: Expr) -> Expr:
    def hides_gather(node: Read) -> bool:
        inner = (read.tensor for read in reads_within(node, _DEEPEST_GATHER - 1))
        return any(_gathers(tensor.body) for tensor in inner if isinstance(tensor, Compute))

    for _ in range(_DEEPEST_GATHER):
        wide = [node for node in subexpressions(body) if is_inlinable(node) and len(node.free) > 2]
        body = substitute(body, {node: unfold(node) for node in wide if hides_gather(node)})
    return body


def _at_picks(part: Expr, key: Key, positions: Sequence[Expr]) -> Expr:
    """Return the part at a group's picks, if it depends on the row through them alone. Otherwise return it as it is."""
    shared = substitute(part, {pick.position: at for pick, at in zip(key.picks, positions, strict=True)})
    is_exact = all(pick.is_only_an_index_in(part) for pick in key.picks)
    return shared if is_exact and shared.free.isdisjoint(key.axes) else part


def _as_gathered(total: Reduce, costs: GroupingCosts) -> _Gathered | None:
    if total.loops or len(total.axes) < 2:
        return None
    body, sizes = _with_gathers_unfolded(total.body), costs.sizes
    gathers = _gathers(body)
    if not gathers:
        return None
    term = flatten(body)
    for weights, key in gathers:
        summed, columns = (tuple(a for a in axes if a not in key.axes) for axes in (total.over, total.axes))
        if is_matrix_product(term.parts, columns, summed, sizes) and not set(columns) <= weights.free:
            continue  # Many rows share each pick as it is.
        group, row = (fresh_axis(name, MATRIX_SIDE, body.free) for name in ("group", "row"))
        parts = [substitute(_at_picks(p, key, key.picks_of(group)), dict.fromkeys(key.axes, row)) for p in term.parts]
        fits = any(is_matrix_product(parts, (row, column), summed, sizes) for column in columns)
        if fits and costs.pays(key, points((*summed, *columns), sizes), is_scatter=False):
            return _Gathered(key, term, summed, columns)
    return None


def _with_short_sum_opened(scatter: Scatter, sizes: SizeFacts) -> Scatter:
    """Where a few rows share each key, their sum is too short for a product of its own, so they become more rows."""
    body = scatter.body
    if not (isinstance(body, Read) and is_sum(body.tensor) and points(body.tensor.over, sizes) < _SHORT_SUM):
        return scatter
    inside, over, term = open_reduction(body, scatter.over)
    return Scatter(scatter.dims, (*scatter.over, *over), scatter.indices, guarded(inside, term), scatter.note)


@dataclass(frozen=True)
class _InSlots:
    """A tensor over `axes`: the sum over `over` of `value`, taken at each row's slot, where `is_used` holds."""

    slots: Slots
    key: Key
    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    is_used: Expr
    value: Expr
    guard: Expr

    def tensor(self, like: Reduce) -> Tensor:
        columns = tuple(axis for axis in self.axes if axis not in self.key.axes)
        note = like.note.renamed(f"{like.label}_sorted")
        results = Compute((self.slots.slot, *columns), guarded(self.is_used, self.value), note, False)
        element = guarded(self.guard, Read(results, (self.slots.slot_of(self.key.row), *columns)))
        return compute(self.axes, reduction("sum", self.over, element, self.axes, like.note), like.note)


class _Grouper:
    def __init__(self, costs: GroupingCosts) -> None:
        self.costs, self.sizes = costs, costs.sizes
        self.slots: dict[Key, Slots] = {}
        self.sums_of_picks: dict[Tensor, _InSlots] = {}

    def rule(self, node: Node) -> Node | None:
        if is_sum(node):
            gathered = _as_gathered(node, self.costs)
            return self.by_tiles(node, gathered) if gathered else self.term_by_term(node)
        if isinstance(node, Scatter) and not node.loops:
            return self.by_groups(_with_short_sum_opened(node, self.sizes))
        return self.joined(*node.args) if isinstance(node, Apply) and node.op == "add" else None

    def slots_for(self, key: Key) -> Slots:
        if key not in self.slots:
            self.slots[key] = Slots(key, self.sizes)
        return self.slots[key]

    def by_tiles(self, total: Reduce, gathered: _Gathered) -> Tensor:
        key, term, summed, columns = gathered
        slots = self.slots_for(key)
        tile, member, slot, length = slots.tile, slots.member, slots.slot, slots.length
        picks = key.picks_of(slots.group_in(tile))
        # A guard on whole sums would be applied to each tile of their terms.
        outer = [guard for guard in term.guards if guard.free.isdisjoint(summed)]
        term = term.changed(lambda factor: factor, guard=lambda guard: None if guard in outer else guard)
        is_used = slots.is_filled
        checked = [pair for f in term.factors if isinstance(f, Read) for pair in zip(f.indices, f.tensor.shape)]  # noqa: B905
        if all(pick in checked or set(conjuncts(in_range(*pick))) <= set(outer) for pick in key.picks):
            # Rows whose pick is out of range give 0, so their tiles do no work.
            is_used = slots.is_in_range
            outer = [guard for guard in outer if not any(guard in conjuncts(in_range(*pick)) for pick in key.picks)]
            picks = [apply("clamp", at, 0, pick.size - 1) for pick, at in zip(key.picks, picks, strict=True)]

        def in_tile(part: Expr) -> Expr:
            return substitute(slots.sorted(_at_picks(part, key, picks)), {slot: tile * length + member})

        body = promote(term.changed(in_tile, in_tile, in_tile).value, total.kind)
        note = total.note.renamed(f"{total.label}_grouped")
        products = reduction("sum", summed, body, (tile, member, *columns), note)
        value = substitute(products, {tile: slot // length, member: slot % length})
        over = tuple(axis for axis in total.over if axis in key.axes)
        in_slots = _InSlots(slots, key, total.axes, over, is_used, value, all_of(outer))
        result = in_slots.tensor(total)
        if over:
            self.sums_of_picks[result] = in_slots
        return result

    def term_by_term(self, total: Reduce) -> Tensor | None:
        """Products with different keys have no order in common, so each is summed apart."""
        if not _gathers(total.body):
            return None
        terms = addends(total.body, total.over, lambda part: isinstance(part, Apply))
        parts = [Reduce("sum", total.axes, total.over, promote(term.value, total.kind), total.note) for term in terms]
        gathered = [found for part in parts if (found := _as_gathered(part, self.costs))]
        if not 1 < len(gathered) == len(parts):
            return None
        sums = (Read(self.by_tiles(*pair), total.axes) for pair in zip(parts, gathered, strict=True))
        return compute(total.axes, sum_of(sums), total.note)

    def joined(self, a: Expr, b: Expr) -> Expr | None:
        """Two sums over the same picks are added in their slots, where they share an accumulator and one store."""
        if not (isinstance(a, Read) and isinstance(b, Read) and a.indices == b.indices and is_sum(a.tensor)):
            return None
        first, second = self.sums_of_picks.get(a.tensor), self.sums_of_picks.get(b.tensor)
        if not (first and second) or replace(second, value=first.value) != first:
            return None
        both = replace(first, value=first.value + second.value)
        result = both.tensor(a.tensor)
        self.sums_of_picks[result] = both
        return Read(result, a.indices)

    def by_groups(self, scatter: Scatter) -> Tensor | None:
        reached = {axis for index in scatter.indices for axis in index.free}
        key = Key.of(scatter.indices, scatter.dims, (axis for axis in scatter.over if axis not in reached))
        if key is None:
            return None
        places = list(zip(scatter.indices, scatter.dims, strict=True))
        kept = [
            index for index, size in places if isinstance(index, Axis) and index.size == size and index not in key.axes
        ]
        if len(set(kept)) + len(key.picks) != len(places):
            return None
        term = flatten(scatter.body, lambda part: is_inlinable(part) and part.free >= set(kept))
        groups = fresh_axes([Axis("group", pick.size, 0) for pick in key.picks], scatter.over)
        term = term.changed(*[lambda part: _at_picks(part, key, groups)] * 3)
        if not is_matrix_product(term.parts, kept, key.axes, self.sizes):
            return None
        if not self.costs.pays(key, points(kept, self.sizes), is_scatter=True):
            return None
        slots = self.slots_for(key)
        term = term.changed(slots.sorted, slots.sorted, slots.sorted)
        if term.divisors or not all(slots.is_copy(factor) or not factor.free for factor in term.factors):
            term *= ProductChain(guards=(slots.is_filled,))
        # Both operands depend on the group, or a tile could span several and multiply one's NaN by another's mask.
        member, slot, is_member = slots.members_of(key.group_of(groups))
        body = promote((ProductChain(guards=(is_member,)) * term.at({slots.slot: slot})).value, scatter.kind)
        axis_at = dict(zip((*(pick.position for pick in key.picks), *kept), (*groups, *kept), strict=True))
        axes = tuple(axis_at[index] for index in scatter.indices)
        return Reduce("sum", axes, (member,), body, scatter.note)
