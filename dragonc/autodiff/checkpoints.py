"""Decides when a scan's states are too large to keep for every step, and then keeps one for each period.

before: scan t < 4096: ...
after:  scan t < 4096: ..., started again from a checkpoint at every 32nd step
or:     scan period < 64: scan step < 64: ...
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from dragonc.ir.checkpoints import PERIODS
from dragonc.ir.dims import product
from dragonc.ir.nodes import Axis, Const, Final, Reduce, Scan, Scatter, Stack, Tensor
from dragonc.ir.periods import in_periods
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import axes_of, compute, note_of, read, shape_of
from dragonc.ir.traverse import reads

# The cotangents of some results of one scan.
Results: TypeAlias = Mapping[Final | Stack, Tensor]

_FEW_STEPS = 16
# States that take this many times the memory of a tensor that exists anyway are not worth a second forward sweep.
_STATES_PER_TENSOR = 4
# A program holds all the entries that one sum of a step joins.
_MOST_JOINED_ENTRIES = 4096
# For each entry of a step's result. With more, the tile of a period would span too few of those entries.
_MOST_STATES_IN_REGISTERS = 32


def period_length(scan: Scan, results: Results, largest_argument: int, sizes: SizeFacts) -> int | None:
    """Return a power of two near the root of the number of steps, or None where every state should be kept."""
    steps = sizes.estimate(scan.loop.length)
    if scan.form.kind is ScanKind.ACROSS_CHUNKS or scan.form.keeps_states or scan.loops or steps <= _FEW_STEPS:
        return None
    largest = max(steps, largest_argument, *(sizes.elements(result.shape) for result in results))
    if steps * sum(sizes.elements(carry.shape) for carry in scan.carries) <= _STATES_PER_TENSOR * largest:
        return None
    return 2 ** round(math.log2(steps) / 2)


def replay_form(scan: Scan, body: Sequence[Tensor], results: Results, length: int, sizes: SizeFacts) -> ScanForm | None:
    """Return the form of a replay that one kernel can run beside the adjoint, where one program can hold its part.

    A state that feeds many results a step is replayed in registers, and a larger one through scratch.
    """
    state = max(sizes.elements(carry.shape) for carry in scan.carries)
    sums = [tensor for tensor in body if isinstance(tensor, Reduce)]
    if any(isinstance(tensor, Scatter) for tensor in body) or scan.form.period:
        return None
    # The gradient of a shifted read or of a maximum needs the states of a step in memory.
    inner = [source for tensor in body for source in reads(tensor) if scan.loop in source.tensor.loops]
    if not all(isinstance(index, Axis | Const) for source in inner for index in source.indices):
        return None
    if any(total.op != "sum" and sizes.elements(shape_of(total.axes + total.over)) >= state for total in sums):
        return None
    for total in sums:
        joined = sizes.upper_bound(product(shape_of(total.over)))
        if joined is None or joined > _MOST_JOINED_ENTRIES or sizes.elements(shape_of(total.axes + total.over)) > state:
            return None
    largest = max((sizes.elements(result.shape[1:]) for result in results if isinstance(result, Stack)), default=0)
    if scan.form.is_elementwise and state <= _MOST_STATES_IN_REGISTERS * largest:
        kind, period = scan.form.kind, PERIODS[0]
    else:
        kind, period = ScanKind.SEQUENTIAL, min(max(length, PERIODS[0]), PERIODS[-1])
    return ScanForm(kind, f"checkpointed: one state is kept for every {period} steps", period=period)


def by_periods(scan: Scan, results: Results, length: int) -> Results:
    """Return the same cotangents, for the results of a scan over periods."""
    stacks = [result for result in results if isinstance(result, Stack)]
    form = ScanForm(ScanKind.CHECKPOINTED, f"checkpointed: one state is kept for every {length} steps")
    outer, outer_stacks = in_periods(scan, length, [stack.value for stack in stacks], form)
    moved: dict[Final | Stack, Tensor] = {
        Final(outer, result.position): results[result] for result in results if isinstance(result, Final)
    }
    for stack, outer_stack in zip(stacks, outer_stacks, strict=True):
        part, step, *rest = axes = axes_of(outer_stack)
        moved[outer_stack] = compute(axes, read(results[stack], [part * length + step, *rest]), note_of(results[stack]))
    return moved
