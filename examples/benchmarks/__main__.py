"""Times dragonc beside its peers on a CUDA device, after checking every result: python -m examples.benchmarks"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatch
from importlib.metadata import packages_distributions, version
from pathlib import Path

import torch

from examples.benchmarks import autotuner, report, training_step
from examples.benchmarks.measure import Outcome, Trial, measure
from examples.benchmarks.rows import FORWARD, GROUPS, OURS, ROWS, TRAINING
from examples.benchmarks.warm_up import warm_up

_GROUP_OF = {row.name: name for name, group in GROUPS.items() for row in group} | {training_step.NAME: ""}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.benchmarks", epilog="rows: " + ", ".join(_GROUP_OF))
    parser.add_argument("rows", nargs="*", default=["*"], help=f"names, glob patterns or groups: {', '.join(GROUPS)}")
    parser.add_argument("--passes", nargs="+", choices=[FORWARD, TRAINING], default=[FORWARD, TRAINING])
    parser.add_argument("--no-peers", action="store_true", help="time dragonc alone")
    parser.add_argument("--tune", action="store_true", help="time dragonc's tuned kernels, not its default ones")
    parser.add_argument("--kernels", action="store_true", help="also show the time of each of dragonc's kernels")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes that compile first; 0 for none")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("build/benchmarks.json"), help="with a .png beside it"
    )
    options = parser.parse_args()
    matches = {
        pattern: [name for name in _GROUP_OF if fnmatch(name, pattern) or _GROUP_OF[name] == pattern]
        for pattern in options.rows
    }
    if unmatched := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no row matches {', '.join(unmatched)}; --help lists the rows")
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA device, and torch finds none.\n")
    chosen = dict.fromkeys(name for names in matches.values() for name in names)
    options.rows = [ROWS[name] for name in chosen if name in ROWS]
    options.trains = training_step.NAME in chosen and TRAINING in options.passes
    return options


def _machine() -> dict[str, str]:
    import triton

    fla = {name: version(name) for name in packages_distributions().get("fla", [])}
    return {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__, **fla}


def _run_pass(trial: Trial, reference: Outcome, options: argparse.Namespace) -> report.Result:
    row, which = trial.row, TRAINING if trial.wrt else FORWARD
    measured = {
        contender.name: asdict(measure(trial, contender, reference, options.kernels and contender.name == OURS))
        for contender in row.contenders(options.tune)[: 1 if options.no_peers else None]
    }
    return {
        "row": row.name,
        "group": _GROUP_OF[row.name],
        "pass": which,
        "sizes": row.sizes,
        "work": row.work,
        "neighbour": row.neighbour,
        "target": dict(zip(row.passes, row.targets, strict=False)).get(which),
        "in_no_more_memory": row.in_no_more_memory,
        "contenders": measured,
    }


def _results(options: argparse.Namespace) -> Iterator[report.Result]:
    for row in options.rows:
        if passes := [which for which in row.passes if which in options.passes]:
            trial = Trial.draw(row, passes[-1], "cuda")
            reference = trial.reference()
            for which in passes:
                yield _run_pass(trial if which == TRAINING else replace(trial, wrt=()), reference, options)
    if options.trains:
        yield training_step.measure_training_step(not options.no_peers, options.kernels, options.tune)


def main() -> None:
    options = _options()
    # Inductor would move Triton's cache when it first runs, and hide what the warm-up compiled.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    if options.workers:
        warm_up(options.rows, options.passes, not options.no_peers, options.workers)
    autotuner.screen_candidates()
    results: list[report.Result] = []
    run = {"machine": _machine(), "tuned": options.tune, "seed": torch.seed(), "results": results}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(run))
    for result in _results(options):
        results.append(result)
        print("\n".join(report.details(result)), flush=True)
        options.output.write_text(json.dumps(run, indent=1) + "\n")
        torch.cuda.empty_cache()
    print()
    report.publish(options.output)
    raise SystemExit(any(result["contenders"][OURS]["failure"] for result in results))


if __name__ == "__main__":
    main()
