"""The steps of a decoder, which keep their state in `inout` arguments."""

import numpy as np
import torch

from tests.support.formulas import Draw, as_tuple, assert_matches, each, program, widened

normal = Draw(0).normal


def pooled_step(q, k, v, slot, pool):
    outputs, after = [], pool.clone()
    for row, place in enumerate(slot.tolist()):
        state = torch.outer(k[row], v[row])
        if place >= 0:
            after[place] = state = state + 0.9 * pool[place]
        outputs.append(q[row] @ state)
    return torch.stack(outputs), after


def cached_attention(q, k, v, at, keys, values):
    keys, values = (torch.cat([cache[:at], new[None], cache[at + 1 :]]) for cache, new in ((keys, k), (values, v)))
    return torch.softmax(keys[: at + 1] @ q, 0) @ values[: at + 1], keys, values


def appended(k, slot, at, cache):
    cache[slot[0], at[0]], cache[slot[3], at[3]] = k[0], k[3]
    return cache


def running_mean(x, count, mean):
    return count + 1, (mean * count + x) / (count + 1)


def cases():
    """Each formula gives the results, and then the contents of the `inout` arguments."""
    yield program(
        "pooled_step",
        "(q: float[B, K], k: float[B, K], v: float[B, V], slot: i32[B], inout pool: f32[N, K, V]) -> (y: float[B, V])",
        "s[b, i, j] = 0.9 * pool[slot[b], i, j] + k[b, i] * v[b, j]",
        "pool[slot[b], i, j] = s[b, i, j]",
        "y[b, j] = sum[i](q[b, i] * s[b, i, j])",
        arguments={"q": normal(4, 16), "k": normal(4, 16), "v": normal(4, 24)}
        | {"slot": np.int32([5, 0, -1, 2]), "pool": normal(7, 16, 24)},
        formula=pooled_step,
    )
    for at in (0, 131, 269):
        yield program(
            "cached_attention",
            "(q: float[D], k: float[D], v: float[D], at: i32, inout keys: float[S, D], inout values: float[S, D])"
            " -> (y: float[D])",
            "keys[at, d] = k[d]",
            "values[at, d] = v[d]",
            "score[s] = where(s <= at, sum[d](q[d] * keys[s, d]), -inf)",
            "p[s] = exp(score[s] - max[r](score[r]))",
            "y[d] = sum[s](where(s <= at, p[s] * values[s, d], 0.0)) / sum[s](p[s])",
            arguments={name: normal(16) for name in "qkv"}
            | {"at": at, "keys": normal(270, 16), "values": normal(270, 16)},
            formula=cached_attention,
            label=f"at {at}",
        )
    yield program(
        "append",
        "(k: float[B, D], slot: i32[B], at: i32[B], inout cache: float[N, S, D]) -> ()",
        "cache[slot[b], at[b], d] = k[b, d]",
        arguments={"k": normal(4, 8), "slot": np.int64([2, -1, 1, 0]), "at": np.int32([4, 0, 5, 1])}
        | {"cache": normal(3, 5, 8)},
        formula=appended,
        label="writes out of range",
    )
    yield program(
        "delay",
        "(x: float, inout line: float[N]) -> (y: float)",
        "y = line[0]",
        "line[i] = where(i == N - 1, x, line[i + 1])",
        arguments={"x": normal(), "line": normal(4500)},
        formula=lambda x, line: (line[0], torch.cat([line[1:], x[None]])),
    )
    yield program(
        "running_mean",
        "(x: float[N], inout count: i32, inout mean: f32[N]) -> ()",
        "count = count + 1",
        "mean[i] = mean[i] + (x[i] - mean[i]) / count",
        arguments={"x": normal(9), "count": np.array(3, np.int32), "mean": normal(9)},
        formula=running_mean,
    )
    yield program(
        "transpose",
        "(inout a: float[N, N]) -> ()",
        "a[i, j] = a[j, i]",
        arguments={"a": normal(150, 150)},
        formula=lambda a: a.T,
    )


@each(cases())
def test_an_op_writes_its_inout_arguments_and_nothing_else(case, target):
    signature = case.signature
    # Each `inout` argument is every other element of its memory, and those between must stay.
    memory = {name: np.stack([case.arguments[name]] * 2, -1) for name in signature.inout}
    arguments = {name: np.copy(x) if isinstance(x, np.ndarray) else x for name, x in case.arguments.items()}
    arguments |= {name: pairs[..., 0] for name, pairs in memory.items()}
    results = case.load().compile(target)(**arguments)
    assert (results is None) == (not signature.results)
    names = [*(result.name for result in signature.results), *signature.inout]
    found = [*(() if results is None else as_tuple(results)), *(arguments[name] for name in signature.inout)]
    expected = as_tuple(case.formula(**{name: widened(x) for name, x in case.arguments.items()}))
    for name, actual, wanted in zip(names, found, expected, strict=True):
        assert_matches(name, actual, wanted, case.tolerance)
    for name, before in case.arguments.items():
        np.testing.assert_array_equal(memory[name][..., 1] if name in memory else arguments[name], before)
