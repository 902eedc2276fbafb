"""Finds the fastest plan of a program by timing, and then the fastest tiles of that plan's launches."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from dragonc.errors import TargetError
from dragonc.ir.types import DType
from dragonc.kernel_ir.plan import Launch, Plan, PlanStep, buffers_of, launches_in
from dragonc.runtime.tuning.data import Memory, agree, is_telling, samples
from dragonc.runtime.tuning.plans import BIASES, Choice, Plans, outline, with_launches
from dragonc.runtime.tuning.trials import Bench, Run, Trial, alone, run_all, working_steps
from dragonc.runtime.tuning.workers import CompileResult, Workers

# The most time that each phase may start new work in. The default's kernels are always waited for.
_SCHEDULING_SECONDS, _PLAN_SECONDS, _TILE_SECONDS, _TIMING_SECONDS = 4.0, 2.5, 5.0, 4.0
# A program that is slow to schedule and compile gets less, down to half, so as to have its tiles this soon.
_COMPILING_SECONDS = 11.0
_MOST_CANDIDATES = 48
# A launch with a smaller share of the time is left alone, and a smaller gain is taken for noise.
_LEAST_SHARE, _LEAST_GAIN = 0.03, 0.02
# Candidates differ in the order of their sums and, with 16-bit values, in what they round.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2

# Takes what is being done, and how many of how many are finished.
ShowProgress = Callable[[str, int, int], None]


class Candidate(NamedTuple):
    """`step` is the plan's step `original`, with another tiling of one launch in it."""

    original: PlanStep
    launch: Launch
    tiling: int
    step: PlanStep
    builds: list[Future[CompileResult]]


class TuningSearch:
    def __init__(self, plans: Plans, bench: Bench, workers: Workers, show: ShowProgress) -> None:
        self.plans, self.bench, self.workers, self.show = plans, bench, workers, show
        self.started = time.monotonic()
        types = {plans.program.precision, *(buffer.dtype for buffer in buffers_of(plans[0].steps))}
        self.seconds_to_schedule = time.monotonic() - self.started
        self.tolerance = _HALF_TOLERANCE if types & {DType.F16, DType.BF16} else _TOLERANCE

    def best(self) -> Choice:
        """Return the best choice, and leave the kernels of the chosen plan in Triton's cache."""
        builds = self.distinct_plans()
        self.wait("compiling the default", builds[0])
        if errors := [build.result().error for build in builds[0] if build.result().error]:
            raise TargetError(f"{self.plans.name}: cannot compile kernels for tuning: {errors[0]}")
        deadline = self.deadline(_PLAN_SECONDS, later=_TILE_SECONDS)
        arguments = self.tamest_arguments()
        self.wait("compiling other plans", [build for each in builds.values() for build in each], deadline)
        bias = self.fastest_plan([bias for bias in builds if bias and self.are_usable(builds[bias])], arguments)
        choice = Choice(bias, self.fastest_tilings(self.plans[bias], arguments))
        self.wait("compiling the fastest", self.build(self.plans.chosen(choice)))
        return choice

    def deadline(self, seconds: float, later: float) -> float:
        now = time.monotonic()
        return min(now + seconds, max(now + seconds / 2, self.started + _COMPILING_SECONDS - later))

    def distinct_plans(self) -> dict[int, list[Future[CompileResult]]]:
        """Return, by bias, the kernels of each plan, which start to compile while the next plan is scheduled."""
        builds: dict[int, list[Future[CompileResult]]] = {}
        deadline = time.monotonic() + _SCHEDULING_SECONDS - self.seconds_to_schedule
        for bias in range(len(BIASES)):
            if bias and time.monotonic() > deadline:
                break
            self.show("scheduling", bias, len(BIASES))
            plan = self.plans[bias]
            if all(outline(plan) != outline(self.plans[other]) for other in builds):
                builds[bias] = [build for step in working_steps(plan) for build in self.build(alone(plan, step))]
        return builds

    def tamest_arguments(self) -> Memory:
        """Return the first sample on which all the default's results are telling, or else that on which most are."""
        plan, most = self.plans[0], -1
        for arguments in samples(self.plans.program, plan.arguments, self.bench.sizes, self.bench.device):
            telling = sum(map(is_telling, self.run(plan, arguments)[0]))
            if telling > most:
                most, tamest = telling, arguments
            if telling == len(plan.results) + len(plan.written_arguments):
                break
        return tamest

    def fastest_plan(self, others: Sequence[int], arguments: Memory) -> int:
        if not others:
            return 0
        expected, default = self.run(self.plans[0], arguments)
        if not all(map(is_telling, expected)):
            return 0
        seconds = {0: self.bench.timer(default) * (1 - _LEAST_GAIN)}
        del default  # It holds that plan's scratch.
        for done, bias in enumerate(others):
            self.show("timing plans", done, len(others))
            with suppress(TargetError):  # It needs more of the card than was estimated.
                seconds[bias] = self.plan_seconds(self.plans[bias], arguments, expected)
        return min(seconds, key=seconds.__getitem__)

    def plan_seconds(self, plan: Plan, arguments: Memory, expected: Sequence[Tensor]) -> float:
        results, run = self.run(plan, arguments)
        return self.bench.timer(run) if agree(results, expected, self.tolerance) else math.inf

    def run(self, plan: Plan, arguments: Memory) -> tuple[list[Tensor], Run]:
        """Return the plan's results, and a way to run it again."""
        trial = Trial(self.bench, plan, arguments)
        run = partial(run_all, trial.runners())
        run()
        return trial.results, run

    def fastest_tilings(self, plan: Plan, arguments: Memory) -> tuple[int, ...]:
        deadline = self.deadline(_TILE_SECONDS, later=0.0)
        candidates = list(self.candidates(plan, self.launch_seconds(plan, arguments)))
        self.wait("compiling other tiles", [build for candidate in candidates for build in candidate.builds], deadline)
        usable = [candidate for candidate in candidates if self.are_usable(candidate.builds)]
        trial = Trial(self.bench, plan, arguments)
        tilings: dict[int, int] = {}
        deadline, done = time.monotonic() + _TIMING_SECONDS, 0
        for step in working_steps(plan):
            own = [candidate for candidate in usable if candidate.original is step]
            # Each step has its part of the time, so that a slow one cannot starve those after it.
            done += len(own)
            until = deadline - _TIMING_SECONDS * (1 - done / max(len(usable), 1))
            gains = sorted(self.gains(trial, step, own, until), key=lambda pair: pair[0])
            tilings |= {id(candidate.launch): candidate.tiling for gain, candidate in gains if gain > _LEAST_GAIN}
        return tuple(tilings.get(id(launch), 0) for launch in plan.launches)

    def launch_seconds(self, plan: Plan, arguments: Memory) -> dict[int, float]:
        """Return the times by `id`. The launches of a host loop share its time as the cost model expects."""
        seconds: dict[int, float] = {}
        for step, run in zip(working_steps(plan), Trial(self.bench, plan, arguments).runners(), strict=True):
            run()
            launches, measured = launches_in([step]), self.bench.timer(run)
            expected = sum(launch.report.seconds for launch in launches)
            seconds |= {id(launch): measured * launch.report.seconds / expected for launch in launches}
        return seconds

    def candidates(self, plan: Plan, seconds: dict[int, float]) -> Iterator[Candidate]:
        """Return the most promising first: each launch gets them in proportion to its time."""
        least = _LEAST_SHARE * sum(seconds.values())
        options = [
            (tiling / seconds[id(launch)], step, launch, tiling)
            for step in working_steps(plan)
            for launch in launches_in([step])
            if seconds[id(launch)] > least
            for tiling in range(1, len(launch.alternatives) + 1)
        ]
        for _, step, launch, tiling in sorted(options, key=lambda option: option[0])[:_MOST_CANDIDATES]:
            (changed,) = with_launches([step], {id(launch): launch.alternatives[tiling - 1]})
            yield Candidate(step, launch, tiling, changed, self.build(alone(plan, changed)))

    def gains(
        self, trial: Trial, step: PlanStep, candidates: Sequence[Candidate], deadline: float
    ) -> list[tuple[float, Candidate]]:
        """Return the part of the step's time that each right candidate saves.

        The trial is left as the step leaves it.
        """
        written, default = trial.written_by(step), trial.runner(step)
        before = [tensor.clone() for tensor in written if candidates]
        default()
        if not candidates or not all(map(is_telling, written)):
            return []
        expected, found = [tensor.clone() for tensor in written], []
        default_seconds = self.bench.timer(default)
        for done, candidate in enumerate(candidates):
            if time.monotonic() > deadline:
                break
            self.show(f"timing {candidate.launch.kernel.name}", done, len(candidates))
            _copy(written, before)
            with suppress(TargetError):
                run = trial.runner(candidate.step)
                run()
                if agree(written, expected, self.tolerance):
                    found.append((1 - self.bench.timer(run) / default_seconds, candidate))
        _copy(written, expected)
        return found

    def build(self, plan: Plan) -> list[Future[CompileResult]]:
        return self.workers.build(plan, self.bench.card, self.bench.sizes)

    def wait(self, doing: str, builds: Sequence[Future[CompileResult]], deadline: float | None = None) -> None:
        distinct = list(dict.fromkeys(builds))
        self.show(doing, 0, len(distinct))
        try:
            for done, _ in enumerate(as_completed(distinct, deadline and deadline - time.monotonic()), 1):
                self.show(doing, done, len(distinct))
        except TimeoutError:
            self.workers.drop_waiting_jobs()

    def are_usable(self, builds: Sequence[Future[CompileResult]]) -> bool:
        if not all(build.done() and not build.cancelled() for build in builds):
            return False
        results = [build.result() for build in builds]
        return all(not built.error and built.shared_bytes <= self.bench.card.shared_bytes for built in results)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
