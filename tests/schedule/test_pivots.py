"""Sums that are centred on a maximum or a mean, taken in one pass about a pivot for each part."""

import numpy as np
import pytest
import torch

from dragonc.backends.triton import H100
from dragonc.schedule.fusion import search
from tests.differential.compare import poisoned
from tests.rewrite.test_numerical_conditions import assert_sound, normal, op_of
from tests.support.plans import forward_plan
from tests.support.small_tiles import check

HEAD_LOSS = "benchmarks/dense:head_loss"
ROWS = "(x: float[T, V]) -> (y: float[T])"
TOP = "top[t] = max[v](x[t, v])\n"
LOG_SUM_EXP = TOP + "y[t] = log(sum[v](exp(x[t, v] - top[t]))) + top[t]"
VARIANCE = "centre[t] = mean[v](x[t, v])\ny[t] = mean[v]((x[t, v] - centre[t]) ** 2)"


@pytest.fixture(params=["triton", "wgsl"])
def backend(request):
    return request.param


@pytest.fixture
def pivoted(monkeypatch):
    """Takes pivots for parts of 16 terms whatever they cost, and gives the names of the sums that got them."""
    names, about_pivots, keep = [], search.about_pivots, search._FusionSearch.keep_if_better_than

    def noted(sums, length, storage):
        partials, definitions = about_pivots(sums, length, storage)
        names.extend(found.tensor.label for found in sums if found.tensor in definitions)
        return partials, definitions

    def keep_pivots(self, before):
        return not self.pinned.isdisjoint(self.partition.stored - before.stored) or keep(self, before)

    monkeypatch.setattr(search, "_MOST_CACHED_TERMS", 0)
    monkeypatch.setattr(search, "_PIVOT_PART_LENGTHS", (16,))
    monkeypatch.setattr(search, "about_pivots", noted)
    monkeypatch.setattr(search._FusionSearch, "takes_two_passes", lambda self, found: True)
    monkeypatch.setattr(search._FusionSearch, "keep_if_better_than", keep_pivots)
    with poisoned():
        yield names


def test_a_loss_over_a_vocabulary_stores_no_logits():
    plan = forward_plan(HEAD_LOSS, {"T": 8192, "E": 2048, "V": 65536})
    assert plan.scratch_bytes({}) < 2**25
    assert sum(launch.report.matrix_operations for launch in plan.launches) == 2 * 8192 * 2048 * 65536


@pytest.mark.parametrize("sizes", [{"B": 64, "C": 256, "S": 3136}, {"B": 30, "C": 100, "S": 10000}])
def test_the_moments_of_a_batch_take_one_pass(sizes):
    plan = forward_plan("benchmarks/common:batch_norm", sizes)
    readers = [launch for launch in plan.launches if any(buffer.name == "x" for buffer in launch.kernel.reads)]
    assert len(readers) == 2 and not any(launch.report.work.reloaded for launch in readers)


@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("drift", [0, 1])
def test_a_variance_stays_accurate_beside_an_offset(backend, pivoted, offset, drift):
    """Without the residues, the rounding of each pivot would count as much as its gap."""
    x = normal(3, 75) + np.float32(offset + drift * np.arange(75) / 16)
    op = op_of(ROWS, VARIANCE)
    np.testing.assert_allclose(op.compile(backend)(x), x.astype(np.float64).var(1), rtol=1e-6)
    assert pivoted


@pytest.mark.parametrize("scale", [1e-16, 1e18])
def test_a_variance_keeps_its_range(backend, pivoted, scale):
    assert_sound(backend, ROWS, VARIANCE, x=np.float32(np.sign(np.arange(75) - 40.5) * scale)[None])
    assert pivoted


def test_moments_over_two_axes_have_their_gradients(backend, pivoted):
    body = """centre[c] = mean[b, s](x[b, c, s])
    apart[b, c, s] = x[b, c, s] - centre[c]
    y[b, c, s] = apart[b, c, s] * rsqrt(mean[i, j](apart[i, c, j] * apart[i, c, j]) + 1e-5)"""
    for shape in [(7, 2, 5), (2, 3, 37)]:
        assert_sound(backend, "(x: float[B, C, S]) -> (y: float[B, C, S])", body, wrt=["x"], x=normal(*shape) + 3)
    assert len(pivoted) == 4


def test_a_sum_of_squares_may_centre_another(pivoted):
    body = """centre[t] = mean[u](x[t, u])
    y[t] = mean[v](((x[t, v] - centre[t]) ** 2 - mean[u]((x[t, u] - centre[t]) ** 2)) ** 2)"""
    assert_sound("triton", ROWS, body, x=normal(3, 75))
    assert len(pivoted) == 2


def test_parts_may_lie_far_below_the_maximum(backend, pivoted):
    x = normal(4, 75) + np.float32([[0], [1e4], [-1e30], [0]])
    x[0, 20:40] += 200
    x[3, :48] = -3e38
    assert_sound(backend, ROWS, LOG_SUM_EXP, x=x)
    assert pivoted


def test_values_that_are_not_finite_give_what_they_give_as_written(backend, pivoted):
    x = normal(4, 75)
    x[0, :48], x[1, 70], x[2, 3], x[3, 16:] = -np.inf, np.inf, np.nan, -np.inf
    op = op_of(ROWS, LOG_SUM_EXP)
    found = op.compile(backend)(x)
    np.testing.assert_allclose(found, op.compile("interp")(x), rtol=1e-6)
    assert pivoted and np.isfinite(found).tolist() == [True, False, False, True]


def test_masked_parts_and_rows_add_nothing(backend, pivoted):
    body = """top[t] = max[v](where(keep[t, v], x[t, v], -inf))
    y[t] = sum[v](where(keep[t, v], exp(x[t, v] - top[t]), 0.0))"""
    keep = np.arange(75) < np.int32([[0], [5], [40], [75]])
    x = np.where(keep, normal(4, 75), np.float32(np.nan))
    assert_sound(backend, "(x: float[T, V], keep: bool[T, V]) -> (y: float[T])", body, x=x, keep=keep)
    assert pivoted


def test_weighted_values_near_the_end_of_the_range(backend, pivoted):
    body = TOP + "y[t, d] = sum[v](exp(x[t, v] - top[t]) * w[v, d]) / sum[v](exp(x[t, v] - top[t]))"
    signature = "(x: float[T, V], w: float[V, D]) -> (y: float[T, D])"
    assert_sound(backend, signature, body, x=normal(3, 75, scale=30), w=np.abs(normal(75, 2, scale=5e36)))
    assert len(pivoted) == 2


@pytest.mark.parametrize(
    "body",
    [
        TOP + "y[t] = sum[v](exp(x[t, v] - top[t]) + 1)",
        TOP + "y[t] = sum[v](exp(x[t, v] - top[t]) * (x[t, v] - top[t]))",
        TOP + "y[t] = sum[v](exp(x[t, v] - top[t - 1]))",
        TOP + "y[t] = sum[v](exp(2 * x[t, v] - top[t]))",
        "top[t] = max[v](where(v > 3, x[t, v], -inf))\ny[t] = sum[v](exp(x[t, v] - top[t]))",
        "centre[t] = mean[v](x[t, v])\ny[t] = mean[v](abs(x[t, v] - centre[t]))",
        "centre[t] = mean[v](x[t, v])\ny[t] = mean[v]((x[t, v] - centre[t]) ** 2 * x[t, v])",
    ],
)
def test_other_sums_stay_whole(pivoted, body):
    assert_sound("triton", ROWS, body, x=normal(3, 75))
    assert not pivoted


@pytest.mark.parametrize("body", [VARIANCE, LOG_SUM_EXP])
def test_nothing_is_taken_apart_without_rewrites(pivoted, body):
    op, x = op_of(ROWS, body), normal(3, 75)
    np.testing.assert_allclose(op.compile("triton", rewrite=False)(x), op(x), rtol=1e-5)
    assert not pivoted


@pytest.mark.parametrize("body", [VARIANCE, LOG_SUM_EXP])
def test_a_length_known_at_run_time_may_leave_parts_empty(pivoted, body):
    sizes = ({"T": 3, "V": length} for length in (1, 16, 37, 130))
    check(f"op main{ROWS} {{\n{body}\n}}", *sizes, typical={"V": 256}, card=H100)
    assert pivoted


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_a_loss_over_products_and_its_gradients(pivoted, precision):
    check(HEAD_LOSS, {"T": 20, "E": 24, "V": 70}, precision=precision, gradients=True)
    assert pivoted
