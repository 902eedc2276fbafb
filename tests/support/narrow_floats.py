"""Makes Triton's CPU interpreter round as a card does. By itself it truncates to bf16, and multiplies the raw bits."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from dragonc.runtime import targets


def _widened(tile):
    if tile.dtype.scalar != tl.bfloat16:
        return tile
    return TensorHandle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _nearest_bf16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)


def _truncated_to_tf32(tile):
    return TensorHandle((tile.data.view(np.uint32) & 0xFFFFE000).view(np.float32), tl.float32)


@contextmanager
def rounding_as_on_a_card():
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def rounding_cast(builder, tile, dtype):
        tile = _widened(tile)
        return _nearest_bf16(tile.data) if dtype.scalar == tl.bfloat16 else cast(builder, tile, dtype)

    def rounding_dot(builder, left, right, addend, precision, *rest):
        is_tf32 = left.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32
        return dot(builder, *map(_truncated_to_tf32 if is_tf32 else _widened, (left, right)), addend, precision, *rest)

    with (
        patch.multiple(InterpreterBuilder, cast_impl=rounding_cast, create_dot=rounding_dot),
        patch.object(targets, "_refuse_interpreted_bf16"),
    ):
        yield
