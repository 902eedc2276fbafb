"""Arrays that stay on the GPU between calls on the target "wgsl"."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from dragonc.errors import ArgumentError
from dragonc.ir.types import I32_MAX, I32_MIN, STORAGE_NAMES, DType
from dragonc.runtime.values import plain_value

if TYPE_CHECKING:
    from dragonc.runtime.wgsl.device import WebGpuDevice
    from dragonc.runtime.wgsl.memory import Memory, Pool

_STORABLE = ["uint32", *(name for dtype, name in STORAGE_NAMES.items() if dtype is not DType.F64)]


class DeviceArray:
    """A dense array on a WebGPU device. Its memory is reused once nothing refers to it."""

    def __init__(
        self, device: WebGpuDevice, pool: Pool, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._device, self._pool, self._memory = device, pool, memory
        self.shape, self.dtype = shape, dtype

    def wait(self) -> None:
        """Return once it has been computed."""
        self._device.wait()

    def numpy(self) -> np.ndarray:
        """Wait for the calls that compute it, and copy it to the host."""
        with self._device.lock:
            self._device.refuse_while_recording("reading a DeviceArray")
            (data,) = self._device.run((), [(self._memory, prod(self.shape) * self.dtype.itemsize)])
        return as_array(data, self.shape, self.dtype)

    def write(self, values: Any) -> None:
        """Replace its contents for later calls, without waiting. `values` is broadcast to its shape."""
        array = _storable(values, self.dtype)
        try:
            array = array if array.shape == self.shape else np.broadcast_to(array, self.shape)
        except ValueError:
            raise ArgumentError(f"cannot write values of shape {list(array.shape)} to {self!r}") from None
        with self._device.lock:
            self._device.refuse_while_recording("writing a DeviceArray")
            self._device.write(self._memory, array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the handle would free the memory twice.
        return to_device, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on {self._device.name}>"

    def __del__(self) -> None:
        self._pool.give_back(self._memory)


def to_device(array: Any) -> DeviceArray:
    """Copy an array to the device. A call that is given a DeviceArray returns DeviceArrays, without waiting."""
    from dragonc.runtime.wgsl.device import current_device  # It imports wgpu.

    if isinstance(array, DeviceArray) and array._device is current_device():
        return array
    array = np.asarray(array if isinstance(array, np.generic) else plain_value(array))
    if array.dtype.name == "int64":
        array = np.asarray(np.clip(array, I32_MIN, I32_MAX), np.int32)
    if array.dtype.name not in _STORABLE:
        raise ArgumentError(f"a DeviceArray cannot hold {array.dtype}; convert it to one of {', '.join(_STORABLE)}")
    device = current_device()
    with device.lock:
        uploaded = DeviceArray(device, device.pool, device.upload(array), array.shape, np.dtype(array.dtype.name))
        # Uploads wait in host memory for the next submission.
        device.run(())
    return uploaded


def _storable(values: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Floats are rounded. Any other type must hold the values exactly."""
    given = np.asarray(plain_value(values))
    if given.dtype.kind not in "biuf" and given.dtype.name != "bfloat16":
        raise ArgumentError(f"cannot write values of type {given.dtype} to a DeviceArray")
    with np.errstate(over="ignore", invalid="ignore"):
        stored = given.astype(dtype, copy=False)
    if dtype.kind in "biu" and not (stored == given).all():
        raise ArgumentError(f"cannot write {given[stored != given].flat[0]} to a DeviceArray of {dtype}")
    return stored


def as_array(data: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.frombuffer(data, dtype, prod(shape)).reshape(shape)
