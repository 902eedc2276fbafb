"""One evaluation of a tensor, and the numbers that its operations have at each point."""

from math import prod

import numpy as np

from dragonc.interpreter.expressions import Frame, Grid, lengths
from dragonc.interpreter.primitives import Array
from dragonc.ir.nodes import Compute, Expr, Ranking, Reduce, Scatter, Tensor, Update
from dragonc.ir.program import Output
from dragonc.ir.traverse import subexpressions


class Site:
    """Its numbers run from `start` to `stop`: every node at each point of the grid in turn, and then each element.

    An element's number stands for an argument, for the adding up of a sum, or for the rounding of a `stored` result.
    """

    def __init__(
        self, tensor: Tensor, values: Array, frame: Frame, segment: int | None, start: int, stored: Output | None
    ) -> None:
        self.tensor, self.values, self.frame, self.segment, self.stored = tensor, values, frame, segment, stored
        self.grid: Grid = {}
        self.roots: tuple[Expr, ...] = ()
        match None if stored else tensor:
            case Compute(axes, body):
                self.grid, self.roots = frame.grid(axes), (body,)
            case Reduce(_, axes, over, body):
                self.grid, self.roots = frame.grid(axes + over), (body,)
            case Ranking(axes, along, body):
                self.grid, self.roots = frame.grid((*axes, along)), (body,)
            case Scatter(_, over, indices, body) | Update(_, over, indices, body):
                self.grid, self.roots = frame.grid(over), (body, *indices)
        self.nodes = subexpressions(*self.roots)
        self.start, self._first_element = start, start + prod(lengths(self.grid)) * len(self.nodes)
        self.stop = self._first_element + values.size

    def points(self, slot: int, block: Grid) -> Array:
        """Return the numbers of one node in a part of the grid. They vary only along the axes that it uses."""
        flat = np.zeros([1] * len(block))
        for axis, whole in self.grid.items():
            flat = flat * len(whole) + (self.frame.node(axis, block, []) if axis in self.nodes[slot].free else 0)
        return np.asarray(self.start + flat * len(self.nodes) + slot)

    def elements(self) -> Array:
        return np.arange(self._first_element, self.stop, dtype=np.float64).reshape(self.values.shape)

    def locate(self, number: int) -> tuple[Expr | None, tuple[int, ...]]:
        """Return a node and a point of the grid, or None and the position of an element."""
        if number >= self._first_element:
            return None, tuple(map(int, np.unravel_index(number - self._first_element, self.values.shape)))
        flat, slot = divmod(number - self.start, len(self.nodes))
        return self.nodes[slot], tuple(map(int, np.unravel_index(flat, lengths(self.grid))))
