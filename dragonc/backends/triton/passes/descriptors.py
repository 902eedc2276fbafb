"""Finds the loads and stores that go through tensor descriptors, which Hopper's copy engine (TMA) serves.

before: tl.load(x + rows[:, None] * N + columns[None, :], mask=...)
after:  x_descriptor.load([first_row, first_column])

The engine checks bounds only against the descriptor's shape. A tile that data cuts short, as at the end of a segment,
goes through a view with two more axes. Its rows are the last of a very long axis, so the rest lie out of bounds. The
second added axis steps forward to the tile's end, and the first steps back by that long axis, since addresses wrap.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

from dragonc.ir.dims import Shape
from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import all_of, apply, as_expr, conjuncts, in_range
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import I32_MAX
from dragonc.kernel_ir.kernel import Buffer, Kernel, Load, Store, all_statements, expressions_of
from dragonc.kernel_ir.tma import rows_left, suits_tma, tma_axes, tma_column

T = TypeVar("T")

_LONG_AXIS, _LONGEST_AXIS = 2**30, 2**31 - 2**16
# This many elements, times the long axis, are a multiple of 2**64 bytes.
_WRAPPING_STRIDE = 2**34
_WIDEST_SWIZZLE = 128


class Descriptor(NamedTuple):
    """`row_axis` is the buffer's axis of a tile's rows, which a vector lacks. With `is_cut` data cuts them short.

    The descriptor lists that axis next to last. With another between, Triton would reshape the tile in registers.
    """

    buffer: Buffer
    block: tuple[int, ...]
    row_axis: int | None
    is_cut: bool = False

    @property
    def shape(self) -> Shape:
        shape = _in_order(self.buffer.shape, self.row_axis)
        return (_LONGEST_AXIS, _LONGEST_AXIS, *shape[:-2], _LONG_AXIS, shape[-1]) if self.is_cut else shape

    @property
    def swizzled_bytes(self) -> int:
        """The width over which Gluon permutes a tile's rows in shared memory, so that columns avoid bank conflicts."""
        return 0 if self.row_axis is None else min(self.block[-1] * self.buffer.dtype.bits // 8, _WIDEST_SWIZZLE)

    @property
    def strides(self) -> Shape:
        strides = _in_order(self.buffer.strides, self.row_axis)
        return (_WRAPPING_STRIDE - strides[-2], strides[-2], *strides) if self.is_cut else strides


def _in_order(by_axis: Sequence[T], row_axis: int | None) -> tuple[T, ...]:
    if row_axis is None:
        return tuple(by_axis)
    return (*by_axis[:row_axis], *by_axis[row_axis + 1 : -1], by_axis[row_axis], by_axis[-1])


class TmaTile(NamedTuple):
    """The tile over `lanes` whose first element is at `corner`."""

    descriptor: Descriptor
    lanes: tuple[Axis, ...]
    corner: tuple[Expr, ...]


def find_tma_tiles(kernel: Kernel) -> dict[Load | Store, TmaTile]:
    if not kernel.uses_tma:
        return {}
    statements = list(all_statements(kernel.body))
    parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
    accesses: list[Load | Store] = [part for part in parts if isinstance(part, Load)]
    accesses += [store for store in statements if isinstance(store, Store) and not store.accumulate]
    return {access: tma_tile for access in accesses if (tma_tile := _tma_tile_of(access, kernel))}


def _tma_tile_of(access: Load | Store, kernel: Kernel) -> TmaTile | None:
    buffer, indices = access.buffer, access.indices
    lanes = tma_axes(buffer, indices, set(kernel.lanes))
    if not lanes or _is_too_long(buffer):
        return None
    rows, columns = (lane.size for lane in lanes if isinstance(lane.size, int))
    row_axis = next(axis for axis, index in enumerate(indices) if lanes[0] in index.free)
    block = (*[1] * (len(indices) - 2), rows, columns)
    corner = _in_order([substitute(index, dict.fromkeys(lanes, Const(0))) for index in indices], row_axis)
    if not suits_tma(rows, columns, buffer.dtype.bits // 8):
        return None
    if (others := _other_masks(access)) is None:
        return None
    whole = TmaTile(Descriptor(buffer, block, row_axis), lanes, corner)
    return _cut_short(whole, others, set(kernel.lanes)) if others else whole


def vector_tile(load: Load) -> TmaTile | None:
    """Return a load of one lane as a TMA tile. That pays only where another warp can ask for it early."""
    buffer, (*others, last) = load.buffer, load.indices or (Const(0),)
    lane = tma_column(buffer, load.indices, load.free) if len(load.free) == 1 and last.free else None
    if not lane or not isinstance(lane.size, int) or any(index.free for index in others) or _other_masks(load) != []:
        return None
    if _is_too_long(buffer):
        return None
    corner = (*others, substitute(last, {lane: Const(0)}))
    return TmaTile(Descriptor(buffer, (*[1] * len(others), lane.size), None), (lane,), corner)


def _is_too_long(buffer: Buffer) -> bool:
    return any(isinstance(size, int) and size > I32_MAX for size in buffer.shape)


def _other_masks(access: Load | Store) -> list[Expr] | None:
    """The engine skips what lies outside the buffer, and knows no other mask. None says that it would skip too much."""
    inside = conjuncts(all_of(map(in_range, access.indices, access.buffer.shape)))
    masks = conjuncts(access.mask)
    return [condition for condition in masks if condition not in inside] if set(inside) <= set(masks) else None


def _cut_short(whole: TmaTile, conditions: Sequence[Expr], tiled: set[Axis]) -> TmaTile | None:
    (buffer, block, axis, _), (row, _), (*others, first, column) = whole
    assert axis is not None
    counts = rows_left(buffer, conditions, row, tiled)
    if counts is None or not any(isinstance(part, Load) for part in subexpressions(first)):
        return None
    least = reduce(partial(apply, "minimum"), counts, as_expr(buffer.shape[axis]) - first)
    count = apply("clamp", least, 0, block[-2])
    at = (Const(_LONG_AXIS), first + count, *others, _LONG_AXIS - count, column)
    return TmaTile(Descriptor(buffer, (1, 1, *block), axis, is_cut=True), whole.lanes, at)
