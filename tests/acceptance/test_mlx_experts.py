"""The expert ops read weights exactly as MLX writes them, negative scales included."""

import numpy as np
import pytest

import dragonc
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
