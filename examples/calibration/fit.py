"""Fits the constants to the timings, and writes them into the compiler's calibration.json."""

import json
import pickle
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

from dragonc.backends.triton import H100
from dragonc.backends.triton.cost import calibration, cards
from dragonc.backends.triton.cost.resources import SharedMemory, registers
from examples.calibration.measure import Timing

_OF_SHORTAGES = (".spill", ".spill_onset", ".squeeze", ".squeeze_onset")
# Beside an error in the logarithm of a time: the weight of a constant's change, and of a wrong choice.
_CHANGE_WEIGHT, _CHOICE_WEIGHT = 0.2, 2.5
# Tilings whose prices differ by less than this share are taken as equally likely to be chosen.
_BLUR = 0.025
_FEW_SPILLS = 12

Constants = dict[str, float]
Predict = Callable[[Timing], float]


def _in_force(values: Constants) -> AbstractContextManager[object]:
    return patch.object(calibration, "CONSTANTS", calibration.Calibration.of(values))


def _refined(values: Constants, names: Sequence[str], errors: Callable[[], np.ndarray]) -> Constants:
    """Return `values` with those of `names` changed to lessen the errors. What the samples say nothing of stays."""
    start = np.array([values[name] for name in names])

    def residuals(change: np.ndarray) -> np.ndarray:
        with _in_force(values | dict(zip(names, (start * np.exp(change)).tolist(), strict=True))):
            return np.hstack([errors(), _CHANGE_WEIGHT * change])

    best = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.3, max_nfev=12).x
    return values | {name: float(f"{value:.3g}") for name, value in zip(names, start * np.exp(best), strict=True)}


def _seconds_as_planned(timing: Timing) -> float:
    price = timing.price
    options = H100.prices_with(timing.work, price.threads // H100.warp, price.uses_tma)
    staged = (option for option in options if (option.stages, option.unroll) == (price.stages, price.unroll))
    return min(staged, key=lambda option: abs(option.most_registers - price.most_registers)).seconds


def _seconds_as_compiled(timing: Timing) -> float:
    return H100.seconds_as_compiled(timing.work, timing.price, timing.registers, timing.spills, timing.shared_bytes)


def _register_error(timing: Timing) -> float:
    threads = timing.price.threads
    return float(np.log(registers(timing.work, threads, threads >= 128) / (timing.registers + timing.spills)))


def _time_errors(sample: list[Timing], predict: Predict) -> np.ndarray:
    """The errors in time, of which those of slow tilings count for less, and what the choice among them loses."""
    seconds, predicted = np.log([timing.seconds for timing in sample]), np.log([*map(predict, sample)])
    lost = seconds - seconds.min()
    expected_loss = np.average(lost, weights=np.exp((predicted.min() - predicted) / _BLUR))
    return np.append((predicted - seconds) * np.exp(-lost), _CHOICE_WEIGHT * np.sqrt(len(sample)) * expected_loss)


def _summary(samples: list[list[Timing]]) -> str:
    losses = [min(s, key=_seconds_as_planned).seconds / min(t.seconds for t in s) - 1 for s in samples]
    errors = [abs(np.log(_seconds_as_planned(t) / t.seconds)) for sample in samples for t in sample]
    return (
        f"{len(errors)} tilings of {len(samples)} kernels: the median error is {np.median(errors):.0%}, and the choice "
        f"is {fmean(losses):.1%} slower than the best on average, {max(losses):.0%} at worst"
    )


def _fit_in_stages(samples: list[list[Timing]], values: Constants, free: Collection[str]) -> Constants:
    of_registers = [name for name in free if name.startswith("registers.")]
    of_plans = [name for name in free if name not in of_registers]
    of_time = [name for name in of_plans if not name.endswith(_OF_SHORTAGES)]
    unlimited = [t for sample in samples for t in sample if t.work.products and not t.price.most_registers]
    unspilled = [kept for sample in samples if (kept := [t for t in sample if t.spills <= _FEW_SPILLS])]
    values = _refined(values, of_registers, lambda: np.array([*map(_register_error, unlimited)]))
    values = _refined(values, of_time, lambda: np.hstack([_time_errors(s, _seconds_as_compiled) for s in unspilled]))
    return _refined(values, of_plans, lambda: np.hstack([_time_errors(s, _seconds_as_planned) for s in samples]))


def fit(paths: Sequence[Path], file: Path = calibration.FILE) -> None:
    """Start from the constants in `file`, and write it again. The held ones are in force throughout, and stay."""
    fitted, held = calibration.read_tables(file)
    every: list[list[Timing]] = [sample for path in paths for sample in pickle.loads(path.read_bytes())]
    samples = [timed for sample in every if (timed := [t for t in sample if t.seconds])]
    for timing in (timing for sample in samples for timing in sample if not timing.price.uses_tma):
        timing.work = cards.by_pointers(timing.work)
    # What has run must get a price, whatever the model now expects of its resources.
    needed = SharedMemory.bytes_for
    with (
        patch.object(cards, "_WORST_SHORTAGE", np.inf),
        patch.object(SharedMemory, "bytes_for", lambda *call: min(needed(*call), H100.shared_bytes)),
    ):
        with _in_force(fitted | held):
            print("before:", _summary(samples), flush=True)
        values = _fit_in_stages(samples, fitted | held, fitted)
        with _in_force(values):
            print("after:", _summary(samples))
    tables = {"fitted": {name: values[name] for name in fitted}, "held": held}
    file.write_text(json.dumps(tables, indent=2, sort_keys=True) + "\n")
    print(f"{file}: {len(fitted)} constants were fitted, and {len(held)} held")
