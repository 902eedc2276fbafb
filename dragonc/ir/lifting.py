"""Computes a scan's body at all steps at once, as ordinary tensors over the stacked carries.

before: next[i] = state[i] * a[t, i], inside the scan
after:  next[t, i] = states[t, i] * a[t, i]
"""

from dragonc.ir.nodes import Axis, Carry, Compute, Expr, Ranking, Read, Reduce, Scan, Scatter, Stack, Step, Tensor
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import axes_of, compute, note_of, read
from dragonc.ir.traverse import postorder, rebuild, subexpressions


class Lifting:
    """Gives tensors of the body a first axis for the step. Apart from the carries, they must hold no scan.

    `step` is that axis, where all must share one. It may not occur in the body.
    """

    def __init__(self, scan: Scan, scopes: Scopes, step: Axis | None = None) -> None:
        self.scan = scan
        self.scopes = scopes
        self.step = step
        self.lifted: dict[Tensor, Tensor] = {}

    def lift(self, tensor: Tensor) -> Tensor:
        for member in postorder([tensor], self._unlifted_needs):
            self.lifted[member] = self.lifted.get(member) or self._lifted(member)
        return self.lifted[tensor]

    def _unlifted_needs(self, tensor: Tensor) -> list[Tensor]:
        return [need for need in self.scopes.needs(tensor) if self.scan.loop in need.loops and need not in self.lifted]

    def _lifted(self, tensor: Tensor) -> Tensor:
        loop = self.scan.loop
        bound = [child for child in tensor.children if isinstance(child, Axis)]
        step = self.step or fresh_axis(loop.name, loop.length, (*axes_of(tensor), *bound))
        match tensor:
            case _ if loop not in tensor.loops:
                return compute((step, *axes_of(tensor)), read(tensor, axes_of(tensor)), note_of(tensor))
            case Carry():
                return Stack(self.scan, tensor)
            case Compute(axes, body, note, keep):
                return compute((step, *axes), self.at(body, step), note, keep)
            case Reduce(op, axes, over, body, note):
                return Reduce(op, (step, *axes), over, self.at(body, step), note)
            case Ranking(axes, along, body, note):
                return Ranking((step, *axes), along, self.at(body, step), note)
            case Scatter(dims, over, indices, body, note):
                at = (step, *(self.at(index, step) for index in indices))
                return Scatter((loop.length, *dims), (step, *over), at, self.at(body, step), note)
        raise AssertionError(type(tensor))

    def at(self, expr: Expr, step: Axis) -> Expr:
        """Return an expression of the body as one over `step`."""
        done: dict[Expr, Expr] = {Step(self.scan.loop): step}
        for node in subexpressions(expr):
            if isinstance(node, Read) and self.scan.loop in node.tensor.loops:
                done[node] = read(
                    self.lifted.get(node.tensor) or self.lift(node.tensor),
                    [step, *(done[index] for index in node.indices)],
                )
            elif node not in done:
                done[node] = rebuild(node, done)
        return done[expr]
