"""Masks shorten loops and skip tiles, and change no result."""

import pytest
import torch

from dragonc.ir.nodes import Const
from dragonc.kernel_ir.kernel import For
from tests.support.plans import statements
from tests.support.small_tiles import check, integers

LONG = {"T": 4096, "S": 4096}
MASKS = {
    "causal": "s <= t",
    "strictly later": "s > t",
    "window": "s <= t and t - s < 35",
    "window inside a tile": "t - 3 < s and s < t + 2",
    "shifted by the sizes": "s <= t + S - T",
    "length": "s < length[b]",
    "start": "s >= length[b]",
    "causal and length": "s <= t and s < length[b]",
    "steep": "s < 2 * t - 20",
}
LENGTHS = integers(-(2**31), 17, 2**31 - 1)


def masked_attention(mask):
    return f"""
    op main(q: float[B, T, N], k: float[B, S, N], length: i32[B]) -> (y: float[B, T, N]) {{
        y[b, t, d] = sum[s](where({mask}, tanh(sum[n](q[b, t, n] * k[b, s, n])), 0.0) * k[b, s, d])
    }}"""


def is_trimmed(loop):
    """Whether its ends depend on the program, or on data."""
    return any(end.operands and not isinstance(end, Const) for end in (loop.start, loop.stop))


@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_loop_is_trimmed_and_peeled(mask):
    batch = 3 if "length" in MASKS[mask] else 1
    sizes = [{"B": batch, "T": t, "S": s, "N": 16} for t, s in ((33, 50), (52, 16), (1, 1), (3, 0))]
    (plan,) = check(masked_attention(MASKS[mask]), *sizes, typical=LONG, length=LENGTHS[-batch:])
    assert sum(map(is_trimmed, statements(plan, For))) >= 2


@pytest.mark.parametrize("mask", ["window", "causal and length"])
def test_gradients_under_a_mask(mask):
    sizes = {"B": 1, "T": 49, "S": 40, "N": 16}
    _, backward = check(masked_attention(MASKS[mask]), sizes, typical=LONG, gradients=True, length=integers(35))
    assert any(map(is_trimmed, statements(backward, For)))


def test_tiles_of_a_masked_result_skip_their_loop_and_store_zeros():
    scores = "op main(q: float[T, N]) -> (y: float[T, T]) { y[t, s] = where(s < t, sum[n](q[t, n] * q[s, n]), 0.0) }"
    (plan,) = check(scores, {"T": 35, "N": 40}, typical={"T": 4096})
    assert any(map(is_trimmed, statements(plan, For)))


@pytest.mark.parametrize("condition", ["now > 1700000000", "now < end"])
def test_a_mask_on_large_integers(condition):
    op = f"""op main(x: float[B, S], now: i32, end: i32) -> (y: float[B]) {{
        y[b] = where({condition}, sum[s](x[b, s]), 0.0)
    }}"""
    check(op, {"B": 2, "S": 50}, now=1700000001, end=1700000005)


def test_a_mask_inside_a_loop_over_an_axis_of_the_same_size():
    op = """op main(x: float[B, J], z: float[J, A, B]) -> (y: float) {
        y = max[b, j](x[b, j] * sum[a, c](where(a < c, z[j, a, c], 0.0)))
    }"""
    check(op, {"B": 20, "J": 2, "A": 18}, {"B": 20, "J": 17, "A": 18})


@pytest.mark.parametrize("precision", [torch.float32, torch.float16], ids=str)
def test_padding_adds_nothing_where_zero_gives_no_zero(precision):
    op = """op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N], least: float[T], count: i32[T]) {
        y[t, n] = sum[e](log(abs(x[t, e]) + (e < E)) * exp(w[e, n]))
        least[t] = min[e](abs(x[t, e]) + e + 1.0)
        count[t] = sum[e](x[t, e] <= 0.0)
    }"""
    check(op, *({"T": 17, "E": e, "N": 18} for e in (37, 1, 0)), typical={"E": 512}, precision=precision)
