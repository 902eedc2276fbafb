"""Checks one contender against the formula in a wider type, then times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dragonc.cli.timing import kernel_milliseconds, median_milliseconds
from dragonc.runtime.tuning.trials import timer_for
from examples.benchmarks.peers import Arguments, Contender
from examples.benchmarks.rows import OURS, TRAINING, Row

Outcome = dict[str, Tensor]


@dataclass
class Measurement:
    """`error` is the largest of `errors`, which are relative and in norm. A wrong result is a `failure`.

    `device_milliseconds` is the time with the host kept ahead, as it is in a model with other work to queue.
    """

    milliseconds: float | None = None
    peak_mib: float | None = None
    error: float | None = None
    failure: str | None = None
    first_call_seconds: float | None = None
    device_milliseconds: float | None = None
    kernels: list[tuple[str, float]] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"a result has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    return ((actual.double() - expected).norm() / expected.double().norm()).nan_to_num(torch.inf).item()


@dataclass(frozen=True)
class Trial:
    """One pass of one row on one set of arguments. Gradients flow from the first result, within the row's sample."""

    row: Row
    arguments: Arguments
    wrt: tuple[str, ...]

    @staticmethod
    def draw(row: Row, which: str, device: str) -> "Trial":
        return Trial(row, row.arguments(device), row.wrt if which == TRAINING else ())

    def _leaves(self) -> Arguments:
        return self.arguments | {name: self.arguments[name].detach().requires_grad_() for name in self.wrt}

    def _sample(self, name: str, tensor: Tensor) -> Tensor:
        if not self.row.sample:
            return tensor
        return tensor[tuple(slice(-self.row.sample.get(dim, 0), None) for dim in self.row.dimensions[name])]

    def outcome(self, contender: Contender, function: Callable[..., Any]) -> Outcome:
        """The results and gradients, in the op's own layout."""
        leaves = self._leaves()
        results = _as_tuple(contender.restore(function(**contender.arrange(**leaves)), leaves))
        names = list(self.row.dimensions)[-len(results) :]
        found = {name: self._sample(name, result) for name, result in zip(names, results, strict=True)}
        if self.wrt:
            first = found[names[0]]
            same_for_all = torch.Generator(first.device).manual_seed(0)
            cotangent = torch.randn(first.shape, generator=same_for_all, device=first.device).bfloat16()
            gradients = torch.autograd.grad(first, [leaves[name] for name in self.wrt], cotangent.to(first.dtype))
            found |= {f"d_{name}": self._sample(name, d) for name, d in zip(self.wrt, gradients, strict=True)}
            results += gradients
        if self.row.sample and not all(result.isfinite().all() for result in results):
            return {name: torch.full_like(part, torch.nan) for name, part in found.items()}
        return {name: part.detach() for name, part in found.items()}

    def reference(self) -> Outcome:
        """It also serves the forward pass on the same arguments."""
        if self.row.sample:
            tensors = {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}
            wide = {name: self._sample(name, x).double() for name, x in tensors.items() if x.is_floating_point()}
        else:
            wide = {
                name: x.float() for name, x in self.arguments.items() if getattr(x, "dtype", None) == torch.bfloat16
            }
        formula = self.row.formula
        return replace(self, arguments=self.arguments | wide).outcome(Contender("reference", formula), formula)

    def step(self, contender: Contender, function: Callable[..., Any]) -> Callable[[], object]:
        """What is timed."""
        arranged = contender.arrange(**self._leaves())
        if not self.wrt:
            return lambda: function(**arranged)
        tracked = [name for name, value in arranged.items() if getattr(value, "requires_grad", False)]
        arranged |= {name: arranged[name].detach().requires_grad_() for name in tracked}
        leaves = [arranged[name] for name in tracked]
        cotangent = torch.randn_like(_as_tuple(function(**arranged))[0])
        return lambda: torch.autograd.grad(_as_tuple(function(**arranged))[0], leaves, cotangent)

    def errors(self, contender: Contender, function: Callable[..., Any], reference: Outcome) -> dict[str, float]:
        found = self.outcome(contender, function)
        return {name: _relative_error(part, reference[name]) for name, part in found.items()}

    def error(self, contender: Contender, function: Callable[..., Any], reference: Outcome) -> float:
        return max(self.errors(contender, function, reference).values())


def peak_mib(step: Callable[[], object]) -> float:
    """The most memory that one step holds beyond what was there before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(trial: Trial, contender: Contender, reference: Outcome, kernels: bool) -> Measurement:
    found = Measurement()
    try:
        function, started = contender.build(), time.monotonic()
        found.errors = trial.errors(contender, function, reference)
        found.error = max(found.errors.values())
        found.first_call_seconds = time.monotonic() - started
        # Peers round more often than the language allows, so they get more room.
        tolerance = trial.row.tolerance * (1 if contender.name == OURS else 3)
        if found.error > tolerance:
            found.failure = f"wrong result: a relative error of {found.error:.2g}"
        step = trial.step(contender, function)
        found.milliseconds, found.peak_mib = median_milliseconds(step), peak_mib(step)
        found.device_milliseconds = 1e3 * timer_for(torch.device("cuda"))(step)
        if kernels:
            found.kernels = kernel_milliseconds(step)
    except Exception as error:  # Whatever stops a contender belongs in the report.
        found.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    return found
