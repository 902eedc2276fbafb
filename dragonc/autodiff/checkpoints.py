"""Decides when a scan's states are too large to keep for every step, and then keeps one for each segment."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from dragonc.ir.nodes import Final, Scan, Stack, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scopes import Scopes
from dragonc.ir.segments import segment
from dragonc.ir.tensors import axes_of, compute, note_of, read, shape_of
from dragonc.ir.traverse import reads

# The cotangents of some results of one scan.
Results: TypeAlias = Mapping[Final | Stack, Tensor]

_FEW_STEPS = 16
# States this many times larger than what a step reads or writes anyway are not worth a second forward sweep.
_STATES_PER_SLICE = 4


def segment_length(scan: Scan, results: Results, scopes: Scopes, sizes: SizeFacts) -> int | None:
    """A power of two near the root of the number of steps, or None where every state should be kept."""
    steps = sizes.estimate(scan.loop.length)
    if scan.form.startswith("chunked") or scan.loops or steps <= _FEW_STEPS:
        return None
    stacked = [result.value for result in results if isinstance(result, Stack)]
    slices = [sizes.elements(value.shape) for value in stacked]
    for tensor in scopes.body(scan.loop, [*scan.updates, *stacked]):
        for node in reads(tensor):
            if scan.loop in node.loops and scan.loop not in node.tensor.loops:
                slices.append(min(sizes.elements(shape_of(node.free)), sizes.elements(node.tensor.shape) // steps))
    if sum(sizes.elements(carry.shape) for carry in scan.carries) <= _STATES_PER_SLICE * max([1, *slices]):
        return None
    return 2 ** round(math.log2(steps) / 2)


def segmented(scan: Scan, results: Results, length: int) -> Results:
    """The same cotangents, for the results of a scan over segments."""
    stacks = [result for result in results if isinstance(result, Stack)]
    form = f"checkpointed: one state is kept for every {length} steps"
    outer, outer_stacks = segment(scan, length, [stack.value for stack in stacks], form)
    moved: dict[Final | Stack, Tensor] = {
        Final(outer, result.position): results[result] for result in results if isinstance(result, Final)
    }
    for stack, outer_stack in zip(stacks, outer_stacks, strict=True):
        part, step, *rest = axes = axes_of(outer_stack)
        moved[outer_stack] = compute(axes, read(results[stack], [part * length + step, *rest]), note_of(results[stack]))
    return moved
