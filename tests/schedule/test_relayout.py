"""Copies of a product's operands and result, in layouts that suit the matrix instruction."""

import torch

from dragonc.backends.triton import H100
from dragonc.kernel_ir.kernel import For, Load, MatMul
from tests.support.plans import forward_plan, gradient_plan, statements
from tests.support.small_tiles import check

BATCH_LAST = """op main(a: float[I, K, C], b: float[J, K, C]) -> (y: float[I, J, C]) {
    y[i, j, c] = sum[k](a[i, k, c] * b[j, k, c])
}"""
PLAIN = "op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) { y[t, n] = sum[e](x[t, e] * w[e, n]) }"
SHIFTED = """op main(x: float[T, C], w: float[3, C, O]) -> (y: float[T, O]) {
    y[t, o] = sum[k, c](where(t - k >= 0, x[t - k, c] * w[k, c, o], 0.0))
}"""


def copies(*plans):
    names = {buffer.name for plan in plans for launch in plan.launches for buffer in launch.kernel.writes}
    return {name for name in names if name.endswith(("_transposed", "_padded"))}


def test_a_batch_axis_that_lies_last_is_moved():
    typical = {"I": 384, "J": 384, "K": 384, "C": 128}
    plans = check(BATCH_LAST, {"I": 19, "J": 5, "K": 37, "C": 3}, typical=typical, card=H100, precision=torch.float16)
    assert copies(*plans) == {"a_transposed", "b_transposed", "y_transposed"}


def test_a_convolution_gets_its_channels_last():
    sizes, typical = {"B": 1, "C": 5, "O": 3, "H": 2, "W": 7}, {"B": 32, "C": 128, "O": 128, "H": 64, "W": 64}
    plans = check(
        "benchmarks/common:convolution", sizes, typical=typical, card=H100, precision=torch.float16, gradients=True
    )
    assert {"x_transposed", "w_transposed"} <= copies(*plans)


def test_the_gradient_of_a_filter_reads_the_shifted_input_with_its_channels_last():
    plan = gradient_plan("benchmarks/common:convolution", {"B": 32, "C": 128, "O": 128, "H": 56, "W": 56}, wrt=("w",))
    (product,) = statements(plan, MatMul)
    assert {operand.buffer.name for operand in (product.left, product.right)} == {"d_y", "x_transposed"}
    assert {buffer.shape for buffer in plan.launches[0].kernel.writes} == {(32, 56, 56, 128)}


def test_the_padding_of_a_shifted_operand_is_left_out_by_its_load():
    op = """op main(a: float[M, 21], b: float[24, N]) -> (y: float[M, N]) {
        y[m, n] = sum[k < 21](a[m, k] * b[k + 1, n])
    }"""
    b = torch.ones(24, 17, dtype=torch.float16)
    b[0], b[22:] = torch.nan, torch.nan
    (plan,) = check(op, {"M": 19, "N": 17}, precision=torch.float16, b=b)
    (product,) = statements(plan, MatMul)
    assert isinstance(product.left, Load) and isinstance(product.right, Load)


def test_unaligned_rows_are_padded_only_if_they_are_read_often():
    assert copies(forward_plan(PLAIN, {"T": 4096, "E": 1024, "N": 50257})) == {"w_padded"}
    assert not copies(forward_plan(PLAIN, {"T": 1, "E": 1024, "N": 50257}))


def test_padded_rows_give_the_same():
    sizes, typical = {"T": 5, "E": 1001, "N": 9}, {"T": 8192, "N": 8192}
    assert copies(*check(PLAIN, sizes, typical=typical, card=H100, precision=torch.float16)) == {"x_padded"}


def test_short_loops_of_products_run_as_one_on_plain_loads():
    (plan,) = check(SHIFTED, {"T": 21, "C": 40, "O": 17}, precision=torch.float16)
    (product,) = statements(plan, MatMul)
    assert len(statements(plan, For)) == 1
    assert isinstance(product.left, Load) and isinstance(product.right, Load)


def test_the_gradient_of_a_convolution_adds_its_products_without_a_mask():
    sizes = {"B": 32, "C": 128, "O": 128, "H": 56, "W": 56}
    (product,) = statements(gradient_plan("benchmarks/common:convolution", sizes, wrt=["x"]), MatMul)
    assert product.addend.free == product.result.free
