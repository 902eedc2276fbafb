"""Processes that fill Triton's disk cache, since its compiler holds the GIL.

Each is a fresh Python that runs this module: a fork is unsafe once CUDA has started, and multiprocessing's other ways
import the user's script again. None opens the GPU.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from dragonc.backends.triton import Card, emit_module
from dragonc.backends.triton.emit.module import launch_sizes
from dragonc.kernel_ir.kernel import Role
from dragonc.kernel_ir.plan import Plan
from dragonc.runtime.triton.launch import import_source, kernels_in
from dragonc.runtime.tuning.data import number_for, storage

_MOST_WORKERS = 16


class CompileJob(NamedTuple):
    """One kernel of a module, by position. A tensor among the arguments of `launch` is (elements, type)."""

    source: str
    kernel: int
    arguments: tuple[Any, ...]


class CompileResult(NamedTuple):
    shared_bytes: int = 0
    error: str = ""


def gpu_of(device: torch.device) -> Any:
    """Triton's name for the current GPU, or None where kernels are interpreted and need no compiling."""
    return triton.runtime.driver.active.get_current_target() if device.type == "cuda" else None


class Workers:
    """Jobs start in the order in which they come. Leaving the `with` block drops those that are unfinished."""

    def __init__(self, gpu: Any, count: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        count = count or min(cores, _MOST_WORKERS)
        self._gpu, self._threads = gpu, ThreadPoolExecutor(count)
        self._starting, self._closed = Lock(), False
        self._jobs: dict[CompileJob, Future[CompileResult]] = {}
        self._processes = [_start() for _ in range(count if gpu else 0)]
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._starting:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes and reaps it.
                pass

    def build(self, plan: Plan, card: Card, sizes: Mapping[str, int]) -> list[Future[CompileResult]]:
        """Compile each kernel just as a call of the loaded plan would."""
        arguments = [number_for(b) if b.role is Role.NUMBER else storage(b, sizes) for b in plan.arguments]
        arguments += [sizes[name] for name in launch_sizes(plan)]
        source = emit_module(plan, card=card)
        jobs = [CompileJob(source, kernel, tuple(arguments)) for kernel in range(len(plan.launches))]
        for job in jobs:
            if job not in self._jobs or self._jobs[job].cancelled():
                self._jobs[job] = self._threads.submit(self._ask, job)
        return [self._jobs[job] for job in jobs]

    def drop_waiting_jobs(self) -> None:
        for future in self._jobs.values():
            future.cancel()

    def _ask(self, job: CompileJob) -> CompileResult:
        if not self._gpu:
            return CompileResult()
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            pickle.dump((self._gpu, *job), process.stdin)
            process.stdin.flush()
            return CompileResult(*pickle.load(process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):  # A candidate can crash Triton's compiler.
            with self._starting:
                if not self._closed:
                    self._processes.append(process := _start())
            return CompileResult(error="a compiling process ended early")
        finally:
            self._idle.put(process)


def _start() -> subprocess.Popen[bytes]:
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TRITON_CACHE_DIR": triton.knobs.cache.dir}
    settings |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
    )


class _Unlaunched:
    """Stands in for a kernel, and compiles it if it is `wanted`."""

    def __init__(self, kernel: Any, wanted: bool) -> None:
        self.kernel, self.wanted, self.shared_bytes = kernel, wanted, 0

    def __getitem__(self, grid: tuple[int]) -> Any:
        return self._compile

    def _compile(self, *arguments: Any, **options: int) -> None:
        if self.wanted:
            self.wanted = False
            self.shared_bytes = self.kernel.run(*arguments, grid=(1,), warmup=True, **options).metadata.shared


def compile_job(gpu: Any, job: CompileJob) -> int:
    """Run the module's launcher on tensors without memory, and return the shared memory that the kernel needs."""
    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    module = import_source(job.source)
    scope, names = vars(module), list(kernels_in(module))
    kernels = {name: _Unlaunched(scope[name], position == job.kernel) for position, name in enumerate(names)}
    arguments = [
        torch.empty(value[0], dtype=getattr(torch, value[1]), device="meta") if isinstance(value, tuple) else value
        for value in job.arguments
    ]
    FunctionType(scope["launch"].__code__, scope | kernels)(torch.device("meta"), *arguments, spent=())
    return kernels[names[job.kernel]].shared_bytes


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # Triton prints pages about a candidate that it cannot compile.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    while True:
        try:
            gpu, *job = pickle.load(sys.stdin.buffer)
        except EOFError:  # The parent has gone.
            return
        try:
            built = CompileResult(compile_job(gpu, CompileJob(*job)))
        except Exception as error:
            built = CompileResult(error=f"{type(error).__name__}: {error}")
        pickle.dump(tuple(built), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
