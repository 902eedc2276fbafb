"""Fits the constants of the Triton cost model to kernels timed on an H100: python -m examples.calibration"""

import argparse
from pathlib import Path

from examples.calibration.fit import fit
from examples.calibration.measure import measure, prepare


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.calibration")
    parser.add_argument("step", choices=["prepare", "measure", "fit"], help="run them in this order")
    parser.add_argument("files", type=Path, nargs="+", help="where the samples are kept; only `fit` takes several")
    parser.add_argument("--seconds", type=float, default=300, help="leave out what is not measured by then")
    options = parser.parse_args()
    if options.step == "prepare":
        prepare(options.files[0])
    elif options.step == "measure":
        measure(options.files[0], options.seconds)
    else:
        fit(options.files)


if __name__ == "__main__":
    main()
