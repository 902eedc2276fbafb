"""The number of documents is a run-time size: one set of kernels serves every batch."""

import re
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import dragonc
from dragonc.runtime import targets
from tests.support.arguments import results_and_gradients
from tests.support.commands import succeeds
from tests.support.cuda import no_waiting
from tests.support.formulas import as_tuple

TEXT = """
op smooth(x: float[T, E], offsets: i32[N + 1]) -> (y: float[T, E], s: f32[N, E]) {
    s[n, e] = 0.0
    scan t < T by n in offsets {
        s[n, e] = sigmoid(x[t, e]) * s[n, e] + x[t, e]
        y[t, e] = s[n, e]
    }
}
op memory(k: float[T, E], offsets: i32[N + 1]) -> (y: float[T, E]) {
    s[n < N, i < E, j < E] = 0.0
    scan t < T by n in offsets {
        s[n, i, j] = 0.9 * s[n, i, j] + k[t, i] * k[t, j]
        y[t, j] = sum[i](k[t, i] * s[n, i, j])
    }
}
op attend(x: float[T, E], offsets: i32[N + 1]) -> (y: float[T, E]) {
    doc[t < T] = sum[n](offsets[n] <= t)
    y[t, e] = sum[s](where(doc[s] == doc[t], sum[i](x[t, i] * x[s, i]), 0.0) * x[s, e])
}
op routed(x: float[T, E], offsets: i32[N + 1]) -> (y: float[T, E]) {
    w[g < 8, i < E, o < E] = x[8 * g + i, o]
    chosen[t < T] = sum[n](offsets[n] <= t) % 9 - 1
    y[t, o] = sum[i](x[t, i] * w[chosen[t], i, o])
}
op next_token_loss(table: float[V, V], tokens: i32[T + 1]) -> (loss: f32) {
    loss = sum[t < T](table[tokens[t], tokens[t + 1]])
}
"""
COUNTS = (3, 1, 16, 0, 2, 33)


def batch(count, steps, width, device="cpu"):
    offsets = torch.randint(steps + 1, (count + 1,), dtype=torch.int32).sort().values
    return (torch.randn(steps, width) / 4).to(device), offsets.to(device)


def outcome(op, x, offsets):
    return results_and_gradients(lambda x, offsets: op(x, offsets), {"x": x, "offsets": offsets})


@pytest.mark.parametrize(("name", "target"), [("smooth", "triton"), ("smooth", "wgsl"), ("attend", "wgsl")])
def test_no_count_is_planned_for_again(name, target):
    op = dragonc.parse(TEXT)[name]
    with patch.object(targets, "load", wraps=targets.load) as load:
        for count in COUNTS:
            arguments = batch(count, 12, 4)
            assert_close(outcome(op.compile(target), *arguments), outcome(op, *arguments), rtol=1e-4, atol=1e-4)
    assert load.call_count == 2  # Forward and backward.


def test_a_standalone_module_tells_triton_not_to_specialise_on_the_count(tmp_path):
    (tmp_path / "ops.dragon").write_text(TEXT)
    module = succeeds("compile", tmp_path / "ops.dragon", "--op", "smooth", "--dim", "T=4096,E=64")
    kernels = re.findall(r"@triton\.jit([^@]*?)\ndef \w+_kernel\(([^)]*\bN\b[^)]*)\)", module)
    assert kernels and all(re.search(r'do_not_specialize=.*"N"', options, re.DOTALL) for options, _ in kernels)


def test_a_number_of_tokens_is_an_ordinary_size():
    op = dragonc.parse(TEXT)["next_token_loss"].compile("wgsl")
    with patch.object(targets, "load", wraps=targets.load) as load:
        assert op(torch.ones(3, 3), torch.zeros(9, dtype=torch.int32)) == 8
    assert load.call_args.args[2].fixed["T"] == 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smooth", "memory", "attend", "routed"])
def test_triton_compiles_once_and_nothing_waits_for_the_device(name, monkeypatch):
    from triton import knobs

    op, compiled = dragonc.parse(TEXT)[name], []
    outcome(op, *batch(5, 1024, 32, "cuda"))
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda *, fn, **_: compiled.append(fn.name))
    for count in COUNTS:
        x, offsets = batch(count, 1024, 32, "cuda")
        with no_waiting():
            y = as_tuple(op(x.requires_grad_(), offsets))
            torch.autograd.grad(y, x, [torch.ones_like(result) for result in y])
        assert_close(y, as_tuple(op.compile("interp")(x.detach(), offsets)), rtol=1e-3, atol=1e-3)
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smooth", "memory", "attend", "routed"])
def test_a_cuda_graph_follows_the_offsets(name):
    """Fewer documents than were captured are padded with empty ones."""
    op, (x, offsets), graph = dragonc.parse(TEXT)[name], batch(8, 1024, 32, "cuda"), torch.cuda.CUDAGraph()
    d_y, vjp = torch.randn_like(x), op.vjp()

    def both(forward, backward):
        return forward(x, offsets), backward(x, offsets, d_y=d_y)

    both(op, vjp)
    with torch.cuda.graph(graph):
        captured = both(op, vjp)
    for count in (8, 2):
        offsets.fill_(1024)[: count + 1] = batch(count, 1024, 32, "cuda")[1]
        graph.replay()
        assert_close(captured, both(op.compile("interp"), vjp.compile("interp")), rtol=1e-3, atol=1e-2)
