"""Checks and times sample kernels on a GPU. Choosing them needs none, so `prepare` may run on another machine."""

import pickle
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from triton.runtime.cache import triton_key

from dragonc.backends.triton import emit_module
from dragonc.kernel_ir.target import Price, Work
from dragonc.runtime.triton.launch import import_source
from dragonc.runtime.tuning.data import storage
from dragonc.runtime.tuning.trials import timer_for
from examples.calibration.samples import CASES, Case, samples

_TOLERANCE = 2e-2


@dataclass
class Timing:
    """One tiling of a sample. `arguments` are (elements, type), of which the last `written` are results."""

    sample: str
    source: str
    arguments: tuple[tuple[int, str], ...]
    written: int
    work: Work
    price: Price
    seconds: float = 0
    registers: int = 0
    spills: int = 0
    shared_bytes: int = 0
    failure: str = ""


def _untimed(case: Case) -> list[list[Timing]]:
    return [
        [
            Timing(
                sample.name,
                emit_module(plan := sample.plan(launch)),
                tuple(storage(buffer, {}) for buffer in plan.arguments),
                len(launch.kernel.writes),
                launch.report.work,
                launch.report.price,
            )
            for launch in sample.launches
        ]
        for sample in samples(case)
    ]


def prepare(path: Path) -> None:
    with ProcessPoolExecutor() as pool:
        path.write_bytes(pickle.dumps([sample for found in pool.map(_untimed, CASES) for sample in found]))


def _random(elements: int, dtype: str) -> torch.Tensor:
    tensor = torch.empty(elements, dtype=getattr(torch, dtype), device="cuda")
    if elements == 1:
        return tensor.fill_(0.1)
    return tensor.uniform_(-0.2, 0.2) if tensor.is_floating_point() else tensor.random_(2 if dtype == "bool" else 100)


def _differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Random operands may give NaN, as under a root."""
    a, b = (tensor.float().nan_to_num_(7, 8, 9).clamp_(-1e6, 1e6) for tensor in (found, expected))
    return not a.sub_(b).norm() <= _TOLERANCE * b.norm()


def _compiled(timing: Timing) -> Any:
    """The kernel's module, ready to launch without further work on the host."""
    module = import_source(timing.source)
    kernel = module.sample_kernel

    def prepare_launch(*arguments: Any, **options: int) -> None:
        binary = kernel.warmup(*arguments, grid=(1,), **options)
        timing.shared_bytes = binary.metadata.shared
        binary[1, 1, 1]  # Loads it.
        timing.registers, timing.spills = binary.n_regs, binary.n_spills

    with patch.object(module, "sample_kernel", defaultdict(lambda: prepare_launch)):
        module.launch(None, *(torch.empty(n, dtype=getattr(torch, t), device="meta") for n, t in timing.arguments))
    return module


def _check_and_time(modules: list[tuple[Timing, Any]]) -> None:
    """Tilings that skip the zeros of a masked operand rightly differ, since random data has none."""
    device, expected = torch.device("cuda"), None
    arguments = [_random(*argument) for argument in modules[0][0].arguments]
    results = arguments[-modules[0][0].written :]
    for timing, module in modules:
        timing.failure = "it crashed"
        run = partial(module.launch, device, *arguments)
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else 1)
        run()
        expected = expected or [result.clone() for result in results]
        differs, timing.seconds = any(map(_differ, results, expected)), timer_for(device)(run)
        timing.failure = "its results differ from the first tiling's" if differs else ""


def _measured(timings: list[Timing], lock: Path) -> list[Timing]:
    modules = []
    for timing in timings:
        try:
            modules.append((timing, _compiled(timing)))
        except Exception as error:  # Whatever stops a tiling belongs in the report.
            timing.failure = f"{type(error).__name__}: {error}"
    if modules:
        with FileLock(lock).acquire(poll_interval=0.005), suppress(torch.AcceleratorError):
            _check_and_time(modules)
            torch.cuda.empty_cache()
    return timings


def measure(path: Path, seconds: float) -> None:
    """Fills in the file that `prepare` wrote. Each sample has a process of its own, and they take turns on the GPU."""
    every: list[list[Timing]] = pickle.loads(path.read_bytes())
    deadline = time.monotonic() + seconds
    triton_key()  # It takes a second, and the processes inherit it.
    with TemporaryDirectory() as folder, get_context("fork").Pool(maxtasksperchild=1) as pool:
        jobs = [pool.apply_async(_measured, (sample, Path(folder, "lock"))) for sample in every]
        for job in jobs:
            job.wait(max(deadline - time.monotonic(), 0))
        done = [job.get() for job in jobs if job.ready() and job.successful()]
    path.write_bytes(pickle.dumps(done))
    for sample in done:
        for failure in dict.fromkeys(timing.failure[:70] for timing in sample if timing.failure):
            print(f"{sample[0].sample[:90]}: {failure}")
    print(f"{len(done)} of {len(every)} samples were measured")
