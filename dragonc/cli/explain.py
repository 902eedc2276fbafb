"""`dragonc explain`."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from dragonc.cli.selection import Job, kernel_target
from dragonc.driver.pipeline import forms_of_grouped_products, forms_of_scans
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.ir.dims import Dim, extent, product, symbols
from dragonc.ir.nodes import Note
from dragonc.kernel_ir.plan import Launch, Plan, PlanStep, Repeat
from dragonc.kernel_ir.target import Target

Entry = dict[str, Any]


def explain_jobs(jobs: list[Job], target: str, arch: str, as_json: bool) -> None:
    limits = kernel_target(target, arch)
    plans = [job.parts[-1].plan(limits, every_size_known=True)[0] for job in jobs]
    scans = [_form_entries(forms_of_scans, job.parts[-1], limits) for job in jobs]
    grouped = [_form_entries(forms_of_grouped_products, job.parts[-1], limits) for job in jobs]
    if as_json:
        kernels = [entry for plan in plans for entry in launch_entries(plan)]
        scratch = max(plan.scratch_bytes({}) for plan in plans)
        report = {"target": limits.name, "kernels": kernels, "scratch_bytes": scratch, "scans": list(chain(*scans))}
        print(json.dumps(report | {"grouped_products": list(chain(*grouped))}, indent=2))
    else:
        print("\n\n".join("\n".join(_describe(*op, limits.name)) for op in zip(plans, scans, grouped, strict=True)))


def _form_entries(find: Callable[[Source, Variant], list[tuple[Note, str]]], job: Job, target: Target) -> list[Entry]:
    forms = find(job.source, job.variant(every_size_known=True).priced_by(target))
    return [{"op": job.name, "lines": _line_entries(note.lines), "form": form} for note, form in forms]


def _line_entries(lines: Iterable[tuple[str, int]]) -> list[Entry]:
    return [{"file": file, "line": line} for file, line in sorted(set(lines))]


def launch_entries(plan: Plan) -> list[Entry]:
    """Return an entry for each launch in the plan.

    Its figures are for one of the `repeats` times that the host runs it.
    """
    return [
        {
            "op": plan.name,
            "name": launch.kernel.name,
            "repeats": repeats,
            "programs": _in_first_iteration(product(tuple(count for _, count in launch.kernel.grid))),
            "threads": launch.kernel.threads,
            "specialised_warps": launch.kernel.specialises_warps,
            "lines": _line_entries(launch.report.lines),
            "reads": [buffer.name for buffer in launch.kernel.reads],
            "writes": [buffer.name for buffer in launch.kernel.writes],
            "bytes": launch.report.bytes,
            "operations": launch.report.operations,
            "matrix_operations": launch.report.matrix_operations,
            "estimated_seconds": launch.report.seconds,
            "scans": list(launch.report.scans),
        }
        for launch, repeats in _launches(plan.steps, 1)
    ]


def _launches(steps: Sequence[PlanStep], repeats: int) -> Iterator[tuple[Launch, int]]:
    for step in steps:
        if isinstance(step, Launch):
            yield step, repeats
        elif isinstance(step, Repeat):
            yield from _launches(step.steps, repeats * _in_first_iteration(step.count))


def _in_first_iteration(dim: Dim) -> int:
    """Every size is fixed, so the only symbols left are the counters of repeats."""
    return extent(dim, dict.fromkeys(symbols(dim), 0))


def _describe(plan: Plan, scans: list[Entry], grouped: list[Entry], target: str) -> Iterator[str]:
    entries = launch_entries(plan)
    count = sum(entry["repeats"] for entry in entries)
    yield f"{plan.name} on {target}: {count} launch{'es' * (count != 1)}, {si(plan.scratch_bytes({}), 'B')} of scratch"
    yield from (f"The scan at {_source_lines(scan['lines'])} is {scan['form']}" for scan in scans)
    yield from (f"A product at {_source_lines(each['lines'])} is grouped: {each['form']}" for each in grouped)
    for number, entry in enumerate(entries, 1):
        repeats = f", launched {entry['repeats']} times" * (entry["repeats"] != 1)
        yield f"\n{number}. {entry['name']}: {entry['programs']} programs of {entry['threads']} threads{repeats}"
        arithmetic = f"{si(entry['matrix_operations'], 'op')} in matrix products, {si(entry['operations'], 'op')} other"
        fields = [
            ("warps", "one loads, and two groups compute" * entry["specialised_warps"]),
            ("source", _source_lines(entry["lines"])),
            ("memory", f"{si(entry['bytes'], 'B')}: {', '.join(entry['reads'])} -> {', '.join(entry['writes'])}"),
            ("arithmetic", arithmetic),
            ("estimate", f"{entry['estimated_seconds'] * 1e3:.3g} ms"),
            *(("scan", form) for form in entry["scans"]),
        ]
        yield from (f"   {label:11}{text}" for label, text in fields if text)


def _source_lines(lines: Iterable[Entry]) -> str:
    by_file = groupby(lines, lambda place: place["file"])
    return "; ".join(f"{file}:{','.join(str(place['line']) for place in places)}" for file, places in by_file)


def si(amount: float, unit: str) -> str:
    """Return three digits and a decimal prefix."""
    power = next((power for power in range(5) if amount < 999.5 * 1000**power), 5)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
