"""Compares random programs across targets: `python -m tests.differential --count 300 --targets triton wgsl`."""

import argparse
import itertools
import math
import multiprocessing
import pickle
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton

from dragonc.backends.triton import TARGETS
from tests.differential.compare import PRECISIONS, check
from tests.differential.hard import hard_cases
from tests.differential.memories import memory_cases
from tests.differential.offline import check_offline
from tests.differential.programs import SIZES, cases
from tests.differential.search import Search

# On Triton's CPU interpreter, the gradient of a few nested scans can rightly take two minutes.
_SECONDS_PER_PROGRAM = 600


def _time_out(*_):
    raise TimeoutError(f"the program took over {_SECONDS_PER_PROGRAM} s")


def check_in_time(case, options):
    """A compiler that hangs is a failure to report, not a worker to wait for."""
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(_SECONDS_PER_PROGRAM)
    try:
        if options.offline:
            check_offline(case, options.offline)
        else:
            check(case, options.targets)
    finally:
        signal.alarm(0)


def work(options, worker):
    """The numbers of clean and of failing programs."""
    torch.set_num_threads(1)
    draw = memory_cases if options.memories else cases
    programs = hard_cases(options.sizes) if options.hard else draw(options.precision, sizes=options.sizes)
    programs = programs.map(partial(replace, shake=options.shake))
    search = Search(programs, partial(check_in_time, options=options), options.shrink_seconds)
    deadline = time.monotonic() + options.seconds
    for run in itertools.count(worker, options.workers):
        known = len(search.failures)
        if search.clean + known >= options.count / options.workers or time.monotonic() > deadline:
            return search.clean, known
        search.run(options.seed * 10**6 + run, deadline)
        for case, error in search.failures[known:]:
            print(
                f"--- run {run}\n{case}\n{''.join(traceback.format_exception(error, limit=-4, chain=False))}",
                flush=True,
            )
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                (options.save / f"{options.seed}-{run}.pickle").write_bytes(pickle.dumps(case))
        print(f"worker {worker}: {search.clean} clean, {len(search.failures)} failing", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many distinct programs to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", choices=["triton", "wgsl"], default=["triton", "wgsl"])
    parser.add_argument("--offline", nargs="+", choices=TARGETS, help="only compile, for these GPUs")
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    parser.add_argument("--hard", action="store_true", help="draw ill-conditioned, extreme and masked inputs, in f32")
    parser.add_argument("--memories", action="store_true", help="draw delta rules and decays along an axis")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="what the dimensions are drawn from")
    parser.add_argument("--shake", type=int, metavar="SEED", help="schedule by random prices, to reach unusual plans")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no further program after this long")
    parser.add_argument("--shrink-seconds", type=float, default=20, help="the time to spend on each failure")
    parser.add_argument("--save", type=Path, help="a folder for failing cases, pickled with their arguments")
    options = parser.parse_args()
    if options.offline and triton.knobs.runtime.interpret:
        parser.error("--offline needs TRITON_INTERPRET=0")
    if options.workers == 1:
        counts = [work(options, 0)]
    else:
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
            counts = list(pool.map(partial(work, options), range(options.workers)))
    clean, failing = map(sum, zip(*counts, strict=True))
    outcome = (
        f"compile for {', '.join(options.offline)}" if options.offline else f"agree on {', '.join(options.targets)}"
    )
    print(f"{clean} programs {outcome}; {failing} fail")
    return bool(failing)


if __name__ == "__main__":
    from tests.differential.__main__ import main  # Workers find their function by its module's name.

    sys.exit(main())
