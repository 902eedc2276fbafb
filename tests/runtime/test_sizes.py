import pytest
import torch

import dragonc
from dragonc.runtime import targets
from dragonc.runtime.sizes import bucket

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def planned(monkeypatch):
    """The variant of each plan that is made."""
    variants, load = [], targets.load
    monkeypatch.setattr(targets, "load", lambda *args: variants.append(args[2]) or load(*args))
    return variants


@pytest.fixture
def scale():
    return dragonc.parse("op f(x: float[M, N], s: f32 = 1.0) -> (y: float[M, N]) { y[m, n] = x[m, n] * s }")["f"]


def test_every_size_lies_within_its_bucket():
    for size in [*range(3000), 2**31 + 5]:
        typical, limit = bucket(size)
        assert size <= limit and bucket(limit) == (typical, limit)
        assert typical / 2 <= max(size, 1) <= typical * 1.5


def test_nearby_lengths_share_a_plan(scale, planned):
    target = "triton" if DEVICE == "cuda" else "wgsl"  # Triton's interpreter is too slow for a hundred calls.
    for length in range(1000, 1101):
        x = torch.randn(1, length, device=DEVICE)
        torch.testing.assert_close(scale.compile(target)(x, length), x * length)
    assert [variant.fixed.get("N") for variant in planned] == [1000, None, 1024]


def test_strides_choose_a_plan_by_their_class(scale, planned):
    base = torch.randn(8, 24, device=DEVICE)
    for x in (base[:4, :8], base[::2, :8], base[:4, ::3], base[:1, :8].expand(4, 8), base[:8, :4].T):
        torch.testing.assert_close(scale.compile("triton")(x), x)
    assert [variant.layouts.strides["x"] for variant in planned] == [(None, 1), (None, None), (0, 1), (1, None)]


def test_the_stride_of_an_axis_of_one_is_ignored(scale, planned):
    x = torch.randn(8, 24, device=DEVICE)[:1, :8]
    torch.testing.assert_close(scale.compile("triton")(x), x)
    assert not planned[0].layouts.strides


def test_a_view_may_reach_past_32_bit_offsets(planned):
    op = dragonc.parse("op f(x: i8[N]) -> (y: i32[N]) { y[n] = x[n] + 1 }")["f"].compile("triton")
    x = torch.empty(2**31 + 1, dtype=torch.int8, device=DEVICE)[:: 2**30]  # Only three pages are touched.
    assert op(x.copy_(torch.tensor([1, 2, 3]))).tolist() == [2, 3, 4]
    assert planned[0].layouts.far
