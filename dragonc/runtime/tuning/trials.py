"""Runs the steps of a plan one at a time, to check and time other kernels in their place."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dragonc.backends.triton import Card
from dragonc.errors import TargetError
from dragonc.kernel_ir.plan import Launch, Plan, PlanStep, Repeat, buffers_of, launches_in
from dragonc.runtime.triton.launch import load_plan
from dragonc.runtime.tuning.data import Memory, poisoned

Run = Callable[[], object]
Timer = Callable[[Run], float]

_REPEATS = 7
_FLUSH_BYTES = 2**28
_CYCLES_PER_SECOND = 2e9
_HEAD_START_SECONDS = (2e-3, 0.1)


def timer_for(device: torch.device) -> Timer:
    if device.type != "cuda":
        raise TargetError("tuning times kernels on a GPU; it cannot use Triton's interpreter (TRITON_INTERPRET=1)")
    if torch.cuda.is_current_stream_capturing():
        raise TargetError(
            "cannot tune while a CUDA graph is being captured; "
            "run the op, and its backward pass, once at these sizes before the capture"
        )
    return partial(_device_seconds, device)


def _device_seconds(device: torch.device, run: Run) -> float:
    """Return the median time from a cold cache. The device first waits for the host to queue all the work."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    started = time.perf_counter()
    run()
    least, most = _HEAD_START_SECONDS
    torch.cuda._sleep(int(min(least + _REPEATS * (time.perf_counter() - started), most) * _CYCLES_PER_SECOND))
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3


def working_steps(plan: Plan) -> list[PlanStep]:
    """Return the launches and host loops."""
    return [step for step in plan.steps if isinstance(step, Launch | Repeat)]


def alone(plan: Plan, step: PlanStep) -> Plan:
    """Return a plan of one step, which takes all its memory as arguments."""
    return replace(plan, arguments=buffers_of([step]), results=(), steps=(step,))


@dataclass(frozen=True)
class Bench:
    """Where plans are tried, and at which run-time sizes and strides."""

    card: Card
    device: torch.device
    sizes: Mapping[str, int]
    timer: Timer


class Trial:
    """A plan on given arguments. Its results and scratch start out poisoned, and it writes copies of arguments."""

    def __init__(self, bench: Bench, plan: Plan, arguments: Memory) -> None:
        self._bench, self._plan = bench, plan
        used = dict.fromkeys([*plan.results, *buffers_of(plan.steps)])
        self._memory = arguments | poisoned([b for b in used if b not in arguments], bench.sizes, bench.device)
        self._memory |= {buffer: arguments[buffer].clone() for buffer in plan.written_arguments}

    @property
    def results(self) -> list[Tensor]:
        """Return the results, and the written arguments as they are now, since another run would change those."""
        written = [self._memory[buffer].clone() for buffer in self._plan.written_arguments]
        return [*(self._memory[buffer] for buffer in self._plan.results), *written]

    def runner(self, step: PlanStep) -> Run:
        bench, part = self._bench, alone(self._plan, step)
        arguments = [self._memory[buffer] for buffer in part.arguments]
        return partial(load_plan(part, bench.card), bench.device, *arguments, sizes=bench.sizes)

    def runners(self) -> list[Run]:
        return [self.runner(step) for step in working_steps(self._plan)]

    def written_by(self, step: PlanStep) -> list[Tensor]:
        written = dict.fromkeys(buffer for launch in launches_in([step]) for buffer in launch.kernel.writes)
        return [self._memory[buffer] for buffer in written]


def run_all(runs: Iterable[Run]) -> None:
    for run in runs:
        run()
