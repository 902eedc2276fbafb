import io
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import dragonc
from dragonc.resources import PACKAGE

OPS = dragonc.parse("""
op double(x: float[T]) -> (y: float[T]) { y[t] = 2 * x[t] }
op dense(
    x: float[T, E], w: float[E, N], rows: i32, cap: f32, flip: bool, bias: float[N] = 0.5, shift: const = 0,
) -> (y: float[T, N], total: f32) {
    y[t, n] = minimum(sum[e](x[t - shift, e] * w[e, n]) + bias[n], cap) * where(flip, -rows, rows)
    total = sum[t, n](y[t, n])
}
op add_to(x: float[T], inout sums: float[T]) -> () { sums[t] = sums[t] + x[t] }
op swap(x: float[T], inout held: float[T]) -> (old: float[T]) {
    old[t] = held[t]
    held[t] = x[t]
}
""")
DOUBLE, DENSE, ADD_TO, SWAP = OPS.values()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def layer(x, w):
    return DENSE(x, w, x.shape[0], float("inf"), True, shift=1)[0].sin()


@pytest.mark.parametrize("way", ["plain", "strict", "decomposed"])
def test_a_loaded_program_takes_any_length_and_trains(way):
    x, w = torch.randn(7, 3), torch.randn(3, 4, requires_grad=True)
    shapes = (({0: torch.export.Dim("rows")}, None),)
    program = torch.export.export(Calling(layer), (x[:5], w), dynamic_shapes=shapes, strict=way == "strict")
    loaded = reloaded(program.run_decompositions({}) if way == "decomposed" else program)
    assert "dragonc.exported" in loaded.code
    found, expected = loaded(x, w), layer(x, w)
    assert_close((found, torch.autograd.grad(found.sum(), w)), (expected, torch.autograd.grad(expected.sum(), w)))
    with torch.inference_mode():
        assert_close(loaded(x, w), expected)


def test_a_loaded_program_can_be_mapped_and_compiled():
    x = torch.randn(2, 3)
    loaded = reloaded(torch.export.export(Calling(DOUBLE), (x[0],)))
    assert_close(torch.vmap(loaded)(x), 2 * x)
    assert_close(torch.compile(loaded, backend="aot_eager", fullgraph=True)(x[0]), 2 * x[0])


def test_maps_are_saved_in_the_ops_that_they_decompose_into():
    def mapped(x, w):
        return torch.vmap(torch.vmap(layer, (None, 0)), (1, None))(x, w)

    x, w = torch.randn(5, 2, 3), torch.randn(6, 3, 4)
    loaded = reloaded(torch.export.export(Calling(mapped), (x, w)).run_decompositions({}))
    assert "dragonc.exported" in loaded.code and "dragonc.launch" not in loaded.code
    assert_close(loaded(x, w), mapped(x, w))


def test_autocast_outlasts_decomposition():
    def narrow(x):
        with torch.autocast("cpu", torch.bfloat16):
            return DOUBLE(x)

    x = torch.randn(3)
    assert_close(reloaded(torch.export.export(Calling(narrow), (x,)).run_decompositions({}))(x), 2 * x.bfloat16())


def test_a_loaded_program_writes_in_place():
    def step(x, state):
        ADD_TO(x, state)
        return SWAP(x, state)

    x, state = torch.arange(3.0), torch.ones(3)
    loaded = reloaded(torch.export.export(Calling(step), (x, state.clone())))
    assert (loaded(x, state).tolist(), state.tolist()) == ([1, 2, 3], [0, 1, 2])


def test_a_new_process_that_imports_dragonc_first_loads_it_and_counts(tmp_path):
    x, w = torch.ones(2, 3), torch.ones(3, 4) / 4
    torch.export.save(torch.export.export(Calling(layer), (x, w)), tmp_path / "layer.pt2")
    script = f"""
import importlib.util, sys, dragonc
assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
import torch
assert type(torch.__loader__).__name__ == "SourceFileLoader"
from torch.utils.flop_counter import FlopCounterMode
loaded = torch.export.load({str(tmp_path / "layer.pt2")!r}).module()
with FlopCounterMode(display=False) as counter:
    print(loaded(torch.ones(2, 3), torch.ones(3, 4) / 4).tolist(), counter.get_total_flops())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent)
    assert printed == f"{layer(x, w).tolist()} {2 * 2 * 3 * 4}\n"


def test_a_new_process_that_imports_torch_first_has_the_operators_but_not_the_compiler():
    script = "import sys, torch, dragonc; torch.ops.dragonc.exported; sys.exit('dragonc.ir' in sys.modules)"
    subprocess.check_call([sys.executable, "-c", script], cwd=PACKAGE.parent)
