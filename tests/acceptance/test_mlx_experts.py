"""The expert ops read weights exactly as MLX writes them, negative scales included."""

import numpy as np
import pytest
import torch

import dragonc
import dragonc.wgsl
from dragonc.runtime.triton.launch import import_source
from tests.support.commands import succeeds
from tests.support.formulas import Draw


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_selected_pair_matches_gather_qmm(bits, group, target):
    import mlx.core as mx

    draw = Draw(bits * group)
    x, selected = draw.normal(3, 256), np.int32([[4, 0], [2, 2], [1, 3]])
    banks, expected = [], []
    for _ in ("gate", "up"):
        bank = mx.quantize(mx.array(draw.normal(5, 24, 256)), group_size=group, bits=bits)
        rows = mx.array(x[:, None, None])
        product = mx.gather_qmm(rows, *bank, rhs_indices=mx.array(selected), group_size=group, bits=bits)
        banks += map(np.array, bank)
        expected.append(np.array(product)[:, :, 0])
    assert (banks[1] < 0).any()

    actual = getattr(dragonc.ops, f"selected_pair_u{bits}").compile(target)(x, selected, *banks, group=group)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("float16", 5e-3), ("bfloat16", 3e-2)])
def test_mlx_arrays_fit_as_they_are(dtype, tolerance, target):
    import mlx.core as mx

    if (target, dtype) == ("triton", "bfloat16") and not torch.cuda.is_available():
        pytest.skip("bf16 on Triton needs a GPU")
    draw, dtype = Draw(1), getattr(mx, dtype)
    x = mx.array(draw.normal(128, 3)).astype(dtype).T
    picks = mx.argpartition(mx.array(draw.normal(3, 5)), 2)[:, :2]
    bank = mx.quantize(mx.array(draw.normal(5, 24, 128)).astype(dtype))
    assert picks.dtype == mx.uint32
    wide = [array.astype(mx.float32) for array in (x[:, None, None], *bank[1:])]
    expected = np.array(mx.gather_qmm(wide[0], bank[0], *wide[1:], rhs_indices=picks))[:, :, 0]

    op = dragonc.ops.selected_pair_u4.compile(target)
    gate, _ = op(x, picks, *bank, *bank)
    assert np.linalg.norm(gate.astype(np.float32) - expected) < tolerance * np.linalg.norm(expected)
    beside_torch, _ = op(x, torch.from_numpy(np.array(picks)), *bank, *bank)
    np.testing.assert_allclose(beside_torch.float(), gate.astype(np.float32), rtol=tolerance, atol=tolerance)


def test_uint32_saturates_but_packed_words_keep_their_bits(target, tmp_path):
    text = (
        "op f(x: i32[N], s: i32, w: u8[packed 4]) -> (y: i32[N], z: i32, top: i32) { y[n] = x[n]\nz = s\ntop = w[3] }"
    )
    op = dragonc.parse(text)["f"].compile(target)
    arrays = [np.uint32([7, 2**31 - 1, 2**31, 2**32 - 1]), np.array(2**31, np.uint32), np.uint32([0xF0000000])]
    tensors = [torch.from_numpy(array) for array in arrays]
    found = [op(*arrays), op(*tensors)]
    (tmp_path / "f.dragon").write_text(text)
    if target == "wgsl":
        found.append([result.numpy() for result in op(*map(dragonc.wgsl.to_device, arrays))])
    if target == "triton":
        module = import_source(succeeds("compile", tmp_path / "f.dragon", "--target", "triton"))
        found.append(module.f(*(tensor.to("cuda" if torch.cuda.is_available() else "cpu") for tensor in tensors)))
    np.savez(tmp_path / "in.npz", **dict(zip("xsw", arrays, strict=True)))
    succeeds(
        "run", tmp_path / "f.dragon", "--target", target, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    )
    found.append(dict(np.load(tmp_path / "out.npz")).values())
    for results in found:
        assert [result.tolist() for result in results] == [[7, *[2**31 - 1] * 3], 2**31 - 1, 0xF0]


def test_mlx_bf16_in_files_and_on_the_device(tmp_path):
    import mlx.core as mx

    arrays = {"x": mx.array([1.5, -2.0], mx.bfloat16), "picks": mx.array([1, 0], mx.uint32)}
    assert dragonc.wgsl.to_device(arrays["x"]).numpy().tolist() == [1.5, -2.0]
    (tmp_path / "f.dragon").write_text("op f(x: float[N], picks: i32[N]) -> (y: f32[N]) { y[n] = x[picks[n]] }")
    mx.savez(tmp_path / "in.npz", **arrays)
    mx.save_safetensors(tmp_path / "in.safetensors", arrays)
    for name in ("in.npz", "in.safetensors"):
        succeeds("run", tmp_path / "f.dragon", "--inputs", tmp_path / name, "-o", tmp_path / "out.npz")
        assert np.load(tmp_path / "out.npz")["y"].tolist() == [-2.0, 1.5]
