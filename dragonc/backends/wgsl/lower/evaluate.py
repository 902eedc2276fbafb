"""Turns a tile expression into one thread's elements, in whatever layout its consumer wants."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from dragonc.backends.wgsl.lower.address import Address, common_factor, plus
from dragonc.backends.wgsl.lower.builder import Place, ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.exchange import convert
from dragonc.backends.wgsl.lower.layout import VECTOR, Layout, Spread
from dragonc.backends.wgsl.lower.layout_assignment import LayoutAssignment
from dragonc.backends.wgsl.lower.thread_ir import BufferRead, LibraryCall
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Size
from dragonc.ir.scalars import FALSE, apply, guarded, zero
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Buffer, Load, Role, TileValue

# The elements of a load, if they have been fetched ahead.
Prefetched: TypeAlias = Callable[[Load, Layout], Tile | None]


def values_in(*exprs: Expr) -> list[TileValue]:
    return [node for node in subexpressions(*exprs) if isinstance(node, TileValue)]


def flat_address(buffer: Buffer, indices: Sequence[Expr]) -> Address:
    return Address.total([Address.of(index, stride) for index, stride in zip(indices, buffer.strides, strict=True)])


class Evaluator:
    """`tiles` holds the registers of each Value. Grid coordinates and counters stand for themselves."""

    def __init__(self, builder: ThreadBuilder, layouts: LayoutAssignment, tile_labels: Mapping[Expr, str]) -> None:
        self.builder, self.layouts, self._tile_labels = builder, layouts, tile_labels
        self._prefetched: Prefetched | None = None
        self.labels: dict[Expr, str] = {}
        self.tiles: dict[TileValue, Tile] = {}
        self._converted: dict[tuple[TileValue, frozenset[Spread]], Tile] = {}

    def held_layout(self, exprs: Sequence[Expr], lanes: Collection[Axis]) -> Layout | None:
        """Return the layout of a Value that the expressions use and that has all of `lanes`."""
        whole = (value for value in values_in(*exprs) if value.free == frozenset(lanes) and value in self.tiles)
        return next((self.tiles[value].layout for value in whole), None)

    def layout_for(self, exprs: Sequence[Expr], lanes: Collection[Axis]) -> Layout:
        return self.held_layout(exprs, lanes) or self.layouts.of(lanes)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is converted inside a loop is gone after it."""
        outer = dict(self._converted)
        yield
        self._converted = outer

    @contextmanager
    def prefetching(self, prefetched: Prefetched | None) -> Iterator[None]:
        outer, self._prefetched = self._prefetched, prefetched
        yield
        self._prefetched = outer

    def bring(self, value: TileValue, layout: Layout) -> Tile:
        layout = layout.restricted(value.free)
        if value not in self.tiles:
            return Tile(layout, {(): value})
        key = value, frozenset(layout.spreads)
        if key not in self._converted:
            with self.builder.section("relayout", name=value.name):
                self._converted[key] = convert(self.builder, value.name, self.tiles[value], layout)
        return self._converted[key]

    def tile(self, expr: Expr, layout: Layout) -> Tile:
        return self.all([expr], layout)[0]

    def all(self, exprs: Sequence[Expr], layout: Layout) -> list[Tile]:
        done: dict[Expr, Tile] = {}
        for node in subexpressions(*exprs):
            if isinstance(node, TileValue):
                done[node] = self.bring(node, layout)
            else:
                done[node] = self._compute(node, [done[operand] for operand in node.operands], layout)
            if label := self._tile_labels.get(node):
                self.labels.update(dict.fromkeys(done[node].elements.values(), label))
        return [done[expr].broadcast(layout) for expr in exprs]

    def _compute(self, node: Expr, operands: Sequence[Tile], layout: Layout) -> Tile:
        def element(place: Place) -> Expr:
            args = [operand.at(place) for operand in operands]
            match node:
                case Axis():
                    return self.builder.along(layout.spread(node), place[node]).expr
                case Load(buffer):
                    return self._load(buffer, args[:-1], args[-1])
                case Apply(op):
                    return _apply(op, args)
                case LibraryCall():
                    return LibraryCall(node.op, tuple(args), node.kind)
            return node

        own = layout.restricted(node.free)
        ready = self._prefetched(node, own) if self._prefetched and isinstance(node, Load) else None
        return ready or Tile.of(own, element)

    def _load(self, buffer: Buffer, indices: Sequence[Expr], mask: Expr) -> Expr:
        if mask is FALSE:
            return zero(buffer.dtype.kind)
        fetch = BufferRead(buffer, flat_address(buffer, indices), False)
        if buffer.role is not Role.NUMBER:
            self.builder.fetches[fetch] = None
        return guarded(mask, fetch)


def _apply(op: str, args: Sequence[Expr]) -> Expr:
    """Keep constants outermost in integer sums, so that a thread's elements share the rest."""
    a, b = args[0], args[-1]
    if a.kind is Kind.FLOAT and not any(isinstance(arg, Const) for arg in args):
        return Apply(op, tuple(args))
    if a.kind is Kind.INT and op in ("add", "sub"):
        (a, a_offset), (b, b_offset) = _peel(a), _peel(b)
        return plus(apply(op, a, b), a_offset + b_offset if op == "add" else a_offset - b_offset)
    if a.kind is Kind.INT and op == "lt":
        return apply(op, _rounded_down(a, b), b)
    if a.kind is Kind.INT and op == "le":
        return apply(op, a, _rounded_down(b, a))
    return apply(op, *args)


def _peel(expr: Expr) -> tuple[Expr, int]:
    match expr:
        case Const(value):
            return Const(0), int(value)
        case Apply("add" | "sub" as op, (base, Const(value))):
            return base, int(value if op == "add" else -value)
    return expr, 0


def _rounded_down(position: Expr, limit: Expr) -> Expr:
    """An aligned vector lies wholly on one side of an aligned limit, so its elements can share one mask."""
    base, offset = _peel(position)
    if offset % VECTOR and _is_aligned(base) and _is_aligned(limit):
        return plus(base, offset - offset % VECTOR)
    return position


def _is_aligned(expr: Expr) -> bool:
    terms, offset = Address.of(expr)
    factors = (c * (common_factor(term.dim) if isinstance(term, Size) else 1) for term, c in terms)
    return offset % VECTOR == 0 and all(factor % VECTOR == 0 for factor in factors)
