"""NumPy helpers for packed integers and for weights in MLX's affine format."""

import numpy as np
from numpy.typing import ArrayLike

from dragonc.errors import ArgumentError
from dragonc.ir.types import DType

_PACKED_TYPES = ("i8", "u8", "i4", "u4", "i2", "u2")


def pack(values: ArrayLike, dtype: str, axis: int = -1) -> np.ndarray:
    """Return integers as int32 words along `axis`, with the first value in the lowest bits and spare lanes zero."""
    element, array = _packed_type(dtype), np.asarray(values)
    if array.dtype.kind not in "iub":
        raise ArgumentError(f"pack takes integers, not {array.dtype}")
    low, high = element.limits
    if array.size and (array.min() < low or array.max() > high):
        raise ArgumentError(f"{dtype} holds {low} to {high}, but the values run from {array.min()} to {array.max()}")
    rows = _with_axis_last(array, axis)
    words = np.zeros((*rows.shape[:-1], -(-rows.shape[-1] // element.lanes)), np.uint32)
    for lane in range(element.lanes):
        codes = rows[..., lane :: element.lanes].astype(np.uint32) & (2**element.bits - 1)
        words[..., : codes.shape[-1]] |= codes << (lane * element.bits)
    return np.ascontiguousarray(np.moveaxis(words.view(np.int32), -1, axis))


def unpack(words: ArrayLike, dtype: str, axis: int = -1, size: int | None = None) -> np.ndarray:
    """Return the first `size` values along `axis`, or all, of int32 or uint32 words. They come as int8 or uint8."""
    element, array = _packed_type(dtype), np.asarray(words)
    if array.dtype.name not in ("int32", "uint32"):
        raise ArgumentError(f"packed words are int32 or uint32, not {array.dtype}")
    signed = element.limits[0] < 0
    rows = _with_axis_last(array, axis).astype(np.int32 if signed else np.uint32)
    capacity = rows.shape[-1] * element.lanes
    if size is not None and not 0 <= size <= capacity:
        raise ArgumentError(f"{rows.shape[-1]} words of {dtype} hold up to {capacity} values, not {size}")
    values = np.empty((*rows.shape[:-1], capacity), np.int8 if signed else np.uint8)
    for lane in range(element.lanes):
        # Up to the top of the word and back down, which extends the sign.
        values[..., lane :: element.lanes] = (rows << (32 - (lane + 1) * element.bits)) >> (32 - element.bits)
    return np.ascontiguousarray(np.moveaxis(values[..., :size], -1, axis))


def quantize_affine(weights: ArrayLike, bits: int = 4, group: int = 64) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (packed codes, scales, biases), such that `weights` is near `codes * scales + biases`.

    Each `group` values along the last axis share a scale and a bias, which have the type of `weights`.
    """
    array = np.asarray(weights)
    element = _packed_type(f"u{bits}")
    if array.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise ArgumentError(f"quantize_affine takes floating weights, not {array.dtype}")
    if array.ndim == 0 or group < 1 or array.shape[-1] % group:
        raise ArgumentError(f"the last axis of shape {list(array.shape)} does not split into groups of {group}")
    groups = array.astype(np.float32).reshape(*array.shape[:-1], array.shape[-1] // group, group)
    if not np.isfinite(groups).all():
        raise ArgumentError("the weights hold NaN or infinity")
    top = element.limits[1]
    scales, biases = (part.astype(array.dtype) for part in _affine_grid(groups, top))
    # Codes are chosen against the scales as stored. One that rounded to zero leaves just its bias.
    steps = np.where(scales == 0, np.inf, scales.astype(np.float32))
    codes = np.clip(np.rint((groups - biases.astype(np.float32)) / steps), 0, top).astype(np.uint8)
    return pack(codes.reshape(array.shape), element.value), scales[..., 0], biases[..., 0]


def _affine_grid(groups: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Return scales and biases that represent both 0 and each group's largest magnitude exactly."""
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    from_low = np.abs(low) > np.abs(high)
    edge = np.where(from_low, low, high)
    step = np.maximum((high - low) / top, 1e-7)
    step = np.where(from_low, step, -step)
    steps_to_edge = np.rint(edge / step)
    reaches = steps_to_edge != 0
    return np.where(reaches, edge / np.where(reaches, steps_to_edge, 1), step), np.where(reaches, edge, 0)


def _packed_type(name: str) -> DType:
    if name not in _PACKED_TYPES:
        raise ArgumentError(f"{name!r} is not a packed type; choose from {', '.join(_PACKED_TYPES)}")
    return DType(name)


def _with_axis_last(array: np.ndarray, axis: int) -> np.ndarray:
    if not -array.ndim <= axis < array.ndim:
        raise ArgumentError(f"shape {list(array.shape)} has no axis {axis}")
    return np.moveaxis(array, axis, -1)
