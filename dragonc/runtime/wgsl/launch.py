"""Runs plans on a WebGPU device, through wgpu."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from dragonc.backends.wgsl.emit.manifest import LOOP_ALARM, Description, evaluate_size
from dragonc.backends.wgsl.emit.storage import Limits
from dragonc.driver.cache import cached
from dragonc.errors import ArgumentError
from dragonc.ir.dims import extent
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Plan
from dragonc.runtime.wgsl.array import DeviceArray, as_array, to_device
from dragonc.runtime.wgsl.commands import Commands, Shaders
from dragonc.runtime.wgsl.device import WebGpuDevice, adapter_name, choose_device, current_device, usable_adapters
from dragonc.runtime.wgsl.encoding import BoundCommand
from dragonc.runtime.wgsl.memory import Memory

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
        self._tensors = [buffer.name for buffer in plan.arguments if buffer.role is not Role.NUMBER]
        written = {buffer.name for launch in plan.launches for buffer in launch.kernel.writes}
        self._written = [(at, buffer.name) for at, buffer in enumerate(plan.arguments) if buffer.name in written]
        self._general = lru_cache(_SIZES_KEPT)(lambda limits: _described(plan, limits, {}))
        self._commands = lru_cache(_SIZES_KEPT)(self._prepare)

    def __call__(self, *arguments: Any, sizes: Mapping[str, int]) -> tuple[Any, ...]:
        held = [argument._device for argument in arguments if isinstance(argument, DeviceArray)]
        device = self._one_device(held)
        shapes = [_stored_shape(result, sizes) for result in self.plan.results]
        results = list(zip((result.name for result in self.plan.results), shapes, self._types, strict=True))
        updated = {name: arguments[at] for at, name in self._written if not isinstance(arguments[at], DeviceArray)}
        with self._bound(device, arguments, sizes, {}) as (commands, buffers):
            if device.capture is None:
                wanted = [(name, array.shape, np.dtype(array.dtype.name)) for name, array in updated.items()]
                found = self._run(device, commands, buffers, wanted if held else wanted + results)
                for name, array in updated.items():
                    array[...] = found.pop(name)
                if not held:
                    return tuple(found.values())
            elif updated:
                problem = "is written in place, so a recording needs it as a DeviceArray"
                raise ArgumentError(f"{self.plan.name}: argument '{next(iter(updated))}' {problem}")
            else:
                device.capture.commands += commands
            pool = (device.capture or device).pool
            return tuple(DeviceArray(device, pool, buffers.pop(name), shape, dtype) for name, shape, dtype in results)

    def _run(
        self,
        device: WebGpuDevice,
        commands: Sequence[BoundCommand],
        buffers: Mapping[str, Memory],
        wanted: Sequence[tuple[str, tuple[int, ...], np.dtype[Any]]],
    ) -> dict[str, np.ndarray]:
        """Submit the commands, and read back the buffers whose names, shapes and types are `wanted`."""
        ranges = [(buffers[name], prod(shape) * dtype.itemsize) for name, shape, dtype in wanted]
        alarm = buffers.get(LOOP_ALARM)
        data = device.run(commands, [*ranges, (alarm, 4)] if alarm else ranges)
        if alarm:
            device.check_loop_alarm(self.plan.name, alarm, data.pop())
        return {name: as_array(part, shape, dtype) for part, (name, shape, dtype) in zip(data, wanted, strict=True)}

    def launch_seconds(self, *arguments: Any, sizes: Mapping[str, int]) -> list[float]:
        """Return the device time of each of the plan's launches: how much longer a call takes for each repeat of it."""
        device = current_device()
        arguments = tuple(to_device(value) if isinstance(value, np.ndarray) else value for value in arguments)

        def timed(repeats: Mapping[int, int]) -> float:
            with self._bound(device, arguments, sizes, repeats) as (commands, _):
                encoded = device.encoded(commands)
                device.wait()
                start = time.perf_counter()
                device.submit(encoded)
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
        current = current_device()
        if held and held[0] is not current:
            with current.lock:
                current.refuse_while_recording(f"a call of {self.plan.name} on another adapter")
        return held[0] if held else current

    def _prepare(self, device: WebGpuDevice, known: tuple[tuple[str, int], ...]) -> Commands:
        sizes, description = dict(known), self._general(device.limits)
        views = (view for kernel in description.program["kernels"] for view in kernel["bindings"])
        if any(evaluate_size(view["bytes"], sizes) > device.limits.binding_bytes for view in views):
            description = _described(self.plan, device.limits, sizes)
        return Commands(device, description, sizes)

    @contextmanager
    def _bound(
        self, device: WebGpuDevice, arguments: Sequence[Any], sizes: Mapping[str, int], repeats: Mapping[int, int]
    ) -> Iterator[tuple[list[BoundCommand], dict[str, Memory]]]:
        """Yield the call's commands and buffers. Those of its own that are left there go back to the pool."""
        given = {buffer.name: value for buffer, value in zip(self.plan.arguments, arguments, strict=True)}
        with device.lock:
            commands = self._commands(device, tuple(sizes.items()))
            borrowed = self._borrow(device, given, commands.checks_loops)
            buffers, pool = dict(borrowed), (device.capture or device).pool
            try:
                for name in self._tensors:
                    if name not in borrowed:
                        buffers[name] = device.upload(given[name])
                if commands.checks_loops and LOOP_ALARM not in borrowed:
                    buffers[LOOP_ALARM] = device.upload(np.zeros(2, np.uint32))
                buffers |= {result.name: pool.take(commands.bytes[result.name]) for result in self.plan.results}
                yield commands.bind(buffers, given, repeats), buffers
            finally:
                for name in reversed(buffers):
                    if name not in borrowed:
                        pool.give_back(buffers[name])
                device.trim()

    def _borrow(self, device: WebGpuDevice, given: Mapping[str, Any], checks_loops: bool) -> dict[str, Memory]:
        """Return the memory that outlives the call. For a recording, that includes what must be uploaded."""
        if (capture := device.capture) is None:
            return {name: value._memory for name, value in given.items() if isinstance(value, DeviceArray)}
        arrays = {name: to_device(given[name]) for name in self._tensors}
        capture.kept += [array for array in arrays.values() if array._pool is not capture.pool]
        borrowed = {name: array._memory for name, array in arrays.items()}
        if checks_loops:
            if capture.loop_alarm is None:
                capture.kept.append(alarm := to_device(np.zeros(2, np.uint32)))
                capture.loop_alarm = alarm._memory
            borrowed[LOOP_ALARM] = capture.loop_alarm
        return borrowed


load_plan = LoadedPlan
