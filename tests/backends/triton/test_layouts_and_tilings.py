"""Arguments that are not dense, tilings that only tuning would pick, and the cheaper spellings of arithmetic."""

from dataclasses import replace
from functools import partial
from math import inf, nan

import pytest
import torch

import dragonc.schedule
from dragonc.backends.triton import emit_module
from dragonc.kernel_ir.plan import Launch
from dragonc.runtime.sizes import SizePolicy
from tests.support.plans import forward_plan
from tests.support.small_tiles import check, integers

PRODUCT = "op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) { y[t, n] = sum[e](x[t, e] * w[e, n]) }"
BYTES = "op main(x: i8[T, packed E]) -> (y: i32[T]) { y[t] = sum[e](x[t, e] * e) }"
STORAGE = torch.arange(4000.0).sin()


@pytest.mark.parametrize("strides", [(1, 19), (90, 3), (0, 1), (1, 0), (0, 0), (2, 1)], ids=str)
def test_a_strided_operand(strides):
    check(PRODUCT, {"T": 19, "E": 21, "N": 17}, x=STORAGE.as_strided((19, 21), strides, 1), gradients=True)


@pytest.mark.parametrize("words, strides", [(1, (1, 5)), (3, (1, 5)), (3, (7, 1)), (3, (0, 1))], ids=str)
def test_strided_packed_words(words, strides):
    check(BYTES, {"T": 5, "E": 4 * words}, x=(STORAGE * 2e9).int().as_strided((5, words), strides, 1))


@pytest.mark.parametrize("result", ["i8[T, packed E]", "i8[packed T, E]", "u4[T, packed E]", "i2[packed T, E]"])
def test_a_packed_result_saturates_and_has_zeros_in_its_spare_lanes(result):
    op = f"op main(x: i8[T, E]) -> (y: {result}) {{ y[t, e] = x[t, e] * (t + e) // 16 + 1 }}"
    check(op, *({"T": t, "E": e} for t, e in ((18, 35), (1, 1), (0, 3), (3, 0))), typical={"T": 64, "E": 64})


@pytest.mark.parametrize("choice", range(1, 6))
@pytest.mark.parametrize("op", ["row_l1_attention", "decoder_tail"])
def test_every_alternative_tiling_gives_the_same(op, choice, monkeypatch):
    schedule = partial(dragonc.schedule.schedule, alternatives=30)

    def with_others(*arguments):
        plan = schedule(*arguments)
        steps = [s.alternatives[choice * 5 % len(s.alternatives)] if isinstance(s, Launch) else s for s in plan.steps]
        return replace(plan, steps=tuple(steps))

    monkeypatch.setattr(dragonc.schedule, "schedule", with_others)
    check(op, {"B": 1, "H": 2, "T": 18, "N": 17, "D": 5, "E": 5}, precision=torch.float16)


@pytest.mark.parametrize("test", ["draw < p", "draw <= p", "draw > p", "draw >= p"])
def test_random_numbers_are_compared_as_integers(test):
    condition = test.replace("draw", "random(seed, t, e)")
    op = f"op main(x: float[T, E], seed: i32, p: f32) -> (y: float[T, E]) {{ y[t, e] = x[t, e] + 4 * ({condition}) }}"
    draws = dragonc.parse("op draw(seed: i32) -> (y: f32) { y = random(seed, 1, 2) }")["draw"]
    exactly = draws(integers(-7)).item()
    for p in (exactly, exactly + 2**-24, 0.0, 1.0, -inf, inf, nan):
        check(op, {"T": 5, "E": 9}, seed=-7, p=p)


def test_a_long_axis_is_counted_in_64_bits():
    size = 2**31 + 5
    text = emit_module(forward_plan("op main(x: float[N]) -> (y: float[N]) { y[n] = 2.0 * x[n] }", {"N": size}))
    assert "tl.program_id(0).to(tl.int64)" in text and "tl.int32" not in text
    policy = SizePolicy()
    assert policy.fixes("N", 3) and policy.fixes("N", size)
