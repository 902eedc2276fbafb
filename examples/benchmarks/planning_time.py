"""The processor seconds that planning takes, with no cache.    python examples/benchmarks/planning_time.py [ROW...]

Each figure covers an op and its gradient, from the checked source to the plans, and comes from a new process. Beside it
is the time that the cost model gives those plans. It needs no GPU.
"""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from dragonc.backends.triton import H100, with_gluon
from dragonc.backends.wgsl import WEBGPU
from dragonc.driver import pipeline
from dragonc.driver.source import Source, floating
from dragonc.driver.variant import Variant
from dragonc.frontend import load_definitions
from dragonc.ir.program import Program
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Target
from dragonc.schedule import schedule

_EXAMPLES = Path(__file__).parents[1]
_HEADS = {"B": 4, "H": 16, "T": 4096, "N": 128, "D": 128}
# By op: its file and its sizes.
ROWS = {
    "causal_conv": ("causal_conv.dragon", {"B": 8, "T": 4096, "E": 2048, "K": 4}),
    "delta_rule": ("delta_rule.dragon", _HEADS),
    "gated_linear_attention": ("gated_linear_attention.dragon", _HEADS),
    "gru": ("gru.dragon", {"B": 64, "T": 512, "E": 256, "N": 256}),
    "layer_norm": ("layer_norm.dragon", {"T": 16384, "E": 4096}),
    "selective_scan": ("selective_scan.dragon", {"B": 8, "T": 2048, "E": 2048, "N": 16}),
    "causal_attention": ("softmax_attention.dragon", _HEADS),
    "windowed_attention": ("softmax_attention.dragon", _HEADS),
    "layer": ("bdh/bdh.dragon", {"B": 32, "H": 4, "T": 512, "E": 256, "N": 8192}),
}

Programs = Callable[[Source, Variant, Target], Iterator[Program]]


def _wrt(source: Source) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in floating(source.signature.parameters))


def with_vjp(source: Source, variant: Variant, target: Target) -> Iterator[Program]:
    """What `explain --grad` plans."""
    yield pipeline.optimised(source, variant)
    yield pipeline.optimised(source.vjp(_wrt(source)), variant)


def for_training(source: Source, variant: Variant, target: Target) -> Iterator[Program]:
    """What autograd plans."""
    training = pipeline.Training(source, variant, _wrt(source), True, target)
    yield training.forward
    yield training.backward(tuple(result.name for result in floating(source.signature.results)))


# By heading: what is planned, for which target, and whether the sizes are fixed.
COLUMNS: dict[str, tuple[Programs, Target, bool]] = {
    "vjp": (with_vjp, with_gluon(H100), True),
    "training": (for_training, with_gluon(H100), True),
    "open sizes": (with_vjp, with_gluon(H100), False),
    "WGSL": (with_vjp, WEBGPU, True),
}


def measure(name: str, column: str) -> tuple[float, float]:
    """Return the seconds that planning takes, and those that the plans are estimated to take."""
    (file, sizes), (programs, target, fixed) = ROWS[name], COLUMNS[column]
    source = Source.of(load_definitions(_EXAMPLES / file)[name])
    variant = Variant(DType.F32 if target is WEBGPU else DType.BF16, sizes if fixed else {})
    start = time.process_time()
    plans = [schedule(p, name, target, variant.facts, variant.layouts) for p in programs(source, variant, target)]
    return time.process_time() - start, sum(launch.report.seconds for plan in plans for launch in plan.launches)


def main() -> None:
    print("| Op |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for name in sys.argv[1:] or ROWS:
        cells = []
        for column in COLUMNS:
            with ProcessPoolExecutor(1) as process:
                planning, running = process.submit(measure, name, column).result()
            cells.append(f"{planning:.2f} s ({running * 1e6:.1f} µs)")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
