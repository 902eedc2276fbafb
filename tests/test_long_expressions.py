"""Expressions that are far deeper than Python's stack, forward and gradient, on every target."""

import sys

import numpy as np
import pytest

import dragonc
from dragonc.ir.recursion import any_depth
from tests.support.commands import succeeds
from tests.support.long_expressions import LONG, SUMMED_TABLES, doubling
from tests.support.plans import forward_plan

X = np.array([0.3, -0.7, 1.1], np.float32)


@any_depth
def descend(levels, bottom):
    return descend(levels - 1, bottom) + 1 if levels else bottom()


def test_recursion_goes_past_the_limit_and_leaves_it_alone():
    limit = sys.getrecursionlimit()
    assert descend(20 * limit, sys.getrecursionlimit) == 21 * limit
    with pytest.raises(ZeroDivisionError):
        descend(2 * limit, lambda: 1 / 0)


def test_four_hundred_terms(target):
    op = dragonc.parse(LONG["terms"])["main"].compile(target)
    weights = np.array([[1, 0, 0], [2, 1, 0], [3, 2, 1]])
    np.testing.assert_allclose(op(X), weights @ X, atol=1e-6)
    np.testing.assert_allclose(op.vjp()(X, X), X @ weights, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in LONG if name != "terms"])
def test_the_kernels_agree_with_the_interpreter(name):
    forward = dragonc.parse(LONG[name])["main"]
    for op, arguments in ((forward, [X]), (forward.vjp(), [X, X])):
        expected = op.compile("interp")(*arguments)
        for target in ("triton", "wgsl"):
            # A thousand roundings to f32 follow one another.
            np.testing.assert_allclose(op.compile(target)(*arguments), expected, rtol=2e-4)


def test_hundreds_of_tables_stay_in_one_kernel():
    assert len(forward_plan(SUMMED_TABLES, {"N": 5}).launches) == 1


def bracket_depth(text):
    return np.cumsum([(letter in "([") - (letter in ")]") for letter in text]).max()


@pytest.mark.parametrize("backend", ["triton", "wgsl"])
def test_generated_code_stays_shallow(backend, tmp_path):
    file = tmp_path / "long.dragon"
    file.write_text(doubling(10))
    code = succeeds("compile", file, "--target", backend)
    assert bracket_depth(code) < 40 and max(map(len, code.splitlines())) < 400
    assert "main" in succeeds("explain", file, "--target", backend, "--dim", "N=64")
