import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import dragonc
from dragonc.driver.variant import Variant
from dragonc.runtime.stages import Request
from dragonc.runtime.torch import keys as torch_keys

TEXT = """
op dense(x: float[T, E], w: float[E, N], gain: f32 = 1.0, shift: const = 0) -> (y: float[T, N], total: f32) {
    y[t, n] = tanh(sum[e](x[t - shift, e] * w[e, n])) * gain
    total = sum[t, n](y[t, n])
}
"""
DENSE = dragonc.parse(TEXT)["dense"]


@pytest.fixture(autouse=True)
def fresh_tracer():
    torch.compiler.reset()


def leaves(rows=5):
    return torch.randn(rows, 3, requires_grad=True), torch.randn(3, 4, requires_grad=True)


def assert_same_as_eager(function, compiled, *arguments):
    actual, expected = compiled(*arguments), function(*arguments)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(result.sum(), arguments[:2]) for result in (actual, expected)))


@pytest.mark.parametrize("target", ["interp", "triton"])
def test_one_graph_serves_every_length(target):
    def function(x, w):
        return DENSE.compile(target)(x.sin(), w, x.shape[0], shift=1)[0] * 2

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 9, 16):
        assert_same_as_eager(function, compiled, *leaves(rows))
    assert counter.frame_count == 1


def test_changing_numbers_and_consts_reach_the_op():
    def function(x, w, gain, shift):
        return DENSE(x, w, gain, shift)[1]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for gain, shift in ((0.5, 0), (1.5, 2), (2.5, 3)):
        assert_same_as_eager(function, compiled, *leaves(), gain, shift)


def test_standard_ops_trace_under_autocast():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return dragonc.ops.relu_lowrank(x[None, None], w[None], threshold=0.1)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert compiled(*leaves()).dtype == torch.bfloat16
    assert_same_as_eager(function, compiled, *leaves())


def test_opcheck_passes():
    torch.library.opcheck(*DENSE.compile("triton").torch_operator(*leaves(), 0.5))


def test_keys_depend_on_content_alone():
    def key(text):
        return torch_keys.encode(dragonc.parse(text)["dense"]._runtime, request, ["T"])

    request = Request("interp", Variant(fixed={"E": 3}, absent=frozenset({"gain"})), wrt=("x",), used=("y",))
    assert key(TEXT) == key(TEXT) != key(TEXT.replace("tanh", "sin"))
    assert torch_keys.decode(key(TEXT))[1:] == (request, ["T"])
