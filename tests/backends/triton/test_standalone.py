"""Modules from `dragonc compile --target triton`, whose sizes stay open, against the interpreter."""

import numpy as np
import pytest
import torch

import dragonc
from dragonc.driver.source import Source
from dragonc.frontend import standard_definitions
from dragonc.ir.types import Kind
from dragonc.runtime.triton.launch import import_source
from tests.differential.compare import poisoned
from tests.support.arguments import random_arguments
from tests.support.commands import succeeds
from tests.support.formulas import as_tuple
from tests.support.small_tiles import assert_all_same

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"B": 1, "H": 2, "T": 3, "E": 6, "N": 5, "D": 3, "M": 1, "K": 2, "X": 3, "O": 3, "I": 64, "group": 64}


def compiled(*arguments):
    return import_source(succeeds("compile", *arguments, "--target", "triton"))


def assert_agree(function, op, arguments):
    with poisoned(), np.errstate(all="ignore"):
        found = function(**{name: x.to(DEVICE) for name, x in arguments.items()})
    assert_all_same(as_tuple(found), as_tuple(op.compile("interp")(**arguments)))


def assert_agree_in_every_form(function, op, signature):
    """With `H|1` both ways, with and without the optional arguments, and with no rows."""
    optional = {parameter.name for parameter in signature.parameters if parameter.default is not None}
    assert_agree(function, op, random_arguments(signature, SIZES))
    shared = random_arguments(signature, SIZES, shared=True)
    assert_agree(function, op, {name: x for name, x in shared.items() if name not in optional})
    assert_agree(function, op, random_arguments(signature, SIZES | {"B": 0, "M": 0}))


@pytest.mark.parametrize("name", standard_definitions())
def test_a_standard_op_and_its_gradient(name):
    source, op = Source.of(standard_definitions()[name]), getattr(dragonc.ops, name)
    # A scale's gradient is one sum in hundreds of parts, which is slow to interpret.
    wrt = [p.name for p in source.signature.parameters if p.dtype.kind is Kind.FLOAT and p.shape]
    differentiable = bool(wrt) and any(result.dtype.kind is Kind.FLOAT for result in source.signature.results)
    # The tables of decays for whole chunks would take Triton's interpreter minutes.
    fixed = ["--dim", "T=3,H=2,N=5,D=3"] * (name == "recurrent_attention")
    module = compiled("--op", name, *fixed, *["--grad", "--wrt", ",".join(wrt)] * differentiable)
    assert_agree_in_every_form(getattr(module, name), op, source.signature)
    if differentiable:
        signature = source.vjp(wrt).signature
        assert_agree_in_every_form(getattr(module, signature.name), op.vjp(wrt), signature)


def test_strided_arguments_and_numbers():
    x, w = torch.randn(1, 1, 6, 3, device=DEVICE).mT, torch.randn(1, 6, 1, device=DEVICE).expand(2, 6, 5)
    found = compiled("--op", "relu_lowrank").relu_lowrank(x, w, 0.25)
    assert_all_same([found], [(x @ w - 0.25).relu()])


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"w": torch.ones(2, 7, 5)}, r"w is .* \[2, 7, 5\].* expected .* \[2, 6, 5\]"),
        ({"x": torch.ones(1, 3, 3, 6)}, r"x is .* \[1, 3, 3, 6\].* expected .* \[1, 2, 3, 6\]"),
        ({"w": torch.ones(2, 6, 5).half()}, "w is torch.float16 .* expected torch.float32"),
        ({"mask": torch.ones(4)}, "mask is"),
        ({"threshold": torch.ones(2)}, "threshold is"),
        ({"x": torch.ones(6)}, "too few axes"),
    ],
)
def test_a_wrong_argument_is_refused(wrong, message):
    arguments = random_arguments(standard_definitions()["relu_lowrank"].signature, SIZES) | wrong
    with pytest.raises(ValueError, match=message):
        compiled("--op", "relu_lowrank").relu_lowrank(**{name: x.to(DEVICE) for name, x in arguments.items()})


def test_parameters_keep_names_that_kernels_need_for_themselves(tmp_path):
    file = tmp_path / "names.dragon"
    file.write_text("""op main(sign: f32[N], params: f32[N], program: f32[N], x: i32[N]) -> (tl: f32[N], range: i32) {
        tl[lambda] = tanh(sign[lambda]) * params[lambda] ** program[lambda - 1]
        range = sum[torch](x[torch] // N)
    }""")
    op = dragonc.load(file)["main"]
    values = torch.linspace(0.5, 2, 5)
    arguments = {"sign": -values, "params": values, "program": values / 2, "x": (-9 * values).int()}
    assert_agree(compiled(file).main, op, arguments)
