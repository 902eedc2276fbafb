"""Loads of every second element."""

import pytest
import torch

from dragonc.backends.triton import H100, emit_module
from tests.support.plans import forward_plan
from tests.support.small_tiles import check

SIZES = {"T": 5, "N": 125}


def op_of(element):
    return f"op main(x: float[T, N]) -> (y: float[T, 64]) {{ y[t, j] = {element} }}"


@pytest.mark.parametrize(
    "element",
    [
        "x[t, 2 * j] - x[t, 2 * j + 1]",
        "max[q < 2](x[t, 2 * j + q])",
        "sum[p < 2, q < 2](x[t + p - 1, 2 * j + q - 2])",
        "where(j < 7, x[t, 2 * j + 3], 1.0)",
    ],
)
@pytest.mark.parametrize("typical", [{"T": 2**18}, {"T": 2**18, "N": 128}], ids=["fixed", "run-time"])
def test_an_odd_length_ends_in_half_a_pair(element, typical):
    plans = check(op_of(element), SIZES, typical=typical, card=H100, precision=torch.float16)
    assert "member_of_pairs(x" in emit_module(plans[0])


def test_the_other_member_may_be_nan():
    x = torch.ones(5, 125)
    x[:, 1::2] = torch.nan
    (plan,) = check(op_of("x[t, 2 * j]"), SIZES, typical={"T": 2**18}, card=H100, x=x)
    assert "member_of_pairs(x" in emit_module(plan)


def test_a_window_of_three_is_loaded_as_it_is_written():
    assert "member_of_pairs" not in emit_module(
        forward_plan(op_of("sum[q < 3](x[t, 2 * j + q])"), {"T": 999, "N": 512})
    )
