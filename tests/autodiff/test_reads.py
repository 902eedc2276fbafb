import numpy as np
import pytest

from dragonc.ir.nodes import Reduce, Scatter
from tests.support.gradients import check_by_differences, gradient_of, nodes_of, program_of, run_gradient

SIGNATURE = "(x: float[M, N], w: float[I, J], k: i32[I], shift: i32) -> (y: float[I, J])"
SIZES = [
    {"M": 7, "N": 5, "I": 7, "J": 5},
    {"M": 20, "N": 3, "I": 5, "J": 4},
    {"M": 3, "N": 9, "I": 11, "J": 2},
    {"M": 1, "N": 1, "I": 3, "J": 1},
    {"M": 4, "N": 0, "I": 3, "J": 2},
    {"M": 4, "N": 2, "I": 0, "J": 2},
]
# Each with the number of axes that its adjoint still sums over.
INVERTIBLE = {
    "i, j": 0, "j, i": 0, "i, i": 1, "2, j": 1, "i, 0": 1, "i + 2, j - 1": 0, "M - 1 - i, j": 0, "i - j, 0": 1,
    "i - j, j": 0, "i + j, i - j": 1, "3 * i + 1, j": 0, "5 - 2 * i, j": 0, "2 * i + j, 1": 1, "i * J + j, 0": 0,
    "i // 4, i % 4": 1, "i % 4, i // 4": 1, "i // 3, j": 1, "(i + 2) // 3 - 1, j": 1, "i % 3, j": 1,
    "i + 1 - 2 * (i % 2), j": 0, "(i + 2) % I, j": 0, "minimum(i, M - 1), j": 1, "i + shift, j": 0, "i, k[i]": 1,
    "i // J, j": 1, "i // (J // N), j": 1, "i // 2 + shift, j": 1, "4 * (i // 2) + i % 2, j": 0, "i // 2 // 2, j": 2,
    "(i - 2) % 3, j": 1,
}  # fmt: skip
GATHERS = ["k[i], j", "k[i] + j, 0", "k[i], k[j]", "i * j, j", "i * i % 5, j", "abs(i - 2), j", "maximum(i - 1, 0), j"]


def reading(indices, **fixed):
    return program_of(
        SIGNATURE, f"y[i, j] = sin(x[{indices}]) * w[i, j]".replace("[i, j] =", "[i < I, j < J] ="), **fixed
    )


@pytest.mark.parametrize("indices", [*INVERTIBLE, *GATHERS])
def test_adjoint_of_a_read(indices):
    for sizes in SIZES:
        check_by_differences(reading(indices), sizes, order=1)
        check_by_differences(reading(indices, **sizes), sizes, order=1)
    check_by_differences(reading(indices), SIZES[0], typical=SIZES[1])


@pytest.mark.parametrize("indices", INVERTIBLE)
def test_invertible_reads_need_no_scatter(indices):
    gradient = gradient_of(reading(indices), SIZES[0], wrt=["x"])
    assert not nodes_of(gradient, Scatter)
    assert sum(len(node.over) for node in nodes_of(gradient, Reduce)) <= INVERTIBLE[indices]


def test_a_gather_becomes_one_scatter():
    assert len(nodes_of(gradient_of(reading("k[i], j")), Scatter)) == 1


def test_a_group_sums_only_its_members():
    program = program_of("(x: float[I], s: float[I // 64]) -> (y: float[I])", "y[i] = x[i] * s[i // 64]")
    (total,) = nodes_of(gradient_of(program, wrt=["s"]), Reduce)
    assert [axis.size for axis in total.over] == [64]


def test_chunks_are_read_back_without_a_sum():
    body = "z[c < (T + 7) // 8, i < 8] = exp(x[c * 8 + i])\ny[t] = z[t // 8, t % 8]"
    program = program_of("(x: float[T]) -> (y: float[T])", body)
    assert not nodes_of(gradient_of(program), Reduce | Scatter)
    for length in (0, 1, 8, 19):
        check_by_differences(program, {"T": length})


@pytest.mark.parametrize("heads, own", [(3, 3), (3, 1), (1, 1), (0, 1)])
def test_an_axis_that_may_be_broadcast(heads, own):
    program = program_of("(x: float[H|1, N], w: float[H, N]) -> (y: float[H])", "y[h] = sum[n](x[h, n] * w[h, n])")
    assert not nodes_of(gradient_of(program), Scatter)
    check_by_differences(program, {"H": heads, str(program.inputs[0].shape[0]): own, "N": 4})


def test_the_adjoint_of_a_written_scatter_is_a_gather():
    signature = "(x: float[E, D], dst: i32[E], w: float[N]) -> (y: float[N, D])"
    program = program_of(signature, "y[i, d] = sum[e](where(dst[e] == i, sin(x[e, d]) * w[i], 0.0))")
    assert not nodes_of(gradient_of(program, wrt=["x"]), Reduce | Scatter)
    check_by_differences(program, {"E": 9, "D": 2, "N": 4})


def test_an_index_that_wraps_into_range_keeps_its_gradient():
    program = program_of("(x: float[4]) -> (y: float)", "y = sum[i < 9](x[i * 1073741824])")
    np.testing.assert_array_equal(run_gradient(program)["x"], [3, 0, 0, 0])
