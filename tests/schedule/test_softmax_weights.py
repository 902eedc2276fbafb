"""Training that saves a long softmax's weights in place of its scores."""

import numpy as np
import pytest
import torch

import dragonc
from dragonc.backends.triton.passes.reuse import reusable_arguments
from dragonc.interpreter import interpret
from dragonc.ir.program import SizeFacts
from dragonc.ir.traverse import all_tensors
from dragonc.ir.types import DType
from dragonc.kernel_ir.plan import buffer_bytes
from dragonc.schedule.prepare.softmax_weights import with_weights_for
from tests.support.formulas import assert_near_in_norm
from tests.support.gluon import HOPPER
from tests.support.plans import definition_of, training_plans
from tests.support.rewriting import backward, forward, program_of

HEAD_LOSS = "benchmarks/dense:head_loss"
LOSS = """(x: float[T, E], w: float[V, E], bias: float[V], labels: i32[T]) -> (loss: float[T]) {
    logits[t, v] = sum[e](x[t, e] * w[v, e]) + bias[v]
    top[t] = max[v](logits[t, v])
    loss[t] = log(sum[v](exp(logits[t, v] - top[t]))) + top[t] - logits[t, labels[t]]
}"""


def test_a_loss_over_a_vocabulary_holds_one_matrix_in_bf16_and_runs_three_products():
    tokens, width, words = 8192, 2048, 65536
    plans = training_plans(HEAD_LOSS, {"T": tokens, "E": width, "V": words}, ["x", "w"], HOPPER)
    assert [saved.dtype for saved in plans[0].results if saved.shape == (tokens, words)] == [DType.BF16]
    ((gradient, weights),) = reusable_arguments(plans[1]).items()
    assert weights.shape == (tokens, words) and weights.name.startswith("saved")
    assert plans[0].scratch_bytes({}) < 2**25 and plans[1].scratch_bytes({}) == buffer_bytes(gradient, {})
    assert sum(step.report.matrix_operations for plan in plans for step in plan.launches) == 6 * tokens * width * words


@pytest.mark.parametrize("words", [512, 700])
@pytest.mark.parametrize(
    "last_part",
    [0, -1e4, 1e4, -np.inf, np.inf, np.nan],
    ids=["level", "far below", "far above", "masked", "inf", "nan"],
)
@pytest.mark.parametrize("make", [forward, backward])
def test_results_and_gradients_are_those_as_written(make, last_part, words):
    program, rng = make(program_of(LOSS, T=3, E=4, V=words)), np.random.default_rng(0)
    (scores,) = (tensor for tensor in all_tensors(program.roots) if tensor.label == "logits")
    rewritten = program.with_roots(with_weights_for(scores, program.roots, SizeFacts({})))
    assert "logits_scale" in {tensor.label for tensor in all_tensors(rewritten.roots)}
    arguments = {node.name: rng.standard_normal(node.shape) for node in program.inputs} | {"labels": np.arange(3)}
    arguments["bias"][256:] += last_part
    for found, expected in zip(*(interpret(each, arguments, {}) for each in (rewritten, program)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("confidence", [0, 0.03])
def test_bf16_keeps_the_small_gradient_of_a_confident_model(confidence):
    """At the greater confidence, the right word has a probability of about 0.998."""
    torch.manual_seed(0)
    w, labels = torch.randn(32000, 2048, device="cuda") / 2, torch.randint(32000, (4000,), device="cuda")
    x = torch.randn(4000, 2048, device="cuda") / 64 + 1.1 * confidence * w[labels]
    narrow = [tensor.bfloat16().requires_grad_() for tensor in (x, w)]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    found = dragonc.Op(definition_of(HEAD_LOSS))(*narrow, labels.int())
    expected = torch.nn.functional.cross_entropy(wide[0] @ wide[1].T, labels)
    assert found.item() == pytest.approx(expected.item(), abs=1e-4)
    for name, a, b in zip("xw", torch.autograd.grad(found, narrow), torch.autograd.grad(expected, wide), strict=True):
        assert_near_in_norm(name, a, b.cpu(), 6e-3)
