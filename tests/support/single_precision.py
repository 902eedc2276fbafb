"""The yardstick for accuracy: how far a program that is run as written in f32 lies from its float64 result."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from dragonc.interpreter import primitives, reductions
from dragonc.interpreter.expressions import Frame
from dragonc.ir.nodes import Apply, Compute, Read
from dragonc.ir.primitives import FLOAT_FUNCTIONS
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind

# A compiled result may be this many times as far off, or else off by this share of its largest element.
MULTIPLE, FLOOR = 16, 1e-5
_TINY = np.finfo(np.float32).tiny


class _ShuffledSum:
    def __init__(self, rng):
        self.rng = rng

    def __call__(self, a, b):
        return a + b

    def reduce(self, body, axis, dtype):
        terms = body.reshape(*body.shape[: body.ndim - len(axis)], -1)
        return np.cumsum(self.rng.permutation(terms, axis=-1), axis=-1, dtype=dtype)[..., -1]


def _is_named_product(expr):
    body = expr.tensor.body if isinstance(expr, Read) and isinstance(expr.tensor, Compute) else None
    return isinstance(body, Apply) and body.op in ("mul", "div")


def _fusible(node):
    """The compiler keeps the differences between a tensor's own entries exact."""
    is_sum = isinstance(node, Apply) and node.op in ("add", "sub") and node.kind is Kind.FLOAT
    is_pairwise = is_sum and len({part.tensor for part in subexpressions(node) if isinstance(part, Read)}) == 1
    return [is_sum and not is_pairwise and _is_named_product(operand) for operand in node.operands]


@contextmanager
def in_f32(seed):
    """Makes the interpreter round to f32: up or down at random, so that no run is accurate by luck.

    An exact operation stays exact. A function's argument is off by one rounding, and so is a named product that a GPU
    may fuse with the addition that reads it. Odd seeds flush subnormals.
    """
    rng, evaluate = np.random.default_rng(seed), Frame.node

    def jittered(x):
        return x * (1 + rng.uniform(-1, 1, np.shape(x)) * 2.0**-24)

    def flushed(x):
        return np.where(np.abs(x) < _TINY, np.zeros_like(x), x) if seed % 2 else x

    def with_fused_products(frame, node, grid, operands):
        operands = [jittered(x) if fuses else x for x, fuses in zip(operands, _fusible(node), strict=True)]
        return evaluate(frame, node, grid, operands)

    def rounding(name, rule):
        def rounded(*operands):
            wide = [flushed(x).astype(np.float64) if x.dtype.kind == "f" else x for x in operands]
            exact = np.asarray(rule(*(map(jittered, wide) if name in (*FLOAT_FUNCTIONS, "pow") else wide)))
            if exact.dtype.kind != "f":
                return exact
            narrow = np.where(exact.astype(np.float32) == exact, exact, jittered(exact)).astype(np.float32)
            return flushed(narrow)

        return rounded

    with (
        patch.dict(primitives.RULES, {name: rounding(name, rule) for name, rule in primitives.RULES.items()}),
        patch.dict(primitives.ELEMENT, {Kind.FLOAT: np.float32}),
        patch.dict(reductions._COMBINE, sum=_ShuffledSum(rng)),
        patch.object(Frame, "node", with_fused_products),
        patch.object(reductions, "FEW_POINTS", math.inf),
    ):
        yield


def largest_error(found, expected):
    """It is infinite if either holds a NaN or an infinity."""
    with np.errstate(invalid="ignore"):
        error = np.abs(np.asarray(found, np.float64) - np.asarray(expected, np.float64)).max(initial=0)
    return error if np.isfinite(error) else math.inf


def allowed_errors(run, expected, runs=4):
    """`run` gives the results by name, from the interpreter. An infinite allowance means that f32 cannot do it."""
    errors = dict.fromkeys(expected, 0.0)
    for seed in range(runs):
        with in_f32(seed):
            found = run()
        errors = {name: max(errors[name], largest_error(found[name], expected[name])) for name in expected}
    scales = {name: largest_error(value, 0) for name, value in expected.items()}
    return {name: max(MULTIPLE * errors[name], FLOOR * scales[name], 16 * _TINY) for name in expected}
