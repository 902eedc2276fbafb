"""A backward pass that takes over the memory of what was saved for it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dragonc
from dragonc.backends.triton import H100
from dragonc.backends.triton.passes.reuse import reusable_arguments
from dragonc.ir.types import DType
from tests.support.plans import definition_of, training_plans
from tests.support.small_tiles import assert_all_same, planning_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE = {"T": 8192, "E": 4096}


def op_of(result):
    return f"""op main(x: float[T, E], w: float[E, 1024]) -> (y: float[T, 1024]) {{
        z[t, n] = sum[e](x[t, e] * w[e, n])
        y[t, n] = {result}
    }}"""


WAVE = op_of("sin(z[t, n]) * tanh(z[t, n])")


@pytest.fixture
def wave():
    """The compiled op, its arguments, a cotangent and the right gradients."""
    torch.manual_seed(0)
    x, w = (torch.randn(shape, device=DEVICE).requires_grad_() for shape in ((37, 5), (5, 1024)))
    cotangent = torch.randn(37, 1024, device=DEVICE)
    expected = torch.autograd.grad((x @ w).sin() * (x @ w).tanh(), (x, w), cotangent)
    with planning_for(H100, LARGE) as plans:
        yield dragonc.Op(definition_of(WAVE)).compile("triton"), (x, w), cotangent, expected
    assert any(map(reusable_arguments, plans))


def test_the_saved_tensor_is_overwritten_and_nothing_of_the_callers(wave):
    run, arguments, cotangent, expected = wave
    y = run(*arguments)
    saved = y.grad_fn.saved_tensors[-1].detach()
    watched = [*arguments, cotangent, y, saved]
    before = [tensor.detach().clone() for tensor in watched]
    assert_all_same(torch.autograd.grad(y, arguments, cotangent), expected)
    assert list(map(torch.equal, watched, before)) == [True, True, True, True, False]


def test_a_retained_graph_keeps_it(wave):
    run, arguments, cotangent, expected = wave
    y = run(*arguments)
    for retains in (True, True, False):
        assert_all_same(torch.autograd.grad(y, arguments, cotangent, retain_graph=retains), expected)


def test_a_pass_that_failed_cannot_be_tried_again_on_what_it_overwrote(wave, monkeypatch):
    run, arguments, cotangent, _ = wave
    y = run(*arguments)
    call = y.grad_fn.call
    gradients = call.gradients

    def failing(*values):
        gradients(*values)
        raise MemoryError

    monkeypatch.setattr(call, "gradients", failing)
    with pytest.raises(MemoryError):
        y.backward(cotangent)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(cotangent)


def test_checkpoints_and_hooks_that_misalign_it(wave):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    run, arguments, cotangent, expected = wave
    with torch.autograd.graph.saved_tensors_hooks(shifted, lambda tensor: tensor):
        hooked = run(*arguments)
    for y in (hooked, checkpoint(run, *arguments, use_reentrant=False)):
        assert_all_same(torch.autograd.grad(y, arguments, cotangent), expected)


def test_a_result_that_the_backward_pass_reads_stays_whole():
    source = op_of("tanh(z[t, n])")
    x, w = (torch.randn(shape, device=DEVICE).requires_grad_() for shape in ((37, 5), (5, 1024)))
    with planning_for(H100, LARGE):
        y = dragonc.Op(definition_of(source)).compile("triton")(x, w)
        y.backward(torch.ones_like(y))
    assert_all_same([y], [(x @ w).tanh()])


def test_a_tensor_that_is_read_at_other_places_is_not_overwritten():
    _, backward = training_plans(op_of("sin(z[t, n] * z[t - 1, n])"), LARGE, ["x", "w"], precision=DType.F32)
    assert backward.arguments[-1].name == "saved_z"
    assert not any(argument.name.startswith("saved") for argument in reusable_arguments(backward).values())
