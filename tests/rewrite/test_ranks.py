"""Each way to find ranks, against the interpreter's stable sort."""

import numpy as np
import pytest

import dragonc
from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.ir.nodes import Ranking, Reduce
from dragonc.ir.types import I32_MAX, I32_MIN, DType
from dragonc.kernel_ir.plan import Repeat
from dragonc.rewrite.ranks.methods import Choice, Method, MethodChooser
from tests.support.plans import definition_of
from tests.support.rewriting import check, forward, nodes_of, program_of

TOP = "(x: %s[B, N]) -> (y: i32[B, %s]) { y[b, c] = argtop[i](x[b, i], c) }"
IN_A_SCAN = """(x: float[T, N]) -> (y: i32[T, 3], s: float[N]) {
    s[i] = 0.0
    scan t < T {
        y[t, c] = argtop[i](s[i] + x[t, i], c)
        s[i] = s[i] / 2 + x[t, i] * x[t, argtop[j](s[j] + x[t, j], 1)]
    }
}"""
VALUES = {"float": [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5], "i32": [I32_MIN, I32_MAX, 0, -1, 2**24, 2**24 + 1]}
KERNEL_TARGETS = pytest.mark.parametrize("target", ["triton", "wgsl"])


@pytest.fixture(params=Method)
def method(request, monkeypatch):
    """Blocks are cut once, and what is left goes pairwise."""

    def choose(self, length, count, in_order):
        if request.param is not Method.BEST_BLOCKS:
            return Choice(0, request.param)
        is_whole_row = in_order and (length == 300 or str(length) == "N")
        return Choice(0, Method.BEST_BLOCKS, 16) if is_whole_row else Choice(0, Method.PAIRWISE)

    monkeypatch.setattr(MethodChooser, "choose", choose)
    return request.param


def awkward(kind, length):
    """A row of special values, one of the least alone, and one with few ties."""
    rng, special = np.random.default_rng(0), np.array(VALUES[kind], np.float32 if kind == "float" else np.int32)
    rare = np.where(rng.random(length) < 0.01, rng.choice(special, length), rng.integers(-99, 99, length))
    return np.stack([rng.choice(special, length), np.full(length, np.nanmin(special)), rare]).astype(special.dtype)


def plan_of(text, **sizes):
    return pipeline.plan(Source.of(definition_of(f"op main{text}")), Variant(DType.F32, sizes), H100)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("length", [0, 1, 20, 300])
def test_every_method_keeps_the_order_at_any_length(method, kind, length):
    rewritten = check(program_of(TOP % (kind, 5)), given={"x": awkward(kind, length)}, gradients=False, B=3, N=length)
    assert not nodes_of(rewritten, Ranking)


@pytest.mark.parametrize(("kind", "target"), [("float", "triton"), ("float", "wgsl"), ("i32", "wgsl")])
def test_every_method_keeps_the_order_in_kernels(method, kind, target):
    # The name keeps each method's plans apart in the cache.
    op, x = dragonc.parse(f"op {method.name}{TOP % (kind, 5)}")[method.name], awkward(kind, 300)
    np.testing.assert_array_equal(op.compile(target)(x), op(x))


@KERNEL_TARGETS
def test_integers_at_their_limits(target):
    op, x = dragonc.parse(f"op main{TOP % ('i32', 'N + 1')}")["main"], awkward("i32", 20)
    np.testing.assert_array_equal(op.compile(target)(x)[:, :-1], np.argsort(~x, kind="stable"))


@pytest.mark.parametrize("length", [257, 4100])
def test_a_full_range_is_a_stable_sort(length):
    check(program_of(TOP % ("float", "N")), given={"x": awkward("float", length)}, gradients=False, B=3, N=length)


def test_a_long_sort_is_not_quadratic():
    program = forward(program_of(TOP % ("float", "N"), B=1, N=2**20))
    assert max(np.prod([axis.size for axis in node.over]) for node in nodes_of(program, Reduce)) <= 256


@pytest.mark.parametrize(("rows", "length", "count", "most"), [(16384, 256, 8, 3), (1, 151936, 40, 8)])
def test_the_first_ranks_take_few_launches(rows, length, count, most):
    plan = plan_of(TOP % ("float", count), B=rows, N=length)
    assert len(plan.launches) <= most
    assert not any(isinstance(step, Repeat) for step in plan.steps)


def test_a_pick_among_the_first_ranks_sorts_no_more_than_those():
    op = """(x: float[N], pick: i32) -> (y: i32) {
        best[c < 40] = argtop[i](x[i], c)
        y = best[pick]
    }"""
    scratch = [buffer for launch in plan_of(op, N=49152).launches for buffer in launch.kernel.writes]
    assert max(np.prod(buffer.shape) for buffer in scratch) < 49152 / 10


@KERNEL_TARGETS
def test_ranks_from_data_and_gradients_without_rewrites(target):
    op = dragonc.parse(
        "op main(x: float[B, N], rank: i32[B]) -> (y: float[B]) { y[b] = x[b, argtop[i](-abs(x[b, i]), rank[b])] }"
    )["main"]
    x, rank = np.random.default_rng(0).normal(size=(4, 40)).astype(np.float32), np.int32([0, 39, 40, -1])
    compiled, cotangent = op.compile(target, rewrite=False), np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(compiled(x, rank), op(x, rank))
    np.testing.assert_array_equal(compiled.vjp()(x, rank, cotangent), op.vjp()(x, rank, cotangent))


def test_in_a_scan(method):
    check(program_of(IN_A_SCAN, N=300), T=4, N=300)


@KERNEL_TARGETS
def test_a_scan_with_ranks_in_kernels(target):
    op, x = dragonc.parse(f"op main{IN_A_SCAN}")["main"], np.random.default_rng(0).normal(size=(5, 24))
    x = x.astype(np.float32)
    for actual, expected in zip(op.compile(target)(x), op(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_scan_with_a_few_ranks_stays_in_one_kernel():
    assert not any(isinstance(step, Repeat) for step in plan_of(IN_A_SCAN, T=64, N=256).steps)
