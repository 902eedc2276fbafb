"""Formulas that are sound as written, and that an optimiser could spoil."""

import numpy as np
import torch
from torch.nn import functional

from tests.support.formulas import Draw, check, each, program

draw = Draw(13)
ELEMENTWISE = "(x: float[N]) -> (y: float[N])"


def unit_differences(x):
    differences = x[:, None] - x[None]
    return (differences / (torch.linalg.vector_norm(differences, dim=2, keepdim=True) + 1e-8)).sum(1)


def by_largest(x):
    return x / x.abs().amax(1, keepdim=True)


def with_rows(array, rows, value):
    array[rows] = value
    return array


def cases():
    yield program(
        "directions",
        "(x: float[N, D]) -> (y: float[N, D])",
        "r[i, j] = sqrt(sum[d]((x[i, d] - x[j, d]) ** 2))",
        "y[i, d] = sum[j]((x[i, d] - x[j, d]) / (r[i, j] + 1e-8))",
        arguments={"x": draw.normal(64, 16)},
        formula=unit_differences,
    )
    for scale in (1e-25, 1e20):
        yield program(
            "scaled_product",
            "(a: float[N, D], b: float[N, D]) -> (y: float[N])",
            "ma[n] = max[d](abs(a[n, d]))",
            "mb[n] = max[d](abs(b[n, d]))",
            "y[n] = sum[d]((a[n, d] / ma[n]) * (b[n, d] / mb[n]))",
            arguments={"a": draw.normal(4, 64, scale=scale), "b": draw.normal(4, 64, scale=scale)},
            formula=lambda a, b: (by_largest(a) * by_largest(b)).sum(1),
            label=str(scale),
        )
    yield program(
        "unused_keys",
        "(q: float[T, D], k: float[S, D], used: i32) -> (y: float[T])",
        "score[t, s] = where(s < used, sum[d](q[t, d] * k[s, d]), -inf)",
        "top[t] = max[s](score[t, s])",
        "y[t] = top[t] + log(sum[s](exp(score[t, s] - top[t])))",
        arguments={
            "q": draw.normal(32, 16, scale=0.25),
            "k": with_rows(draw.normal(200, 16), slice(70, None), np.nan),
            "used": 70,
        },
        formula=lambda q, k, used: torch.logsumexp(q @ k[:used].T, 1),
        wrt=("q", "k"),
    )
    yield program(
        "reset",
        "(x: float[T], new: bool[T]) -> (y: float[T])",
        "s = 0.0",
        "scan t < T {",
        "s = where(new[t], 0.0, s) + x[t]",
        "every[t] = s",
        "}",
        "y[t] = where(t >= 260, every[t], 0.0)",
        arguments={"x": with_rows(draw.normal(3000), 3, np.nan), "new": np.arange(3000) % 10 == 0},
        formula=lambda x, new: functional.pad(x[260:].view(-1, 10).cumsum(1).flatten(), (260, 0)),
    )
    yield program(
        "gates",
        ELEMENTWISE,
        "y[i] = logsigmoid(x[i]) + 1e9 * expm1(1e-9 * x[i]) + log(sigmoid(x[i]))",
        arguments={"x": np.float32([-120, -20, 0, 20, 120])},
        formula=lambda x: 2 * functional.logsigmoid(x) + 1e9 * torch.expm1(1e-9 * x),
        wrt=("x",),
    )
    yield program(
        "zero_row",
        "(x: float[T, E]) -> (y: float[T, E])",
        "y[t, e] = x[t, e] / maximum(sqrt(sum[j](x[t, j] ** 2)), 1e-3)",
        arguments={"x": with_rows(draw.normal(4, 6), 2, 0)},
        formula=lambda x: functional.normalize(x, dim=1, eps=1e-3),
        wrt=("x",),
    )
    yield program(
        "taps",
        ELEMENTWISE,
        "y[i] = " + " + ".join(f"{lag + 1}.0 * x[i - {lag}]" for lag in range(400)),
        arguments={"x": np.float32([1, 2, 3])},
        formula=lambda x: x.cumsum(0).cumsum(0),
    )


@each(cases())
def test_matches_its_formula(case, target):
    check(case, target)
