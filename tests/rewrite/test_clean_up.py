import pytest

from dragonc.ir.nodes import Apply, Compute, Input, Reduce, Scatter
from tests.support.rewriting import check, forward, nodes_of, program_of, sums


def op(body, results="y: float[M]", **fixed):
    parameters = "x: float[M, N], w: float[N], ids: i32[N], z: float[N] = 0.0"
    return program_of(f"({parameters}) -> ({results}) {{\n{body}\n}}", absent=["z"], **fixed)


def operations(program):
    return [node.op for node in nodes_of(program, Apply)]


def test_absent_optional_costs_nothing():
    rewritten = check(op("y[m] = x[m, 0] + sum[n](z[n] * w[n] * x[m, n])"), M=2, N=3)
    assert [node.name for node in nodes_of(rewritten, Input)] == ["x"]
    assert not sums(rewritten)


@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize("length", [0, 1])
def test_reductions_over_nothing_or_one_entry(reduction, length):
    assert not nodes_of(check(op(f"y[m] = {reduction}[n](x[m, n] * w[n])", N=length), M=2), Reduce)


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_reduced_axis_that_nothing_uses(reduction, length):
    assert not nodes_of(check(op(f"y[m] = {reduction}[n < N - 1](x[m, 0] + 1)"), M=2, N=length), Reduce)


def test_broadcast_axis_is_computed_once():
    (total,) = sums(check(op("u[m < M, n] = w[n] * 2\ny[m] = sum[n](exp(u[m, n]))"), M=2, N=3))
    assert total.shape == ()


def test_equal_tensors_merge():
    body = "a[i] = sum[j](x[i, j] * w[j])\nb[m] = sum[n](w[n] * x[m, n])\ny[m] = a[m] * tanh(b[m])"
    assert len(sums(check(op(body), M=2, N=3))) == 1


def test_only_quotients_that_feed_a_rounding_are_exact():
    body = "u[m, n] = x[m, n] / w[0]\ny[m] = sum[n](round(clamp(u[m, n], -9, 9)) + floor(exp(x[m, n] / 3)))"
    found = operations(check(op(body), M=2, N=3))
    assert (found.count("div_exact"), found.count("div")) == (1, 1)


@pytest.mark.parametrize(
    "body",
    [
        "u[m, n] = x[m, n] * w[n]\ntop[m] = max[n](u[m, n])\ny[m] = sum[n](where(u[m, n] == top[m], w[n], 0.0))",
        "top[i] = min[j](x[i, j] * w[j])\ny[m] = sum[n](where(top[m] < x[m, n] * w[n], w[n], 0.0))",
        "u[m] = sum[n](x[m, n])\ny[m] = u[m] * (u[m] >= max[i](where(i <= m, u[i], -inf)))",
    ],
)
def test_comparison_with_an_extreme_reads_what_was_reduced(body):
    rewritten = check(op(body), M=4, N=3)
    (kept,) = (node for node in nodes_of(rewritten, Compute) if node.keep)
    assert forward(rewritten) == rewritten
    (extreme,) = (node for node in nodes_of(rewritten, Reduce) if node.op != "sum")
    assert kept.label in repr(extreme)


@pytest.mark.parametrize(
    "body",
    [
        "y[m] = sum[n](where(ids[n] == m, w[n], 0.0))",
        "y[m] = sum[n]((m == ids[n] - 1) * w[n] * x[m, n])",
        "hot[m < M, n] = where(ids[n] == m and w[n] > 0, 1.0, 0.0)\ny[m] = sum[n](hot[m, n] * w[n])",
    ],
)
def test_scatter(body):
    rewritten = check(op(body), M=3, N=9)
    assert len(nodes_of(rewritten, Scatter)) == 1
    assert not sums(rewritten)


def test_scatter_along_two_axes():
    body = "y[i, j] = sum[n](where(ids[n] == i and ids[n + 1] == j, 1, 0))"
    (scatter,) = nodes_of(check(op(body, "y: i32[M, M]"), gradients=False, M=3, N=9), Scatter)
    assert len(scatter.over) == 1


def test_one_hot_product_is_a_gather():
    rewritten = check(op("y[n] = sum[m]((ids[n] == m) * exp(x[m, n]))", "y: float[N]"), M=3, N=9)
    assert not nodes_of(rewritten, Reduce | Scatter)
