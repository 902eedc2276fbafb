"""Moves between indices along several axes and their position in row-major order."""

from collections.abc import Sequence

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Expr
from dragonc.ir.scalars import as_expr


def flattened(indices: Sequence[Expr], shape: Sequence[Dim]) -> Expr:
    flat = as_expr(0)
    for index, size in zip(indices, shape, strict=True):
        flat = flat * as_expr(size) + index
    return flat


def unflattened(position: Expr, shape: Sequence[Dim]) -> list[Expr]:
    """A position out of range puts the first index out of range."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(position % as_expr(size))
        position = position // as_expr(size)
    return [position, *reversed(indices)]
