"""The shape of plans at real sizes: what is stored, and in how many kernels."""

from math import isqrt, prod

import pytest
import torch

from dragonc.backends.triton import H100
from dragonc.kernel_ir.kernel import For, MatMul
from dragonc.kernel_ir.plan import Allocate, all_steps
from dragonc.schedule.fusion.partition import Partition
from tests.support.gluon import HOPPER
from tests.support.plans import forward_plan, gradient_plan, statements, training_plans
from tests.support.small_tiles import check

GIB = 2**30
ATTENTION = {"B": 4, "H": 8, "T": 16384, "N": 64, "D": 64}


def buffers_of(plan):
    return [*plan.results, *(step.buffer for step in all_steps(plan.steps) if isinstance(step, Allocate))]


@pytest.mark.parametrize("op, wrt", [("row_l1_attention", "qv"), ("softmax_attention:causal_attention", "qkv")])
def test_attention_never_stores_its_matrix(op, wrt):
    plans = [forward_plan(op, ATTENTION), gradient_plan(op, ATTENTION), *training_plans(op, ATTENTION, wrt)]
    for plan in plans:
        assert plan.scratch_bytes({}) < GIB
        assert all(prod(buffer.shape) < ATTENTION["T"] ** 2 for buffer in buffers_of(plan))


def test_softmax_attention_is_one_kernel():
    assert len(forward_plan("softmax_attention:causal_attention", ATTENTION).launches) == 1


def test_a_long_recurrence_with_all_its_gradients_keeps_one_state_for_each_chunk():
    sizes, wrt = {"B": 4, "H": 16, "T": 8192, "N": 128, "D": 128}, ("q", "v", "rho", "decay")
    plan = gradient_plan("recurrent_attention", sizes, wrt=wrt)
    assert plan.scratch_bytes({}) < 1.5 * GIB
    assert statements(plan, MatMul)
    # The decay's gradient has 16 entries, but the large sums behind it must still fill the card.
    heavy = [launch.kernel for launch in plan.launches if launch.report.bytes > GIB / 8]
    assert all(prod(count for _, count in kernel.grid) >= 64 for kernel in heavy)


def test_the_sequential_gradient_of_a_delta_rule_keeps_a_square_root_of_its_states():
    steps = 16384
    sizes = {"B": 4, "H": 8, "T": steps, "N": 64, "D": 64}
    plan, state = gradient_plan("delta_rule:delta_rule", sizes, scans="sequential"), 4 * 8 * 64 * 64
    of_states = [buffer for buffer in buffers_of(plan) if buffer.shape[-4:] == (4, 8, 64, 64)]
    assert isqrt(steps) <= sum(prod(buffer.shape) for buffer in of_states) / state <= 8 * isqrt(steps)
    # All else is a few vectors for each step.
    assert plan.scratch_bytes({}) <= 4 * (8 * isqrt(steps) * state + 8 * steps * state // 64)


def test_a_state_too_wide_for_one_program():
    sizes = {"B": 8, "H": 4, "T": 512, "N": 8192, "D": 256}
    plan = forward_plan("recurrent_attention", sizes, shared=True)
    assert statements(plan, MatMul) and plan.scratch_bytes({}) < 2 * GIB


def chain(layers):
    lines = [f"x{n + 1}[t, e] = x{n}[t, e] + tanh(sum[f](x{n}[t, f] * w[f, e]))" for n in range(layers)]
    return f"op main(x0: float[T, E], w: float[E, E]) -> (x{layers}: float[T, E]) {{\n" + "\n".join(lines) + "\n}"


@pytest.mark.parametrize("make_plan, few, many", [(forward_plan, 5, 50), (gradient_plan, 7, 28)])
def test_the_search_grows_in_proportion_to_the_layers(make_plan, few, many, monkeypatch):
    """Counts the kernels that are considered, which is steadier than a clock."""
    considered, evaluate = [], Partition.evaluate
    monkeypatch.setattr(Partition, "evaluate", lambda self, roots: considered.append(1) or evaluate(self, roots))
    make_plan(chain(few), {"T": 4096, "E": 1024})
    for_few = len(considered)
    make_plan(chain(many), {"T": 4096, "E": 1024})
    assert len(considered) - for_few <= 1.25 * many / few * for_few


def test_the_price_of_a_masked_loop_follows_the_mask():
    def share(mask):
        op = "op main(a: float[T, T], b: float[T, N]) -> (y: float[T, N]) {\n"
        op += f"y[t, n] = sum[s](where({mask}, a[t, s] * b[s, n], 0.0)) }}"
        launches = forward_plan(op, {"T": 8192, "N": 128}).launches
        return sum(launch.report.matrix_operations for launch in launches) / (2 * 8192**2 * 128)

    assert share("s <= t and t - s < 256") < 0.15 and 0.5 < share("s <= t") < 0.6 and share("s + t >= 8") == 1


def test_rows_and_columns_of_one_matrix_are_two_operands():
    """The guard against narrow operands has to see both."""
    op = """op main(x: float[M, M], a: float[M, N], b: float[M, N]) -> (y: float[M, N]) {
        y[i, n] = sum[k](x[i, k] * a[k, n]) * sum[k](x[k, i] * b[k, n])
    }"""
    (launch,) = forward_plan(op, {"M": 64, "N": 256}).launches
    assert sum(access.feeds_product for access in launch.report.work.accesses) == 4


def test_a_tile_is_normalised_by_its_own_maximum_without_a_second_product():
    op = """op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) {
        z[t, n] = sum[e](x[t, e] * w[e, n])
        top[t, part < N // 256] = max[n < 256](z[t, part * 256 + n])
        y[t, n] = exp(z[t, n] - top[t, n // 256])
    }"""
    (launch,) = forward_plan(op, {"T": 8192, "E": 2048, "N": 8192}).launches
    assert launch.report.matrix_operations == 2 * 8192 * 2048 * 8192
    (plan,) = check(
        op, {"T": 20, "E": 24, "N": 512}, typical={"T": 8192, "E": 2048}, card=H100, precision=torch.float16
    )
    assert len(statements(plan, MatMul)) == 1


def test_the_loop_over_a_group_of_heads_stands_outside_the_masked_one():
    _, plan = training_plans("benchmarks/dense:gqa", {"B": 2, "H": 32, "G": 8, "T": 8192, "N": 128}, ["k"])
    (outer,) = (loop for loop in statements(plan, For) if any(isinstance(inner, For) for inner in loop.body))
    assert outer.counter.name == "member"


def test_bdh_saves_what_lets_its_gate_run_straight_into_the_decoder():
    sizes = {"B": 32, "H": 4, "T": 512, "E": 256, "N": 8192}
    plan, _ = training_plans("bdh/bdh:layer", sizes, ["x", "encoder", "encoder_v", "decoder"], HOPPER)
    (decoding,) = (step for step in plan.launches if "decoder" in {buffer.name for buffer in step.kernel.reads})
    assert len(decoding.report.work.products) == 2
