"""Masks must hold on a driver that assumes infinities away, so these shaders spoil each one that arithmetic meets."""

import re

import numpy as np
import pytest
import torch

import dragonc
from dragonc.backends.wgsl.emit import library
from dragonc.backends.wgsl.emit.spelling import Speller
from dragonc.backends.wgsl.lower import kernel as lower
from dragonc.backends.wgsl.lower.thread_ir import LibraryCall
from dragonc.interpreter.primitives import RULES
from dragonc.ir.primitives import COMPARISONS
from dragonc.ir.types import Kind
from tests.backends.wgsl.test_primitives import EDGES, computed, pairs
from tests.support.arguments import results_and_gradients
from tests.support.small_tiles import assert_all_same

SPOIL = "fn spoiled(x: f32) -> f32 { return select(not_a_number(), x, is_finite(x)); }"
# The library's own functions, in which it is each piece of float arithmetic that gets spoiled operands.
ON_BITS = ("where", "exp", "maximum", "minimum", "clamp", "is_nan", "bitcast", "f32")


@pytest.fixture
def fast_math(monkeypatch):
    known, operation = library.functions(), Speller.operation
    monkeypatch.setitem(known, "spoiled", library.LibraryFunction("spoiled", [["x", "f32"]], "f32", SPOIL))
    for name, function in known.items():
        if name.endswith("_extended") or name.removesuffix("_f32") in ON_BITS:
            source = re.sub(r"\b([ab]) ([-+*/<>]|[<>=!]=) ([ab])\b", r"spoiled(\1) \2 spoiled(\3)", function.source)
            source = re.sub(r"\b(exp|max|min)\((\w)\b", r"\1(spoiled(\2)", source)
            monkeypatch.setitem(known, name, function._replace(source=source))

    def spoiling(self, op, result, operands, args):
        if op not in ON_BITS and not op.endswith("_extended"):
            args = [
                self.library("spoiled", [arg], arg.width) if pack[0].kind is Kind.FLOAT else arg
                for pack, arg in zip(operands, args, strict=True)
            ]
        return operation(self, op, result, operands, args)

    monkeypatch.setattr(Speller, "operation", spoiling)


def test_extended_operations_give_ieee_results(fast_math):
    ops, columns = ["add", "sub", "mul", "div", *COMPARISONS], pairs(EDGES, EDGES)
    kinds = {op: Kind.BOOL if op in COMPARISONS else Kind.FLOAT for op in ops}
    results = computed(lambda a, b: [LibraryCall(f"{op}_extended", (a, b), kinds[op]) for op in ops], *columns)
    for op, result in zip(ops, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(result, RULES[op](*columns), 3e-7, 2e-38, err_msg=op)


def compare(source, gradients=True, **arguments):
    op = dragonc.parse(source)["f"]
    runs = (op.compile(target) for target in ("wgsl", "interp"))
    assert_all_same(*(results_and_gradients(run, arguments, gradients) for run in runs))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def attention(score):
    return f"""op f(q: float[T, N], k: float[S, N], bias: float[S]) -> (y: float[T, N]) {{
        raw[t, s] = sum[n](q[t, n] * k[s, n])
        score[t, s] = {score}
        top[t] = max[s](score[t, s])
        weight[t, s] = exp(score[t, s] - top[t])
        y[t, n] = sum[s](weight[t, s] * k[s, n]) / sum[s](weight[t, s])
    }}"""


SCORES = {
    "selected": "where(s <= t, raw[t, s], -inf)",
    "added, with whole tiles masked before the first score": "raw[t, s] + where(s % 200 > 150 + t, 0.0, -inf)",
    "scaled afterwards": "where(s <= t, raw[t, s], -inf) * (1 + k[0, 0] ** 2) - 1",
    "a logarithm": "raw[t, s] + log(f32(s <= t))",
    "an argument": "raw[t, s] + bias[s]",
}


def attend(score, gradients=True):
    bias = torch.where(torch.arange(199) > 150, 0.0, -torch.inf)
    compare(attention(SCORES[score]), gradients, q=normal(19, 4), k=normal(199, 4), bias=bias)


@pytest.mark.parametrize("score", SCORES)
def test_masked_attention_and_its_gradient(fast_math, score):
    attend(score)


@pytest.mark.parametrize("score", ["selected", "an argument"])
def test_without_the_extended_operations_the_spoiling_shows(fast_math, monkeypatch, score):
    monkeypatch.setattr(lower, "with_safe_infinities", lambda kernel, scores: kernel)
    with pytest.raises(AssertionError):
        attend(score, gradients=False)


@pytest.mark.parametrize("columns", [0, 37, 3001])
def test_infinities_and_nan_that_are_results_stay(fast_math, columns):
    source = """op f(x: float[T, S]) -> (top: float[T], least: float[T], p: float[T, S], log_p: float[T, S]) {
        score[t, s] = where(s < t, x[t, s], -inf)
        top[t] = max[s](score[t, s])
        least[t] = min[s](-score[t, s])
        total[t] = sum[s](exp(score[t, s] - top[t]))
        p[t, s] = exp(score[t, s] - top[t]) / total[t]
        log_p[t, s] = score[t, s] - top[t] - log(total[t])
    }"""
    compare(source, gradients=False, x=normal(5, columns))


def test_functions_that_flatten_a_masked_score(fast_math):
    terms = (f"{name}(score[i])" for name in ("sigmoid", "tanh", "erf", "sign", "relu", "softplus", "expm1"))
    source = f"""op f(x: float[N]) -> (y: float[N]) {{
        score[i] = where(x[i] < 1, x[i], -inf)
        y[i] = {" + ".join(terms)} + logsigmoid(-score[i])
    }}"""
    compare(source, gradients=False, x=normal(20))
