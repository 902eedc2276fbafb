"""Opt-in tuning for Triton: the plan that was fastest on this device, from the disk cache or from a search."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from dragonc.backends.triton import Card
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir.program import Program
from dragonc.kernel_ir.plan import Plan
from dragonc.runtime.triton.launch import Launcher, load_plan, module_source, target_for
from dragonc.runtime.tuning.cache import digest, entry_path, read_entry, write_entry
from dragonc.runtime.tuning.plans import Choice, Plans
from dragonc.runtime.tuning.search import ShowProgress, TuningSearch
from dragonc.runtime.tuning.trials import Bench, timer_for
from dragonc.runtime.tuning.workers import Workers, gpu_of

# Two searches at once would spoil each other's times.
_TUNING = Lock()


def load_tuned(name: str, program: Program, variant: Variant) -> Launcher:
    """Tune at the first call, which brings the run-time sizes and strides. Tuning never sees its arguments."""
    loaded: Launcher | None = None

    def run(
        device: torch.device, *arguments: Any, sizes: Mapping[str, int], spent: tuple[int, ...] = ()
    ) -> tuple[torch.Tensor, ...]:
        nonlocal loaded
        if loaded is None:
            card = target_for(device)
            loaded = load_plan(tuned_plan(name, program, variant, card, device, sizes), card)
        return loaded(device, *arguments, sizes=sizes, spent=spent)

    return run


def tuned_plan(
    name: str, program: Program, variant: Variant, card: Card, device: torch.device, sizes: Mapping[str, int]
) -> Plan:
    plans, path = Plans(name, program, variant, card), entry_path(name, program, variant, card, device)
    with _TUNING, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if remembered := _remembered(plans, card, read_entry(path)):
            return remembered
        choice = _search(plans, Bench(card, device, sizes, timer_for(device)))
        plan = plans.kept(choice)
        write_entry(path, {"op": name, **choice._asdict(), "kernels": digest(module_source(plan, card))})
        return plan


def _remembered(plans: Plans, card: Card, entry: Any) -> Plan | None:
    """An entry counts only if it leads to the very kernels that were checked and timed."""
    try:
        kernels, plan = entry["kernels"], plans.kept(Choice(entry["bias"], tuple(entry["tilings"])))
    except (LookupError, TypeError, ValueError):
        return None
    return plan if digest(module_source(plan, card)) == kernels else None


def _search(plans: Plans, bench: Bench) -> Choice:
    try:
        with Workers(gpu_of(bench.device)) as workers, _progress(plans.name) as show:
            return TuningSearch(plans, bench, workers, show).best()
    except torch.OutOfMemoryError as error:
        raise TargetError(
            f"{plans.name}: the GPU has too little free memory for tuning, which needs its own copy of the arguments; "
            "tune the op at these sizes in a process of its own first, or leave tuning off"
        ) from error


@contextmanager
def _progress(name: str) -> Iterator[ShowProgress]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    hidden = not (sys.stderr and sys.stderr.isatty())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(f"tuning {name}", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=f"tuning {name}: {doing}", completed=done, total=total
        )
