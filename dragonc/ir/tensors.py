"""Constructors for tensors, and the moves between an open expression and a closed tensor."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from dragonc.ir.dims import Shape
from dragonc.ir.nodes import (
    Axis,
    Carry,
    Compute,
    Const,
    Expr,
    Final,
    InvertibleRead,
    Loop,
    Note,
    Ranking,
    Read,
    Reduce,
    Scatter,
    Stack,
    Tensor,
    Update,
    position_along,
)
from dragonc.ir.scalars import FALSE, TRUE, Operand, all_of, as_expr, fresh_axis, guarded, in_range, promote, zero
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind


def compute(axes: Sequence[Axis], body: Expr, note: Note, keep: bool = False) -> Tensor:
    """Return a tensor of `body` over `axes`. A plain copy of another tensor is that tensor."""
    axes = tuple(axes)
    if not keep and type(body) is Read and body.indices == axes and body.tensor.shape == shape_of(axes):
        return body.tensor
    return Compute(axes, body, note, keep)


def filled(shape: Shape, value: Operand, note: Note) -> Tensor:
    return compute(axes_for(shape), as_expr(value), note)


def shape_of(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def axes_for(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{position}", size, 0) for position, size in enumerate(shape))


def fresh_axes(like: Iterable[Axis], taken: Iterable[Axis]) -> tuple[Axis, ...]:
    """Return axes with the names and sizes of `like`, distinct from each other and from `taken`."""
    used, axes = set(taken), []
    for axis in like:
        axes.append(fresh_axis(axis.name, axis.size, used))
        used.add(axes[-1])
    return tuple(axes)


def axes_of(tensor: Tensor) -> tuple[Axis, ...]:
    """Return distinct axes that span the tensor, under the user's names where it has them."""
    match tensor:
        case Compute(axes=axes) | Reduce(axes=axes):
            return axes
        case Final(scan, position):
            leading = [Axis("segment", scan.segments.count, 0)] if scan.segments else []
            axes = axes_of(scan.updates[position])
            return (*fresh_axes(leading, axes), *axes)
        case Stack(scan, value):
            return fresh_axes([Axis(scan.loop.name, scan.loop.length, 0), *axes_of(value)], ())
    return axes_for(tensor.shape)


def note_of(tensor: Tensor) -> Note:
    match tensor:
        case Compute(note=note) | Reduce(note=note) | Scatter(note=note) | Update(note=note) | Ranking(note=note):
            return note
        case Final(scan=scan) | Stack(scan=scan):
            return scan.note.renamed(tensor.label)
    return Note(tensor.label)


def in_bounds(indices: Sequence[Expr], shape: Shape) -> Expr:
    return all_of(in_range(index, size) for index, size in zip(indices, shape, strict=True))


def _is_view(tensor: Tensor) -> bool:
    if not isinstance(tensor, Compute) or tensor.keep:
        return False
    body = tensor.body
    return isinstance(body, Const | Axis) or (
        type(body) is Read and all(isinstance(index, Axis | Const) for index in body.indices)
    )


def read(tensor: Tensor, indices: Sequence[Operand]) -> Expr:
    """Return one element. It looks through constant tensors, transposes and broadcasts."""
    at = tuple(promote(as_expr(index), Kind.INT) for index in indices)
    if 0 in tensor.shape or (any(isinstance(index, Const) for index in at) and in_bounds(at, tensor.shape) is FALSE):
        return zero(tensor.kind)
    node = Read(tensor, at)
    return unfold(node) if _is_view(tensor) and not _limits_ranks(node) else node


def _limits_ranks(node: Read) -> bool:
    """Return whether only the view's own size says how many ranks this read can reach."""
    body = node.tensor.body if isinstance(node.tensor, Compute) else None
    is_ranks = isinstance(body, Read) and isinstance(body.tensor, Ranking)
    return is_ranks and in_bounds(node.indices, node.tensor.shape) is not TRUE


def slot_of(row: Expr, slots: Tensor, rows: Tensor) -> InvertibleRead:
    """Return `slots[row]`, given that `rows` is the inverse table. Every row must have a slot of its own."""
    return InvertibleRead(slots, (position_along(row, slots.shape[0]),), rows, True)


def row_in(slot: Expr, slots: Tensor, rows: Tensor) -> InvertibleRead:
    """Return `rows[slot]`, which is -1 for an empty slot."""
    return InvertibleRead(rows, (position_along(slot, rows.shape[0]),), slots, False)


def is_inlinable(expr: Expr) -> TypeGuard[Read]:
    return type(expr) is Read and isinstance(expr.tensor, Compute) and not expr.tensor.keep


def unfold(node: Read) -> Expr:
    """Return the body of the Compute that is read, at the read's indices, and 0 outside the tensor."""
    tensor = node.tensor
    assert isinstance(tensor, Compute)
    body = substitute(tensor.body, dict(zip(tensor.axes, node.indices, strict=True)))
    checked = list(zip(node.indices, tensor.shape, strict=True))
    if isinstance(body, Read):  # That read already gives 0 outside its own tensor.
        covered = set(zip(body.indices, body.tensor.shape, strict=True))
        checked = [pair for pair in checked if pair not in covered]
    return guarded(all_of(in_range(index, size) for index, size in checked), body)


def open_reduction(node: Read, taken: Iterable[Axis]) -> tuple[Expr, tuple[Axis, ...], Expr]:
    """Return a read of a Reduce as (whether it is in range, fresh reduced axes, the body at the read's indices)."""
    tensor = node.tensor
    assert isinstance(tensor, Reduce)
    over = fresh_axes(tensor.over, [*taken, *node.free])
    values = dict(zip((*tensor.axes, *tensor.over), (*node.indices, *over), strict=True))
    return in_bounds(node.indices, tensor.shape), over, substitute(tensor.body, values)


def outline(body: Expr, scope: Sequence[Axis], note: Note, keep: bool = False) -> Expr:
    """Return `body` as a read of a tensor over just the axes that it uses, in the order of `scope`."""
    axes = tuple(axis for axis in scope if axis in body.free)
    return read(compute(axes, body, note, keep), axes)


def reduction(op: str, over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    """Return a reduction as a read of a tensor over just the other axes that it uses, in the order of `scope`."""
    if not over:
        return body
    axes = tuple(axis for axis in scope if axis in body.free and axis not in over)
    return read(Reduce(op, axes, tuple(over), promote(body, Kind.INT), note), axes)


def carry_like(init: Tensor, loop: Loop, slot: int, name: str) -> Carry:
    return Carry(loop, slot, init.shape, init.kind, name)
