"""Work whose layout is data: packed documents, ranks and experts."""

from itertools import pairwise

import numpy as np
import torch

from tests.support.formulas import Draw, check, each, program

draw = Draw(0)
normal = draw.normal


def packed_delta(q, k, v, g, beta, offsets, start):
    y, finals = torch.zeros_like(v), []
    for state, (first, end) in zip(start, pairwise(offsets.tolist()), strict=True):
        for t in range(first, end):
            state = g[t].exp() * state
            state = state + torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
            y[t] = q[t] @ state
        finals.append(state)
    return y, torch.stack(finals)


def sums_to_the_end(x, offsets):
    documents = x.split(offsets.diff().tolist())
    totals = torch.stack([document.sum() for document in documents])
    return torch.cat([document.sum() - document.cumsum(0) + document for document in documents]), totals


def document_attention(q, k, v, doc):
    return torch.where(torch.tril(doc[:, None] == doc), q @ k.T, -torch.inf).softmax(1) @ v


def through_experts(x, w, chosen):
    return torch.where(chosen[:, None] >= 0, (x[:, None] @ w[chosen])[:, 0], 0.0)


def mixture(x, gate, w):
    logits, chosen = torch.topk(x @ gate, 2)
    return sum(logits.softmax(1)[:, pick, None] * through_experts(x, w, chosen[:, pick]) for pick in range(2))


def test_a_packed_delta_rule_runs_in_chunks_and_reads_no_padding(target):
    arguments = {"q": normal(150, 16), "k": normal(150, 16, scale=0.2), "v": normal(150, 8)}
    for x in arguments.values():
        x[:4] = x[141:] = np.nan
    arguments |= {"g": -draw.uniform(150, high=0.1), "beta": draw.uniform(150), "start": normal(4, 16, 8)}
    case = program(
        "packed_delta",
        "(q: float[T, K], k: float[T, K], v: float[T, V], g: f32[T], beta: float[T], offsets: i32[N + 1],"
        " start: f32[N, K, V]) -> (y: float[T, V], s: f32[N, K, V])",
        "s[n, i, j] = start[n, i, j]",
        "scan t < T by n in offsets {",
        "s[n, i, j] = exp(g[t]) * s[n, i, j]",
        "u[j] = beta[t] * (v[t, j] - sum[i](k[t, i] * s[n, i, j]))",
        "s[n, i, j] = s[n, i, j] + k[t, i] * u[j]",
        "y[t, j] = sum[i](q[t, i] * s[n, i, j])",
        "}",
        arguments=arguments | {"offsets": np.int32([4, 5, 5, 69, 141])},
        formula=packed_delta,
        # Planning this gradient takes long, so one compiled target stands for both.
        wrt=() if target == "wgsl" else tuple(arguments),
        tolerance=1e-3,
    )
    check(case, target, scans="chunked")


def cases():
    yield program(
        "sums_to_the_end",
        "(x: float[T], offsets: i32[N + 1]) -> (y: float[T], s: float[N])",
        "s[n] = 0.0",
        "scan t < T by n in offsets reverse {",
        "s[n] = s[n] + x[t]",
        "y[t] = s[n]",
        "}",
        arguments={"x": normal(300), "offsets": np.int64([0, 2, 2, 270, 300])},
        formula=sums_to_the_end,
        wrt=("x",),
    )
    doc = draw.rng.integers(0, 4, 140, np.int32)
    for label, ids in {"sorted": np.sort(doc), "unsorted": doc}.items():
        yield program(
            "document_attention",
            "(q: float[T, D], k: float[T, D], v: float[T, D], doc: i32[T]) -> (y: float[T, D])",
            "score[t, s] = where(s <= t and doc[s] == doc[t], sum[d](q[t, d] * k[s, d]), -inf)",
            "p[t, s] = exp(score[t, s] - max[r](score[t, r]))",
            "y[t, d] = sum[s](p[t, s] * v[s, d]) / sum[s](p[t, s])",
            arguments={"q": normal(140, 16, scale=0.3), "k": normal(140, 16), "v": normal(140, 16), "doc": ids},
            formula=document_attention,
            wrt=("q", "k", "v") * (label == "sorted"),
            label=label,
        )
    for label, chosen in {"uneven": draw.rng.choice([-1, 1, 1, 1, 2, 4], 200), "one expert": np.full(200, 3)}.items():
        yield program(
            "through_experts",
            "(x: float[M, I], w: float[X, I, O], chosen: i32[M]) -> (y: float[M, O])",
            "y[m, o] = sum[i](x[m, i] * w[chosen[m], i, o])",
            arguments={"x": normal(200, 16), "w": normal(5, 16, 24), "chosen": np.int32(chosen)},
            formula=through_experts,
            wrt=("x", "w"),
            label=label,
        )
    yield program(
        "every_rank",
        "(x: float[N]) -> (y: i32[N + 2])",
        "y[c] = argtop[i](x[i], c - 1)",
        arguments={"x": np.float32([2, -np.inf, 7, np.nan, 7, 0])},
        formula=lambda x: torch.tensor([-1, 3, 2, 4, 0, 5, 1, -1]),
    )
    yield program(
        "top_of_many",
        "(x: float[B, N]) -> (y: i32[B, 40])",
        "y[b, c] = argtop[i](x[b, i], c)",
        arguments={"x": normal(1, 1500)},
        formula=lambda x: x.argsort(descending=True)[:, :40],
    )
    yield program(
        "mixture",
        "(x: float[T, I], gate: float[I, X], w: float[X, I, O]) -> (y: float[T, O])",
        "logit[t, e] = sum[i](x[t, i] * gate[i, e])",
        "chosen[t, c < 2] = argtop[e](logit[t, e], c)",
        "p[t, c] = exp(logit[t, chosen[t, c]] - logit[t, chosen[t, 0]])",
        "y[t, o] = sum[c](p[t, c] / sum[d](p[t, d]) * sum[i](x[t, i] * w[chosen[t, c], i, o]))",
        arguments={"x": normal(70, 16), "gate": normal(16, 6, scale=0.3), "w": normal(6, 16, 24)},
        formula=mixture,
        wrt=("x", "gate", "w"),
    )


@each(cases())
def test_values_and_gradients(case, target):
    check(case, target)
