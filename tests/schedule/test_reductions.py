"""Online softmax, split reductions, integer products, pair swaps and merged kernels, against the interpreter."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch

from dragonc.backends.triton import H100
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import For, MatMul, Role, Store, SwapPairs
from tests.support.plans import statements
from tests.support.small_tiles import check

AVERAGE = """op main(x: float[T, S], v: float[S, D]) -> (y: float[T, D]) {
    top[t] = max[s](x[t, s])
    total[t] = sum[s](exp(x[t, s] - top[t]))
    y[t, d] = sum[s](exp(x[t, s] - top[t]) / total[t] * v[s, d])
}"""


def scratch_of(plan):
    return [buffer for launch in plan.launches for buffer in launch.kernel.writes if buffer.role is Role.SCRATCH]


def test_softmax_takes_one_pass_whatever_its_rows_hold():
    x = torch.linspace(-1, 1, 50).repeat(16, 1)
    x[0] *= 1e4
    x[1] *= -1e4
    x[2] -= 1e4
    x[3, :40] = x[4, 10:] = x[5, 16:32] = x[6] = -inf
    x[7, 3] = x[8, 49] = nan
    x[9, 20] = inf
    x[10, :33] = -3e38
    (plan,) = check(AVERAGE, {"T": 16, "S": 50, "D": 16}, x=x)
    assert len(statements(plan, For)) == 1


@pytest.mark.parametrize("precision", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op, consts", [("causal_attention", {}), ("windowed_attention", {"window": 20})])
def test_masked_softmax_attention_and_its_gradients(op, consts, precision):
    sizes = [{"B": 1, "H": 1, "T": t, "N": 16, "D": 12} for t in (49, 1)]
    check(f"softmax_attention:{op}", *sizes, typical={"T": 4096}, precision=precision, gradients=True, **consts)


@pytest.mark.parametrize("filler", ["-inf", "-200.0"])
def test_a_shift_that_is_the_maximum_of_only_some_terms(filler):
    op = f"""op main(x: float[T, S]) -> (y: float[T]) {{
        top[t] = max[s](where(s >= 20, x[t, s], {filler}))
        y[t] = sum[s](exp(x[t, s] - top[t]))
    }}"""
    check(op, {"T": 3, "S": 50})


# On so slow a card, even a reduction of a few parts is worth splitting.
SLOW = replace(H100, processors=8, cache_rate=1e8)
SPLITS = {
    "sum": "(x: float[T, E]) -> (y: float) { y = sum[t, e](x[t, e] + 1.0) }",
    "max": "(x: float[T, E]) -> (y: float[E]) { y[e] = max[t](x[t, e] - 2.0) }",
    "integer min": "(x: i8[T, E]) -> (y: i32[E]) { y[e] = min[t](x[t, e] + 200) }",
    "product": "(x: float[T, E]) -> (y: float[E, E]) { y[e, f] = sum[t]((x[t, e] + 1.0) * x[t, f]) }",
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_long_reduction_is_split(name):
    sizes = [{"T": t, "E": 8} for t in (301, 1, 0)]
    (plan,) = check(f"op main{SPLITS[name]}", *sizes, typical={"T": 2**13}, card=SLOW)
    assert any("part" in buffer.name for buffer in scratch_of(plan))


@pytest.mark.parametrize("op", ["int8_lowrank", "packed_lowrank", "packed_decoder_tail"])
def test_integer_weights_are_laid_out_anew(op):
    sizes = {"B": 1, "H": 2, "T": 19, "E": 70, "N": 37}
    (plan,) = check(op, sizes, typical={"T": 4096, "E": 1024, "N": 4096}, card=H100)
    assert {product.operand_type for product in statements(plan, MatMul)} == {DType.I8}
    assert any(buffer.dtype is DType.I8 for buffer in scratch_of(plan))


ROPE = """op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) {
    a[t, n] = relu(sum[e](x[t, e] * w[e, n]))
    angle[t < T, n < N] = t * 0.1 * (n // 2)
    y[t, n] = a[t, n] * cos(angle[t, n]) + a[t, n + 1 - 2 * (n % 2)] * (2 * (n % 2) - 1) * sin(angle[t, n])
}"""


def test_neighbours_are_swapped_in_registers():
    forward, _ = check(ROPE, {"T": 19, "E": 20, "N": 38}, gradients=True)
    assert statements(forward, SwapPairs)


def test_the_last_of_an_odd_number_has_no_neighbour():
    check(ROPE, {"T": 5, "E": 20, "N": 37}, gradients=True)


def test_results_of_different_shapes_share_a_kernel():
    op = """op main(x: float[T, E]) -> (y: float[T, E], size: float[T], first: i32[T]) {
        size[t] = sqrt(sum[e](x[t, e] * x[t, e]) + 1.0)
        y[t, e] = x[t, e] / size[t]
        first[t] = argmax[e](x[t, e])
    }"""
    plan, *_ = check(op, {"T": 19, "E": 40}, {"T": 19, "E": 1})
    assert max(len(launch.kernel.writes) for launch in plan.launches) > 1


@pytest.mark.parametrize("element", ["float", "i32", "i8"])
def test_a_scatter_adds_atomically_and_drops_what_falls_outside(element):
    op = f"""op main(x: {element}[E, D], to: i32[E], like: float[V]) -> (y: {element}[V, D]) {{
        y[v, d] = sum[e](where(to[e] == v, x[e, d] + 1, 0))
    }}"""
    sizes = [{"E": e, "D": 18, "V": 3} for e in (37, 0)]
    (plan,) = check(op, *sizes, typical={"E": 4096, "V": 4096}, precision=torch.float16)
    assert any(store.accumulate for store in statements(plan, Store))


@pytest.mark.parametrize("group", [3, 16, 24])
def test_an_axis_read_in_groups_may_end_inside_one(group):
    op = f"""op main(x: float[T, I], scale: float[T, G]) -> (y: float[T, I], total: float[T]) {{
        y[t, i] = x[t, i] * scale[t, i // {group}] + i % {group}
        total[t] = sum[i](exp(x[t, i]) * scale[t, i // {group}])
    }}"""
    check(op, *({"T": 3, "I": i, "G": 4} for i in (50, 1)), typical={"T": 4096, "I": 4096}, gradients=True)
