"""Walks a program tensor by tensor, and a scan step by step."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dragonc.interpreter import reductions
from dragonc.interpreter.expressions import Frame, lengths
from dragonc.interpreter.primitives import ELEMENT, Array, cast
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Carry, Compute, Final, Input, Loop, Reduce, Scan, Scatter, Stack, Tensor
from dragonc.ir.program import Program
from dragonc.ir.scopes import Scopes
from dragonc.ir.types import Kind


def interpret(program: Program, arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
    """Return the outputs as float64, int32 or bool. Values are unpacked both ways, and the caller rounds floats."""
    with np.errstate(all="ignore"):
        values = _Interpreter(arrays).run(tuple(program.roots), None, Frame(sizes, program.precision, {}))
        return [
            np.array(cast(output.dtype, value) if output.dtype.kind is Kind.INT else value, order="C")
            for output, value in zip(program.outputs, values, strict=True)
        ]


class _Interpreter:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self.scopes = Scopes()
        self.orders: dict[object, list[tuple[list[Tensor], list[Tensor]]]] = {}

    def run(self, roots: tuple[Tensor, ...], loop: Loop | None, frame: Frame) -> list[Array]:
        """Compute the whole program, or one step of `loop`, dropping each tensor after its last use."""
        if (roots, loop) not in self.orders:
            self.orders[roots, loop] = self._order(roots, loop)
        for group, dead in self.orders[roots, loop]:
            if isinstance(first := group[0], Final | Stack):
                frame.tensors.update(self._scan(first.scan, group, frame))
            else:
                frame.tensors[first] = self._tensor(first, frame)
            for tensor in dead:
                del frame.tensors[tensor]
        return [frame.tensors[root] for root in roots]

    def _order(self, roots: tuple[Tensor, ...], loop: Loop | None) -> list[tuple[list[Tensor], list[Tensor]]]:
        order: list[tuple[list[Tensor], list[Tensor]]] = [(group, []) for group in self.scopes.runs(roots, loop)]
        last_use = {need: dead for group, dead in order for tensor in group for need in self.scopes.needs(tensor)}
        for tensor, dead in last_use.items():
            if tensor not in roots:
                dead.append(tensor)
        return order

    def _tensor(self, tensor: Tensor, frame: Frame) -> Array:
        match tensor:
            case Input(name):
                return np.asarray(self.arrays[name], ELEMENT[tensor.kind]).reshape(frame.extents(tensor.shape))
            case Carry():
                return frame.tensors[tensor]
            case Compute(axes, body):
                grid = frame.grid(axes)
                return np.broadcast_to(frame.evaluate(grid, body)[0], lengths(grid))
            case Reduce():
                return reductions.reduce(tensor, frame)
            case Scatter():
                return reductions.scatter(tensor, frame)
        raise AssertionError(type(tensor))

    def _scan(self, scan: Scan, results: list[Tensor], frame: Frame) -> dict[Tensor, Array]:
        stacks = [result for result in results if isinstance(result, Stack)]
        rows: dict[Tensor, Array] = {s: np.empty(frame.extents(s.shape), ELEMENT[s.kind]) for s in stacks}
        outside = {need: frame.tensors[need] for result in results for need in self.scopes.needs(result)}
        states = [frame.tensors[init] for init in scan.inits]
        steps = range(extent(scan.loop.length, frame.sizes))
        for step in reversed(steps) if scan.reverse else steps:
            tensors = dict(outside)
            tensors.update(zip(scan.carries, states, strict=True))
            inner = replace(frame, tensors=tensors, steps={**frame.steps, scan.loop: step})
            values = self.run((*scan.updates, *(stack.value for stack in stacks)), scan.loop, inner)
            states = values[: len(states)]
            for stack, value in zip(stacks, values[len(states) :], strict=True):
                rows[stack][step] = value
        return {result: states[result.position] if isinstance(result, Final) else rows[result] for result in results}
