import json
import pickle
import sys
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import pytest
import torch

import dragonc
from dragonc import op as op_module
from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import ArgumentError
from dragonc.ir.types import DType
from dragonc.runtime import targets
from dragonc.runtime.tuning import cache as tuning_cache
from tests.support.commands import command, succeeds
from tests.support.plans import definition_of

RUNNING = "op main(x: float[T]) -> (y: float[T]) { s = 0.0\n scan t < T { s = 0.5 * s + x[t]\n y[t] = s } }"
LOOKUP = "op main(x: float[V], at: i32[T]) -> (y: float[T]) { y[t] = x[at[t]] }"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def loaded(monkeypatch):
    """The variant of each plan that is made."""
    variants, load = [], targets.load
    monkeypatch.setattr(targets, "load", lambda *given: variants.append(given[2]) or load(*given))
    return variants


@contextmanager
def torch_determinism(**how):
    torch.use_deterministic_algorithms(True, **how)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scans": "fast"}, "scans is 'fast'; choose from 'auto', 'sequential', 'chunked'"),
        ({"rewrite": "no"}, "rewrite is 'no'; it must be True or False"),
        ({"deterministic": None}, "deterministic is None"),
        ({"scans": "chunked", "rewrite": False}, "rewrite=False forbids"),
        ({"tune": True, "deterministic": True}, "by timing"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        dragonc.ops.relu_lowrank.compile("triton", **options)


@pytest.mark.parametrize("flags", ["--scans chunked --no-rewrite", "--tune --deterministic", "--scans fast"])
def test_bad_flags_are_wrong_usage(flags):
    outcome = command("compile", *flags.split())
    assert outcome.status == 2 and flags.split()[0] in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("options", [{"scans": "chunked", "deterministic": True}, {"rewrite": False}], ids=str)
def test_options_reach_gradients_traced_graphs_and_pickles(options, loaded):
    plain = dragonc.parse(RUNNING)["main"]
    op = pickle.loads(pickle.dumps(plain.compile("triton", **options)))
    x = torch.randn(9, device=DEVICE, requires_grad=True)
    expected = plain.compile("interp").vjp()(x.detach(), torch.ones_like(x))
    traced = torch.compile(op.__call__, fullgraph=True, backend="aot_eager")
    for gradient in (
        op.vjp()(x.detach(), torch.ones_like(x)),
        *(torch.autograd.grad(f(x).sum(), x)[0] for f in (op, traced)),
    ):
        torch.testing.assert_close(gradient, expected)
    assert len(loaded) >= 3 and {variant.options for variant in loaded} == {Options(**options)}
    assert op.torch_operator(x)[1][0] != op.compile("triton").torch_operator(x)[1][0]


def test_a_pickle_from_before_the_options_opens():
    op = op_module._restore(Source.of(definition_of(RUNNING)), "interp", False)
    assert op(np.float32([2, 1])).tolist() == [2, 2]


@pytest.mark.parametrize(("flags", "form"), [("--scans chunked", "element-wise"), ("--scans sequential", "sequential")])
def test_explain_shows_the_form_asked_for(flags, form, tmp_path):
    (tmp_path / "running.dragon").write_text(RUNNING)
    report = json.loads(succeeds("explain", tmp_path / "running.dragon", "--dim", "T=300", "--json", *flags.split()))
    assert report["scans"][0]["form"].startswith(form)


def test_run_takes_the_options(tmp_path, monkeypatch, loaded):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "running.dragon").write_text(RUNNING)
    np.savez("in.npz", x=np.float32([2, 1]))
    flags = ("--scans", "sequential", "--no-rewrite", "--deterministic")
    succeeds("run", "running.dragon", "--target", "wgsl", "--inputs", "in.npz", "-o", "out.npz", *flags)
    assert [variant.options for variant in loaded] == [Options("sequential", False, True)]


def test_compiled_output_is_deterministic_when_asked(tmp_path):
    (tmp_path / "lookup.dragon").write_text(LOOKUP)
    options = ("compile", tmp_path / "lookup.dragon", "--grad", "--dim", "V=5,T=99")
    assert "atomic" in succeeds(*options) and "atomic" not in succeeds(*options, "--deterministic")


def test_without_rewrites_a_maximum_is_complete_before_its_sum():
    text = "op main(x: float[R, N]) -> (y: float[R]) { y[r] = sum[n](exp(x[r, n] - max[m](x[r, m]))) }"
    source, sizes = Source.of(definition_of(text)), {"R": 4096, "N": 65536}
    plans = [pipeline.plan(source, Variant(DType.F32, sizes, options=Options(rewrite=r)), H100) for r in (True, False)]
    assert [len(plan.launches) for plan in plans] == [1, 2]


@pytest.mark.parametrize("target", ["triton", "wgsl"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_torchs_setting_is_read_by_each_backward_pass(target, traced, loaded):
    # A name of its own keeps a traced graph from finding the kernels of an equal op.
    op = dragonc.parse(LOOKUP.replace("main", f"lookup_{traced}"))[f"lookup_{traced}"].compile(target)
    x, at = torch.zeros(3, device=DEVICE, requires_grad=True), torch.tensor([2, 0, 2], device=DEVICE)
    call = torch.compile(op.__call__, fullgraph=True, backend="eager") if traced else op
    total = call(x, at).sum()
    torch.autograd.grad(total, x, retain_graph=True)
    with torch_determinism(warn_only=True):
        assert torch.autograd.grad(total, x)[0].tolist() == [1, 0, 2]
    assert [variant.options for variant in loaded] == [
        Options(),
        Options(),
        Options(deterministic=True, warn_only=True),
    ]


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_torchs_setting_holds_for_arrays(target, loaded):
    op, arguments = dragonc.parse(LOOKUP)["main"].compile(target), (np.float32([4, 5]), np.int32([1]))
    op(*arguments)
    with torch_determinism():
        op(*arguments)
    assert [variant.options.deterministic for variant in loaded] == [False, True]


def test_torchs_setting_turns_tuning_off(loaded):
    with torch_determinism():
        assert dragonc.parse(LOOKUP)["main"].compile("triton", tune=True)(np.float32([4, 5]), np.int32([1])) == [5]
    assert [variant.options.deterministic for variant in loaded] == [True]


def test_deterministic_kernels_do_not_depend_on_earlier_calls(loaded):
    for lengths in ([11], [19, 11]):
        op = dragonc.parse(LOOKUP)["main"].compile("wgsl", deterministic=True)
        for length in lengths:
            op(np.zeros(96, np.float32), np.zeros(length, np.int32))
    assert loaded[0] == loaded[2] and loaded[0].fixed == {"V": 96}


def test_the_cache_folder_moves_and_its_keys_cover_the_options(tmp_path, monkeypatch):
    monkeypatch.delenv("DRAGONC_TUNING_DIR", raising=False)
    monkeypatch.setenv("DRAGONC_CACHE_DIR", str(tmp_path))
    program, variants = definition_of(LOOKUP).program, (Variant(), Variant(options=Options(rewrite=False)))
    first, second = (tuning_cache.entry_path("main", program, v, H100, torch.device("cpu")) for v in variants)
    assert first != second and first.parent == tmp_path / "tuning"


@pytest.mark.parametrize("target", ["interp", "wgsl"])
def test_a_call_while_torch_is_half_imported(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", ModuleType("torch"))
    assert dragonc.parse(LOOKUP)["main"].compile(target)(np.float32([4, 5]), np.int32([1])) == [5]
