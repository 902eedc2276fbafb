"""Chooses a layout for each set of lanes in a kernel."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import NamedTuple

from dragonc.backends.wgsl.lower.address import contiguous_lane, lane_steps
from dragonc.backends.wgsl.lower.layout import VECTOR, Layout, coalesced_layout, product_layout, size_of
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.traverse import subexpressions
from dragonc.kernel_ir.kernel import Kernel, Load, MatMul, Statement, Store, all_statements, expressions_of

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


class _LaneAccess(NamedTuple):
    lanes: frozenset[Axis]
    contiguous: Axis | None
    by_step: list[Axis]

    @staticmethod
    def of(access: Load | Store) -> "_LaneAccess":
        by_step = [lane for lane, _ in lane_steps(access.buffer, access.indices)]
        return _LaneAccess(lanes_of(access.indices), contiguous_lane(access.buffer, access.indices), by_step)


class LayoutAssignment:
    """Tiles with the same lanes share a layout, so element-wise work between them moves no data."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        statements = list(all_statements(kernel.body))
        self._products = [s.result.free for s in statements if isinstance(s, MatMul)]
        exprs = [expr for statement in statements for expr in _computed_in_place(statement)]
        stores = [statement for statement in statements if isinstance(statement, Store)]
        others = [*(expr.free for expr in exprs), *(lanes_of(expressions_of(store)) for store in stores)]
        self._tiles = list(dict.fromkeys(tile for group in (self._products, others) for tile in _largest_first(group)))
        accesses: list[Load | Store] = [*loads_in(*exprs), *stores]
        self._accesses = list(map(_LaneAccess.of, accesses))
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
        roomy = elements(lanes) >= VECTOR**2 * self._kernel.threads
        across = {access.contiguous for access in self._accesses if roomy and access.lanes == lanes}
        vectors = [*order[:1], *(lane for lane in order[1:] if lane in across)][:2]
        return coalesced_layout(
            list(dict.fromkeys(vectors + order)), dict.fromkeys(vectors, VECTOR), self._kernel.threads
        )

    def _by_traffic(self, lanes: frozenset[Axis]) -> list[Axis]:
        """Put first the lane along which most of the tile's traffic is contiguous, then as its largest access lies.

        Lanes that this access lacks come last, so they stay within a thread and its elements are loaded once.
        """
        traffic: Counter[Axis | None] = Counter()
        for access in self._accesses:
            traffic[access.contiguous] += elements(access.lanes & lanes)
        largest = max(self._accesses, key=lambda access: elements(access.lanes & lanes), default=None)
        in_memory = [*(largest.by_step if largest else ()), *reversed(self._kernel.lanes)]
        order = [lane for lane in dict.fromkeys(in_memory) if lane in lanes]
        first = max(order, key=traffic.__getitem__, default=None)
        return sorted(order, key=lambda lane: lane is not first)


def _largest_first(tiles: Sequence[frozenset[Axis]]) -> list[frozenset[Axis]]:
    return sorted(tiles, key=elements, reverse=True)
