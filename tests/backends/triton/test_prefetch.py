"""Loads beside a loop's operands start early, and change no result."""

import pytest
import torch

import dragonc
from dragonc.backends.triton import emit_module
from tests.support.plans import BESIDE_PRODUCTS, forward_plan
from tests.support.small_tiles import NARROW, check, integers

LONG = {"T": 4096, "S": 4096}


def weighted(term, mask="true"):
    return f"""
    op main(
        q: float[T, N], k: float[S, N], gain: float[S], part: i32[S], kept: bool[S], stop: i32,
    ) -> (y: float[T, N]) {{
        y[t, d] = sum[s](where({mask}, tanh(sum[n](q[t, n] * k[s, n])) * {term}, 0.0) * k[s, d])
    }}"""


@pytest.mark.parametrize("term", ["gain[s]", "gain[S - 1 - s] * gain[s + 3]", "(part[s] % 3 - t % 3)", "(1 + kept[s])"])
@pytest.mark.parametrize("mask", ["true", "s <= t and t - s < 35"])
def test_an_iteration_loads_the_vectors_of_the_next(term, mask):
    sizes = [{"T": t, "S": s, "N": 16} for t, s in ((33, 50), (70, 16), (1, 1), (3, 0))]
    (plan,) = check(weighted(term, mask), *sizes, typical=LONG)
    assert "_now" in emit_module(plan, card=NARROW)


@pytest.mark.parametrize("stop", [-(2**31), 0, 17, 2**31 - 1])
def test_a_loop_that_data_ends_loads_nothing_beyond_it(stop):
    (plan,) = check(weighted("gain[s]", "s < stop"), {"T": 17, "S": 40, "N": 16}, typical=LONG, stop=integers(stop)[0])
    assert "gain_now" in emit_module(plan, card=NARROW)


def test_a_loop_with_a_matrix_beside_its_operands_pipelines_every_load():
    (plan,) = check(BESIDE_PRODUCTS["matrix"], {"T": 33, "S": 50, "N": 16}, typical=LONG)
    assert "num_stages=num_stages" in emit_module(plan, card=NARROW)


def test_a_vector_that_scales_a_loaded_operand_is_loaded_in_place():
    source = """op main(q: float[T, N], k: float[S, N], gain: float[S], shift: float[S]) -> (y: float[T, N]) {
        y[t, d] = sum[s](tanh(sum[n](q[t, n] * k[s, n]) + shift[s]) * tanh(k[s, d] * gain[s]))
    }"""
    (plan,) = check(source, {"T": 33, "S": 50, "N": 16}, typical=LONG)
    text = emit_module(plan, card=NARROW)
    assert "shift_now" in text and "gain = tl.load" in text and "gain_now" not in text


def test_a_plain_product_is_left_alone():
    text = emit_module(forward_plan("decoder_tail", {"B": 8, "H": 4, "T": 512, "E": 256, "N": 8192}))
    assert "tl.dot" in text and "_now" not in text and "tl.range" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("T, S", [(16384, 4096), (8000, 4001)])
@pytest.mark.parametrize("beside", BESIDE_PRODUCTS)
def test_early_loads_at_full_size(beside, T, S):
    shapes = {"q": (T, 64), "k": (S, 64), "z": (T, S) if beside == "matrix" else (S,)}
    q, k, z = ((torch.randn(shape, device="cuda") / 4).bfloat16() for shape in shapes.values())
    scores = q.float() @ k.float().T
    expected = scores.tanh() @ k.float() + (scores * z).sum(1, keepdim=True)
    found = dragonc.parse(BESIDE_PRODUCTS[beside])["main"](q, k, z)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-2
