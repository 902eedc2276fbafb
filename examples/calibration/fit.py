"""Fits the constants to the timings, and writes them into the compiler's calibration.py."""

import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

from dragonc.backends.triton import H100
from dragonc.backends.triton.cost import calibration, cards
from dragonc.backends.triton.cost.resources import SharedMemory, registers
from examples.calibration.measure import Timing

_OF_REGISTERS = ("BASE_REGISTERS", "REGISTERS")
_OF_SHORTAGES = ("SPILL", "SPILL_ONSET", "SQUEEZE", "SQUEEZE_ONSET")
# The samples say little about these, or only through steps that have no slope.
_KEPT = ("REGISTER_DOUBT", "SMALL_PRODUCT", "RANK", "SPILLED_WORD")
# Beside an error in the logarithm of a time: the weight of a constant's change, and of a wrong choice.
_CHANGE_WEIGHT, _CHOICE_WEIGHT = 0.2, 2.5
# Tilings whose prices differ by less than this share are taken as equally likely to be chosen.
_BLUR = 0.025
_FEW_SPILLS = 12

Predict = Callable[[Timing], float]


def _assign(names: Iterable[str], values: Iterable[float]) -> None:
    rest = map(float, values)
    for name in names:
        old = getattr(calibration, name)
        setattr(calibration, name, tuple(next(rest) for _ in old) if isinstance(old, tuple) else next(rest))


def _fit(names: Sequence[str], errors: Callable[[], np.ndarray]) -> None:
    start = np.hstack([getattr(calibration, name) for name in names])

    def residuals(change: np.ndarray) -> np.ndarray:
        _assign(names, start * np.exp(change))
        return np.hstack([errors(), _CHANGE_WEIGHT * change])

    best = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.3, max_nfev=12).x
    _assign(names, (float(f"{value:.3g}") for value in start * np.exp(best)))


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


def _fit_in_stages(samples: list[list[Timing]]) -> None:
    unlimited = [t for sample in samples for t in sample if t.work.products and not t.price.most_registers]
    _fit(_OF_REGISTERS, lambda: np.array([*map(_register_error, unlimited)]))
    others = _KEPT + _OF_REGISTERS + _OF_SHORTAGES
    of_time = [name for name in vars(calibration) if name.isupper() and name not in others]
    unspilled = [kept for sample in samples if (kept := [t for t in sample if t.spills <= _FEW_SPILLS])]
    _fit(of_time, lambda: np.hstack([_time_errors(sample, _seconds_as_compiled) for sample in unspilled]))
    _fit([*of_time, *_OF_SHORTAGES], lambda: np.hstack([_time_errors(s, _seconds_as_planned) for s in samples]))


def fit(paths: Sequence[Path]) -> None:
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
        print("before:", _summary(samples), flush=True)
        _fit_in_stages(samples)
        print("after:", _summary(samples))
    source = Path(calibration.__file__)
    assignment = re.compile(r"^([A-Z_]+) = .*", re.MULTILINE)
    source.write_text(assignment.sub(lambda line: f"{line[1]} = {getattr(calibration, line[1])}", source.read_text()))
