"""Walks a program tensor by tensor, and a scan step by step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from dragonc.interpreter import reductions
from dragonc.interpreter.expressions import Frame, lengths
from dragonc.interpreter.primitives import ELEMENT, Array, cast
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Carry, Compute, Final, Input, Loop, Ranking, Reduce, Scan, Scatter, Stack, Tensor, Update
from dragonc.ir.program import Program
from dragonc.ir.scopes import Scopes
from dragonc.ir.types import Kind

# Each tensor, or the results of one run of a scan, with the tensors that nothing after it needs.
Order: TypeAlias = list[tuple[list[Tensor], list[Tensor]]]


def interpret(program: Program, arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
    """Return the outputs as float64, int32 or bool. Values are unpacked both ways, and the caller rounds floats."""
    with np.errstate(all="ignore"):
        values = _Interpreter(arrays).run(tuple(program.roots), None, Frame(sizes, program.precision, {}))
        return [
            np.array(cast(output.dtype, value) if output.dtype.kind is Kind.INT else value, order="C")
            for output, value in zip(program.outputs, values, strict=True)
        ]


def with_last_uses(groups: Sequence[list[Tensor]], roots: Sequence[Tensor], scopes: Scopes) -> Order:
    order: Order = [(group, []) for group in groups]
    last_use = {need: dead for group, dead in order for tensor in group for need in scopes.needs(tensor)}
    for tensor, dead in last_use.items():
        if tensor not in roots:
            dead.append(tensor)
    return order


def evaluate_tensor(tensor: Tensor, frame: Frame, arrays: Mapping[str, Array]) -> Array:
    """Return any tensor but a scan's result. The frame holds all that it reads."""
    match tensor:
        case Input(name):
            return np.asarray(arrays[name], ELEMENT[tensor.kind]).reshape(frame.extents(tensor.shape))
        case Carry():
            return frame.tensors[tensor]
        case Compute(axes, body):
            grid = frame.grid(axes)
            return np.broadcast_to(frame.evaluate(grid, body)[0], lengths(grid))
        case Reduce():
            return reductions.reduce(tensor, frame)
        case Scatter():
            return reductions.scatter(tensor, frame)
        case Update():
            return reductions.update(tensor, frame)
        case Ranking():
            return reductions.ranking(tensor, frame)
    raise AssertionError(type(tensor))


class _Interpreter:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self.scopes = Scopes()
        self.orders: dict[object, Order] = {}

    def run(self, roots: tuple[Tensor, ...], loop: Loop | None, frame: Frame) -> list[Array]:
        """Compute the whole program, or one step of `loop`, dropping each tensor after its last use."""
        if (roots, loop) not in self.orders:
            self.orders[roots, loop] = with_last_uses(self.scopes.runs(roots, loop), roots, self.scopes)
        for group, dead in self.orders[roots, loop]:
            if isinstance(first := group[0], Final | Stack):
                frame.tensors.update(self._scan(first.scan, group, frame))
            else:
                frame.tensors[first] = evaluate_tensor(first, frame, self.arrays)
            for tensor in dead:
                del frame.tensors[tensor]
        return [frame.tensors[root] for root in roots]

    def _scan(self, scan: Scan, results: list[Tensor], frame: Frame) -> dict[Tensor, Array]:
        stacks = [result for result in results if isinstance(result, Stack)]
        rows: dict[Tensor, Array] = {s: np.empty(frame.extents(s.shape), ELEMENT[s.kind]) for s in stacks}
        outside = {need: frame.tensors[need] for result in results for need in self.scopes.needs(result)}

        def run(states: list[Array], steps: range) -> list[Array]:
            for step in reversed(steps) if scan.reverse else steps:
                tensors = dict(outside)
                tensors.update(zip(scan.carries, states, strict=True))
                inner = replace(frame, tensors=tensors, steps={**frame.steps, scan.loop: step})
                values = self.run((*scan.updates, *(stack.value for stack in stacks)), scan.loop, inner)
                states = values[: len(states)]
                for stack, value in zip(stacks, values[len(states) :], strict=True):
                    rows[stack][step] = value
            return states

        inits, length = [frame.tensors[init] for init in scan.inits], extent(scan.loop.length, frame.sizes)
        if scan.segments is None:
            finals = run(inits, range(length))
        else:
            offsets = frame.tensors[scan.segments.offsets].tolist()
            finals = [np.empty(init.shape, init.dtype) for init in inits]
            for number, steps in enumerate(pairwise(offsets)):
                for final, state in zip(finals, run([init[number] for init in inits], range(*steps)), strict=True):
                    final[number] = state
            for unused in (range(offsets[0]), range(offsets[-1], length)):
                run([np.zeros(init.shape[1:], init.dtype) for init in inits], unused)
        return {result: finals[result.position] if isinstance(result, Final) else rows[result] for result in results}
