"""Small programs on which kernel compilers tend to give wrong numbers."""

import numpy as np
import torch

from tests.support.formulas import Draw, check, each, program

draw = Draw(11)
floats = np.float32
ELEMENTWISE = "(x: float[N]) -> (y: float[N])"
TO_SCALAR = "(x: float[N]) -> (y: float)"
ROW_SUMS = "(x: float[M, N]) -> (y: float[M])"


def of_x(name, signature, *statements, x, formula, wrt=("x",)):
    return program(name, signature, *statements, arguments={"x": x}, formula=formula, wrt=wrt)


def arithmetic():
    yield of_x(
        "unpicked_branch_is_nan",
        ELEMENTWISE,
        "y[i] = where(x[i] > 0, sqrt(x[i]), x[i])",
        x=floats([-9, 0, 4]),
        formula=lambda x: torch.cat([x[:2], x[2:].sqrt()]),
    )
    yield of_x(
        "slopes_at_kinks",
        ELEMENTWISE,
        "y[i] = relu(x[i]) + abs(x[i]) + round(x[i]) + x[i] * stop_grad(x[i])",
        x=floats([-1.5, 0, 0.5, 2.5]),
        formula=lambda x: torch.relu(x) + torch.abs(x) + torch.round(x) + x * x.detach(),
    )
    yield of_x(
        "huge_activations",
        ELEMENTWISE,
        "y[i] = tanh(x[i]) + sigmoid(x[i])",
        x=floats([0.3, 44, 100, -1000]),
        formula=lambda x: torch.tanh(x) + torch.sigmoid(x),
    )
    yield of_x(
        "cast_saturates",
        "(x: float[N]) -> (y: i8[N])",
        "y[i] = i8(x[i])",
        x=floats([-1e20, -1.9, 127.9, 300]),
        formula=lambda x: torch.tensor([-128, -1, 127, 127]),
        wrt=(),
    )
    yield of_x(
        "division_rounds_down",
        "(x: i32[N]) -> (y: i32[N])",
        "y[i] = 10 * (x[i] // 4) + x[i] % 4",
        x=np.int32([-5, -1, 0, 7]),
        formula=lambda x: torch.tensor([-17, -7, 0, 13]),
        wrt=(),
    )
    yield program(
        "f32_is_not_tf32",
        "(a: float[M, K], b: float[K, N]) -> (y: float[M, N])",
        "y[m, n] = sum[k](a[m, k] * b[k, n])",
        arguments={"a": np.full((64, 64), 1 + 2**-12, floats), "b": np.ones((64, 64), floats)},
        formula=lambda a, b: a @ b,
        tolerance=1e-6,
    )


def reductions():
    yield of_x(
        "padding_after_centring",
        TO_SCALAR,
        "m = mean[i](x[i])",
        "y = mean[i]((x[i] - m) ** 2)",
        x=floats([1, 2, 3]),
        formula=lambda x: (x - x.mean()).square().mean(),
    )
    yield of_x(
        "padding_under_max_and_exp",
        TO_SCALAR,
        "y = max[i](x[i]) + sum[i](exp(x[i]))",
        x=floats([-3, -1, -1]),
        formula=lambda x: torch.amax(x) + torch.exp(x).sum(),
    )
    yield of_x("long_sum", TO_SCALAR, "y = sum[i](x[i])", x=np.ones(70_000, floats), formula=lambda x: x.sum(), wrt=())
    yield of_x(
        "empty_axis",
        ROW_SUMS,
        "y[m] = 1 + sum[n](x[m, n])",
        x=draw.normal(3, 0),
        formula=lambda x: x.sum(1) + 1,
        wrt=(),
    )


def arguments():
    yield of_x(
        "strided_view",
        ROW_SUMS,
        "y[m] = sum[n](x[m, n] * n)",
        x=draw.normal(20, 9).T[::2, 1::3],
        formula=lambda x: x @ torch.arange(7.0, dtype=x.dtype),
    )
    yield program(
        "names_that_targets_reserve",
        "(target: float[N], lambda: float[N], tl: float[N]) -> (y: float[N])",
        "y[var] = target[var] + 2 * lambda[var] + 3 * tl[var]",
        arguments={name: draw.normal(5) for name in ("target", "lambda", "tl")},
        formula=lambda target, tl, **rest: target + 2 * rest["lambda"] + 3 * tl,
        wrt=("lambda",),
    )
    names = [f"x{number}" for number in range(12)]
    yield program(
        "more_tensors_than_bindings",
        "(" + ", ".join(f"{name}: float[N]" for name in names) + ") -> (y: float[N])",
        "y[i] = " + " * ".join(f"{name}[i]" for name in names),
        arguments={name: draw.normal(7) for name in names},
        formula=lambda **factors: torch.prod(torch.stack([*factors.values()]), 0),
        wrt=tuple(names),
    )


def indexing():
    yield program(
        "repeated_gather",
        "(table: float[V, E], ids: i32[T]) -> (y: float[T, E])",
        "y[t, e] = table[ids[t], e]",
        arguments={"table": draw.normal(6, 5), "ids": np.int64([3, 3, 0, 5, 3])},
        formula=lambda table, ids: table.index_select(0, ids),
        wrt=("table",),
    )
    yield program(
        "negative_index_reads_zero",
        "(x: float[T], w: float[K]) -> (y: float[T])",
        "y[t] = sum[k](x[t - k] * w[k])",
        arguments={"x": draw.normal(37), "w": draw.normal(4)},
        formula=lambda x, w: torch.conv1d(x[None], w.flip(0)[None, None], padding=3)[0, :37],
        wrt=("x", "w"),
    )


def decayed_totals(decays, terms):
    totals = [torch.zeros_like(terms[0])]
    for decay, term in zip(decays, terms, strict=True):
        totals.append(decay * totals[-1] + term)
    return torch.stack(totals[1:])


def scans():
    for label, gates in {"tiny": [-30] * 70, "huge": [-1e8, -1, -1], "infinite": [0, 0, -np.inf, 0]}.items():
        yield program(
            "extreme_gates",
            "(g: float[T], x: float[T]) -> (y: float[T])",
            "s = 0.0",
            "scan t < T {",
            "s = s * exp(g[t]) + x[t]",
            "y[t] = s",
            "}",
            arguments={"g": floats(gates), "x": np.ones(len(gates), floats)},
            formula=lambda g, x: decayed_totals(g.exp(), x),
            wrt=("g", "x"),
            label=label,
        )
    for t in (63, 64, 65, 200):
        decays = np.where(np.arange(t) == t // 3, 0, draw.uniform(t, low=0.8))
        yield program(
            "zero_decay_between_documents",
            "(q: float[T, N], k: float[T, N], v: float[T, D], a: f32[T]) -> (y: float[T, D])",
            "s[n < N, d < D] = 0.0",
            "scan t < T {",
            "s[n, d] = a[t] * s[n, d] + k[t, n] * v[t, d]",
            "y[t, d] = sum[n](q[t, n] * s[n, d])",
            "}",
            arguments={"q": draw.normal(t, 8), "k": draw.normal(t, 8), "v": draw.normal(t, 20), "a": decays},
            formula=lambda q, k, v, a: torch.einsum("tn,tnd->td", q, decayed_totals(a, k[:, :, None] * v[:, None])),
            wrt=("q", "k", "v", "a"),
            label=f"T{t}",
        )


@each(case for family in (arithmetic, reductions, arguments, indexing, scans) for case in family())
def test_matches_its_formula(case, target):
    check(case, target)
