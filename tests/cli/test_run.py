from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

from tests.support.commands import command, succeeds
from tests.support.formulas import Draw

X, W = Draw(0).normal(3, 1, 7), Draw(1).normal(2, 7)
Y = 2 * (X * W + 0.5).sum(2)


def run_scaled(program, inputs, *options, output="out.npz"):
    return command("run", program, "--op", "scaled", "--inputs", inputs, "-o", output, *options)


def test_reads_npz_and_writes_safetensors(program, target):
    np.savez("in.npz", x=X, w=np.asfortranarray(W))
    assert run_scaled(program, "in.npz", "--target", target, output="out.safetensors").status == 0
    np.testing.assert_allclose(load_file("out.safetensors")["y"], Y, rtol=1e-5, atol=1e-5)


def test_runs_the_gradient_with_a_const_from_the_file(program):
    save_file({"x": X, "w": W, "times": np.array(5), "d_y": np.ones((3, 2), np.float32)}, "in.safetensors")
    assert run_scaled(program, "in.safetensors", "--grad", "--wrt", "bias").status == 0
    assert np.load("out.npz")["grad_bias"].tolist() == [30.0] * 7


def test_a_python_float_in_the_file_does_not_widen_the_call(program):
    np.savez("in.npz", x=np.float32([1.2, -3]), scale=0.5)
    succeeds("run", program, "--op", "rounded", "--target", "wgsl", "--inputs", "in.npz", "-o", "out.npz")
    assert np.load("out.npz")["file"].tolist() == [2, -6]


def test_bf16_goes_through_safetensors_and_is_refused_by_npz(program):
    save_file({"x": X.astype(ml_dtypes.bfloat16), "w": W.astype(ml_dtypes.bfloat16)}, "in.safetensors")
    assert run_scaled(program, "in.safetensors", output="out.safetensors").status == 0
    assert load_file("out.safetensors")["y"].dtype == ml_dtypes.bfloat16
    assert "write a .safetensors file" in run_scaled(program, "in.safetensors").err


def test_dtype_converts_the_floats(program):
    np.savez("in.npz", x=X.astype(np.float64), w=W)
    assert run_scaled(program, "in.npz", "--dtype", "f16").status == 0
    assert np.load("out.npz")["y"].dtype == np.float16


@pytest.mark.filterwarnings("error")
def test_a_value_that_dtype_cannot_hold_is_named(program):
    np.savez("in.npz", x=X, w=np.full_like(W, -70000))
    outcome = run_scaled(program, "in.npz", "--dtype", "f16")
    assert (outcome.status, Path("out.npz").exists()) == (1, False)
    assert "in.npz: 'w' holds -70000, but f16 reaches only 65504" in outcome.err
    np.savez("in.npz", x=X, w=np.where(W > 0, 65519, -np.inf))
    assert run_scaled(program, "in.npz", "--dtype", "f16").status == 0


def test_an_fp8_tensor_is_refused_only_if_it_is_used(program):
    tensors = {"x": torch.tensor(X), "w": torch.tensor(W)}
    fp8 = tensors["w"].to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors | {"other": fp8}, "in.safetensors")
    assert run_scaled(program, "in.safetensors").status == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], Y, rtol=1e-5, atol=1e-5)
    safetensors.torch.save_file(tensors | {"w": fp8}, "in.safetensors")
    assert "'w' has the element type F8_E4M3" in run_scaled(program, "in.safetensors").err


def test_a_misspelt_optional_is_not_passed_over_in_silence(program):
    np.savez("in.npz", x=X, w=W, bais=W[0])
    assert "no parameter for bais" in run_scaled(program, "in.npz").err


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"x": X}, "lacks 'w'"),
        ({"x": X, "w": np.array([{}])}, "'w' holds pickled Python objects"),
        ({"x": X, "w": W.astype(np.int32)}, "'w' has type int32"),
        ({"x": X, "w": np.array([["a"]])}, "'w' has type str"),
        ({"x": X, "w": W[:, :5]}, "'w' has shape [2, 5]; expected [2, 7]"),
    ],
)
def test_wrong_tensors_are_named_with_their_file(program, tensors, message):
    np.savez("in.npz", **tensors)
    Path("out.npz").write_bytes(b"earlier")
    outcome = run_scaled(program, "in.npz")
    assert (outcome.status, Path("out.npz").read_bytes()) == (1, b"earlier")
    assert "in.npz" in outcome.err
    assert message in outcome.err


@pytest.mark.parametrize("name", ["in.npz", "in.safetensors"])
def test_every_truncation_is_reported(program, name):
    np.savez_compressed("in.npz", x=X, w=W)
    save_file({"x": X, "w": W}, "in.safetensors")
    whole = Path(name).read_bytes()
    for length in range(0, len(whole), 41):
        Path(name).write_bytes(whole[:length])
        outcome = run_scaled(program, name)
        assert outcome.status == 1
        assert f"{name} is truncated" in outcome.err


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ("absent.npz", "out.npz", "cannot read absent.npz"),
        ("in.pt", "out.npz", "in.pt: a tensor file's name must end in"),
        ("in.npz", "out.txt", "out.txt: a tensor file's name must end in"),
        ("in.npz", "folder.npz", "it is a folder"),
    ],
)
def test_wrong_paths(program, inputs, output, message):
    np.savez("in.npz", x=X, w=W)
    Path("folder.npz").mkdir()
    outcome = run_scaled(program, inputs, output=output)
    assert outcome.status == 1
    assert message in outcome.err
