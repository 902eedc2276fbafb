"""The smallest program for each kind of fault that random programs have found."""

import re
from dataclasses import replace

import numpy as np
import pytest

from dragonc.schedule.nest import inline
from tests.differential.compare import check
from tests.differential.programs import Case
from tests.support.plans import forward_plan

DOUBLED_SUM, DOUBLED_PRODUCT = "{0} + {0}", "{0} * ({0} * x[i, k])"


def doubling(step, depth):
    """A matrix product whose term, written out, is twice as long after each `step`."""
    steps = "".join(f"a{n + 1}[i, j, k] = {step.format(f'a{n}[i, j, k]')}\n" for n in range(depth))
    body = f"a0[i, j, k] = x[i, k] * w[k, j]\n{steps}y[i, j] = sum[k](a{depth}[i, j, k])"
    return "(x: float[M, K], w: float[K, N]) -> (y: float[M, N])", body, {"M": 20, "N": 17, "K": 18}


# Each is (signature, body, sizes), and perhaps the form of its scans.
FAULTS = {
    "power of a scalar": ("(x: float[N]) -> (y: float[N])", "y[i] = 2 ** x[i] + (3 + x[i]) ** -1.5", {"N": 70}),
    "a negative byte as an index": (
        "(k: i8[M], x: float[M, N]) -> (y: float[M, N])",
        "ones[j < 200] = 1.0\ny[i, n] = x[i, n] * ones[k[i]]",
        {"M": 8, "N": 72},
    ),
    "a result beside an empty one": (
        "(x: float[M], e: bool[T]) -> (y: float[M], z: float[M, T])",
        "y[i] = tanh(x[i])\nz[i, t] = y[i]",
        {"M": 33, "T": 0},
    ),
    "arithmetic on a step": (
        "(x: float[T]) -> (y: float[T])",
        "s = 0.0\nscan t < T {\ns = where(random(7, t) < 0.75, s, 0.0) + x[t]\ny[t] = s\n}",
        {"T": 20},
        16,
    ),
    "a state with no entries": (
        "(x: float[T, M], w: float[M]) -> (y: float[T, M])",
        "s[i < M] = w[i]\nscan t < T {\ns[i] = 0.5 * s[i] + x[t, i]\ny[t, i] = s[i]\n}",
        {"M": 0, "T": 4},
        16,
    ),
    "a host loop between two kernels": (
        "(x: float[M], w: float[M, M], q: float[T, M, M]) -> (y: float[T, M])",
        "s[i < M, j < M] = 0.0\nscan t < T {\ns[i, j] = tanh(sum[k](x[i] * w[k, i]) + sum[k](s[k, j] * w[k, i]) / 5)\n"
        "y[t, i] = sum[j](q[t, i, j] * s[i, j])\n}",
        {"M": 5, "T": 7},
    ),
    "a state of at most one element": (
        "(x: float[T, N], w: float[N, N]) -> (y: float[T, N])",
        "s[n < N] = 1.0\nscan t < T {\ns[n] = tanh(x[t, n] + sum[m](s[m] * w[m, n]))\ny[t, n] = s[n]\n}",
        {"T": 3, "N": 1},
    ),
    "a short softmax inside a loop": (
        "(x: float[N], v: float[N, 2, N]) -> (y: float[N, 2, N])",
        "a[n < N, i < 2, j < 2] = where(j >= i, x[n] * x[n - j], -inf)\n"
        "top[n, i] = max[j](a[n, i, j])\ne[n, i, j] = exp(a[n, i, j] - top[n, i])\n"
        "z[n, i] = sum[j](e[n, i, j])\ny[n, i, d] = sum[j](e[n, i, j] / z[n, i] * v[n, j, d])",
        {"N": 3},
    ),
    "a divisor with every axis of a product": (
        "(x: float[M, K], p: float[N, K]) -> (y: float[M, N])",
        "y[i, j] = sum[k](x[i, k] / (3 + x[i, k] - p[j, k]))",
        {"M": 20, "N": 17, "K": 18},
    ),
    "an operand that is read wholly out of range": (
        "(x: float[T, 32], w: float[T, 32]) -> (y: float[T, T])",
        "y[i < T, j < T] = sum[k < 32](x[i, k + 32] * w[j, k])",
        {"T": 64},
    ),
    "a sum with more terms than are split": doubling(DOUBLED_SUM, 7),
    "a product with more factors than are split": doubling(DOUBLED_PRODUCT, 7),
}


def case_of(signature, body, sizes, chunk=None):
    parameters, results = (re.findall(r"(\w+): (\w+)(?:\[(.*?)\])?", part) for part in signature.split("->"))
    rng, arguments = np.random.default_rng(0), {}
    for name, element, dims in parameters:
        values = rng.integers(-4, 5, [sizes.get(dim) if dim in sizes else int(dim) for dim in re.findall(r"\w+", dims)])
        stored = {"i32": np.int32, "i8": np.int8, "bool": bool}.get(element)
        arguments[name] = np.asarray(values, stored) if stored else np.asarray(values / 4, np.float32)
    names = tuple(name for name, _, _ in results)
    return Case(f"op main{signature} {{\n{body}\n}}", names, sizes, arguments, chunk=chunk)


@pytest.mark.parametrize("target", ["triton", "wgsl"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_gone(fault, target):
    for knowledge, through_autograd in [("fixed", True), ("bucketed", True), ("no limit", False)]:
        check(replace(case_of(*FAULTS[fault]), knowledge=knowledge, through_autograd=through_autograd), [target])


@pytest.mark.parametrize("step", [DOUBLED_SUM, DOUBLED_PRODUCT])
def test_a_term_of_a_billion_parts_is_planned_without_writing_it_out(step):
    signature, body, sizes = doubling(step, 30)
    assert len(forward_plan(f"op main{signature} {{\n{body}\n}}", sizes).launches) == 1


def test_the_diagonal_of_a_product_is_no_renaming_of_it(monkeypatch):
    builder = inline._NestBuilder
    monkeypatch.setattr(inline, "_NestBuilder", lambda *arguments, renames: builder(*arguments, renames=True))
    body = "w[i, j] = sum[k](a[i, k] * b[j, k])\ny[i, j] = w[i, j] + w[i, i]"
    check(case_of("(a: float[M, M], b: float[M, M]) -> (y: float[M, M])", body, {"M": 32}), ["triton"])


def test_a_gather_by_bytes_inside_a_window():
    """The sizes and prices are those at which NVIDIA's Vulkan driver, but not Mesa, gave a wrong `y`."""
    signature = "(x: float[M], k: i8[M, T|1], g: float[M], v: f32[M, N], j: i8[packed 1], e: float[1], size: bool[T])"
    source = f"""op main{signature} -> (y: float[M, N], z: float[N]) {{
        w[t < M, s < M] = where(s <= t and t - s < 19, tanh(sum[i < T](x[t] * x[k[s, i]] * g[t]) * 0.125), 0.0)
        total[t < M] = sum[s < M](w[t, s] ** 2) + 1.0
        y[t < M, n < N] = sum[s < M](w[t, s] / total[t] * v[s, n])
        z[n < N] = sum[i < 1](where(j[i] == n, exp(e[4 * i + i]), 0.0))
    }}"""
    rng = np.random.default_rng(0)
    shapes = {"x": 37, "g": 37, "v": (37, 64), "e": 1}
    arguments = {name: np.float32(rng.integers(-8, 9, shape) / 8) for name, shape in shapes.items()}
    arguments |= {"k": np.int8(rng.integers(-3, 40, (37, 1))), "j": np.int32([3]), "size": np.ones(203, bool)}
    case = Case(source, ("y", "z"), {"M": 37, "N": 64, "T": 203}, arguments, "bf16", None, False, "no limit")
    check(replace(case, shake=5), ["wgsl"])
