import numpy as np
import pytest

from dragonc.backends.triton import H100
from dragonc.driver.options import Options
from dragonc.driver.pipeline import Training
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.interpreter import interpret
from dragonc.ir.nodes import Apply, Compute, Const, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.rewrite import before_derivative
from tests.support.plans import definition_of
from tests.support.rewriting import backward, check, forward, nodes_of, program_of

SIZES = {"T": 5, "D": 2}
AVERAGE = "y[t, d] = sum[s](e[t, s] / total[t] * v[s, d])"


def attention(score="x[t, s]", weight="exp(z[t, s] - top[t])", result=AVERAGE, top="max[s](z[t, s])"):
    return program_of(
        f"""(x: float[T, T], v: float[T, D], r: float, keep: bool[T]) -> (y: float[T, D]) {{
            causal[t < T, s < T] = s <= t
            bias[t < T, s < T] = where(s > t, -inf, 0.0)
            z[t, s] = {score}
            top[t] = {top}
            e[t, s] = {weight}
            total[t] = sum[s](e[t, s])
            {result}
        }}"""
    )


def is_detached(program):
    return any(node.op == "stop_grad" for node in nodes_of(before_derivative(program, SizeFacts(), Options()), Apply))


@pytest.mark.parametrize(
    "spelling",
    [
        {"score": "where(s <= t, x[t, s], -inf)"},
        {"score": "where(causal[t, s], x[t, s], -inf) / sqrt(D)"},
        {"score": "x[t, s] * r + bias[t, s]"},
        {"score": "where(s <= t and t - s < 2, x[t, s], -inf)"},
        {"weight": "exp(z[t, s] - top[t]) * causal[t, s]"},
    ],
)
def test_masks_become_guards(spelling):
    rewritten = check(attention(**spelling), **SIZES)
    (weight,) = (node for node in nodes_of(rewritten, Compute) if node.label == "e")
    assert weight.body.op == "where"
    assert weight.body.args[2] is Const(0.0)


@pytest.mark.parametrize("mask", ["s < t", "keep[s] and s <= t"])
@pytest.mark.parametrize(
    "result", [AVERAGE, "y[t, d] = top[t] + log(total[t])", "y[t, d < D] = e[t, d] / (total[t] + 1e-6)"]
)
def test_wholly_masked_row_stays_nan(mask, result):
    given = {"keep": np.array([False, True, False, True, True])}
    rewritten = check(attention(f"where({mask}, x[t, s], -inf)", result=result), given=given, gradients=False, **SIZES)
    (y,) = interpret(rewritten, given | {"x": np.ones((5, 5)), "v": np.ones((5, 2)), "r": np.ones(())}, SIZES)
    assert np.isnan(y).all(axis=1).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("spelling", "detached"),
    [
        ({}, True),
        ({"result": "y[t, d] = top[t] + log(total[t])"}, True),
        ({"result": "y[t, d < D] = z[t, d] - top[t] - log(total[t])"}, True),
        ({"weight": "exp((z[t, s] - top[t]) * r)"}, True),
        (
            {"top": "maximum(max[s](z[t, s]), r)", "result": "y[t, d < D] = e[t, d] / (total[t] + exp(r - top[t]))"},
            True,
        ),
        ({"result": "y[t, d < D] = e[t, d] / (total[t] + 1e-6)"}, False),
        ({"result": "y[t, d < D] = e[t, d] / total[d + 1]"}, False),
        ({"result": "y[t, d < D] = e[t, d] / sqrt(total[t])"}, False),
        ({"result": "y[t, d] = log(total[t])"}, False),
        ({"weight": "exp(z[t, s] - top[s])"}, False),
    ],
)
def test_maximum_loses_its_gradient_only_where_it_cancels(spelling, detached):
    program = attention(**spelling)
    check(program, **SIZES)
    assert is_detached(program) == detached


def test_backward_pass_shares_the_forward_tensors_and_keeps_no_scores():
    program = attention("where(s <= t, x[t, s] * r, -inf)")
    gradient = backward(program, T=4096, D=64)
    forward_pass = forward(before_derivative(program, SizeFacts({"T": 4096, "D": 64}), Options()), T=4096, D=64)
    assert set(nodes_of(forward_pass, Reduce)) <= set(nodes_of(gradient, Reduce))
    assert not any(node.keep for node in nodes_of(gradient, Compute))


def test_few_scores_are_stored_once_with_their_cotangent():
    """Computed twice, a score may round above the maximum, and a cotangent may not cancel against its own sum."""
    source = """op main(q: float[64, 16], k: float[64, 16], v: float[64, 16]) -> (y: float[64, 16]) {
        z[t, s] = sum[n](q[t, n] * k[s, n]) * 0.3
        p[t, s] = exp(z[t, s] - max[r](z[t, r]))
        y[t, d] = sum[s](p[t, s] / sum[r](p[t, r]) * v[s, d])
    }"""
    training = Training(Source.of(definition_of(source)), Variant(), ("q",), True, H100)
    (scores,) = (node for node in nodes_of(training.forward, Compute) if node.keep)
    assert scores in training.forward.roots
    gradients = training.backward(("y",))
    assert [node.label for node in nodes_of(gradients, Compute) if node.keep] == ["d_p_max_shifted"]
