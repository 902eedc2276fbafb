"""Times the alternative kernels of a plan on random data of its own, after checking each against the default."""

import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from dragonc.backends.triton import Card
from dragonc.backends.triton.operations import TYPES
from dragonc.errors import TargetError
from dragonc.ir.dims import evaluate_dim, extent
from dragonc.ir.types import DType, Kind
from dragonc.runtime.triton_launch import load_plan
from dragonc.schedule.plan import Launch, Plan, Repeat, all_steps
from dragonc.schedule.tile import Buffer, Role

# Tilings differ in the order of their sums and, with 16-bit operands, in what they round.
_TOLERANCE = {False: 1e-4, True: 2e-2}
_FLUSH_BYTES, _HEAD_START_CYCLES = 2**28, 2**22

Memory = dict[Buffer, torch.Tensor | float]


def random_memory(buffers: Sequence[Buffer], sizes: Mapping[str, int], device: torch.device) -> Memory:
    """Floats lie in (-1, 1), so that a decay decays. Integers are small, so that an index hits."""
    generator = torch.Generator(device).manual_seed(0)
    memory: Memory = {}
    for buffer in buffers:
        if buffer.role is Role.NUMBER:
            memory[buffer] = 0.25 if buffer.dtype.kind is Kind.FLOAT else 1
            continue
        shape, strides = [extent(dim, sizes) for dim in buffer.shape], [evaluate_dim(s, sizes) for s in buffer.strides]
        span = max(1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), 0)
        flat = torch.empty(span, dtype=getattr(torch, TYPES.get(buffer.dtype, "bool")), device=device)
        if buffer.dtype.kind is Kind.FLOAT:
            flat.uniform_(-1, 1, generator=generator)
        else:
            flat.random_(2 if buffer.dtype is DType.BOOL else 64, generator=generator)
        memory[buffer] = flat
    return memory


def device_seconds(run: Callable[[], object], repeats: int = 7) -> float:
    """The median time from a cold cache. The device first waits for the host to queue all the work."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def _buffers(step: Launch | Repeat) -> tuple[Buffer, ...]:
    kernels = [launch.kernel for launch in all_steps([step]) if isinstance(launch, Launch)]
    return tuple(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.reads + kernel.writes))


class Trials:
    """For each launch or host loop of the plan, the default and its alternatives, each runnable on its own."""

    def __init__(self, plan: Plan, card: Card, device: torch.device, sizes: Mapping[str, int], memory: Memory) -> None:
        self.steps = [step for step in plan.steps if isinstance(step, Launch | Repeat)]
        buffers = dict.fromkeys([*plan.arguments, *plan.results, *(b for step in self.steps for b in _buffers(step))])
        self.memory = random_memory([buffer for buffer in buffers if buffer not in memory], sizes, device) | memory
        self.rounds = any(buffer.dtype.kind is Kind.FLOAT and buffer.dtype.bits == 16 for buffer in buffers)

        def runnable(step: Launch | Repeat) -> Callable[[], object]:
            alone = replace(plan, arguments=_buffers(step), results=(), steps=(step,))
            return partial(load_plan(alone, card), device, *(self.memory[b] for b in alone.arguments), sizes=sizes)

        self.options = [[runnable(o) for o in (step, *getattr(step, "alternatives", ()))] for step in self.steps]
        self.failed: set[Callable[[], object]] = set()

    def compile(self, progress: Callable[[], None]) -> None:
        def first_run(run: Callable[[], object]) -> None:
            try:
                run()
            except TargetError:  # It needs more of the card than was estimated.
                self.failed.add(run)
            progress()

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(first_run, [run for options in self.options for run in options]))

    def seconds(self, progress: Callable[[], None]) -> Iterator[list[float]]:
        """For each step in order, the time of each option: infinite if it fails or disagrees with the first."""
        for step, options in zip(self.steps, self.options, strict=True):
            written = [self.memory[buffer] for buffer in step.kernel.writes] if isinstance(step, Launch) else []
            tensors = [tensor for tensor in written if isinstance(tensor, torch.Tensor)]
            before = [tensor.clone() for tensor in tensors]
            expected: list[torch.Tensor] | None = None
            times = []
            for run in options:
                if run not in self.failed:
                    _copy(tensors, before)
                    run()
                    expected = expected or [tensor.clone() for tensor in tensors]
                agrees = run not in self.failed and all(map(self.agrees, tensors, expected or ()))
                times.append(device_seconds(run) if agrees else math.inf)
                progress()
            _copy(tensors, expected or before)
            yield times

    def agrees(self, got: torch.Tensor, expected: torch.Tensor) -> bool:
        if not got.is_floating_point():
            return torch.equal(got, expected)
        finite = expected.isfinite()
        if not torch.equal(got.isfinite(), finite):
            return False
        error, size = (torch.where(finite, x, 0).norm(dtype=torch.float32) for x in (got - expected, expected))
        return bool(error <= _TOLERANCE[self.rounds] * size)


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
