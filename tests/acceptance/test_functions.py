"""The functions whose obvious formulas cancel or overflow, over the whole range of f32."""

import numpy as np
import pytest
import torch

import dragonc
from tests.support.commands import succeeds

SIZES = np.concatenate([np.logspace(-37, 38, 151), np.linspace(0, 2, 201), np.linspace(2, 88, 87), [np.inf, np.nan]])
X = torch.tensor(np.concatenate([SIZES, -SIZES, -1 + np.logspace(-7, -1, 7)]), dtype=torch.float32)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Each function's value and slope.
FORMULAS = {
    "expm1": (torch.expm1, torch.exp),
    "log1p": (torch.log1p, lambda x: 1 / (1 + x)),
    "logsigmoid": (torch.nn.functional.logsigmoid, lambda x: torch.sigmoid(-x)),
    "softplus": (lambda x: -torch.nn.functional.logsigmoid(-x), torch.sigmoid),
    "sigmoid": (torch.sigmoid, lambda x: torch.sigmoid(x) * torch.sigmoid(-x)),
    "tanh": (torch.tanh, lambda x: torch.cosh(x) ** -2),
}
# As in PyTorch, these slopes come from the result, so they are only held to its rounding where it nears 1.
FROM_THE_RESULT = ("sigmoid", "tanh")


def assert_close(found, wanted, absolute=0.0):
    # A GPU's exp rounds x log2(e), which costs as much as rounding x did. It may also flush subnormal numbers.
    relative = 1e-6 + 1.2e-7 * X.abs().clamp(max=89).nan_to_num().numpy()
    found, wanted = found.detach().cpu().numpy(), wanted.float().numpy()
    wrong = ~np.isclose(found, wanted, relative, absolute + 2e-38, equal_nan=True)
    assert not wrong.any(), (X[wrong], found[wrong], wanted[wrong])


@pytest.mark.parametrize("name", FORMULAS)
def test_value_and_slope_keep_their_relative_accuracy(name, target):
    op = dragonc.parse(f"op f(x: float[N]) -> (y: float[N]) {{ y[i] = {name}(x[i]) }}")["f"].compile(target)
    x = X.to(DEVICE if target == "triton" else "cpu", copy=True).requires_grad_()
    y = op(x)
    value, slope = (formula(X.double()) for formula in FORMULAS[name])
    assert_close(y, value)
    assert_close(*torch.autograd.grad(y, x, torch.ones_like(y)), slope, 3e-7 if name in FROM_THE_RESULT else 0.0)


OWN_NAMES = """
fn logsigmoid(x) = 2 * x
op expm1(logsigmoid: float[N]) -> (expm1: float[N]) { expm1[i] = logsigmoid(logsigmoid[i]) }
"""


def test_a_program_may_use_their_names_for_its_own(target):
    x = torch.tensor([1.0, 2.0], device=DEVICE if target == "triton" else "cpu")
    assert dragonc.parse(OWN_NAMES)["expm1"].compile(target)(logsigmoid=x).tolist() == [2, 4]


def test_an_op_of_such_a_name_is_exported_under_it(tmp_path):
    (tmp_path / "own.dragon").write_text(OWN_NAMES)
    assert "def expm1(logsigmoid" in succeeds("compile", str(tmp_path / "own.dragon"), "--target", "triton")
