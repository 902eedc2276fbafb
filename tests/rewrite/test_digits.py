"""The errors of training in bf16 with a gate for each key, in units of one rounding to bf16."""

import pytest
import torch

import dragonc
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import MatMul
from dragonc.schedule.prepare import storage
from examples.benchmarks import recurrence_inputs
from tests.support.formulas import EXAMPLES
from tests.support.narrow_floats import rounding_as_on_a_card
from tests.support.plans import forward_plan, statements
from tests.support.rewriting import chunks_of

# The relative L2 error of rounding normal values to bf16.
ONE_ROUNDING = 1.66e-3


def value_and_gradients(op, arguments, d_y):
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items()}
    y = op(**leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), d_y.to(y))
    return {name: x.detach().double().cpu() for name, x in zip(["y", *leaves], [y, *gradients], strict=True)}


@pytest.mark.parametrize(
    ("name", "most"), [("gla", {"y": 1.6, "q": 1.25, "k": 1.25, "v": 1.6, "g": 1.0}), ("kda", {"g": 2.3})]
)
def test_a_gate_s_gradient_does_not_gather_the_roundings_of_its_chunk(name, most, monkeypatch):
    monkeypatch.setattr(storage, "_LARGE", 2**12)  # Activations are rounded as they are at real sizes.
    torch.manual_seed(0)
    op = dragonc.load(EXAMPLES / "benchmarks" / "recurrences.dragon")[name]
    arguments, d_y = getattr(recurrence_inputs, name)(1, 256, 1, 64, 64), torch.randn(1, 256, 1, 64).bfloat16()
    expected = value_and_gradients(op.compile("interp"), {key: x.double() for key, x in arguments.items()}, d_y)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with rounding_as_on_a_card(), chunks_of(64):
        found = value_and_gradients(op.compile("triton"), {key: x.to(device) for key, x in arguments.items()}, d_y)
    errors = {key: ((found[key] - x).norm() / x.norm()).item() / ONE_ROUNDING for key, x in expected.items()}
    assert all(errors[key] <= most[key] for key in most), errors


def test_inference_keeps_its_16_bit_products():
    plan = forward_plan("benchmarks/recurrences:gla", {"B": 1, "T": 1024, "H": 2, "K": 64, "V": 64}, scans="chunked")
    assert {product.operand_type for product in statements(plan, MatMul)} == {DType.BF16}
