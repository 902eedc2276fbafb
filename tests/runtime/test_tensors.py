import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dragonc
from dragonc.runtime import targets

OPS = dragonc.parse("""
op dense(x: float[T, E], w: float[E, N], gain: f32 = 1.0) -> (y: float[T, N]) {
    y[t, n] = tanh(sum[e](x[t, e] * w[e, n])) * gain
}
op pair(x: float[N]) -> (square: float[N], d_square: float[N], sign: i32[N]) {
    square[n] = x[n] * x[n]
    d_square[n] = log(x[n])
    sign[n] = i32(x[n] > 0)
}
op pick(at: i32[N], words: u8[packed N]) -> (y: i32[N]) { y[n] = at[n] - words[n] }
""")


def dense(x, w, gain=1.0):
    return torch.tanh(x @ w) * gain


def leaves(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in ((5, 3), (3, 4), (1,))]


def assert_same_gradients(actual, expected, inputs, cotangent=None):
    cotangent = torch.ones_like(expected) if cotangent is None else cotangent
    found, wanted = (torch.autograd.grad(y, inputs, cotangent, retain_graph=True) for y in (actual, expected))
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_any_cotangent_will_do_again_and_again(target):
    inputs = leaves()
    y, expected = OPS["dense"].compile(target)(*inputs), dense(*inputs)
    assert_close(y, expected)
    for cotangent in (torch.randn(5, 4), torch.randn(4, 5).T, torch.randn(()).expand(5, 4)):
        assert_same_gradients(y, expected, inputs, cotangent)


def test_backward_can_be_differentiated(target):
    x, w, _ = leaves()
    slopes = [
        torch.autograd.grad(f(x, w, 0.5).square().sum(), x, create_graph=True)[0]
        for f in (OPS["dense"].compile(target), dense)
    ]
    assert_same_gradients(*slopes, [x, w])


def test_gradients_match_finite_differences_to_second_order():
    assert torch.autograd.gradcheck(OPS["dense"], leaves(torch.float64), fast_mode=True)
    assert torch.autograd.gradgradcheck(OPS["dense"], leaves(torch.float64), fast_mode=True)


def test_only_the_needed_gradients_are_computed(monkeypatch):
    programs, load = [], targets.load
    monkeypatch.setattr(targets, "load", lambda *args: programs.append(args[1]) or load(*args))
    x, w, _ = leaves()
    OPS["dense"].compile("triton")(x.detach(), w).sum().backward()
    assert [output.name for output in programs[-1].outputs] == ["grad_w"]


def test_an_unused_result_sends_no_gradient(target):
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    square, logarithm, sign = OPS["pair"].compile(target)(x)
    assert not sign.requires_grad
    assert torch.autograd.grad(square.sum(), x, retain_graph=True)[0].tolist() == [0, 4]
    assert torch.autograd.grad((square + logarithm).sum(), x)[0][1] == 4.5


def test_checkpointing_and_offloading_change_nothing(target):
    op, (x, w, _) = OPS["dense"].compile(target), leaves()
    x = x.T.contiguous().T
    assert_same_gradients(checkpoint(op, x, w, 2.0, use_reentrant=False), dense(x, w, 2.0), [x, w])
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        assert_same_gradients(op(x, w, 2.0), dense(x, w, 2.0), [x, w])
    with torch.autograd.graph.save_on_cpu():
        assert_same_gradients(op(x, w, 2.0), dense(x, w, 2.0), [x, w])


def test_writing_to_a_saved_argument_is_caught():
    x, w, _ = leaves()
    y = OPS["dense"](x, w)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autocast_sets_the_working_precision(target):
    x, w, gain = leaves()
    with torch.autocast("cpu", torch.float16):
        y = OPS["dense"].compile(target)(x.half(), w, gain.half())
    assert y.dtype == torch.float16
    assert_close(y.float(), dense(x, w, gain), rtol=1e-2, atol=1e-2)
    gradients = [torch.autograd.grad(result.sum(), [w, gain]) for result in (y, dense(x, w, gain))]
    assert_close(*gradients, rtol=2e-2, atol=2e-2)


def test_bf16_results_can_be_written_in_place():
    x, w, _ = leaves(torch.bfloat16)
    y = OPS["dense"](x, w).mul_(2)
    assert_close(y, dense(x.float(), w.float(), 2).bfloat16())
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.bfloat16


def test_int64_saturates_and_words_may_be_unsigned(target):
    y = OPS["pick"].compile(target)(torch.tensor([2**40, 7]), torch.tensor([0x0201], dtype=torch.uint32))
    assert (y.dtype, y.tolist()) == (torch.int32, [2**31 - 2, 5])


def test_arrays_among_tensors_give_tensors():
    x, w, _ = leaves()
    assert_close(OPS["dense"](x, w.detach().numpy(), np.float32(2)), dense(x, w, 2))


def test_lazy_negation_and_default_devices_are_respected(target):
    op, (x, w, _) = OPS["dense"].compile(target), leaves()
    negated = torch.complex(x, x).conj().imag
    assert_close(op(negated, w), dense(-x, w))
    with torch.device("cpu"):
        assert_same_gradients(op(x, w), dense(x, w), [x, w])


def test_meta_tensors_give_shapes():
    y = OPS["dense"](torch.empty(5, 3, device="meta"), torch.empty(3, 4, device="meta"))
    assert (y.shape, y.device.type) == ((5, 4), "meta")


def test_what_cannot_work_is_refused():
    op, (x, w, _) = OPS["dense"], leaves()
    with pytest.raises(dragonc.DragonError, match="'w' is on meta, but 'x' is on cpu"):
        op(x, w.to("meta"))
    with pytest.raises(dragonc.DragonError, match="'x' is not a dense tensor"):
        op(x.to_sparse(), w)
    with forward_ad.dual_level(), pytest.raises(dragonc.DragonError, match="forward-mode"):
        op(forward_ad.make_dual(x.detach(), x.detach()), w.detach())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_triton_without_a_gpu_says_what_it_can_do(monkeypatch):
    op = dragonc.parse("op f(x: float) -> (y: float) { y = x + 1 }")["f"].compile("triton")
    with pytest.raises(dragonc.DragonError, match="computes bf16 wrongly"):
        op(torch.ones((), dtype=torch.bfloat16))
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(dragonc.DragonError, match=r"needs a GPU.*TRITON_INTERPRET=1"):
        op(torch.ones(()))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_names_the_op():
    x = torch.tensor([1.0, 0.0], requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="'dragonc_pair_Backward' returned"):
        OPS["pair"](x)[1][0].backward()
