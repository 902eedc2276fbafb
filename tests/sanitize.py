"""Runs standard ops and their gradients once at ragged sizes, for a memory checker to watch.

compute-sanitizer --error-exitcode 1 python -m tests.sanitize [--boxes] [OP ...]
"""

import argparse
import os

import torch

import dragonc
from dragonc.backends.triton.cost import cards
from dragonc.frontend import standard_definitions
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.formulas import HALF

# No size but the experts' I, which whole groups must fill, is a multiple of a tile or of a word.
SIZES = {"B": 2, "H": 3, "T": 203, "E": 75, "N": 141, "D": 53, "M": 3, "K": 2, "X": 5, "O": 77, "I": 192, "group": 64}
# Rows of these are aligned, so the copy engine can move their tiles, though each still ends in a partial one.
ALIGNED_SIZES = SIZES | {"B": 6, "H": 4, "E": 176, "N": 208, "D": 80}
# The largest error in norm.
TOLERANCE = 3e-2


def worst_error(name, device, sizes=SIZES):
    signature, op = standard_definitions()[name].signature, getattr(dragonc.ops, name)
    arguments = {name: x.to(device) for name, x in random_arguments(signature, sizes, HALF).items()}
    if "slopes" in arguments:  # Where they swamp the scores, their gradient is a sum that nearly cancels.
        arguments["slopes"] /= 256
    found, expected = (results_and_gradients(op.compile(target), arguments) for target in ("triton", "interp"))
    pairs = [(a.detach().cpu().double(), b.detach().cpu().double()) for a, b in zip(found, expected, strict=True)]
    return torch.stack([(a - b).norm() / (b.norm() + 1e-9) for a, b in pairs]).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every standard op")
    parser.add_argument("--boxes", action="store_true", help="use tensor descriptors, as only large kernels would")
    options = parser.parse_args()
    names, sizes = options.ops or list(standard_definitions()), ALIGNED_SIZES if options.boxes else SIZES
    if options.boxes:
        cards._DESCRIPTOR_SECONDS = 0
    # Each tensor gets an allocation of its own, so that a stray access cannot land in a neighbour.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    errors = []
    for name in names:
        errors.append(worst_error(name, "cuda" if torch.cuda.is_available() else "cpu", sizes))
        print(f"{name}: error {errors[-1]:.1e}", flush=True)
    raise SystemExit(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
