"""Python objects that stand for types."""

from __future__ import annotations

from dataclasses import dataclass

from dragonc.builder.callers import here
from dragonc.builder.values import Function, Operand, expression
from dragonc.frontend import syntax


@dataclass(frozen=True, eq=False)
class Packed:
    size: Operand


@dataclass(frozen=True)
class TensorType:
    element: str
    dimensions: tuple[syntax.Dimension, ...] = ()


class ElementType(Function):
    """As in the text: alone it is a scalar's type, indexed a tensor's, and called a cast."""

    def __getitem__(self, sizes: Operand | Packed | tuple[Operand | Packed, ...]) -> TensorType:
        return TensorType(self._name, tuple(map(_dimension, sizes if isinstance(sizes, tuple) else [sizes])))


def _dimension(size: Operand | Packed) -> syntax.Dimension:
    packed = isinstance(size, Packed)
    match expression(size.size if isinstance(size, Packed) else size):
        case syntax.Binary(_, "or", full, syntax.Literal(_, 1)):
            return syntax.Dimension(here(), full, packed, True)
        case node:
            return syntax.Dimension(here(), node, packed, False)
