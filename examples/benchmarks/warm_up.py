"""Fills Triton's and Inductor's disk caches from parallel processes, so that the timed process compiles little.

No peer loses by it. Inductor times its candidates under a lock, one process at a time. The candidates of Triton's
autotuner are only compiled here, a share in each process, and the timed process chooses among all of them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from examples.benchmarks.autotuner import compile_one_share
from examples.benchmarks.measure import Trial
from examples.benchmarks.rows import ROWS, TRAINING, Row

_SHARES = 6
_TIME_LIMIT_SECONDS = 180


class Job(NamedTuple):
    """`passes` are separated by commas."""

    row: str
    passes: str
    contender: int
    share: int


def _jobs(rows: list[Row], passes: list[str], with_peers: bool) -> Iterator[Job]:
    """The slowest to compile come first. Rows that differ only in their arguments' values have the same kernels."""
    distinct = {(row.file, row.op_name, *row.sizes.items()): row for row in reversed(rows)}.values()
    chosen = [(row, [which for which in reversed(row.passes) if which in passes]) for row in reversed(distinct)]
    yield from (Job(row.name, which, 0, 0) for row, own in chosen for which in own if which == TRAINING)
    for row, own in chosen if with_peers else ():
        for position, peer in enumerate(row.peers, 1):
            if peer.uses_triton_autotuner and own:
                yield from (Job(row.name, ",".join(own), position, share) for share in range(_SHARES))
            if peer.compile_mode:
                yield from (Job(row.name, which, position, 0) for which in own)
    yield from (Job(row.name, which, 0, 0) for row, own in chosen for which in own if which != TRAINING)


def _start(job: Job, lock: Path) -> bool:
    """Return whether the job ran out of the memory that it shares with the others."""
    command = [sys.executable, "-m", __spec__.name, *map(str, job), str(lock)]
    # With more than one thread, Inductor starts another process, which pays only for its many autotuned candidates.
    mode = (None, *(peer.compile_mode for peer in ROWS[job.row].peers))[job.contender]
    threads = 1 if mode == "default" else 4
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(threads), "OMP_NUM_THREADS": "1"}
    try:
        subprocess.run(command, env=environment, capture_output=True, check=True, timeout=_TIME_LIMIT_SECONDS)
    except subprocess.SubprocessError as error:
        message = (getattr(error, "stderr", None) or b"no message").decode()
        last_line = message.strip().splitlines()[-1]
        print(f"warm-up of {job.row} {job.passes}, contender {job.contender}, stopped: {last_line[:160]}", flush=True)
        return "out of memory" in message
    return False


def warm_up(rows: list[Row], passes: list[str], with_peers: bool, workers: int) -> None:
    jobs, started = list(_jobs(rows, passes, with_peers)), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        start, waiting = partial(_start, lock=Path(folder, "device.lock")), jobs
        for at_once in (workers, (workers + 1) // 2):
            with ThreadPoolExecutor(at_once) as pool:
                waiting = list(compress(waiting, list(pool.map(start, waiting))))
    print(f"warm-up: {len(jobs)} compilations in {time.monotonic() - started:.0f} s", flush=True)


def _time_inductor_candidates_under(lock: FileLock) -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    unlocked = benchmarker.benchmark_gpu

    def locked(*arguments: Any, **options: Any) -> Any:
        with lock:
            return unlocked(*arguments, **options)

    benchmarker.benchmark_gpu = locked  # type: ignore[method-assign]


def _run(job: Job, lock: str) -> None:
    row = ROWS[job.row]
    contender = row.contenders()[job.contender]
    if contender.uses_triton_autotuner:
        compile_one_share(job.share, _SHARES)
    if contender.compile_mode:
        _time_inductor_candidates_under(FileLock(lock))
    for which in job.passes.split(","):
        step = Trial.draw(row, which, "cuda").step(contender, contender.build())
        torch.cuda.empty_cache()
        step()
        del step


if __name__ == "__main__":
    name, passes, position, share, lock = sys.argv[1:]
    _run(Job(name, passes, int(position), int(share)), lock)
