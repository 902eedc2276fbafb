"""`dragonc verify`."""

from collections.abc import Mapping

import numpy as np

from dragonc.cli.execute import call
from dragonc.cli.samples import sample_arguments, with_sample_sizes
from dragonc.cli.selection import Job
from dragonc.errors import DragonError
from dragonc.source import size_names

# The greatest relative error in norm, by the narrowest floating type in the call.
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
# Tried in turn, since a logarithm needs positive arguments and a recurrence may need small ones.
_RANGES = ((-1.0, 1.0), (0.05, 1.0), (-0.25, 0.25), (0.01, 0.25))
_LARGE = 1e6

Tensors = Mapping[str, np.ndarray]


def verify_jobs(jobs: list[Job], target: str, seed: int) -> None:
    rng, failed = np.random.default_rng(seed), []
    for job in map(with_sample_sizes, jobs):
        dims = job.choices.dims
        sizes = ",".join(f"{name}={dims[name]}" for name in size_names(job.source.signature) if name in dims)
        print(f"{job.name} on {target}, {job.choices.precision}{f', {sizes}' if sizes else ''}", flush=True)
        if not all([_verify(part, target, rng) for part in job.parts]):
            failed.append(job.name)
    if failed:
        raise DragonError(f"{target} and the interpreter disagree on {', '.join(failed)}")


def _verify(job: Job, target: str, rng: np.random.Generator) -> bool:
    arguments, expected = _tame_sample(job, rng)
    actual = call(job, target, arguments)
    types = [str(array.dtype) for array in (*arguments.values(), *expected.values())]
    tolerance = max(_TOLERANCES.get(name, 0) for name in ("float32", *types))
    agree = True
    for name, reference in expected.items():
        holds, finding = compare(actual[name], reference, tolerance)
        print(f"  {name:24} {'ok   ' if holds else 'WRONG'}  {finding}", flush=True)
        agree &= holds
    return agree


def _tame_sample(job: Job, rng: np.random.Generator) -> tuple[Tensors, Tensors]:
    """Arguments and the interpreter's results: of moderate size if any range gives that, else with the fewest NaNs."""
    tried = []
    for low, high in _RANGES:
        arguments = sample_arguments(job, rng, low, high)
        results = call(job, "interp", arguments)
        floats = [array.astype(np.float64) for array in results.values() if _is_floating(array)]
        if all((np.abs(array) < _LARGE).all() for array in floats):
            return arguments, results
        tried.append((sum(int((~np.isfinite(array)).sum()) for array in floats), arguments, results))
    return min(tried, key=lambda attempt: attempt[0])[1:]


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[bool, str]:
    """Whether they agree, and by how much. Integers and infinities must be equal. NaN equals nothing."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False, f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not _is_floating(expected):
        differing = int((actual != expected).sum())
        return not differing, f"{differing} of {expected.size} differ" if differing else "equal"
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if unmatched := int((~finite & (got != want)).sum()):
        cause = "the op itself gives NaN on random arguments" if np.isnan(want).any() else "NaN or infinity"
        return False, f"{unmatched} of {expected.size} cannot be compared: {cause}"
    # The floor is for results that cancel to zero.
    scale = np.linalg.norm(want[finite]) + 0.01 * max(finite.sum(), 1) ** 0.5
    error = np.linalg.norm(got[finite] - want[finite]) / scale
    return bool(error <= tolerance), f"relative error {error:.1e}"


def _is_floating(array: np.ndarray) -> bool:
    return "float" in array.dtype.name
