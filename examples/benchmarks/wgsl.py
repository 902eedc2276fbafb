"""Checks and times ops on the target "wgsl", in f32 with data on the device: python -m examples.benchmarks.wgsl"""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch

import dragonc
from dragonc.backends.wgsl import WEBGPU
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.frontend import standard_definitions
from dragonc.runtime.arrays import describe
from dragonc.runtime.binding import bind
from dragonc.runtime.stages import Runtime
from dragonc.runtime.wgsl.launch import load_plan
from examples.benchmarks import formulas, inputs

_TOLERANCE = 1e-4
_BATCHES, _BATCH_SECONDS, _MOST_CALLS = 5, 0.1, 200


class Row(NamedTuple):
    """`target` is in milliseconds, on an H100."""

    sizes: dict[str, int]
    target: float


class Measurement(NamedTuple):
    """The greatest relative error of a result, and seconds: on the device, and for a call from Python in a loop."""

    error: float
    device: float
    call: float


_PROJECTION = {"B": 2, "H": 4, "T": 512, "E": 256, "N": 8192}
ROWS = {
    "relu_lowrank": Row(_PROJECTION, 0.62),
    "packed_lowrank": Row(_PROJECTION, 0.30),
    "packed_decoder_tail": Row(_PROJECTION, 0.35),
    "recurrent_attention": Row({"B": 2, "H": 8, "T": 1024, "N": 128, "D": 128}, 1.0),
    "row_l1_attention": Row({"B": 2, "H": 8, "T": 1024, "N": 64, "D": 64}, 0.6),
}


def draw(name: str, sizes: dict[str, int]) -> dict[str, Any]:
    """Fresh arguments in f32. The heads share `v`."""
    arguments = getattr(inputs, name)(**sizes)
    if "v" in arguments:
        arguments["v"] = arguments["v"][:, :1]
    floats = {key: isinstance(value, torch.Tensor) and value.is_floating_point() for key, value in arguments.items()}
    return {key: value.float() if floats[key] else value for key, value in arguments.items()}


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _device_seconds(name: str, arguments: dict[str, Any]) -> float:
    """Of the plan that a call with these arguments gets."""
    runtime = Runtime(Source.of(standard_definitions()[name]))
    binding = bind(runtime.signature, describe([arguments.get(parameter) for parameter in runtime.names]), ())
    variant, sizes = runtime.variant("wgsl", binding)
    plan = pipeline.plan(runtime.source, variant, WEBGPU)
    return sum(load_plan(plan).launch_seconds(*(arguments[buffer.name] for buffer in plan.arguments), sizes=sizes))


def _call_seconds(op: dragonc.Op, arguments: dict[str, Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = op(**arguments)
    _as_tuple(results)[0].wait()
    return (time.perf_counter() - start) / calls


def measure(name: str, sizes: dict[str, int]) -> Measurement:
    op, given = dragonc.Op(standard_definitions()[name]), draw(name, sizes)
    arguments = {
        key: dragonc.wgsl.to_device(value) if torch.is_tensor(value) else value for key, value in given.items()
    }
    pairs = zip(_as_tuple(op(**arguments)), _as_tuple(getattr(formulas, name)(**given)), strict=True)
    error = np.max([(torch.from_numpy(got.numpy()) - wanted).norm() / wanted.norm() for got, wanted in pairs])
    device = _device_seconds(name, arguments)
    calls = min(max(round(_BATCH_SECONDS / max(device, 1e-6)), 1), _MOST_CALLS)
    return Measurement(
        float(error), device, statistics.median(_call_seconds(op, arguments, calls) for _ in range(_BATCHES))
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.wgsl", epilog="rows: " + ", ".join(ROWS))
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--adapter", default="", help="part of an adapter's name")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {', '.join(unknown)}; --help lists the rows")
    try:
        print(dragonc.wgsl.use_adapter(options.adapter))
    except dragonc.DragonError as error:
        parser.exit(1, f"{error}\n")
    print(f"{'op':22}{'sizes':28}{'error':>9}{'call ms':>10}{'device ms':>11}{'target':>8}")
    all_right = True
    for name in options.rows:
        sizes, target = ROWS[name]
        error, device, call = measure(name, sizes)
        shown = " ".join(f"{dimension}{size}" for dimension, size in sizes.items())
        timing = f"{call * 1e3:10.3f}{device * 1e3:11.3f}" if error <= _TOLERANCE else "WRONG"
        print(f"{name:22}{shown:28}{error:9.1e}{timing:>21}{target:8.2f}", flush=True)
        all_right &= error <= _TOLERANCE
    raise SystemExit(not all_right)


if __name__ == "__main__":
    main()
