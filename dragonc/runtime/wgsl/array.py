"""Arrays that stay on the GPU between calls on the target "wgsl"."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from dragonc.errors import ArgumentError
from dragonc.ir.types import I32_MAX, I32_MIN, STORAGE_NAMES, DType
from dragonc.runtime.values import plain_value

if TYPE_CHECKING:
    from wgpu import GPUBuffer

    from dragonc.runtime.wgsl.device import WebGpuDevice

_STORABLE = ["uint32", *(name for dtype, name in STORAGE_NAMES.items() if dtype is not DType.F64)]


class DeviceArray:
    """An immutable, dense array on a WebGPU device. Its memory is reused once nothing refers to it."""

    def __init__(self, device: WebGpuDevice, buffer: GPUBuffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._device, self._buffer = device, buffer
        self.shape, self.dtype = shape, dtype

    def wait(self) -> None:
        """Return once it has been computed."""
        self._device.wait()

    def numpy(self) -> np.ndarray:
        """Wait for the calls that compute it, and copy it to the host."""
        with self._device.lock:
            (data,) = self._device.submit(
                self._device.encoder(), [(self._buffer, prod(self.shape) * self.dtype.itemsize)]
            )
        return as_array(data, self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the handle would free the memory twice.
        return to_device, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on {self._device.name}>"

    def __del__(self) -> None:
        self._device.pool.give_back(self._buffer)


def to_device(array: Any) -> DeviceArray:
    """Copy an array to the device. A call that is given a DeviceArray returns DeviceArrays, without waiting."""
    from dragonc.runtime.wgsl.device import current_device  # It imports wgpu.

    if isinstance(array, DeviceArray) and array._device is current_device():
        return array
    array = np.asarray(plain_value(array))
    if array.dtype.name == "int64":
        array = np.asarray(np.clip(array, I32_MIN, I32_MAX), np.int32)
    if array.dtype.name not in _STORABLE:
        raise ArgumentError(f"a DeviceArray cannot hold {array.dtype}; convert it to one of {', '.join(_STORABLE)}")
    device = current_device()
    with device.lock:
        uploaded = DeviceArray(device, device.upload(array), array.shape, np.dtype(array.dtype.name))
        # Uploads wait in host memory for the next submission.
        device.submit(device.encoder())
    return uploaded


def as_array(data: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.frombuffer(data, dtype, prod(shape)).reshape(shape)
