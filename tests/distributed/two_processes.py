"""Checks that each of two gloo processes runs. Both have the whole arguments, and so one process's answer."""

import copy
import json
import traceback
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import dragonc
from tests.support.arguments import results_and_gradients
from tests.support.formulas import as_tuple
from tests.support.recurrent_layers import draw

LINEAR = dragonc.parse("""op linear(x: float[T, E], w: float[E, N], b: float[N] = 0.0) -> (y: float[T, N]) {
    y[t, n] = sum[e](x[t, e] * w[e, n]) + b[n]
}""")["linear"]


class Traffic(TorchDispatchMode):
    """Counts the elements that this process hands to collectives."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.namespace == "_c10d_functional" and function.__name__.startswith(("all_", "reduce_")):
            self.elements += args[0].numel()
        return function(*args, **(kwargs or {}))


def sharded(mesh, arguments, dimensions):
    return {
        name: distribute_tensor(x, mesh, [Shard(dimensions[name]) if name in dimensions else Replicate()])
        if torch.is_tensor(x)
        else x
        for name, x in arguments.items()
    }


def assert_as_one_process(mesh, function, arguments, dimensions, placements, plain=None):
    def whole_results(**given):
        results = as_tuple(function(**given))
        assert [result.placements for result in results] == [(placement,) for placement in placements]
        return tuple(result.full_tensor() for result in results)

    given = sharded(mesh, arguments, dimensions)
    found = results_and_gradients(whole_results, given)
    leaves = [x for x in given.values() if torch.is_tensor(x) and x.is_floating_point()]
    assert [x.placements for x in found[len(placements) :]] == [x.placements for x in leaves]
    found = [x.full_tensor() if isinstance(x, DTensor) else x for x in found]
    torch.testing.assert_close(found, list(results_and_gradients(plain or function, arguments)), rtol=1e-4, atol=1e-5)


def layer_along(layer, dimension, mesh):
    tokens, others = draw(layer, B=3)
    of_state = {0: Shard(0), 1: Partial(), 2: Shard(1)}[dimension]
    placements = [Shard(dimension), of_state]
    assert_as_one_process(
        mesh, getattr(dragonc.layers, layer), tokens | others, dict.fromkeys(tokens, dimension), placements
    )


def traffic_along_time_does_not_grow_with_the_length(mesh):
    def elements(length):
        tokens, _ = draw("gated_delta", T=length)
        given = {name: x.requires_grad_() for name, x in sharded(mesh, tokens, dict.fromkeys(tokens, 1)).items()}
        with Traffic() as traffic:
            y, _ = dragonc.layers.gated_delta(**given)
            y.backward(y.detach())
        return traffic.elements

    state, transition = 2 * 4 * 4 * 6, 2 * 4 * 4 * 4
    # One of each goes out, and the gradients of both processes' come back.
    assert elements(8) == elements(40) == 3 * (state + transition)


def a_summed_axis(mesh):
    arguments = {"x": torch.randn(3, 5), "w": torch.randn(5, 4), "b": torch.randn(4)}
    assert_as_one_process(mesh, LINEAR, arguments, {"x": 1, "w": 0}, [Partial()])


def columns_and_then_rows(mesh):
    arguments = {"x": torch.randn(3, 5), "up": torch.randn(5, 7), "down": torch.randn(7, 4), "last": torch.randn(4, 2)}

    def layers(x, up, down, last):
        return LINEAR(LINEAR(LINEAR(x, up).tanh(), down), last)

    assert_as_one_process(mesh, layers, arguments, {"up": 1, "down": 0}, [Replicate()])


def a_plain_tensor_is_a_copy(mesh):
    x, w = torch.randn(5, 3), torch.randn(3, 2, requires_grad=True)
    LINEAR(distribute_tensor(x, mesh, [Shard(0)]), w).full_tensor().sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0)[:, None].expand(3, 2))


def an_axis_without_a_rule_is_gathered_with_a_warning(mesh):
    arguments = {"x": torch.randn(2, 7, 3), "taps": torch.randn(3, 4)}
    with pytest.warns(UserWarning, match="short_conv cannot be split along dimension 1 of 'x'"):
        assert_as_one_process(mesh, dragonc.layers.short_conv, arguments, {"x": 1}, [Replicate()])


def a_pool_sharded_by_head(mesh):
    tokens, others = draw("gated_delta", T=1)
    arguments = {name: x[:, 0] for name, x in tokens.items()} | {"slot": torch.tensor([1, 0]), "pool": others["start"]}
    with torch.inference_mode():
        given = sharded(mesh, copy.deepcopy(arguments), dict.fromkeys([*tokens, "pool"], 1))
        y = dragonc.layers.gated_delta_step(**given)
        expected = dragonc.layers.gated_delta_step(**arguments), arguments["pool"]
        torch.testing.assert_close((y.full_tensor(), given["pool"].full_tensor()), expected)


def fla_along_time(mesh):
    tokens, _ = draw("gated_delta")
    tokens["g"] = tokens.pop("gate")
    function = partial(dragonc.fla.chunk_gated_delta_rule, output_final_state=True, use_qk_l2norm_in_kernel=True)
    assert_as_one_process(mesh, function, tokens, dict.fromkeys(tokens, 1), [Shard(1), Partial()])


def compiled_along_time(mesh):
    tokens, others = draw("gla", T=8)
    op = dragonc.layers.gla
    compiled = torch.compile(lambda **given: op(**given), fullgraph=True, backend="aot_eager")
    assert_as_one_process(mesh, compiled, tokens | others, dict.fromkeys(tokens, 1), [Shard(1), Partial()], op)


def faults_are_named_by_the_whole_shapes(mesh):
    with pytest.raises(dragonc.DragonError, match=r"'w' has shape \[4, 2\]; expected \[6, 2\]"):
        LINEAR(**sharded(mesh, {"x": torch.zeros(2, 6), "w": torch.zeros(4, 2)}, {"x": 1, "w": 0}))


class Block(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.w, self.b = op, torch.nn.Parameter(torch.randn(5, 5)), torch.nn.Parameter(torch.randn(5))

    def forward(self, x):
        return self.op(x, self.w, self.b).tanh()


def training_under_fsdp2(mesh):
    """It frees the weights between the passes, and Triton's kernels read them in place."""
    op = LINEAR if torch.cuda.is_available() else LINEAR.compile("triton")
    plain = torch.nn.Sequential(Block(op), Block(op))
    spread, batches = copy.deepcopy(plain), torch.randn(2, 6, 5)
    for module in (*spread, spread):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for model, rows in ((plain, slice(None)), (spread, slice(dist.get_rank(), None, 2))):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in batches:
            model(batch[rows]).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close([weight.full_tensor() for weight in spread.parameters()], list(plain.parameters()))


CHECKS = {
    f"{layer}_by_{axis}": partial(layer_along, layer, dimension)
    for layer in ("gated_delta", "mamba2")
    for dimension, axis in enumerate(("batch", "time", "head"))
} | {
    check.__name__: check
    for check in (
        traffic_along_time_does_not_grow_with_the_length,
        a_summed_axis,
        columns_and_then_rows,
        a_plain_tensor_is_a_copy,
        an_axis_without_a_rule_is_gathered_with_a_warning,
        a_pool_sharded_by_head,
        fla_along_time,
        compiled_along_time,
        faults_are_named_by_the_whole_shapes,
        training_under_fsdp2,
    )
}


def run(rank, folder):
    """Saves each check's traceback, or None."""
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message=".*cannot be split")
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    mesh, outcomes = init_device_mesh("cpu", (2,)), dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(mesh)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
