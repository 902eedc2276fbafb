import math

import numpy as np
import pytest

import dragonc
from dragonc.frontend import parse_definitions
from dragonc.ir.types import Kind

X = np.array([-2.5, 0.5, 1.5, 4.0])
K = np.array([-7, 0, 3, 200], np.int32)


def evaluate(expression, prelude="", **arguments):
    text = f"{prelude}\nop f(x: float[N], k: i32[N], c: const = 3) -> (y: float[N]) {{ y[i] = {expression} }}"
    return dragonc.parse(text)["f"](**{"x": X, "k": K, **arguments})


@pytest.mark.parametrize(
    "expression",
    [
        "1 + 2 * k - 3",
        "k - 2 - 3",
        "-k ** 2",
        "2 ** -1 * k",
        "2 ** 3 ** 2 + k",
        "(-k) ** 3",
        "+k - -k",
        "k / 2",
        "k // 2 * 10 + k % 2",
        "k // -2 * 10 + k % -2",
        "x // 2 + x % 2",
        "-1 < x <= k",
        "x > 1 == (k > 0)",
        "not x > 1 or k == 3 and k != 0",
        "x >= 1.5",
        "(x > 0) + (k > 0)",
        "-(x > 0)",
        "1_000 + 1e-1 + .5 + 2. + 1E2",
    ],
)
def test_operators_agree_with_python(expression):
    expected = [eval(expression, {"x": float(x), "k": int(k)}) for x, k in zip(X, K, strict=True)]
    indexed = expression.replace("x", "x[i]").replace("k", "k[i]")
    np.testing.assert_allclose(evaluate(indexed), np.array(expected, float))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("k[i] // 0 + k[i] % 0", [0, 0, 0, 0]),
        ("2147483647 + (k[i] > 0)", [2**31 - 1, 2**31 - 1, -(2**31), -(2**31)]),
        ("-2147483648", [-(2**31)] * 4),
        ("round(x[i])", [-2, 0, 2, 4]),
        ("round_away(x[i])", [-3, 1, 2, 4]),
        ("i8(k[i]) + 1000 * u2(k[i])", [-7, 0, 3003, 3127]),
        ("i32(x[i])", [-2, 0, 1, 4]),
        ("u8(x[i] * inf - inf)", [0, 0, 0, 0]),
        ("bool(k[i]) + bool(x[i])", [2, 1, 2, 2]),
        ("bf16(257 + 0 * x[i])", [256] * 4),
        ("clamp(x[i], 0, 2,)", [0, 0.5, 1.5, 2]),
        ("where(k[i], pi, N)", [math.pi, 4, math.pi, math.pi]),
        ("x[i - 1]", [0, -2.5, 0.5, 1.5]),
        ("x[k[i]]", [0, -2.5, 4, 0]),
        ("x[i > 1]", [-2.5, -2.5, 0.5, 0.5]),
        ("sum[j](k[j] > 0)", [2] * 4),
        ("mean[j](k[j])", [49] * 4),
        ("sum[j < 2](x[i + j])", [-2, 2, 5.5, 4]),
        ("sum[j < 6](x[j] + 1)", [9.5] * 4),
        ("sum[j < c, l < N // 2](1)", [6] * 4),
        ("i + sum[i](i * k[i])", [606, 607, 608, 609]),
        ("max[j](x[j] - min[l](x[l] * j))", [11.5] * 4),
        ("sum[j < 0](x[i])", [0] * 4),
        ("max[j < 0](x[j])", [-math.inf] * 4),
        ("min[j < N - 5](x[j])", [math.inf] * 4),
        ("mean[j < N - 5](x[j])", [math.nan] * 4),
        ("argmax[j](minimum(x[j], i))", [1, 2, 3, 3]),
        ("argmax[j](k[j] > 0)", [2] * 4),
        ("argmax[j](sqrt(1 - x[j]))", [2] * 4),
        ("argmax[j < N](-inf)", [0] * 4),
        ("argmax[j < N - 4](x[j])", [0] * 4),
        ("sum[e](where(k[e] == i, x[e], 0.0))", [0.5, 0, 0, 1.5]),
        ("k[i] ** (c - 1)", [49, 0, 9, 40000]),
        ("(x[i] +\n 1 # more\n) * x[\n0]", [3.75, -3.75, -6.25, -12.5]),
    ],
)
def test_values(expression, expected):
    np.testing.assert_allclose(evaluate(expression), expected)


@pytest.mark.parametrize(
    ("kind", "expressions"),
    [
        (Kind.BOOL, ["k < 1", "k and x", "not k", "bool(x)", "where(k, true, b)", "flag"]),
        (Kind.INT, ["b + b", "+b", "k ** 2", "2 ** c", "k // 2", "abs(k)", "i4(x)", "stop_grad(k)", "sum[i < 2](b)"]),
        (Kind.INT, ["maximum(k, b)", "argmax[i < 2](x)", "c", "clamp(k, 0, 1)", "sign(k)", "max[i < 2](k)"]),
        (Kind.FLOAT, ["k / k", "k + x", "k ** k", "k ** -1", "k ** 2.0", "floor(k)", "round(b)", "mean[i < 2](k)"]),
        (Kind.FLOAT, ["float(k)", "where(b, k, x)", "random(k, b)", "ste(k, x)", "sum[i < 2](2 ** i)"]),
    ],
)
def test_kinds(kind, expressions):
    def fits(expression, result):
        try:
            header = "op f(x: f32, k: i32, b: bool, c: const = 2, flag: const = true)"
            return bool(parse_definitions(f"{header} -> (y: {result}) {{ y = {expression} }}"))
        except dragonc.DragonError:
            return False

    for expression in expressions:
        assert [fits(expression, t) for t in ("bool", "i32", "f32")] == [kind <= k for k in Kind], expression


def test_a_const_may_be_negative():
    np.testing.assert_array_equal(evaluate("where(c < 0, maximum(c, -1), 5) + x[i + c]", c=-2), [-1, -1, -3.5, -0.5])


def test_random_is_a_pure_function_of_its_integers():
    first = evaluate("random(7, i)")
    np.testing.assert_array_equal(first, evaluate("random(c + 4, i)"))
    assert len({*first, *evaluate("random(i, 7)")}) == 8
    assert ((first >= 0) & (first < 1)).all()


@pytest.mark.parametrize(
    ("prelude", "expression", "expected"),
    [
        ("fn exp(x) = 2 * x", "exp(x[i])", 2 * X),
        ("fn a(x) = b(x, 1)\nfn b(x, k) = x - k", "a(x[i]) + b(k=0, x=1)", X),
        ("fn twice(pi, exp) = pi * exp(0) * exp", "twice(x[i], 2)", 2 * X),
        ("fn powers(v, n) = sum[i < n](v * i)", "powers(i, N)", 6 * np.arange(4)),
        ("fn sum(a, b) = a + b\nfn one() = 1", "sum(sum[j](x[j]), one())", [4.5] * 4),
        ("fn half(v) = v // 2", "x[half(i)]", X[[0, 0, 1, 1]]),
    ],
)
def test_functions(prelude, expression, expected):
    np.testing.assert_allclose(evaluate(expression, prelude), expected)
