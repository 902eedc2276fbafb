import gc

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dragonc
from tests.support.cuda import no_waiting
from tests.support.plans import PER_HEAD_PROJECTION, scan_over_rows

pytestmark = pytest.mark.gpu

TEXT = """
op dense(x: float[T, E], w: float[E, N], gain: f32 = 1.0) -> (y: float[T, N]) {
    y[t, n] = tanh(sum[e](x[t, e] * w[e, n])) * gain
}
op lookup(table: float[V], ids: i32[T]) -> (y: float[T]) { y[t] = table[ids[t]] }
"""
OPS = dragonc.parse(TEXT)
DENSE = OPS["dense"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def dense(x, w, gain=1.0):
    return torch.tanh(x @ w) * gain


def leaves(rows=64):
    return [(torch.randn(shape, device="cuda") / 4).requires_grad_() for shape in ((rows, 32), (32, 64), ())]


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), inputs)


def test_no_call_waits_for_the_device():
    inputs, ids = leaves(), torch.tensor([1, 2**40], device="cuda")
    with no_waiting():
        found = with_gradients(DENSE, *inputs)
        with_number, with_host_scalar = DENSE(*inputs[:2], 0.5), DENSE(*inputs[:2], torch.tensor(0.5))
        picked = OPS["lookup"](inputs[0][0], ids)
    assert_close(found, with_gradients(dense, *inputs), **CLOSE)
    assert_close((with_number, with_host_scalar), (dense(*inputs[:2], 0.5),) * 2, **CLOSE)
    assert picked.tolist() == [inputs[0][0, 1].item(), 0]


def test_a_cuda_graph_replays_forward_and_backward():
    inputs, graph, side = leaves(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradients(DENSE, *inputs)
    with torch.cuda.graph(graph, stream=side):
        captured = with_gradients(DENSE, *inputs)
    fresh = leaves()
    for static, value in zip(inputs, fresh, strict=True):
        static.detach().copy_(value.detach())
    graph.replay()
    assert_close(captured, with_gradients(dense, *fresh), **CLOSE)


def test_kernels_run_on_the_current_stream():
    x, w, _ = (leaf.detach() for leaf in leaves())
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    DENSE(late, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        y = DENSE(late.copy_(x), w)
    side.synchronize()
    assert_close(y, dense(x, w), **CLOSE)


def test_kernels_run_on_the_device_of_the_arguments():
    x, w, _ = (leaf.detach().to(torch.cuda.device_count() - 1) for leaf in leaves())
    assert_close(DENSE(x, w), dense(x, w), **CLOSE)


def test_host_arguments_go_to_the_gpu_and_back():
    inputs = [leaf.detach().cpu().requires_grad_() for leaf in leaves()]
    assert_close(with_gradients(DENSE.compile("triton"), *inputs), with_gradients(dense, *inputs), **CLOSE)
    y = DENSE.compile("triton")(*(leaf.detach().numpy() for leaf in inputs))
    np.testing.assert_allclose(y, dense(*inputs).detach().numpy(), **CLOSE)


def test_the_interpreter_returns_to_the_gpu():
    inputs = leaves()
    assert_close(with_gradients(DENSE.compile("interp"), *inputs), with_gradients(dense, *inputs), **CLOSE)


def test_autocast_gives_bf16_results_and_f32_gradients():
    inputs = leaves()
    y, *gradients = with_gradients(torch.autocast("cuda", torch.bfloat16)(DENSE), *inputs)
    assert y.dtype == torch.bfloat16 and all(gradient.dtype == torch.float32 for gradient in gradients)
    for actual, expected in zip((y, *gradients), with_gradients(dense, *inputs), strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_saved_tensors_may_visit_the_cpu():
    inputs = leaves()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        found = with_gradients(DENSE, *inputs)
    assert_close(found, with_gradients(dense, *inputs), **CLOSE)


def test_inductor_compiles_around_an_op():
    compiled = torch.compile(lambda x, w, gain: DENSE(x.sin(), w, gain) + 1, fullgraph=True, dynamic=True)
    for rows in (70, 300):
        inputs = leaves(rows)
        expected = with_gradients(lambda x, w, gain: dense(x.sin(), w, gain) + 1, *inputs)
        assert_close(with_gradients(compiled, *inputs), expected, rtol=1e-3, atol=1e-3)


def test_nearby_lengths_compile_a_kernel_at_most_four_times(monkeypatch):
    from triton import knobs

    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda *, fn, **_: compiled.append(fn.name))
    op = dragonc.parse(TEXT)["dense"]
    for length in range(1000, 1101):
        x, w, _ = (leaf.detach() for leaf in leaves(length))
        assert_close(op(x, w), dense(x, w), **CLOSE)
    assert 1 <= max(map(compiled.count, compiled)) <= 4


def test_memory_stays_flat_while_the_state_is_passed_back():
    q, decay = torch.randn(2, 2, 1, 64, device="cuda"), torch.full((2,), 0.5, device="cuda")
    state, allocated = None, []
    gc.collect()
    for _ in range(1000):
        _, state = dragonc.ops.recurrent_attention(q, q, state, decay)
        allocated.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert max(allocated[10:]) <= allocated[10]
    assert_close(state, q.mT @ q, **CLOSE)


def test_a_large_product_takes_an_unaligned_argument_and_replays_in_a_graph():
    """At this size its tiles go through descriptors, and `x` is both an operand and summed."""
    (op,) = dragonc.parse("""op normed(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) {
        y[t, n] = sum[e](x[t, e] * w[e, n]) * rsqrt(sum[e](x[t, e] * x[t, e]))
    }""").values()
    x = torch.randn(40_000 * 1000 + 1, device="cuda").bfloat16()[1:].view(40_000, 1000)
    w, graph = torch.randn(1000, 248, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    op(x, w)
    with torch.cuda.graph(graph):
        y = op(x, w)
    x.normal_()
    graph.replay()
    assert_close(y.float(), x.float() @ w.float() / x.float().norm(dim=1, keepdim=True), rtol=1e-2, atol=1e-2)


def test_a_large_product_takes_an_operand_with_heads_between_its_rows_and_columns():
    op = dragonc.parse(PER_HEAD_PROJECTION)["main"]
    x, w = (torch.randn(shape, device="cuda").bfloat16() / 8 for shape in ((8192, 8, 1024), (8, 1024, 1024)))
    assert_close(op(x, w).float(), torch.einsum("the,hen->thn", x.float(), w.float()), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("update", ["s[i] * sum[k](x[t, i, k])", "max[k](x[t, i, k]) - s[i]"])
def test_a_state_is_not_taken_for_a_running_total(update):
    op, x = dragonc.parse(scan_over_rows(update))["main"], torch.randn(6, 16384, 64) / 8
    assert_close([y.cpu() for y in op(x.cuda())], list(op(x)), **CLOSE)
