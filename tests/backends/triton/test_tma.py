"""Tiles that go through tensor descriptors, and the padded scratch that lets them."""

from dataclasses import asdict

import pytest
import torch

from dragonc.backends.triton import H100, TARGETS, Card, emit_module
from dragonc.backends.triton.passes.descriptors import find_tma_tiles
from dragonc.kernel_ir.kernel import Role, Store
from tests.support.plans import forward_plan
from tests.support.small_tiles import check, integers

PRODUCT = "op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) {{ y[t, n] = sum[e]({x} * w[e, n]) }}"
PLAIN = PRODUCT.format(x="x[t, e]")
LARGE = {"T": 4096, "E": 1024, "N": 4096}


class _Copying(Card):
    """It moves TMA tiles however small the kernel, in tiles of at most 64."""

    def may_use_tma(self, work):
        return True

    def prices(self, work, every=False):
        sides = [max(p.m, p.n, p.k) for p in work.products]
        fits = max(sides, default=0) <= 64
        # A kernel is dear without products, and so is each tile on the interpreter.
        delay = 1e-6 * work.programs * (1 + work.iterations) + 1e-4 * (not work.products)
        return [price._replace(seconds=price.seconds + delay) for price in super().prices(work) if fits]


COPYING = _Copying(**asdict(H100))


def by_tma(*plans):
    """The buffers that are loaded, and those that are stored, as TMA tiles."""
    accesses = [access for plan in plans for launch in plan.launches for access in find_tma_tiles(launch.kernel)]
    return tuple({a.buffer.name for a in accesses if isinstance(a, Store) == stores} for stores in (False, True))


def check_tma_tiles(op, *sizes, **options):
    return by_tma(*check(op, *sizes, card=COPYING, precision=torch.float16, **options))


def test_ragged_edges_need_no_mask():
    loaded, stored = check_tma_tiles(PLAIN, {"T": 70, "E": 88, "N": 72}, gradients=True)
    assert {"x", "w"} <= loaded and "y" in stored


def test_a_length_may_be_left_to_run_time():
    sizes = ({"T": t, "E": 32, "N": 64} for t in (3, 100))
    assert check_tma_tiles(PLAIN, *sizes, typical={"T": 128}) == ({"x", "w"}, {"y"})


def test_an_empty_operand_reads_as_zeros():
    op = "op main(x: float[E, T], w: float[E, N]) -> (y: float[T, N]) { y[t, n] = sum[e](x[e, t] * w[e, n]) + 1.0 }"
    sizes = ({"T": 64, "E": e, "N": 32} for e in (0, 5))
    assert check_tma_tiles(op, *sizes, typical={"E": 32})[0] == {"x", "w"}


def test_an_argument_may_start_anywhere():
    x = torch.randn(64 * 32 + 1).half()[1:].view(64, 32)
    assert "x" in check_tma_tiles(PLAIN, {"T": 64, "E": 32, "N": 32}, x=x)[0]


def test_a_transposed_result():
    op = "op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N], z: float[N, T]) {\n"
    op += "y[t, n] = sum[e](x[t, e] * w[e, n])\nz[n, t] = 2.0 * y[t, n] }"
    assert check_tma_tiles(op, {"T": 72, "E": 32, "N": 40})[1] >= {"y", "z"}


@pytest.mark.parametrize(
    "x, E", [("x[t, e]", 36), ("x[t, e + 1]", 32), ("x[t - 1, e]", 32), ("x[2 * t, e]", 32), ("x[t, e + t]", 32)]
)
def test_other_tiles_go_by_pointers(x, E):
    loaded, _ = check_tma_tiles(PRODUCT.format(x=x), {"T": 70, "E": E, "N": 64})
    assert "w" in loaded and "x" not in loaded


@pytest.mark.parametrize("x", ["x[t + 3, e]", "x[t, e + 8]"])
def test_a_shifted_tma_tile_is_zero_beyond_its_tensor(x):
    assert "x" in check_tma_tiles(PRODUCT.format(x=x), {"T": 70, "E": 32, "N": 64})[0]


def test_a_tile_that_data_cuts_short_reads_no_further():
    op = """op main(x: float[T, E], w: float[E, N], first: i32[B], count: i32[B]) -> (y: float[B, 64, N]) {
        row[b, r < 64] = where(r < count[b], clamp(first[b], 0, T) + r, -1)
        y[b, r, n] = sum[e](x[row[b, r], e] * w[e, n])
    }"""
    x = torch.randn(100, 32).half()
    x[70:90] = torch.nan
    first, count = integers(0, 65, 90, 2**31 - 1, 70, 3), integers(2**31 - 1, 5, 64, 64, -(2**31), 0)
    assert "x" in check_tma_tiles(op, {"T": 100, "E": 32, "N": 64, "B": 6}, x=x, first=first, count=count)[0]


def test_the_chunks_of_segments_move_as_tma_tiles():
    plan = forward_plan("benchmarks/batches:packed_delta", {"T": 16384, "H": 32, "K": 128, "V": 128, "N": 16})
    loaded, stored = by_tma(plan)
    assert {"q", "k", "v"} <= loaded and "y" in stored


def test_only_long_kernels_on_cards_with_a_copy_engine_make_descriptors():
    assert by_tma(forward_plan(PLAIN, LARGE)) == ({"x", "w"}, {"y"})
    assert "TensorDescriptor" in emit_module(forward_plan(PLAIN, LARGE, TARGETS["sm_100"]))
    others = [forward_plan(PLAIN, LARGE, TARGETS[name]) for name in TARGETS if name not in ("sm_90", "sm_100")]
    for plan in [*others, forward_plan(PLAIN, {"T": 512, "E": 256, "N": 128})]:
        assert "TensorDescriptor" not in emit_module(plan)


def test_rows_of_scratch_are_padded_to_sixteen_bytes():
    op, sizes = "benchmarks/stateless_attention:stateless_attention", {"B": 8, "H": 4, "T": 500, "N": 8000, "D": 256}
    written = [buffer for launch in forward_plan(op, sizes).launches for buffer in launch.kernel.writes]
    assert [(b.shape[-1], b.strides[-2]) for b in written if b.role is Role.SCRATCH] == [(500, 504)]


@pytest.mark.parametrize("typical", [{}, {"N": 128}], ids=["fixed", "at run time"])
def test_padded_scratch_gives_the_same(typical):
    op = "op main(x: float[T, N], at: i32[T]) -> (y: float[T, N]) {\n"
    op += "z[t < T, n] = sum[s < T](where(at[s] == t, x[s, n], 0.0))\ny[t, n] = z[t, n] * z[t, N - 1 - n] }"
    at = torch.tensor([2, 0, 2], dtype=torch.int32)
    (plan,) = check(op, {"T": 3, "N": 67}, typical=typical, at=at)
    scratch = [b for launch in plan.launches for b in launch.kernel.writes if b.role is Role.SCRATCH]
    assert any(buffer.strides[-2] != buffer.shape[-1] for buffer in scratch)
