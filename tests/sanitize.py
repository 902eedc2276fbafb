"""Runs ops and their gradients once at ragged sizes, for a memory checker to watch.

compute-sanitizer --error-exitcode 1 python -m tests.sanitize [--boxes | --roles] [OP ...]

Besides the standard ops there are some whose addresses come from data, which here is as wrong as it can be.
"""

import argparse
import os

import torch

import dragonc
from dragonc.backends.triton.cost import cards
from dragonc.frontend import standard_definitions
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.formulas import HALF
from tests.support.gluon import warps_specialised
from tests.support.plans import definition_of
from tests.support.specialised_ops import OPS

# No size but the experts' I, which whole groups must fill, is a multiple of a tile or of a word.
SIZES = {"B": 2, "H": 3, "T": 203, "E": 75, "N": 141, "D": 53, "M": 3, "K": 2, "X": 5, "O": 77, "I": 192, "group": 64}
# Rows of these are aligned, so the copy engine can move their tiles, though each still ends in a partial one.
ALIGNED_SIZES = SIZES | {"B": 6, "H": 4, "E": 176, "N": 208, "D": 80}
# The largest error in norm.
TOLERANCE = 3e-2

EXTREMES = [-(2**31), 2**31 - 1]
BAD_DATA = {
    "offsets": [[150, 20, -5, 190, 100], [-7, 64, 64, 1000, 3], [*EXTREMES, 0, 7, 9], [300, 400, 500, 600, 700]],
    "doc": [[EXTREMES[t // 50 % 2] for t in range(403)], [t * 7919 % 5 - 2 for t in range(403)]],
    "chosen": [[[*EXTREMES, -1, 5, 0, 4, 4][m % 7] for m in range(403)]],
}
BY_SEGMENTS = """op main(x: float[T, E], offsets: i32[N + 1]) -> (y: float[T, E], s: float[N, E]) {{
    s[n, e] = 0.0
    scan t < T by n in offsets reverse {{
        s[n, e] = {}
        y[t, e] = s[n, e]
    }}
}}"""
PACKED_SIZES = {"T": 203, "E": 75, "H": 2, "K": 64, "V": 48, "N": 4}
# Each op with its sizes and its options.
ON_DATA = {
    "packed_delta": ("benchmarks/batches:packed_delta", PACKED_SIZES, {"scans": "chunked"}),
    "packed_average": (BY_SEGMENTS.format("sigmoid(x[t, e]) * s[n, e] + x[t, e]"), PACKED_SIZES, {}),
    "packed_steps": (BY_SEGMENTS.format("tanh(s[n, e] + x[t, e])"), PACKED_SIZES, {}),
    "documents": ("benchmarks/batches:documents", {"H": 3, "T": 403, "N": 64}, {}),
    "experts": ("benchmarks/batches:experts", {"M": 403, "I": 1000, "O": 500, "X": 5}, {}),
}


def error_with_roles(name, device):
    source, sizes = OPS[name]
    definition = definition_of(source)
    with warps_specialised(0):
        return error_of(dragonc.Op(definition), random_arguments(definition.signature, sizes, HALF), device)


def worst_error(name, device, sizes=SIZES):
    if name not in ON_DATA:
        arguments = random_arguments(standard_definitions()[name].signature, sizes, HALF)
        return error_of(getattr(dragonc.ops, name), arguments, device)
    source, sizes, options = ON_DATA[name]
    definition = definition_of(source)
    op, arguments = dragonc.Op(definition), random_arguments(definition.signature, sizes, HALF)
    if "beta" in arguments:  # Otherwise the delta rule diverges.
        arguments |= {"k": arguments["k"] / 8, "g": -arguments["g"].abs(), "beta": arguments["beta"].sigmoid()}
    (bad,) = BAD_DATA.keys() & arguments.keys()
    given = (arguments | {bad: torch.tensor(values, dtype=torch.int32)} for values in BAD_DATA[bad])
    return max(error_of(op, each, device, **options) for each in given)


def error_of(op, arguments, device, **options):
    arguments = {name: x.to(device) for name, x in arguments.items()}
    if "slopes" in arguments:  # Where they swamp the scores, their gradient is a sum that nearly cancels.
        arguments["slopes"] /= 256
    runs = op.compile("triton", **options), op.compile("interp")
    found, expected = (results_and_gradients(run, arguments) for run in runs)
    pairs = [(a.detach().cpu().double(), b.detach().cpu().double()) for a, b in zip(found, expected, strict=True)]
    return torch.stack([(a - b).norm() / (b.norm() + 1e-9) for a, b in pairs]).max().nan_to_num(torch.inf).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: every standard op, {', '.join(ON_DATA)}")
    parser.add_argument("--boxes", action="store_true", help="use tensor descriptors, as only large kernels would")
    parser.add_argument("--roles", action="store_true", help=f"specialise warps, in these ops: {', '.join(OPS)}")
    options = parser.parse_args()
    names = options.ops or (OPS if options.roles else [*standard_definitions(), *ON_DATA])
    device, sizes = "cuda" if torch.cuda.is_available() else "cpu", ALIGNED_SIZES if options.boxes else SIZES
    if options.boxes:
        cards._DESCRIPTOR_SECONDS = 0
    # Each tensor gets an allocation of its own, so that a stray access cannot land in a neighbour.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    errors = []
    for name in names:
        errors.append(error_with_roles(name, device) if options.roles else worst_error(name, device, sizes))
        print(f"{name}: error {errors[-1]:.1e}", flush=True)
    raise SystemExit(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
