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
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from examples.benchmarks.measure import Trial
from examples.benchmarks.rows import ROWS, Row

_SHARES = 6
_TIME_LIMIT_SECONDS = 180


class Job(NamedTuple):
    row: str
    which: str
    contender: int
    share: int


def _jobs(rows: list[Row], passes: list[str], with_peers: bool) -> Iterator[Job]:
    """The slowest to compile come first."""
    pairs = [(row, which) for row in rows for which in reversed(row.passes) if which in passes]
    for row, which in pairs if with_peers else ():
        for position, peer in enumerate(row.peers, 1):
            shares = _SHARES if peer.uses_triton_autotuner else 1 if peer.compile_mode else 0
            yield from (Job(row.name, which, position, share) for share in range(shares))
    yield from (Job(row.name, which, 0, 0) for row, which in pairs)


def _start(job: Job, lock: Path) -> None:
    command = [sys.executable, "-m", __spec__.name, *map(str, job), str(lock)]
    # With more than one thread, Inductor starts another process, which pays only for its many autotuned candidates.
    mode = (None, *(peer.compile_mode for peer in ROWS[job.row].peers))[job.contender]
    threads = 1 if mode == "default" else 4
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(threads), "OMP_NUM_THREADS": "1"}
    try:
        subprocess.run(command, env=environment, capture_output=True, check=True, timeout=_TIME_LIMIT_SECONDS)
    except subprocess.SubprocessError as error:
        last_line = (getattr(error, "stderr", None) or b"no message").decode().strip().splitlines()[-1]
        print(f"warm-up of {job.row} {job.which}, contender {job.contender}, stopped: {last_line[:160]}", flush=True)


def warm_up(rows: list[Row], passes: list[str], with_peers: bool, workers: int) -> None:
    jobs, started = list(_jobs(rows, passes, with_peers)), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda job: _start(job, Path(folder, "device.lock")), jobs))
    print(f"warm-up: {len(jobs)} compilations in {time.monotonic() - started:.0f} s", flush=True)


def _time_inductor_candidates_under(lock: FileLock) -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    unlocked = benchmarker.benchmark_gpu

    def locked(*arguments: Any, **options: Any) -> Any:
        with lock:
            return unlocked(*arguments, **options)

    benchmarker.benchmark_gpu = locked  # type: ignore[method-assign]


def _compile_one_share_of_candidates(share: int) -> None:
    from triton.runtime.autotuner import Autotuner

    def run_once(kernel: Any, **options: Any) -> list[float]:
        kernel()
        return [0.0, 0.0, 0.0]

    every = Autotuner.prune_configs
    Autotuner.prune_configs = lambda *call: every(*call)[share::_SHARES] or every(*call)[:1]
    Autotuner.do_bench = staticmethod(run_once)
    os.environ["FLA_CACHE_RESULTS"] = "0"


def _run(job: Job, lock: str) -> None:
    row = ROWS[job.row]
    contender = row.contenders()[job.contender]
    if contender.uses_triton_autotuner:
        _compile_one_share_of_candidates(job.share)
    if contender.compile_mode:
        _time_inductor_candidates_under(FileLock(lock))
    Trial.draw(row, job.which, "cuda").step(contender, contender.build())()


if __name__ == "__main__":
    name, which, position, share, lock = sys.argv[1:]
    _run(Job(name, which, int(position), int(share)), lock)
