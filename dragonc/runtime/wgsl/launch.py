"""Runs plans on a WebGPU device, through wgpu."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import wgpu

from dragonc.backends.wgsl.emit.manifest import LOOP_ALARM, Description, evaluate_size
from dragonc.backends.wgsl.emit.storage import Limits
from dragonc.driver.cache import cached
from dragonc.errors import ArgumentError, TargetError
from dragonc.ir.dims import extent
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Plan
from dragonc.runtime.wgsl.array import DeviceArray, as_array, to_device
from dragonc.runtime.wgsl.commands import Commands, Shaders
from dragonc.runtime.wgsl.device import WebGpuDevice, adapter_name, choose_device, current_device, usable_adapters

_SIZES_KEPT = 64
_TIMED_SECONDS, _TIMED_REPEATS = 0.02, (1, 6, 36, 216, 1296)


def adapters() -> list[str]:
    """Return the adapters that can be used, the default first."""
    return [adapter_name(adapter) for adapter in usable_adapters()]


def use_adapter(name: str) -> str:
    """Send later calls to the first adapter whose name contains `name`, and return its full name."""
    return choose_device(name).name


def _stored_shape(result: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = tuple(extent(dim, sizes) for dim in result.shape)
    return (*shape[:-1], shape[-1] // result.dtype.lanes) if result.in_words else shape


def _described(plan: Plan, limits: Limits, sizes: dict[str, int]) -> Shaders:
    def emit() -> Shaders:
        description = Description(plan, limits, sizes)
        return Shaders(description.program, description.files)

    return cached(("shaders", plan, limits, sizes), emit)


class LoadedPlan:
    """Takes the plan's arguments in their stored types, and the run-time sizes. Each call is one submission."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._types = [
            np.dtype(STORAGE_NAMES[DType.I32 if result.in_words else result.dtype]) for result in plan.results
        ]
        self._general = lru_cache(_SIZES_KEPT)(lambda limits: _described(plan, limits, {}))
        self._commands = lru_cache(_SIZES_KEPT)(self._prepare)

    def __call__(self, *arguments: Any, sizes: Mapping[str, int]) -> tuple[Any, ...]:
        held = [argument._device for argument in arguments if isinstance(argument, DeviceArray)]
        device = self._one_device(held)
        shapes = [_stored_shape(result, sizes) for result in self.plan.results]
        with self._recorded(device, arguments, sizes, {}) as (encoder, buffers, checks_loops):
            results = [buffers[result.name] for result in self.plan.results]
            wanted = (
                []
                if held
                else [(b, prod(s) * t.itemsize) for b, s, t in zip(results, shapes, self._types, strict=True)]
            )
            data = device.submit(encoder, [*wanted, *([(buffers[LOOP_ALARM], 4)] if checks_loops else [])])
            if checks_loops and any(data.pop()):
                raise TargetError(
                    f"{self.plan.name}: the driver of {device.name} ends a shader's loops after 65,535 iterations, and "
                    "these sizes need more; use shorter inputs, a GPU or a newer Mesa"
                )
            if not held:
                return tuple(map(as_array, data, shapes, self._types))
            kept = [buffers.pop(result.name) for result in self.plan.results]
            return tuple(DeviceArray(device, *parts) for parts in zip(kept, shapes, self._types, strict=True))

    def launch_seconds(self, *arguments: Any, sizes: Mapping[str, int]) -> list[float]:
        """Return the device time of each of the plan's launches: how much longer a call takes for each repeat of it."""
        device = current_device()
        arguments = tuple(to_device(value) if isinstance(value, np.ndarray) else value for value in arguments)

        def timed(repeats: Mapping[int, int]) -> float:
            with self._recorded(device, arguments, sizes, repeats) as (encoder, _, _):
                device.wait()
                start = time.perf_counter()
                device.submit(encoder)
                device.wait()
                return time.perf_counter() - start

        def per_repeat(kernel: int, once: float) -> float:
            # The wait for a submission varies by a millisecond, so the repeats must take much longer than that.
            for extra in _TIMED_REPEATS:
                if (added := min(timed({kernel: 1 + extra}) for _ in range(3)) - once) >= _TIMED_SECONDS:
                    break
            return max(added, 0.0) / extra

        once = min(timed({}) for _ in range(3))
        return [per_repeat(kernel, once) for kernel in range(len(self.plan.launches))]

    def _one_device(self, held: Sequence[WebGpuDevice]) -> WebGpuDevice:
        if other := next((device for device in held if device is not held[0]), None):
            raise ArgumentError(f"{self.plan.name}: arguments lie on both {held[0].name} and {other.name}")
        return held[0] if held else current_device()

    def _prepare(self, device: WebGpuDevice, known: tuple[tuple[str, int], ...]) -> Commands:
        sizes, description = dict(known), self._general(device.limits)
        views = (view for kernel in description.program["kernels"] for view in kernel["bindings"])
        if any(evaluate_size(view["bytes"], sizes) > device.limits.binding_bytes for view in views):
            description = _described(self.plan, device.limits, sizes)
        return Commands(device, description, sizes)

    @contextmanager
    def _recorded(
        self, device: WebGpuDevice, arguments: Sequence[Any], sizes: Mapping[str, int], repeats: Mapping[int, int]
    ) -> Iterator[tuple[wgpu.GPUCommandEncoder, dict[str, wgpu.GPUBuffer], bool]]:
        """Yield the call's commands and buffers, and whether it checks its loops.

        Buffers left there go back to the pool.
        """
        given = dict(zip(self.plan.arguments, arguments, strict=True))
        borrowed = {buffer.name: value._buffer for buffer, value in given.items() if isinstance(value, DeviceArray)}
        buffers = dict(borrowed)
        with device.lock:
            try:
                commands = self._commands(device, tuple(sizes.items()))
                for buffer, value in given.items():
                    if buffer.role is not Role.NUMBER and buffer.name not in borrowed:
                        buffers[buffer.name] = device.upload(value)
                numbers = {buffer.name: value for buffer, value in given.items()}
                if commands.checks_loops:
                    buffers[LOOP_ALARM] = device.upload(np.zeros(2, np.uint32))
                buffers |= {result.name: device.pool.take(commands.bytes[result.name]) for result in self.plan.results}
                yield commands.record(buffers, numbers, repeats), buffers, commands.checks_loops
            finally:
                for name in reversed(buffers):
                    if name not in borrowed:
                        device.pool.give_back(buffers[name])
                device.trim()


load_plan = LoadedPlan
