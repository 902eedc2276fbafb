"""Checks an op, values and gradients, against the same mathematics written in float64 PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import dragonc
from dragonc.frontend import parse_definitions, standard_definitions
from dragonc.ir.types import DType

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples"

# Triton's interpreter gets bf16 wrong, so without a GPU the 16-bit paths are checked in f16.
HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16
HALF_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass
class Case:
    """`formula` takes `arguments` by name, widened to float64 and int64. Without `source`, `op` is a standard op."""

    op: str
    arguments: dict
    formula: Callable
    wrt: tuple[str, ...] = ()
    source: str | None = field(default=None, repr=False)
    tolerance: float = 2e-4
    label: str = ""

    def load(self):
        return dragonc.parse(self.source)[self.op] if self.source else getattr(dragonc.ops, self.op)

    @property
    def signature(self):
        return (parse_definitions(self.source) if self.source else standard_definitions())[self.op].signature


def program(name, signature, *statements, **case):
    return Case(name, source="\n".join([f"op {name}{signature} {{", *statements, "}"]), **case)


def each(cases):
    """Runs the decorated test once for each case."""
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: f"{case.op}-{case.label}".rstrip("-"))


class Draw:
    """Repeatable f32 arrays."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape, scale=1.0):
        return self.rng.normal(0, scale, shape).astype(np.float32)

    def uniform(self, *shape, low=0.0, high=1.0):
        return self.rng.uniform(low, high, shape).astype(np.float32)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def widened(value):
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(np.float64 if value.dtype.kind == "f" else np.int64))
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64, copy=True)


def assert_matches(name, actual, expected, tolerance):
    """Each element lies within `tolerance` of its own size plus the tensor's typical size. NaN never matches."""
    actual, expected = widened(actual), expected.detach()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if not expected.is_floating_point() or expected.numel() == 0:
        assert torch.equal(actual, expected), name
        return
    floor = tolerance * (expected.square().mean().sqrt().item() + 0.01)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=floor, msg=lambda text: f"{name}: {text}")


def assert_near_in_norm(name, actual, expected, tolerance):
    actual, expected = widened(actual), expected.detach()
    assert actual.shape == expected.shape, name
    error, size = (actual - expected).double().norm().item(), expected.double().norm().item()
    assert error <= tolerance * size + 1e-6, f"{name}: an error of {error:.3g} in a norm of {size:.3g}"


def _expected(case, arguments):
    """The formula's results, cotangents that every floating type holds exactly, and the gradients they give."""
    wide = {name: widened(value) for name, value in arguments.items()}
    leaves = [wide[name].requires_grad_() for name in case.wrt]
    results = as_tuple(case.formula(**wide))
    if not leaves:
        return results, (), ()
    draw = Draw(1)
    cotangents = [torch.from_numpy(np.asarray(draw.normal(*result.shape))).bfloat16().double() for result in results]
    return results, cotangents, torch.autograd.grad(results, leaves, cotangents)


def check(case, target, **options):
    """In f32, on NumPy arrays, with the gradients from `vjp`."""
    op, names = case.load().compile(target, **options), [result.name for result in case.signature.results]
    before = {name: value.copy() for name, value in case.arguments.items() if isinstance(value, np.ndarray)}
    results, cotangents, gradients = _expected(case, case.arguments)
    for name, actual, expected in zip(names, as_tuple(op(**case.arguments)), results, strict=True):
        assert_matches(name, actual, expected, case.tolerance)
    if case.wrt:
        seeds = {f"d_{name}": seed.float().numpy() for name, seed in zip(names, cotangents, strict=True)}
        found = as_tuple(op.vjp(wrt=list(case.wrt))(**case.arguments, **seeds))
        for name, actual, expected in zip(case.wrt, found, gradients, strict=True):
            assert_matches(f"gradient of {name}", actual, expected, case.tolerance)
    for name, value in before.items():
        np.testing.assert_array_equal(case.arguments[name], value, err_msg=f"{name} was written")


def check_in_half_precision(case):
    """On Triton, in a 16-bit working precision, with the gradients from torch's autograd."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    working = {parameter.name for parameter in case.signature.parameters if parameter.dtype is DType.FLOAT}
    arguments = dict(case.arguments)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            tensor = torch.from_numpy(value.view(np.int32) if value.dtype == np.uint32 else value)
            arguments[name] = tensor.to(device, HALF if name in working else None).requires_grad_(name in case.wrt)
    results, cotangents, gradients = _expected(case, arguments)
    found = as_tuple(case.load().compile("triton")(**arguments))
    for declared, actual, expected in zip(case.signature.results, found, results, strict=True):
        assert (actual.dtype == HALF) == (declared.dtype is DType.FLOAT), declared.name
        assert_near_in_norm(declared.name, actual, expected, HALF_TOLERANCE[HALF])
    seeds = [seed.to(actual) for seed, actual in zip(cotangents, found, strict=True)]
    found = torch.autograd.grad(found, [arguments[name] for name in case.wrt], seeds)
    for name, actual, expected in zip(case.wrt, found, gradients, strict=True):
        assert_near_in_norm(f"gradient of {name}", actual, expected, HALF_TOLERANCE[HALF])
