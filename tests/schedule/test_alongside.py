"""Sums down the columns, in the kernel that works on the rows."""

import pytest
import torch

import dragonc
from dragonc.backends.triton import H100
from dragonc.schedule.fusion import alongside
from dragonc.schedule.fusion.group import Group
from tests.differential.compare import poisoned, prices_shaken
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.plans import definition_of, forward_plan, training_plans
from tests.support.small_tiles import assert_all_same, check

BOTH = """op main(x: float[B, T, E]) -> (y: float[B, T, E], total: f32[E], peak: f32[E], count: i32[E]) {
    y[b, t, e] = x[b, t, e] - mean[f](x[b, t, f])
    total[e] = sum[b, t](x[b, t, e] + 1.0)
    peak[e] = max[b, t](x[b, t, e] - 9.0)
    count[e] = sum[b, t](x[b, t, e] <= 0.0)
}"""


def steps_in_chunks(plan):
    return any("reduced in chunks" in scan for launch in plan.launches for scan in launch.report.scans)


def large_reads(plan):
    return [buffer.name for launch in plan.launches for buffer in launch.kernel.reads if buffer.shape == (32768, 768)]


def test_the_gradient_of_a_norm_reads_each_tensor_once():
    plans = training_plans("layer_norm:layer_norm", {"T": 32768, "E": 768}, ("x", "gain", "bias"))
    assert [sorted(large_reads(plan)) for plan in plans] == [["x"], ["d_y", "x"]]


def test_a_softmax_reads_its_rows_once():
    assert large_reads(forward_plan("benchmarks/common:softmax", {"T": 32768, "V": 768})) == ["x"]


def test_a_sum_that_the_rows_need_stays_apart():
    op = "op main(x: float[T, E]) -> (y: float[T, E]) { y[t, e] = x[t, e] - mean[s](x[s, e]) }"
    assert not steps_in_chunks(forward_plan(op, {"T": 32768, "E": 768}))


def test_terms_that_need_a_result_of_their_own_kernel_stay_in_it(monkeypatch):
    """The rows' kernel would wait for `top`, whose kernel would wait for the partial sums."""
    op = """op main(x: float[T, E]) -> (y: float[T, E], top: f32[E], total: f32[E]) {
        y[t, e] = x[t, e] - mean[f](x[t, f])
        top[e] = max[t](x[t, e])
        total[e] = sum[t](exp(x[t, e] - top[e]))
    }"""
    seconds, hosts = Group.seconds.fget, alongside._hosts

    def favouring_chunks(group):
        return 0.0 if any(root.chunks for root in group.roots) else seconds(group)

    monkeypatch.setattr(Group, "seconds", property(favouring_chunks))
    monkeypatch.setattr(alongside, "_hosts", lambda partition, t: hosts(partition, t) if t.op == "sum" else [])
    plan = forward_plan(op, {"T": 1024, "E": 8192})
    assert {"top", "total"} in [{buffer.name for buffer in launch.kernel.writes} for launch in plan.launches]
    assert not steps_in_chunks(plan)


def test_terms_that_run_a_scan_of_their_own_stay_apart():
    """Random prices reach plans that compute the states again inside the sum for a gradient."""
    op = """op main(q: float[2, 2, 1], k: u4[1, packed 2], x: float[2, 4, 2], w: f32[2, 4, 1]) -> (y: float[4, 2, 2]) {
        s[i < 4, j < 2, n < 1] = 0.0
        scan t < 2 {
            y[i, j, t] = tanh(sum[n](q[t, 5 * j, k[n, j]] * s[i, j, n]))
            s[i, j, n] = (s[i, j, n] + x[t, i, j] * w[t, i, n]) * 0.9
        }
    }"""
    with prices_shaken(8):
        _, backward = training_plans(op, {}, ("q", "x", "w"))
    assert {"grad_q", "grad_x", "grad_w"} <= {b.name for launch in backward.launches for b in launch.kernel.writes}


def test_a_last_chunk_may_be_partial_or_the_only_one(monkeypatch):
    monkeypatch.setattr(alongside, "_CHUNK_LENGTHS", (16,))
    sizes = ({"B": 1, "T": length, "E": 24} for length in (1, 37))
    plans = check(BOTH, *sizes, typical={"B": 8, "T": 8192, "E": 1024}, card=H100)
    assert all(map(steps_in_chunks, plans))


def test_no_rows_at_all():
    (plan,) = check(BOTH, {"B": 2, "T": 0, "E": 24}, typical={"B": 8, "T": 8192, "E": 1024}, card=H100)
    assert steps_in_chunks(plan)


@pytest.mark.parametrize("op", [BOTH, "layer_norm:layer_norm"], ids=["reductions", "layer norm"])
def test_every_target_gives_the_same_in_chunks(op, target, monkeypatch):
    """Kernels that step through chunks are made to look free."""
    seconds = Group.seconds.fget
    monkeypatch.setattr(alongside, "_FEWEST_TERMS", 0)
    monkeypatch.setattr(alongside, "_CHUNK_LENGTHS", (4,))
    monkeypatch.setattr(Group, "seconds", property(lambda g: seconds(g) * (0 if any(r.chunks for r in g.roots) else 1)))
    definition = definition_of(op)
    arguments = random_arguments(definition.signature, {"B": 2, "T": 11, "E": 20}, torch.float32, False)
    with poisoned():
        found = [results_and_gradients(dragonc.Op(definition).compile(t), arguments, True) for t in (target, "interp")]
    assert_all_same(*found)
