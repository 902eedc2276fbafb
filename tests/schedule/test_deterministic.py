import numpy as np
import pytest
import torch

import dragonc
from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir import sorting
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Store, all_statements
from tests.support.plans import definition_of

EMBED = "op main(table: float[V, D], ids: i32[T]) -> (y: float[T, D]) { y[t, d] = table[ids[t], d] }"
# Each with the shapes of its floating and its integer argument, and the range of the latter.
GATHERS = {
    "few rows": (EMBED, (5, 6), (300,), 5),
    "many rows": (EMBED, (40, 6), (300,), 40),
    "labels": (
        "op main(x: float[T, V], at: i32[T]) -> (y: float[T, 3]) { y[t, k] = x[t, at[t]] * k }",
        (9, 33),
        (9,),
        33,
    ),
    "batched": (
        "op main(x: float[B, V, D], at: i32[B, T]) -> (y: float[B, T, D]) { y[b, t, d] = x[b, at[b, t], d] }",
        (2, 19, 3),
        (2, 70),
        19,
    ),
    "windows": (
        "op main(x: float[H, W], at: i32[T]) -> (y: float[T]) {y[t] = sum[i < 3, j < 2](x[at[t] + i, at[t - 1] - j]) }",
        (7, 6),
        (21,),
        7,
    ),
    "in a scan": (
        "op main(x: float[V], at: i32[T, V]) -> (s: float[V]) {"
        "s[v] = x[v]\n scan t < T { s[v] = tanh(s[at[t, v]]) }\n}",
        (20,),
        (3, 20),
        20,
    ),
}
KERNEL_TARGETS = pytest.mark.parametrize("target", ["triton", "wgsl"])


def gradient_plan(text, sizes, **options):
    variant = Variant(DType.F32, sizes, options=Options(**options))
    return pipeline.plan(Source.of(definition_of(text)).vjp(), variant, H100)


def float_atomics(plan):
    stores = [s for launch in plan.launches for s in all_statements(launch.kernel.body) if isinstance(s, Store)]
    return [store for store in stores if store.accumulate and store.value.kind is Kind.FLOAT]


def assert_same_gradient(text, target, x, at, spoil=False):
    op = dragonc.parse(text)["main"]
    cotangent = np.random.default_rng(1).normal(size=op(x, at).shape).astype(np.float32)
    if spoil:
        cotangent.flat[[1, -2]] = np.nan, np.inf
    actual = op.compile(target, deterministic=True).vjp()(x, at, cotangent)
    np.testing.assert_allclose(actual, op.vjp()(x, at, cotangent), rtol=1e-4, atol=1e-4)


@KERNEL_TARGETS
@pytest.mark.parametrize("case", GATHERS)
def test_gradients_of_gathers_are_right_with_indices_out_of_range(case, target):
    text, shape, index_shape, count = GATHERS[case]
    rng = np.random.default_rng(0)
    x, at = rng.normal(size=shape).astype(np.float32), rng.integers(-2, count + 2, index_shape, np.int32)
    assert_same_gradient(text, target, x, at, spoil="rows" in case)


@KERNEL_TARGETS
def test_the_radix_sort_and_a_run_over_many_blocks(target, monkeypatch):
    monkeypatch.setattr(sorting, "_LONGEST_PAIRWISE", 0)
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(900) < 0.7, 259, rng.integers(-1, 301, 900)).astype(np.int32)
    assert_same_gradient(EMBED, target, np.zeros((300, 2), np.float32), ids, spoil=True)


def test_more_entries_in_one_row_than_a_shader_may_loop_over():
    assert_same_gradient(EMBED, "wgsl", np.zeros((3, 2), np.float32), np.ones(100_000, np.int32))


@pytest.mark.parametrize("sizes", [{"V": 50_000, "D": 1024, "T": 16_384}, {}], ids=["real", "unknown"])
def test_an_embeddings_gradient_has_no_floating_atomics_and_costs_little_more(sizes):
    usual, ordered = (gradient_plan(EMBED, sizes, deterministic=choice) for choice in (False, True))
    assert float_atomics(usual) and not float_atomics(ordered)
    seconds = [sum(launch.report.seconds for launch in plan.launches) for plan in (usual, ordered)]
    assert not sizes or seconds[1] < 8 * seconds[0]


def test_too_many_entries_are_refused_by_line_or_warned_of():
    text = "op main(x: float[V], at: i32[T]) -> (y: float[T]) {\n y[t] = sum[s](x[at[t] + at[s]])\n}"
    sizes = {"V": 64, "T": 2**16}
    with pytest.raises(TargetError, match=r"<text>:2: .* cannot be deterministic"):
        gradient_plan(text, sizes, deterministic=True)
    with pytest.warns(UserWarning, match=r"<text>:2: .* cannot be deterministic"):
        assert float_atomics(gradient_plan(text, sizes, deterministic=True, warn_only=True))


@KERNEL_TARGETS
@pytest.mark.parametrize("rows", [5, pytest.param(1000, marks=pytest.mark.gpu)])
def test_an_embeddings_gradient_has_the_same_bits_in_every_run(target, rows):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    width = 64 if device == "cuda" else 4
    ids = torch.randint(rows, (20_000,), generator=generator).to(device)
    cotangent = torch.randn(20_000, width, generator=generator).to(device)
    table = torch.zeros(rows, width, device=device, requires_grad=True)
    embed = dragonc.parse(EMBED)["main"].compile(target)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [torch.autograd.grad(embed(table, ids), table, cotangent)[0] for _ in range(8)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run.view(torch.int32), runs[0].view(torch.int32)) for run in runs)
    expected = torch.zeros_like(table, dtype=torch.float64).index_add_(0, ids, cotangent.double())
    torch.testing.assert_close(runs[0].double(), expected, rtol=1e-4, atol=1e-3)
