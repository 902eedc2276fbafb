"""Chooses a layout for each set of lanes in a kernel."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import prod

from dragonc.backends.wgsl.address import contiguous_lane
from dragonc.backends.wgsl.layout import VECTOR, Layout, coalesced_layout, product_layout, size_of
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.traverse import subexpressions
from dragonc.schedule.tile import Kernel, Load, MatMul, Statement, Store, all_statements, expressions_of

# A smaller tile borrows a larger one's layout, which saves exchanges, while that costs no more registers than this.
_MOST_BORROWED_REGISTERS = 16


def elements(lanes: Iterable[Axis]) -> int:
    return prod(map(size_of, lanes))


def loads_in(*exprs: Expr) -> list[Load]:
    return [node for node in subexpressions(*exprs) if isinstance(node, Load)]


def lanes_of(exprs: Iterable[Expr]) -> frozenset[Axis]:
    return frozenset(lane for expr in exprs for lane in expr.free)


def _computed_in_place(statement: Statement) -> tuple[Expr, ...]:
    """A product's operands are staged in layouts of their own, so they have no say here."""
    return (statement.addend,) if isinstance(statement, MatMul) else expressions_of(statement)


class Homes:
    """Tiles with the same lanes share a layout, so element-wise work between them moves no data."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        statements = list(all_statements(kernel.body))
        self._products = [s.result.free for s in statements if isinstance(s, MatMul)]
        exprs = [expr for statement in statements for expr in _computed_in_place(statement)]
        stores = [statement for statement in statements if isinstance(statement, Store)]
        others = [*(expr.free for expr in exprs), *(lanes_of(expressions_of(store)) for store in stores)]
        self._tiles = list(dict.fromkeys(tile for group in (self._products, others) for tile in _largest_first(group)))
        self._accesses: list[tuple[frozenset[Axis], Axis]] = []
        accesses: list[Load | Store] = [*loads_in(*exprs), *stores]
        for access in accesses:
            if (lane := contiguous_lane(access.buffer, access.indices)) is not None:
                self._accesses.append((lanes_of(access.indices), lane))
        self._chosen: dict[frozenset[Axis], Layout] = {}

    def of(self, lanes: Collection[Axis]) -> Layout:
        key = frozenset(lanes)
        if key not in self._chosen:
            self._chosen[key] = self._choose(key)
        return self._chosen[key]

    def _choose(self, lanes: frozenset[Axis]) -> Layout:
        if lanes in self._products:
            column, row = self._by_traffic(lanes)
            return product_layout(row, column, self._kernel.threads)
        for larger in self._tiles:
            if lanes < larger and (borrowed := self.of(larger).restricted(lanes)).registers <= _MOST_BORROWED_REGISTERS:
                return borrowed
        order = self._by_traffic(lanes)
        # A tile that lies in memory both ways round is held in square blocks, so that both accesses are vectors.
        both_ways = elements(lanes) >= VECTOR**2 * self._kernel.threads
        second = [lane for lane in order[1:2] if both_ways and (lanes, lane) in self._accesses]
        return coalesced_layout(order, dict.fromkeys([*order[:1], *second], VECTOR), self._kernel.threads)

    def _by_traffic(self, lanes: frozenset[Axis]) -> list[Axis]:
        """First the lane along which most of the tile's memory traffic is contiguous; in a tie, the innermost."""
        traffic: Counter[Axis] = Counter()
        for spanned, lane in self._accesses:
            traffic[lane] += elements(spanned & lanes)
        return sorted((lane for lane in reversed(self._kernel.lanes) if lane in lanes), key=lambda lane: -traffic[lane])


def _largest_first(tiles: Sequence[frozenset[Axis]]) -> list[frozenset[Axis]]:
    return sorted(tiles, key=elements, reverse=True)
