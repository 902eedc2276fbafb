"""Evaluates expressions at every point of a grid of axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from dragonc.interpreter.primitives import ELEMENT, RULES, Array, cast
from dragonc.ir.dims import Shape, evaluate_dim, extent
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Loop, Read, Size, Step, Tensor
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import DType, wrap_i32

Grid: TypeAlias = dict[Axis, range]
# Each node in order, with the operands that nothing after it needs.
_Order: TypeAlias = list[tuple[Expr, list[Expr]]]


@dataclass
class Frame:
    """What is known at one point of the program: the live tensors, and the step of each running scan."""

    sizes: Mapping[str, int]
    precision: DType
    tensors: dict[Tensor, Array]
    steps: dict[Loop, int] = field(default_factory=dict)
    orders: dict[tuple[Expr, ...], _Order] = field(default_factory=dict)

    def extents(self, shape: Shape) -> tuple[int, ...]:
        return tuple(extent(dim, self.sizes) for dim in shape)

    def grid(self, axes: Sequence[Axis]) -> Grid:
        return {axis: range(extent(axis.size, self.sizes)) for axis in axes}

    def evaluate(self, grid: Grid, *roots: Expr) -> list[Array]:
        """Return each root as an array with a dimension for each axis of `grid`, of length 1 where it does not vary."""
        if roots not in self.orders:
            self.orders[roots] = _order(roots)
        values: dict[Expr, Array] = {}
        for node, dead in self.orders[roots]:
            values[node] = self.node(node, grid, [values[operand] for operand in node.operands])
            for operand in dead:
                del values[operand]
        return [np.reshape(values[root], np.shape(values[root]) or [1] * len(grid)) for root in roots]

    def node(self, node: Expr, grid: Grid, operands: list[Array]) -> Array:
        match node:
            case Apply("float"):
                return cast(self.precision, *operands)
            case Apply(op):
                return RULES[op](*operands)
            case Read(tensor):
                return gather(self.tensors[tensor], operands)
            case Axis():
                positions = np.arange(grid[node].start, grid[node].stop, dtype=np.int32)
                return positions.reshape([len(positions) if axis is node else 1 for axis in grid])
            case Const(value):
                return np.asarray(value, ELEMENT[node.kind])
            case Size(dim):
                return np.asarray(wrap_i32(evaluate_dim(dim, self.sizes)), np.int32)
            case Step(loop):
                return np.asarray(self.steps[loop], np.int32)
        raise AssertionError(type(node))


def lengths(grid: Grid) -> tuple[int, ...]:
    return tuple(map(len, grid.values()))


def _order(roots: tuple[Expr, ...]) -> _Order:
    nodes = subexpressions(*roots)
    last_reader = {operand: node for node in nodes for operand in node.operands if operand not in roots}
    return [(node, [a for a in dict.fromkeys(node.operands) if last_reader.get(a) is node]) for node in nodes]


def gather(array: Array, indices: list[Array]) -> Array:
    if array.size == 0:
        return np.zeros((), array.dtype)
    inside = [(index >= 0) & (index < size) for index, size in zip(indices, array.shape, strict=True)]
    if all(mask.all() for mask in inside):
        return array[tuple(indices)]
    picked = array[tuple(np.where(mask, index, 0) for mask, index in zip(inside, indices, strict=True))]
    for mask in inside:
        picked = np.where(mask, picked, np.zeros((), array.dtype))
    return picked
