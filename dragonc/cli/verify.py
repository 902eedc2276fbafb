"""`dragonc verify`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dragonc.cli.execute import as_argument, call
from dragonc.cli.real_sizes import rewritings
from dragonc.cli.samples import sample_arguments, with_sample_sizes
from dragonc.cli.selection import Job
from dragonc.cli.size_search import fitting_sizes
from dragonc.cli.tensor_files import read_tensors
from dragonc.driver.source import size_names
from dragonc.errors import ArgumentError, DragonError

# The greatest relative error in norm, by the narrowest floating type in the call.
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
# Tried in turn, since a logarithm needs positive arguments and a recurrence may need small ones.
_RANGES = ((-1.0, 1.0), (0.05, 1.0), (-0.25, 0.25), (0.01, 0.25))
_LARGE = 1e6
# On random arguments, a result that cancels to zero is measured against elements of this size.
_FLOOR = 0.01
# A rewrite may have this many times the error of the formula as written.
_WORST_GROWTH = 8

Tensors = Mapping[str, np.ndarray]


class Finding(NamedTuple):
    """`error` is relative, and infinite where the results cannot be compared."""

    holds: bool
    text: str
    error: float = inf


def verify_jobs(jobs: list[Job], target: str, seed: int) -> None:
    rng, failed = np.random.default_rng(seed), []
    for job in jobs:
        small = with_sample_sizes(job)
        dims = small.choices.dims
        sizes = ",".join(f"{name}={dims[name]}" for name in size_names(job.source.signature) if name in dims)
        print(f"{job.name} on {target}, {job.choices.precision}{f', {sizes}' if sizes else ''}", flush=True)
        if not all([_verify(*parts, target, rng) for parts in zip(job.parts, small.parts, strict=True)]):
            failed.append(job.name)
    if failed:
        raise DragonError(f"{target} and the interpreter disagree on {', '.join(failed)}")


def verify_on_file(job: Job, target: str, seed: int, inputs: Path, converts: bool) -> None:
    tensors, rng = read_tensors(inputs), np.random.default_rng(seed)
    parameters = job.parts[-1].source.signature.parameters
    given = {p.name: as_argument(job, p, tensors[p.name], converts) for p in parameters if p.name in tensors}
    print(f"{job.name} on {target}, with {inputs}", flush=True)
    verdicts: list[str] = []
    for part in job.parts:
        arguments = {p.name: given[p.name] for p in part.source.signature.parameters if p.name in given}
        try:
            expected = call(part, "interp", arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{inputs}: {error}") from None
        verdicts += _verify_given(part, target, arguments, expected)
        if part.gradient:
            for result, cotangent in part.gradient.source.derivatives[-1].cotangents:
                like = expected[result]
                given.setdefault(cotangent.name, rng.uniform(-1, 1, like.shape).astype(like.dtype))
    if "WRONG" in verdicts:
        raise DragonError(f"{target} and the interpreter disagree on {job.name}")
    if "rough" in verdicts:
        # A fault of the back end would show with and without rewrites too, but also on tame arguments.
        print("The formula itself loses accuracy on these arguments, unless it also fails on random ones:")
        verify_jobs([job], target, seed)


def _verify(job: Job, small: Job, target: str, rng: np.random.Generator) -> bool:
    """Each result is reported for the way of compiling it that did worst."""
    arguments, expected = _tame_sample(small, rng)
    tolerance = _tolerance([*arguments.values(), *expected.values()])
    actual = call(small, target, arguments)
    worst = {name: compare(actual[name], expected[name], tolerance) for name in expected}
    signature = job.variant().signature(job.source.signature)
    sizes = {name: small.choices.dims[name] for name in job.open_dims}
    for label, options, typical, lengths in rewritings(job) if target != "interp" else ():
        longer = job.with_dims(fitting_sizes(signature, {**sizes, **lengths}))
        sample = (arguments, expected) if longer.choices == small.choices else _tame_sample(longer, rng)
        actual = call(job.with_options(options), target, sample[0], typical)
        for name, reference in sample[1].items():
            finding = compare(actual[name], reference, tolerance)
            if finding.error > worst[name].error:
                worst[name] = finding._replace(text=f"{finding.text}, {label}")
    for name, finding in worst.items():
        _show(name, "ok" if finding.holds else "WRONG", finding.text)
    return all(finding.holds for finding in worst.values())


def _verify_given(job: Job, target: str, arguments: Mapping[str, Any], expected: Tensors) -> list[str]:
    """A result is rough if it misses the tolerance, but does little worse than the formula as written."""
    tolerance = _tolerance([*arguments.values(), *expected.values()])

    def findings(compiled: Job) -> dict[str, Finding]:
        actual = call(compiled, target, arguments)
        return {name: compare(actual[name], expected[name], tolerance, given=True) for name in expected}

    rewritten = as_written = findings(job)
    if job.choices.options.rewrite and not all(finding.holds for finding in rewritten.values()):
        as_written = findings(job.with_options(replace(job.choices.options, scans="auto", rewrite=False)))
    verdicts = []
    for name, (holds, text, error) in rewritten.items():
        plain = as_written[name]
        verdicts.append("ok" if holds else "rough" if error <= _WORST_GROWTH * plain.error else "WRONG")
        _show(name, verdicts[-1], text if holds else f"{text}; with --no-rewrite, {plain.text}")
    return verdicts


def _show(name: str, verdict: str, text: str) -> None:
    print(f"  {name:24} {verdict:5}  {text}", flush=True)


def _tolerance(values: Iterable[Any]) -> float:
    types = [value.dtype.name for value in values if isinstance(value, np.ndarray)]
    return max(_TOLERANCES.get(name, 0) for name in ("float32", *types))


def _tame_sample(job: Job, rng: np.random.Generator) -> tuple[Tensors, Tensors]:
    """Return arguments with the interpreter's results: moderate if any range gives that, else with fewest NaNs."""
    tried = []
    for low, high in _RANGES:
        arguments = sample_arguments(job, rng, low, high)
        results = call(job, "interp", arguments)
        floats = [array.astype(np.float64) for array in results.values() if _is_floating(array)]
        if all((np.abs(array) < _LARGE).all() for array in floats):
            return arguments, results
        tried.append((sum(int((~np.isfinite(array)).sum()) for array in floats), arguments, results))
    return min(tried, key=lambda attempt: attempt[0])[1:]


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float, given: bool = False) -> Finding:
    """Integers and infinities must be equal.

    Arguments that the user has `given` may be tiny or hold NaN on purpose. Otherwise NaN equals nothing.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Finding(False, f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}")
    if not _is_floating(expected):
        differing = int((actual != expected).sum())
        return Finding(not differing, f"{differing} of {expected.size} differ" if differing else "equal", differing)
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    same = (got == want) | (given & np.isnan(got) & np.isnan(want))
    if unmatched := int((~finite & ~same).sum()):
        by_itself = not given and np.isnan(want).any()
        cause = "the op itself gives NaN on random arguments" if by_itself else "NaN or infinity"
        return Finding(False, f"{unmatched} of {expected.size} cannot be compared: {cause}")
    scale = (
        np.linalg.norm(want[finite]) + (np.finfo(np.float32).tiny if given else _FLOOR) * max(finite.sum(), 1) ** 0.5
    )
    error = float(np.linalg.norm(got[finite] - want[finite]) / scale)
    nans = int(np.isnan(want).sum())
    return Finding(error <= tolerance, f"relative error {error:.1e}" + f", and {nans} NaN in both" * bool(nans), error)


def _is_floating(array: np.ndarray) -> bool:
    return "float" in array.dtype.name
