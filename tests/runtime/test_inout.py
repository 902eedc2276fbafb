"""`inout` arguments from NumPy, torch and a standalone module: what is written, and what is refused first."""

import pickle

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import dragonc
from dragonc.runtime.triton.launch import import_source
from tests.support.commands import succeeds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = """
op add(x: float[N], inout total: float[N]) -> () { total[i] = total[i] + x[i] }
op push(k: float[D], inout at: i32, inout cache: float[S, D]) -> (y: float[D]) {
    cache[at, d] = k[d]
    at = at + 1
    y[d] = sum[s](where(s < at, cache[s, d], 0.0))
}
"""
OPS = dragonc.parse(TEXT)
ADD, PUSH = OPS["add"], OPS["push"]


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    file = tmp_path_factory.mktemp("inout") / "ops.dragon"
    file.write_text(TEXT)
    return import_source(succeeds("compile", file, "--dim", "D=3"))


@pytest.fixture(params=["interp", "triton", "standalone"])
def ops(request):
    """`add` and `push`, for tensors."""
    if request.param == "standalone":
        module = request.getfixturevalue("standalone")
        return module.add, module.push
    return ADD.compile(request.param), PUSH.compile(request.param)


def ramp(*shape):
    return torch.arange(float(np.prod(shape)), device=DEVICE).reshape(shape)


def empty_cache():
    return torch.zeros((), dtype=torch.int32, device=DEVICE), torch.zeros(4, 3, device=DEVICE)


def test_tensors_are_written_where_they_lie(ops):
    add, push = ops
    memory, (at, cache) = ramp(4, 2), empty_cache()
    assert add(memory[:, 0], memory[:, 1]) is None
    assert memory.tolist() == [[0, 1], [2, 5], [4, 9], [6, 13]]
    cache = cache.T.contiguous().T
    sums = [push(k, at, cache) for k in ramp(2, 3)]
    assert_close((torch.stack(sums), cache[:2], at.item()), (ramp(2, 3).cumsum(0), ramp(2, 3), 2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda m: (m[:4], m[:4]), "overlaps"),
        (lambda m: (m[3:7], m[:4]), "overlaps"),
        (lambda m: (m[1:5], m[::2]), "overlaps"),
        (lambda m: (m[4:], m[:1].expand(4)), "share memory"),
        (lambda m: (m[4:].clone().requires_grad_(), m[:4]), "requires a gradient"),
        (lambda m: (m[4:], m[:4].half()), "float16|float32"),
        (lambda m: (m[4:], 0.0), "tensor"),
        (lambda m: (m[4:], torch.inference_mode()(torch.clone)(m[:4])), "read-only"),
    ],
)
def test_tensors_are_refused_before_anything_is_written(ops, arguments, words):
    memory = ramp(8)
    with pytest.raises((dragonc.DragonError, ValueError, TypeError), match=words):
        ops[0](*arguments(memory))
    assert torch.equal(memory, ramp(8))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda m: (m[:4], m[6:2:-1]), "overlaps 'x'"),
        (lambda m: (m[4:], np.broadcast_to(m[:4], 4)), "read-only"),
        (lambda m: (m[4:], np.lib.stride_tricks.as_strided(m, (4,), (2,))), "share memory"),
        (lambda m: (m[4:], m[:4].view(m.dtype.newbyteorder())), "swapped bytes"),
        (lambda m: (m[4:].astype(np.float64), m[:4]), "float64"),
        (lambda m: (m[4:], m[:4].tolist()), "is a list"),
    ],
)
def test_arrays_are_refused_before_anything_is_written(target, arguments, words):
    memory = np.arange(8, dtype=np.float32)
    with pytest.raises(dragonc.DragonError, match=words):
        ADD.compile(target)(*arguments(memory))
    assert memory.tolist() == list(range(8))


def test_a_reversed_array_is_written(target):
    memory = np.arange(8, dtype=np.float32)
    pickle.loads(pickle.dumps(ADD.compile(target)))(memory[4:], memory[3::-1])
    assert memory.tolist() == [7, 7, 7, 7, 4, 5, 6, 7]


def test_an_array_among_tensors_is_written(target):
    total = np.ones(4, np.float32)
    ADD.compile(target)(torch.arange(4.0), total)
    assert total.tolist() == [1, 2, 3, 4]


def test_an_integer_is_never_converted():
    with pytest.raises(dragonc.DragonError, match=r"'at' has type int64"):
        PUSH(ramp(3), torch.zeros((), dtype=torch.int64), ramp(4, 3))


def test_there_is_no_vjp():
    with pytest.raises(dragonc.DragonError, match="`inout` parameter 'at', so it has no gradient"):
        PUSH.vjp()


def test_autograd_learns_of_a_write(ops):
    weight = ramp(4).requires_grad_()
    loss = weight.square().sum()
    with torch.no_grad():
        ops[0](ramp(4), weight)
    assert weight.tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_writes_its_own_tensors(ops):
    with torch.inference_mode():
        total = ramp(4)
        ops[0](ramp(4), total)
    assert total.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_under_autocast_the_written_tensor_sets_the_precision(dtype):
    total = ramp(4).to(dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        ADD(ramp(4), total)
    assert total.tolist() == [0, 2, 4, 6]


def decode(k, at, caches, total):
    before = caches.sum()
    y = PUSH.compile("triton")(2 * k, at, caches[1])
    ADD.compile("triton")(y, total)
    return before, y, caches.sum()


def assert_decodes_as_eagerly(step):
    def outcome(run):
        state = empty_cache()[0], torch.zeros(2, 4, 3, device=DEVICE), ramp(3)
        for tensor in state:
            torch._dynamo.mark_static_address(tensor)
        return [[y.clone() for y in run(k, *state)] for k in ramp(4, 3)], state

    torch.compiler.reset()
    assert_close(outcome(step), outcome(decode))


def test_a_traced_graph_keeps_the_writes_in_order():
    counter = CompileCounterWithBackend("aot_eager")
    assert_decodes_as_eagerly(torch.compile(decode, backend=counter, fullgraph=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_traced_call_refuses_an_overlap(dynamic):
    memory = ramp(8)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="'total' is `inout`, but overlaps 'x'"):
        torch.compile(lambda m: ADD(m[1:], m[:-1]), backend="aot_eager", fullgraph=True, dynamic=dynamic)(memory)
    assert torch.equal(memory, ramp(8))


def test_a_copy_that_inductor_drops_still_keeps_arguments_apart():
    memory = ramp(8)
    torch.compile(lambda m: ADD.compile("triton")(m[:4].clone(), m[1:5]), fullgraph=True)(memory)
    assert memory.tolist() == [0, 1, 3, 5, 7, 5, 6, 7]


def test_opcheck_passes():
    torch.library.opcheck(*PUSH.torch_operator(ramp(3), *empty_cache()))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_keeps_the_writes_in_order(mode):
    assert_decodes_as_eagerly(torch.compile(decode, mode=mode, fullgraph=True))


@pytest.mark.gpu
def test_inductor_makes_no_copy_of_a_cache():
    step, (at, _) = torch.compile(lambda *given: PUSH(*given) + 1, fullgraph=True), empty_cache()
    k, cache = ramp(256), torch.zeros(2**16, 256, device="cuda")
    step(k, at, cache)
    torch.cuda.reset_peak_memory_stats()
    assert_close(step(k, at, cache), 2 * k + 1)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < cache.nbytes / 4


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_writes_the_next_row():
    k, (at, cache), graph = ramp(3), empty_cache(), torch.cuda.CUDAGraph()
    PUSH(k, *empty_cache())
    with torch.cuda.graph(graph):
        y = PUSH(k, at, cache)
    for row in ramp(4, 3):
        k.copy_(row)
        graph.replay()
    assert_close((y, cache, at.item()), (ramp(4, 3).sum(0), ramp(4, 3), 4))


@pytest.mark.gpu
def test_a_counter_on_the_host_is_written_too():
    at, cache = torch.ones((), dtype=torch.int32), empty_cache()[1]
    PUSH(ramp(3), at, cache)
    assert at.item() == 2 and cache[1].tolist() == [0, 1, 2]
