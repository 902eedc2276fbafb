"""Scans inside one kernel, and scans whose steps the host launches, against the interpreter."""

import pytest
import torch

from dragonc.backends.triton import H100
from dragonc.kernel_ir.kernel import For, MatMul
from dragonc.kernel_ir.plan import Repeat
from tests.support.plans import statements, training_plans
from tests.support.small_tiles import check


def host_loops(plan):
    return [step for step in plan.steps if isinstance(step, Repeat)]


@pytest.mark.parametrize("steps", ["t < T", "t < T reverse", "t < T - 3"])
def test_an_unrolled_scan_runs_the_steps_that_remain(steps):
    op = f"""op main(x: float[T, N]) -> (last: float[N], total: float[N]) {{
        last[n] = 1.0
        scan {steps} {{
            last[n] = sin(last[n] + x[t, n]) + t
            each[t, n] = last[n]
        }}
        total[n] = sum[t](each[t, n] * t)
    }}"""
    (plan,) = check(op, *({"T": t, "N": 5} for t in (0, 1, 2, 7, 8, 9, 19)), typical={"T": 4096})
    assert any(loop.loads_first for loop in statements(plan, For))


def test_a_result_that_is_the_new_state_shares_its_product_and_takes_few_rows():
    sizes = {"B": 21, "T": 5, "N": 256}
    (plan,) = check(
        "benchmarks/dense:elman",
        sizes,
        typical={"B": 64, "T": 1024},
        card=H100,
        precision=torch.float16,
        w=torch.randn(256, 256).half() / 16,
    )
    (product,) = statements(plan, MatMul)
    assert product.result.lanes[0].size == 8


MIXING = """op main(x: float[T, N], w: float[N, N]) -> (y: float[T, N], now: float[N], before: float[N], rises: i32) {{
    now[n] = x[0, n]
    before[n] = 0.5
    rises = 0
    scan t < T {direction} {{
        mixed[n] = tanh(x[t, n] + before[n] + sum[m](now[m] * w[m, n]) / 4.0)
        before[n] = now[n]
        now[n] = mixed[n]
        rises = rises + (x[t, 0] > 0.0)
        y[t, n] = now[n] - before[n]
    }}
}}"""


@pytest.mark.parametrize("direction", ["", "reverse"])
def test_the_host_runs_a_scan_whose_state_fits_no_tile(direction):
    sizes = [{"T": t, "N": 18} for t in (0, 1, 4)]
    plans = check(MIXING.format(direction=direction), *sizes, typical={"T": 16}, gradients=True)
    assert all(map(host_loops, plans))


def test_a_scatter_in_each_step_starts_from_zero():
    op = """op main(x: float[T, E], to: i32[T, E], start: float[V]) -> (s: float[V]) {
        s[v] = start[v]
        scan t < T { s[v] = tanh(s[v] + sum[e](where(to[t, e] == v, x[t, e] * s[to[t, e] - 1], 0.0))) }
    }"""
    check(op, {"T": 3, "E": 20, "V": 4}, typical={"E": 4096, "V": 4096}, gradients=True)


def test_a_state_that_is_read_shifted_and_transposed():
    op = """op main(x: float[T, N, N]) -> (s: float[N, N]) {
        s[i, j] = i - 0.5 * j
        scan t < T { s[i, j] = cos(s[j, i] + s[i - 1, j] + x[t, i, j]) }
    }"""
    (plan,) = check(op, {"T": 3, "N": 5}, card=H100)
    assert not host_loops(plan)


def test_a_chunked_scan_at_the_tiles_of_a_long_one():
    sizes = {"B": 1, "H": 1, "T": 131, "N": 20, "D": 18}
    typical = {"B": 4, "H": 16, "T": 8192, "N": 128, "D": 128}
    options = {"typical": typical, "card": H100, "precision": torch.float16, "gradients": True}
    plans = check("recurrent_attention", sizes, decay=None, **options)
    assert all(statements(plan, MatMul) for plan in plans)


def test_a_batch_of_one_stacks_each_value_of_a_walk_once():
    sizes = {"B": 1, "T": 4096, "H": 128, "K": 64, "V": 64}
    forward, _ = training_plans("gated_delta_rule:gated_delta_rule", sizes, ["k"], absent=["start"])
    assert sum("correction_values" in buffer.name for buffer in forward.results) == 1
