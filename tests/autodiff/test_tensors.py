from dataclasses import replace

import numpy as np
import pytest

from dragonc.ir.nodes import Apply, Compute, Read, Reduce
from dragonc.ir.printer import format_program
from dragonc.ir.traverse import all_nodes, subexpressions, transform
from tests.support.gradients import check_by_differences, gradient_of, nodes_of, program_of, run_gradient

MATRICES = "(x: float[M, N], w: float[N, M], s: float) -> (y: float[M])"
ATTENTION = "(q: float[T, N], k: float[T, N], v: float[T, D]) -> (y: float[T, D])"
CAUSAL = "score[t, s] = sum[n](q[t, n] * k[s, n])\ny[t, d] = sum[s](where(s <= t, exp(score[t, s]) * v[s, d], 0.0))"


@pytest.mark.parametrize(
    "body",
    [
        "y[m] = sum[n](x[m, n] * w[n, m]) * s",
        "y[m] = sum[n, j](tanh(x[m, n] * w[n, j] + s) * x[j, n])",
        "y[m] = sum[j < N](s * x[m, 0]) + s",
        "y[m] = sum[j < N - 2](s)",
        "mu[m] = mean[n](x[m, n])\ny[m] = sum[n]((x[m, n] - mu[m]) ** 2 * w[n, m])",
        "top[m] = max[n](x[m, n] * s)\ny[m] = log(sum[n](exp(x[m, n] * s - top[m]))) + top[m]",
        "y[m] = min[n, j](x[m, n] + w[n, j]) * max[j < 3](s)",
        "y[m] = w[argmax[n](x[m, n]), m] * s",
        "y[m] = sum[n](where(n < m, x[m, n], where(x[m, n] > 0, s * x[m, n], w[n, m])) * exp(x[m, n]))",
        "z[m, n] = sigmoid(x[m, n] + s)\ny[m] = sum[n](where(n < m, z[m, n], 0.0) + where(n > 1, z[m - 1, n], 0.0))",
        "y[m] = sum[n](where(w[n, m] > 0, sum[j](x[m, j] ** 2) * s, 0.0))",
    ],
)
def test_agrees_with_differences(body):
    for rows, columns in [(4, 3), (1, 1), (0, 2)]:
        check_by_differences(program_of(MATRICES, body), {"M": rows, "N": columns})


@pytest.mark.parametrize("reduction, expected", [("max", [0, 1, 1]), ("min", [2, 0, 0])])
def test_ties_share_equally(reduction, expected):
    program = program_of("(x: float[N]) -> (y: float)", f"y = {reduction}[i](2 * x[i])")
    np.testing.assert_array_equal(run_gradient(program, {"N": 3}, x=np.array([-3.0, 1, 1]))["x"], expected)


@pytest.mark.parametrize("candidate, kept", [("x[i]", 0), ("x[i] * 0.1", 1)])
def test_a_maximum_is_compared_with_bits_that_are_never_recomputed(candidate, kept):
    gradient = gradient_of(program_of("(x: float[N]) -> (y: float)", f"y = max[i]({candidate})"))
    assert sum(node.keep for node in nodes_of(gradient, Compute)) == kept
    (top,) = [node for node in nodes_of(gradient, Reduce) if node.op == "max"]
    assert isinstance(top.body, Read)
    assert all(top.body in node.args for node in nodes_of(gradient, Apply) if node.op == "eq")


@pytest.mark.parametrize(
    "body",
    [
        "y = sum[i](where(x[i] > 0, sqrt(x[i]), 0.0))",
        "y = sum[i](where(x[i] <= 0, 0.0, x[i] / sqrt(x[i])))",
        "y = sum[i](where(x[i] > 0, sum[j < 2](sqrt(x[i]) * j), 0.0))",
        "y = sum[i](where(x[i] > 0, max[j < 2](sum[k < 1](sqrt(x[i])) * j), 0.0))",
        "y = sum[i, j < 2](where(x[i] * j > 0, sqrt(x[i]) * j, 0.0))",
        "y = sum[i, j < 2](where(x[i] * j > 0, sum[k < 1](sqrt(x[i])), 0.0))",
        "y = sum[i, j < 2](where(j < i - 1, sum[k < 1](sqrt(x[i])), 0.0))",
        "y = sum[i](where(x[i] > 0, sqrt(x[i]), 0.0) + where(x[i] > 1, sqrt(x[i]), 0.0)) / 2",
        "y = sum[p < 1, i](where(i32(x[i]) - 4 == p, sum[k < 1](sqrt(x[i])), 0.0))",
    ],
)
def test_an_unpicked_branch_adds_nothing(body):
    program, x = program_of("(x: float[N]) -> (y: float)", body), np.array([-9.0, 0, 4])
    np.testing.assert_array_equal(run_gradient(program, {"N": 3}, x=x)["x"], [0, 0, 0.25])
    np.testing.assert_array_equal(run_gradient(gradient_of(program), {"N": 3}, x=x)["x"], [0, 0, -1 / 32])


def test_a_causal_mask_stands_around_every_backward_contraction():
    gradient = gradient_of(program_of(ATTENTION, CAUSAL))
    sums = [node for node in nodes_of(gradient, Reduce) if node.label.startswith("d_")]
    assert len(sums) == 4
    for total in sums:
        condition, product, _ = total.body.args
        assert (condition.op, product.op) == ("le", "mul")


def test_a_costly_guard_stays_out_of_another_statements_contractions():
    body = "z[t, s] = sum[n](q[t, n] * k[s, n])\ny[t, d < D] = where(random(1, t, d) < 0.5, z[t, d], 0.0)"
    gradient = gradient_of(program_of(ATTENTION, body), wrt=["q"])
    assert "mix" not in [node.op for node in subexpressions(gradient.roots[0].body) if isinstance(node, Apply)]
    assert "mix" in [node.op for node in nodes_of(gradient, Apply)]


@pytest.mark.parametrize("lines", [(), (("elsewhere.dragon", 1),)])
def test_source_lines_do_not_decide_a_gradient(lines):
    def moved(node):
        if isinstance(node, Compute | Reduce):
            fields = vars(node) | {"note": replace(node.note, lines=lines)}
            return type(node)(*(fields[name] for name in node.__match_args__))

    body = "z[t, s] = sum[n](q[t, n] * k[s, n])\ny[t, d < D] = where(random(1, t, d) < 0.5, z[t, d], 0.0)"
    program = program_of(ATTENTION, body)
    on_one_line = program.with_roots(transform(program.roots, moved))
    assert format_program(gradient_of(on_one_line)) == format_program(gradient_of(program))


def test_cotangents_are_named_after_their_tensors():
    gradient = gradient_of(program_of(ATTENTION, CAUSAL))
    (d_score,) = [node for node in nodes_of(gradient, Compute) if node.label == "d_score"]
    assert [axis.name for axis in d_score.axes] == ["t", "s"]
    assert d_score.note.lines[0][1] == 2


def test_only_the_wanted_gradients_are_formed():
    gradient = gradient_of(program_of(ATTENTION, CAUSAL), wrt=["v"])
    assert [node.label for node in nodes_of(gradient, Reduce)] == ["score", "d_v"]


def test_the_derivative_of_a_chain_grows_linearly():
    def nodes(layers):
        steps = [f"z{n + 1}[t < T] = where(t > {n}, tanh(z{n}[t - 1]), z{n}[t]) * z0[t]" for n in range(layers)]
        program = program_of(f"(z0: float[T]) -> (z{layers}: float[T])", "\n".join(steps))
        return len(all_nodes(gradient_of(program).roots))

    assert nodes(200) < 11 * nodes(20)
