"""`dragonc bench`."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from dragonc.cli.devices import Device, open_device
from dragonc.cli.explain import Entry, launch_entries, si
from dragonc.cli.samples import sample_arguments
from dragonc.cli.selection import Job
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Kernel, MatMul, all_statements


class Ceilings(NamedTuple):
    bandwidth: float
    product_rate: Callable[[DType], float]


def bench_jobs(jobs: list[Job], target: str, as_json: bool) -> None:
    jobs = [job.parts[-1] for job in jobs]
    for job in jobs:
        job.variant(every_size_known=True)  # Wrong usage is reported even where there is no device.
    device = open_device(target)
    ceilings = Ceilings(device.copy_rate(), cache(device.product_rate))
    results = [_measure(job, device, ceilings) for job in jobs]
    if as_json:
        print(json.dumps({"device": device.name, "bandwidth": ceilings.bandwidth, "ops": results}, indent=2))
        return
    print(f"{device.name}. Floors come from {device.ceilings}: memory moves {si(ceilings.bandwidth, 'B/s')}.")
    for result in results:
        print("\n" + "\n".join(_table(result)))


def _measure(job: Job, device: Device, ceilings: Ceilings) -> Entry:
    plan, signature = job.plan(device.target, every_size_known=True)
    arguments = sample_arguments(job, np.random.default_rng())
    whole, each = device.seconds(plan, [arguments[parameter.name] for parameter in signature.parameters])
    kernels = [
        _rates(entry, launch.kernel, seconds, ceilings)
        for entry, launch, seconds in zip(launch_entries(plan), plan.launches, each, strict=True)
    ]
    return {"op": job.name, "seconds": whole, "kernels": kernels}


def _rates(entry: Entry, kernel: Kernel, seconds: float, ceilings: Ceilings) -> Entry:
    """The floor is the time to move the kernel's bytes or to do its matrix products, whichever is longer."""
    types = {statement.operand_type for statement in all_statements(kernel.body) if isinstance(statement, MatMul)}
    moved, products, other = (entry[key] * entry["repeats"] for key in ("bytes", "matrix_operations", "operations"))
    floors = {"memory": moved / ceilings.bandwidth}
    if types:
        floors["products"] = products / max(map(ceilings.product_rate, types))
    return {
        "name": entry["name"],
        "seconds": seconds,
        "bytes_per_second": moved / seconds if seconds else 0.0,
        "operations_per_second": (products + other) / seconds if seconds else 0.0,
        "floor_seconds": max(floors.values()),
        "bound_by": max(floors, key=floors.__getitem__),
    }


def _table(result: Entry) -> Iterator[str]:
    width = max(len(name) for name in ("kernel", *(kernel["name"] for kernel in result["kernels"])))
    yield f"{result['op']}: {result['seconds'] * 1e3:.4f} ms a call"
    yield f"  {'kernel':{width}} {'ms':>9} {'bandwidth':>11} {'rate':>11} {'floor ms':>9}  over the floor"
    for kernel in result["kernels"]:
        seconds, floor = kernel["seconds"], kernel["floor_seconds"]
        rates = f"{si(kernel['bytes_per_second'], 'B/s'):>11} {si(kernel['operations_per_second'], 'op/s'):>11}"
        distance = f"{seconds / floor:.1f}x ({kernel['bound_by']})" if floor else ""
        yield f"  {kernel['name']:{width}} {seconds * 1e3:9.4f} {rates} {floor * 1e3:9.4f}  {distance}"
