import numpy as np
import pytest
import torch

from dragonc.autodiff import drop_gradient_marks
from dragonc.autodiff.rules import RULES
from dragonc.interpreter import interpret
from dragonc.ir.nodes import Apply
from dragonc.ir.primitives import PRIMITIVES
from dragonc.ir.types import Kind
from tests.support.gradients import check_by_differences, gradient_of, nodes_of, program_of, run_gradient

MAP = "(a: float[N], b: float[N], c: float[N]) -> (y: float[N])"
SAME_NAME = [
    "abs",
    "sign",
    "relu",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
    "floor",
    "ceil",
    "trunc",
    "round",
]
FORMULAS = {
    **{f"{name}(a[i])": lambda a, b, c, name=name: getattr(torch, name)(a) for name in SAME_NAME},
    "logsigmoid(a[i])": lambda a, b, c: torch.nn.functional.logsigmoid(a),
    "softplus(a[i])": lambda a, b, c: torch.nn.functional.softplus(a),
    "-a[i] + b[i] - c[i]": lambda a, b, c: -a + b - c,
    "a[i] * b[i] / c[i]": lambda a, b, c: a * b / c,
    "a[i] ** b[i]": lambda a, b, c: a**b,
    "a[i] ** 3 + a[i] ** -2 + a[i] ** 2.5 + 2 ** b[i]": lambda a, b, c: a**3 + a**-2 + a**2.5 + 2**b,
    "a[i] % b[i]": lambda a, b, c: a % b,
    "a[i] // b[i] * c[i]": lambda a, b, c: (a // b).detach() * c,
    "maximum(a[i], b[i]) * minimum(b[i], c[i])": lambda a, b, c: a.maximum(b) * b.minimum(c),
    "clamp(a[i], b[i], c[i])": torch.clamp,
    "where(a[i] > 1, b[i] * a[i], c[i])": lambda a, b, c: torch.where(a > 1, b * a, c),
}


def map_of(formula):
    return program_of(MAP, f"y[i] = {formula}")


def gradients(formula, a, b=0.0, c=0.0):
    a, b, c = np.broadcast_arrays(np.array(a, float), b, c)
    return {name: list(values) for name, values in run_gradient(map_of(formula), {"N": len(a)}, a=a, b=b, c=c).items()}


def test_every_float_primitive_has_a_rule_for_each_operand():
    never_float = {"and", "or", "not", "int_pow", "bit_and", "bit_xor", "shift_left", "shift_right", "mix"}
    floats = {name: p.arity for name, p in PRIMITIVES.items() if p.result in (None, Kind.FLOAT)}
    assert {name: len(rules) for name, rules in RULES.items()} == {n: floats[n] for n in floats.keys() - never_float}


@pytest.mark.parametrize("formula", FORMULAS)
def test_agrees_with_pytorch_and_with_differences(formula):
    arrays = dict(zip("abc", np.random.default_rng(3).uniform(0.3, 2, (3, 24)), strict=True))
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays.values()]
    expected = torch.autograd.grad(FORMULAS[formula](*tensors).sum(), tensors, materialize_grads=True)
    for found, wanted in zip(gradients(formula, **arrays).values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-13, equal_nan=False)
    check_by_differences(map_of(formula), {"N": 24}, **arrays)


def test_third_order():
    check_by_differences(map_of("tanh(a[i] * b[i]) / (2 + sigmoid(c[i]))"), {"N": 5}, order=3)


@pytest.mark.parametrize("name", ["relu", "abs", "sign", "floor", "round", "round_away"])
def test_kinks_have_slope_zero(name):
    assert gradients(f"{name}(a[i])", [0.0])["a"] == [0]


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_ties_share(name):
    assert gradients(f"{name}(a[i], b[i])", [1.0], 1.0) == {"a": [0.5], "b": [0.5], "c": [0]}


def test_clamp_passes_on_the_closed_interval():
    found = gradients("clamp(a[i], b[i], c[i])", [-1, 0, 1, 2], 0.0, 1.0)
    assert found == {"a": [0, 1, 1, 0], "b": [1, 0, 0, 0], "c": [0, 0, 0, 1]}


def test_powers_of_zero():
    assert gradients("a[i] ** b[i]", [0, 0, 0], np.array([0.0, 1, 2])) == {"a": [0, 1, 0], "b": [0] * 3, "c": [0] * 3}


def test_float_casts_pass_the_gradient_and_integer_casts_do_not():
    assert gradients("f16(a[i]) + bf16(a[i]) + f32(b[i]) + i8(c[i])", [0.3]) == {"a": [2], "b": [1], "c": [0]}


def test_marks_steer_every_derivative_until_they_are_dropped():
    program = map_of("ste(round(a[i]), a[i]) ** 2 + stop_grad(b[i]) * b[i]")
    first = gradient_of(program)
    arrays = {"a": np.array([2.6]), "b": np.array([5.0]), "c": np.zeros(1), "d_y": np.ones(1)}
    second = run_gradient(first, {"N": 1}, **arrays)
    assert (second["a"], second["b"]) == (2, 0)
    dropped = drop_gradient_marks(first)
    assert not [node for node in nodes_of(dropped, Apply) if node.op in ("ste", "stop_grad")]
    assert interpret(dropped, arrays, {"N": 1}) == [6, 5, 0]
