"""Turns expressions of a nest back into those of the tensor IR, so that other kernels can compute tables from them."""

from collections.abc import Callable, Sequence

from dragonc.ir.nodes import Axis, Expr, Input, Note, Tensor
from dragonc.ir.tensors import read, reduction
from dragonc.ir.traverse import rebuild, subexpressions
from dragonc.schedule.graph import Place
from dragonc.schedule.nest.nodes import Fetch, Fold


class Sources:
    """`given` holds a stand-in for each tensor in memory that the tables read."""

    def __init__(self, place: Callable[[Tensor], Place]) -> None:
        self._place = place
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.given: dict[Tensor, Place] = {}

    def expression(self, expr: Expr) -> Expr:
        """It may hold no state of a scan."""
        parts = subexpressions(expr)
        scope: Sequence[Axis] = [part for part in parts if isinstance(part, Axis)]
        done: dict[Expr, Expr] = {}
        for part in parts:
            if isinstance(part, Fetch):
                done[part] = read(self._stand_in(part.tensor), [done[index] for index in part.indices])
            elif isinstance(part, Fold):
                done[part] = reduction(part.op, part.over, done[part.body], scope, Note("mask"))
            else:
                done[part] = rebuild(part, done)
        return done[expr]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stand_ins:
            place = self._place(tensor)
            self._stand_ins[tensor] = Input(f"{tensor.label}{len(self.given)}", tensor.shape, place.buffer.dtype, None)
            self.given[self._stand_ins[tensor]] = place
        return self._stand_ins[tensor]
