"""Finds TMA tiles: aligned rectangles of a buffer, which a copy engine moves without a pointer for each element."""

from collections.abc import Sequence, Set

from dragonc.ir.bounds import at_most
from dragonc.ir.dims import is_multiple
from dragonc.ir.nodes import Apply, Axis, Const, Expr
from dragonc.ir.scalars import apply, linear_form, where
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Buffer

ALIGNMENT_BYTES = 16
_MOST_AXES = 5
# A smaller tile is not worth a copy of its own, and the engine takes no longer side.
_FEWEST_ELEMENTS, _SHORTEST_ROW_BYTES, _LONGEST_SIDE = 256, 32, 256


def tma_axes(buffer: Buffer, indices: Sequence[Expr], tiled: Set[Axis]) -> tuple[Axis, Axis] | None:
    """Return the two of `tiled` that step through a TMA tile's rows and along them.

    `indices` may leave out leading axes.
    """
    spanning = [index for index in indices if not index.free.isdisjoint(tiled)]
    if len(spanning) != 2 or not (column := tma_column(buffer, indices, tiled)):
        return None
    row = _stepping_axis(spanning[0], tiled, 1)
    return (row, column) if row and row is not column else None


def tma_column(buffer: Buffer, indices: Sequence[Expr], tiled: Set[Axis]) -> Axis | None:
    """Return the one of `tiled` that steps along the last axis, if the copy engine can move such runs."""
    per_unit = ALIGNMENT_BYTES * 8 // max(buffer.dtype.bits, 8)
    if buffer.dtype is DType.BOOL or not 1 <= len(buffer.shape) <= _MOST_AXES or buffer.strides[-1] != 1:
        return None
    if not all(stride != 0 and is_multiple(stride, per_unit) for stride in buffer.strides[:-1]):
        return None
    if indices[-1].free.isdisjoint(tiled) or not all(at_most(0, index.bounds.low) for index in indices):
        return None
    return _stepping_axis(indices[-1], tiled, per_unit)


def _stepping_axis(index: Expr, tiled: Set[Axis], unit: int) -> Axis | None:
    """Return the tiled axis that the index is, apart from an offset that is a multiple of `unit`."""
    terms, constant = linear_form(index)
    axis, *others = index.free & tiled
    if others or terms.pop(axis, 0) != 1 or any(axis in term.free for term in terms):
        return None
    return axis if all(step % unit == 0 for step in (constant, *terms.values())) else None


def rows_left(buffer: Buffer, conditions: Sequence[Expr], row: Axis, tiled: Set[Axis]) -> list[Expr] | None:
    """Return for each condition how many of a tile's first rows it leaves, if none of them leaves any others.

    The copy engine can cut a tile short in that way, given two more axes.
    """
    counts: list[Expr] = []
    for condition in conditions:
        match condition:
            case _ if condition.free.isdisjoint(tiled):
                counts.append(where(condition, _LONGEST_SIDE, 0))
            case Apply("lt", (position, end)) if end.free.isdisjoint(tiled) and position.kind is Kind.INT:
                if _stepping_axis(position, tiled, 1) is not row or None in position.bounds:
                    return None
                first = substitute(position, {row: Const(0)})
                counts.append(apply("clamp", end, first, first + _LONGEST_SIDE) - first)
            case _:
                return None
    return counts if len(buffer.shape) + 2 <= _MOST_AXES else None


def runs_are_aligned(buffer: Buffer, indices: Sequence[Expr], lane: Axis) -> bool:
    """Return whether tiles along `lane` start and end at multiples of 16 bytes.

    A run-time size is taken to be a round one.
    """
    per_unit = ALIGNMENT_BYTES * 8 // max(buffer.dtype.bits, 8)
    offsets = [lane.size]
    for index, stride in zip(reversed(indices), reversed(buffer.strides), strict=False):
        terms, constant = linear_form(index)
        if terms.pop(lane, 0) * stride not in (0, 1):
            return False
        offsets += [step * stride for step in (constant, *terms.values())]
    return all(offset % per_unit == 0 for offset in offsets if isinstance(offset, int))


def suits_tma(rows: int, columns: int, element_bytes: int) -> bool:
    wide_enough = rows * columns >= _FEWEST_ELEMENTS and columns * element_bytes >= _SHORTEST_ROW_BYTES
    return wide_enough and max(rows, columns) <= _LONGEST_SIDE
