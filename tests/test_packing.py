import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonc
from dragonc.ir.types import DType


def test_the_first_value_takes_the_lowest_bits():
    assert_array_equal(dragonc.pack([1, -1, 2, -128, 3], "i8").view(np.uint32), [0x8002FF01, 3])
    assert_array_equal(dragonc.pack([-2, 1], "i2"), [0b0110])


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u4", "i2", "u2"])
@pytest.mark.parametrize("size", [0, 1, 16, 37])
def test_unpack_undoes_pack(dtype, size):
    values = np.random.default_rng(0).integers(*DType(dtype).limits, (3, size, 2), endpoint=True)
    words = dragonc.pack(values, dtype, axis=1)
    assert (words.dtype, words.shape) == (np.int32, (3, -(-size // DType(dtype).lanes), 2))
    assert_array_equal(dragonc.unpack(words, dtype, axis=1, size=size), values)
    assert not dragonc.unpack(words.view(np.uint32), dtype, axis=1)[:, size:].any()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_affine_codes_rebuild_the_weights(bits, dtype):
    weights = np.random.default_rng(0).normal(size=(4, 64)).astype(dtype)
    weights[0], weights[1] = 0, 3
    words, scales, biases = dragonc.quantize_affine(weights, bits, group=32)
    assert (scales.shape, scales.dtype, biases.dtype) == ((4, 2), dtype, dtype)
    scales, biases = (part.astype(np.float32).repeat(32, -1) for part in (scales, biases))
    rebuilt = dragonc.unpack(words, f"u{bits}") * scales + biases
    assert_allclose(rebuilt[:2], weights[:2].astype(np.float32), atol=1e-4)
    # The grid is moved to hold 0 and the largest magnitude, which may leave the far end a step short.
    assert (np.abs(rebuilt - weights.astype(np.float32))[2:] <= 1.5 * np.abs(scales[2:])).all()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: dragonc.pack([16], "u4"), "holds 0 to 15"),
        (lambda: dragonc.pack([1.0], "u4"), "takes integers"),
        (lambda: dragonc.pack([1], "u3"), "not a packed type"),
        (lambda: dragonc.pack([1], "u4", axis=1), "no axis 1"),
        (lambda: dragonc.unpack(np.int64([1]), "u4"), "int32 or uint32"),
        (lambda: dragonc.unpack(np.int32([1]), "u4", size=9), "up to 8"),
        (lambda: dragonc.quantize_affine(np.ones(48)), "groups of 64"),
        (lambda: dragonc.quantize_affine(np.full(64, np.nan)), "NaN"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises(dragonc.DragonError, match=message):
        call()
