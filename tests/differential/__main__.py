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
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
import triton

from dragonc.backends.triton import TARGETS
from tests.differential.batches import batch_cases
from tests.differential.chains import chain_cases
from tests.differential.compare import PRECISIONS, check
from tests.differential.hard import hard_cases
from tests.differential.memories import memory_cases
from tests.differential.offline import check_offline
from tests.differential.programs import SIZES, cases
from tests.differential.search import Search

# On Triton's CPU interpreter, the gradient of a few nested scans can rightly take two minutes.
_SECONDS_PER_PROGRAM = 600
_PROGRAMS_PER_REPORT = 25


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


def work(options, worker, pipe, is_over):
    """Sends (source, None) as each program starts, and then (source, whether it is clean)."""
    torch.set_num_threads(1)
    draws = {memory_cases: options.memories, batch_cases: options.batches, chain_cases: options.chains, cases: True}
    draw = next(each for each, is_chosen in draws.items() if is_chosen)
    programs = hard_cases(options.sizes) if options.hard else draw(options.precision, sizes=options.sizes)
    programs = programs.map(partial(replace, shake=options.shake))

    def save(case):
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{options.seed}-{run}.pickle").write_bytes(pickle.dumps(case))

    def watch(case, is_clean):
        if is_clean is False:  # The time may end before it is shrunk.
            save(case)
        pipe.send((case.source, is_clean))

    search = Search(programs, partial(check_in_time, options=options), options.shrink_seconds, watch)
    share, shares = options.share
    for run in itertools.count(worker * shares + share - 1, options.workers * shares):
        if is_over.value:
            return
        search.run(options.seed * 10**6 + run, lambda: is_over.value)
        while search.failures:
            case, error = search.failures.pop()
            trace = "".join(traceback.format_exception(error, limit=-4, chain=False))
            print(f"--- run {run}\n{case}\n{trace}", flush=True)
            save(case)


def tally(options):
    """The sources that are clean, that fail and that the time cut short. A program that kills its worker fails."""
    context, count = multiprocessing.get_context("spawn"), math.ceil(options.count / options.share[1])
    is_over, deadline = context.RawValue("b", False), time.monotonic() + options.seconds
    workers, running, clean, failing = {}, {}, set(), set()
    for number in range(options.workers):
        pipe, other_end = context.Pipe(duplex=False)
        workers[pipe] = context.Process(target=work, args=(options, number, other_end, is_over), daemon=True)
        workers[pipe].start()
        other_end.close()
    while workers and time.monotonic() < deadline:
        for pipe in wait(workers, timeout=1):
            try:
                source, is_clean = pipe.recv()
            except EOFError:
                (ended := workers.pop(pipe)).join()
                if ended.exitcode:
                    failing.add(source := running.pop(pipe, ended.name))
                    print(f"--- a worker ended with {ended.exitcode} at\n{source}", flush=True)
                continue
            if is_clean is None:
                running[pipe] = source
                is_over.value = len({*clean, *failing, *running.values()}) >= count
            else:
                is_new = running.pop(pipe) not in clean | failing
                (clean if is_clean else failing).add(source)
                if is_new and len(clean | failing) % _PROGRAMS_PER_REPORT == 0:
                    print(f"{len(clean)} clean, {len(failing)} failing", file=sys.stderr, flush=True)
    for worker in workers.values():
        worker.kill()
    return clean - failing, failing, set(running.values()) - clean - failing


def _share(text):
    share, shares = map(int, text.split("/"))
    if not 1 <= share <= shares:
        raise ValueError(text)
    return share, shares


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many distinct programs to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", choices=["triton", "wgsl"], default=["triton", "wgsl"])
    parser.add_argument("--offline", nargs="+", choices=TARGETS, help="only compile, for these GPUs")
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    parser.add_argument("--hard", action="store_true", help="draw ill-conditioned, extreme and masked inputs, in f32")
    parser.add_argument("--memories", action="store_true", help="draw delta rules and decays along an axis")
    parser.add_argument("--batches", action="store_true", help="draw segments, documents and weights that rows pick")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="what the dimensions are drawn from")
    parser.add_argument("--shake", type=int, metavar="SEED", help="schedule by random prices, to reach unusual plans")
    parser.add_argument("--chains", action="store_true", help="draw products, for specialised warps in f16 or bf16")
    parser.add_argument("--share", type=_share, default=(1, 1), metavar="I/N", help="run only the Ith of N parts")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long, and count what is done")
    parser.add_argument("--shrink-seconds", type=float, default=20, help="the time to spend on each failure")
    parser.add_argument("--save", type=Path, help="a folder for failing cases, pickled with their arguments")
    options = parser.parse_args()
    if options.offline and triton.knobs.runtime.interpret:
        parser.error("--offline needs TRITON_INTERPRET=0")
    clean, failing, unfinished = map(len, tally(options))
    outcome = (
        f"compile for {', '.join(options.offline)}" if options.offline else f"agree on {', '.join(options.targets)}"
    )
    print(f"{clean} programs {outcome}; {failing} fail" + f"; {unfinished} ran out of time" * bool(unfinished))
    return bool(failing)


if __name__ == "__main__":
    from tests.differential.__main__ import main  # Workers find their function by its module's name.

    sys.exit(main())
