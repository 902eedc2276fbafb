"""Makes a value fit the type and shape of the place that holds it."""

from dragonc.frontend.diagnostics import Position, SourceError
from dragonc.ir.dims import Shape
from dragonc.ir.nodes import Axis, Expr, Note, Tensor
from dragonc.ir.scalars import apply, promote
from dragonc.ir.tensors import axes_of, compute, fresh_axes, read
from dragonc.ir.types import DType, Kind

KIND_NAMES = {Kind.BOOL: "a boolean", Kind.INT: "an integer", Kind.FLOAT: "a float"}


def check_fits(kind: Kind, dtype: DType, place: str, at: Position, fix: str | None = None) -> None:
    if kind > dtype.kind:
        raise SourceError(
            at, f"{place} is {dtype}, but is given {KIND_NAMES[kind]}", fix or f"cast it with `{dtype}(...)`"
        )


def convert(value: Expr, dtype: DType) -> Expr:
    """Promote, and saturate an integer. A float is not rounded until it leaves the op."""
    return apply(dtype.value, value) if dtype.kind is Kind.INT else promote(value, dtype.kind)


def conform(tensor: Tensor, shape: Shape, dtype: DType, note: Note) -> Tensor:
    """Return the tensor with this shape and type. Positions that it lacks are 0, as in any read."""
    axes = fresh_axes([Axis(axis.name, size, 0) for axis, size in zip(axes_of(tensor), shape, strict=True)], ())
    element = read(tensor, axes)
    converted = convert(element, dtype)
    return tensor if converted is element and tensor.shape == shape else compute(axes, converted, note)
