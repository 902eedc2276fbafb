"""Decides when a scan's states are too large to keep for every step, and then keeps one for each segment.

before: scan t < 4096: ...
after:  scan segment < 64: scan step < 64: ...
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

from dragonc.ir.nodes import Final, Scan, Stack, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.segments import segment
from dragonc.ir.tensors import axes_of, compute, note_of, read

# The cotangents of some results of one scan.
Results: TypeAlias = Mapping[Final | Stack, Tensor]

_FEW_STEPS = 16
# States that take this many times the memory of a tensor that exists anyway are not worth a second forward sweep.
_STATES_PER_TENSOR = 4


def segment_length(scan: Scan, results: Results, largest_argument: int, sizes: SizeFacts) -> int | None:
    """Return a power of two near the root of the number of steps, or None where every state should be kept."""
    steps = sizes.estimate(scan.loop.length)
    if scan.form.kind is ScanKind.ACROSS_CHUNKS or scan.loops or steps <= _FEW_STEPS:
        return None
    largest = max(steps, largest_argument, *(sizes.elements(result.shape) for result in results))
    if steps * sum(sizes.elements(carry.shape) for carry in scan.carries) <= _STATES_PER_TENSOR * largest:
        return None
    return 2 ** round(math.log2(steps) / 2)


def segmented(scan: Scan, results: Results, length: int) -> Results:
    """Return the same cotangents, for the results of a scan over segments."""
    stacks = [result for result in results if isinstance(result, Stack)]
    form = ScanForm(ScanKind.CHECKPOINTED, f"checkpointed: one state is kept for every {length} steps")
    outer, outer_stacks = segment(scan, length, [stack.value for stack in stacks], form)
    moved: dict[Final | Stack, Tensor] = {
        Final(outer, result.position): results[result] for result in results if isinstance(result, Final)
    }
    for stack, outer_stack in zip(stacks, outer_stacks, strict=True):
        part, step, *rest = axes = axes_of(outer_stack)
        moved[outer_stack] = compute(axes, read(results[stack], [part * length + step, *rest]), note_of(results[stack]))
    return moved
