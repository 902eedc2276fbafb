import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from tests.support.commands import command, succeeds

TARGETS = ["ir", "triton", "wgsl"]


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_triton_modules_compute_the_op_and_its_gradient(program):
    succeeds("compile", program, "--op", "scaled", "--grad", "--wrt", "w", "--set", "times=3", "-o", "out")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w = torch.randn(3, 1, 21, device=device), torch.randn(5, 21, device=device)
    y = runpy.run_path("out/scaled.py")["scaled"](x, w)
    torch.testing.assert_close(y, 3 * (x * w + 0.5).sum(2), rtol=1e-5, atol=1e-4)
    grad_w = runpy.run_path("out/scaled.py")["scaled_vjp"](x, w, d_y=torch.ones_like(y))
    torch.testing.assert_close(grad_w, 3 * x.sum(0).expand(5, 21), rtol=1e-5, atol=1e-4)


def test_standard_output_is_one_module_even_for_several_ops(program):
    Path("all.py").write_text(succeeds("compile", program, "--grad"))
    module, device = runpy.run_path("all.py"), "cuda" if torch.cuda.is_available() else "cpu"
    assert module["rounded"](torch.tensor([1.2, -3.0], device=device), 0.5).tolist() == [2, -6]
    assert module["scaled"](torch.ones(1, 1, 2, device=device), torch.ones(1, 2, device=device)).tolist() == [[6.0]]
    assert "scaled_vjp" in module
    assert "rounded_vjp" not in module


def test_options_specialise_the_signature(program):
    options = ["--dim", "N=8,H=2", "--shared", "x", "--without", "bias", "--dtype", "f16"]
    inputs = [line for line in succeeds("compile", program, "--op", "scaled", "--target", "ir", *options).splitlines()]
    assert inputs[:2] == ["input x: f16[B, 1, 8]", "input w: f16[2, 8]"]
    assert not any("input bias" in line for line in inputs)


def test_a_wgsl_bundle_is_complete(program):
    succeeds("compile", program, "--op", "scaled", "--target", "wgsl", "--grad", "--dim", "N=8", "-o", "out")
    manifest = json.loads(Path("out/scaled.json").read_text())
    shaders = {kernel["file"] for part in ("forward", "gradient") for kernel in manifest[part]["kernels"]}
    modules = {f"{stem}.{suffix}" for stem in ("scaled", "dragonc-runtime") for suffix in ("js", "d.ts")}
    assert set(files_in("out")) == {"scaled.json", *shaders, *modules}
    assert "B" in manifest["forward"]["sizes"]
    assert "N" not in manifest["forward"]["sizes"]
    assert '"bias"?: Tensor<Float32Array>;' in Path("out/scaled.d.ts").read_text()


@pytest.mark.parametrize("target", TARGETS)
def test_a_file_as_an_editor_saves_it_gives_the_same_code(program, target):
    clean = succeeds("compile", program, "--target", target)
    text = Path(program).read_text().replace("    ", "\t").replace("{\n", "{ # größe café\n").rstrip()
    Path(program).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert succeeds("compile", program, "--target", target) == clean


@pytest.mark.parametrize("target", TARGETS)
def test_a_file_name_never_becomes_code(program, target):
    name = 'a"""\nINJECTED()\n*/.dragon'.replace("/", "")
    os.rename(program, name)
    succeeds("compile", name, "--target", target, "-o", "out")
    lines = [line for text in files_in("out").values() for line in text.splitlines()]
    assert lines
    assert not any(line.lstrip().startswith(b"INJECTED") for line in lines)


def test_a_failed_compilation_leaves_earlier_files_whole(program):
    succeeds("compile", program, "--target", "ir", "-o", "out")
    before = files_in("out")
    grouped = "op grouped(x: float[N], s: float[N // 4]) -> (y: float) { y = sum[n](x[n] * s[n // 4]) }"
    Path(program).write_text(Path(program).read_text() + grouped)
    outcome = command("compile", program, "--target", "ir", "--dim", "N=6", "-o", "out")
    assert (outcome.status, files_in("out")) == (1, before)
    assert "must divide exactly" in outcome.err


def test_two_ops_cannot_write_one_file(program):
    Path(program).write_text(Path(program).read_text() + "op scaled_vjp(x: float) -> (y: float) { y = x }")
    outcome = command("compile", program, "--target", "ir", "--grad")
    assert outcome.status == 1
    assert "scaled_vjp.ir" in outcome.err


def test_a_module_with_gradients_takes_part_in_autograd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two.dragon").write_text("""
op scale(x: float[N], shift: float[N] = 1.0, scale: f32, lambda: f32 = 2.0) -> (at: i32, y: float[N], z: float[N]) {
    at = argmax[n](x[n])
    y[n] = scale * x[n] * x[n] + shift[n]
    z[n] = lambda * x[n]
}""")
    succeeds("compile", "two.dragon", "--grad", "--wrt", "scale,x", "--without", "d_z", "--dim", "N=3", "-o", "out")
    function, device = runpy.run_path("out/scale.py")["scale_autograd"], "cuda" if torch.cuda.is_available() else "cpu"
    x, scale = torch.tensor([1.0, 3, 2], device=device, requires_grad=True), torch.tensor([0.5], requires_grad=True)
    at, y, z = function(x, scale=scale)
    assert (at.item(), y.tolist(), z.tolist()) == (1, [1.5, 5.5, 3], [2, 6, 4])
    assert [g.tolist() for g in torch.autograd.grad(y.sum(), (x, scale))] == [[1, 3, 2], [14]]
    assert torch.autograd.grad(function(x, scale=2.0)[1].sum(), x)[0].tolist() == [4, 12, 8]
    with pytest.raises(ValueError, match="z has a gradient, but this module was compiled --without"):
        function(x, scale=1.0)[2].sum().backward()
    with pytest.raises(ValueError, match="shift requires a gradient"):
        function(x, x, scale=1.0)[1].sum().backward()
    with pytest.raises(ValueError, match="only first derivatives"):
        torch.autograd.grad(function(x, scale=1.0)[1].sum(), x, create_graph=True)
