"""Checks and times ops on the target "wgsl", in f32 with data on the device: python -m examples.benchmarks.wgsl"""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch

import dragonc
from examples.benchmarks import formulas, inputs

_TOLERANCE = 1e-4
_BATCHES, _BATCH_SECONDS = 7, 0.05


class Row(NamedTuple):
    """`target` is in milliseconds, on an H100."""

    sizes: dict[str, int]
    target: float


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


def measure(name: str, sizes: dict[str, int]) -> tuple[float, float]:
    """The greatest relative error of a result, and the median seconds of a call."""
    op, arguments = getattr(dragonc.ops, name).compile("wgsl"), draw(name, sizes)
    tensors = {key: dragonc.wgsl.to_device(value) for key, value in arguments.items() if torch.is_tensor(value)}

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = op(**arguments | tensors)
        _as_tuple(results)[0].wait()
        return (time.perf_counter() - start) / calls

    pairs = zip(_as_tuple(op(**arguments | tensors)), _as_tuple(getattr(formulas, name)(**arguments)), strict=True)
    error = np.max([(torch.from_numpy(got.numpy()) - wanted).norm() / wanted.norm() for got, wanted in pairs])
    calls = max(round(_BATCH_SECONDS / seconds_per_call(3)), 1)
    return float(error), statistics.median(seconds_per_call(calls) for _ in range(_BATCHES))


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
    print(f"{'op':22}{'sizes':28}{'error':>9}{'ms':>9}{'target':>8}")
    all_right = True
    for name in options.rows:
        sizes, target = ROWS[name]
        error, seconds = measure(name, sizes)
        shown = " ".join(f"{dimension}{size}" for dimension, size in sizes.items())
        timing = f"{seconds * 1e3:.3f}" if error <= _TOLERANCE else "WRONG"
        print(f"{name:22}{shown:28}{error:9.1e}{timing:>9}{target:8.2f}", flush=True)
        all_right &= error <= _TOLERANCE
    raise SystemExit(not all_right)


if __name__ == "__main__":
    main()
