"""WebGPU adapters, and one device with its pipelines and its pool of buffers."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from dragonc.backends.wgsl.cost.target import MOST_THREADS
from dragonc.backends.wgsl.emit.manifest import Json
from dragonc.backends.wgsl.emit.shader import MOST_WORKGROUPS
from dragonc.backends.wgsl.emit.storage import VECTOR_BYTES, Limits
from dragonc.backends.wgsl.lower.exchange import WORKGROUP_BYTES
from dragonc.errors import TargetError

ADAPTER_VARIABLE = "DRAGONC_WGSL_ADAPTER"
UNIFORM_STRIDE = 256

_PREFERRED_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_FLOAT_ATOMICS = "shader-float32-atomic"
_MOST_IDLE_BYTES = 2**29
_PIPELINES_KEPT = _BIND_GROUPS_KEPT = 2048
# The host waits this often, or a loop of calls could queue commands faster than they run, without bound.
_MOST_QUEUED_CALLS = 256


_is_forked = False


def _disown_driver() -> None:
    """A fork copies the driver's handles but not its threads, so using or freeing one would wait for ever."""
    global _is_forked
    _is_forked = True
    for handle in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
        handle.__del__ = lambda self: None  # type: ignore[method-assign]


def _refuse_if_forked() -> None:
    if _is_forked:
        raise TargetError(
            "the target 'wgsl' cannot run in a process that was forked after its parent had used it; start workers "
            "with `multiprocessing.get_context('spawn')`, or fork before the first use"
        )


@cache
def usable_adapters() -> list[wgpu.GPUAdapter]:
    """Return the adapters with the fastest kind first.

    wgpu's OpenGL fallback is left out, since it gets integer arithmetic wrong.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown_driver)
    # Without a desktop session, Mesa complains on standard error that this is unset.
    os.environ.setdefault("XDG_RUNTIME_DIR", "/tmp")
    # Mesa's OpenGL driver puts its LLVM in the global namespace, and a later `import triton` then crashes.
    with suppress(RuntimeError):  # The caller has already started wgpu.
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if "GL" not in adapter.info["backend_type"]]
    order = {kind: rank for rank, kind in enumerate(_PREFERRED_TYPES)}
    return sorted(found, key=lambda adapter: order.get(adapter.info["adapter_type"], order["Unknown"]))


def adapter_name(adapter: wgpu.GPUAdapter) -> str:
    return f"{adapter.info['device']} on {adapter.info['backend_type']}"


def find_adapter(fragment: str) -> wgpu.GPUAdapter:
    adapters = usable_adapters()
    if not adapters:
        raise TargetError(
            "the target 'wgsl' found no Vulkan, Metal or Direct3D 12 driver (OpenGL gives wrong results, so it is not "
            "used); for a software driver on Debian or Ubuntu, run "
            "`sudo apt-get install mesa-vulkan-drivers libvulkan1`"
        )
    for adapter in adapters:
        if fragment.lower() in adapter_name(adapter).lower():
            return adapter
    raise TargetError(f"no WebGPU adapter matches {fragment!r}; there are: {'; '.join(map(adapter_name, adapters))}")


class Pool:
    """Idle buffers, by size. The queue runs in order, so a buffer is free as soon as its last use has been recorded."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        self._device = device
        self._idle: dict[int, list[wgpu.GPUBuffer]] = {}
        # The garbage collector may give a buffer back at any moment, so that only appends to this.
        self._returned: deque[wgpu.GPUBuffer] = deque()
        self._wanted: set[int] = set()
        self.bytes = 0

    def take(self, size: int) -> wgpu.GPUBuffer:
        self._collect()
        most = self._device.limits["max-buffer-size"] // VECTOR_BYTES * VECTOR_BYTES
        if size > most:
            raise TargetError(f"a tensor of {size >> 20} MiB exceeds this adapter's largest buffer, {most >> 20} MiB")
        # Sizes come in eight steps to a doubling, so that calls of varying length share buffers.
        grain = max(1 << size.bit_length() >> 4, UNIFORM_STRIDE)
        size = min(max(-(-size // grain), 1) * grain, most)
        self._wanted.add(size)
        if idle := self._idle.get(size):
            return idle.pop()
        try:
            buffer = self._device.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError as error:
            raise TargetError(f"the WebGPU device has no room for another {size >> 20} MiB") from error
        self.bytes += size
        return buffer

    def give_back(self, buffer: wgpu.GPUBuffer) -> None:
        self._returned.append(buffer)

    def _collect(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            self._idle.setdefault(buffer.size, []).append(buffer)

    def trim(self) -> bool:
        """If too much lies idle, free the sizes that nothing has asked for since the last trim."""
        self._collect()
        wanted, self._wanted = self._wanted, set()
        if sum(size * len(idle) for size, idle in self._idle.items()) <= _MOST_IDLE_BYTES:
            return False
        stale = [buffer for size in list(self._idle) if size not in wanted for buffer in self._idle.pop(size)]
        for buffer in stale:
            self.bytes -= buffer.size
            buffer.destroy()
        return bool(stale)


class WebGpuDevice:
    """It asks for WebGPU's default limits, but for as large buffers as the adapter has. Hold `lock` to use it."""

    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self.name = adapter_name(adapter)
        features: Any = [_FLOAT_ATOMICS] if _FLOAT_ATOMICS in adapter.features else []
        binding_bytes = 1 << min(adapter.limits["max-storage-buffer-binding-size"], 2**31).bit_length() - 1
        self.limits = Limits(binding_bytes, float_atomics=bool(features), software_mesa="llvmpipe" in self.name)
        required = {
            "max-storage-buffer-binding-size": binding_bytes,
            "max-storage-buffers-per-shader-stage": self.limits.storage_buffers + self.limits.software_mesa,
            "max-compute-workgroup-storage-size": WORKGROUP_BYTES,
            "max-compute-invocations-per-workgroup": MOST_THREADS,
            "max-compute-workgroups-per-dimension": MOST_WORKGROUPS,
        }
        self._device = adapter.request_device_sync(required_features=features, required_limits=required)
        self.pool = Pool(self._device)
        self._lock = threading.RLock()
        self.submissions = 0
        self._pipeline = lru_cache(_PIPELINES_KEPT)(self._create_pipeline)
        self.bind_group = lru_cache(_BIND_GROUPS_KEPT)(self._create_bind_group)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        _refuse_if_forked()
        return self._lock

    def pipeline(self, kernel: Json, source: str) -> tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroupLayout]:
        types = tuple((entry["binding"], entry["type"]) for entry in kernel["bindings"])
        return self._pipeline(source, kernel["name"], ((0, "uniform"), *types) if kernel["uniforms"] else types)

    def _create_pipeline(
        self, source: str, entry_point: str, types: tuple[tuple[int, str], ...]
    ) -> tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroupLayout]:
        entries: list[Any] = [
            {
                "binding": binding,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": kind, "has_dynamic_offset": kind == "uniform"},
            }
            for binding, kind in types
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        stage: Any = {"module": self._device.create_shader_module(code=source), "entry_point": entry_point}
        pipeline_layout = self._device.create_pipeline_layout(bind_group_layouts=[layout])
        return self._device.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout

    def _create_bind_group(
        self, layout: wgpu.GPUBindGroupLayout, views: tuple[tuple[int, wgpu.GPUBuffer, int, int], ...]
    ) -> wgpu.GPUBindGroup:
        entries: list[Any] = [
            {"binding": binding, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for binding, buffer, offset, size in views
        ]
        return self._device.create_bind_group(layout=layout, entries=entries)

    def uniform_buffer(self, size: int) -> wgpu.GPUBuffer:
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        return self._device.create_buffer(size=max(size, UNIFORM_STRIDE), usage=usage)

    def write(self, buffer: wgpu.GPUBuffer, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        if data.size:
            self._device.queue.write_buffer(buffer, 0, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data)

    def upload(self, array: np.ndarray) -> wgpu.GPUBuffer:
        buffer = self.pool.take(array.nbytes)
        self.write(buffer, array)
        return buffer

    def encoder(self) -> wgpu.GPUCommandEncoder:
        return self._device.create_command_encoder()

    def submit(self, encoder: wgpu.GPUCommandEncoder, wanted: Sequence[tuple[wgpu.GPUBuffer, int]] = ()) -> list[Any]:
        """Run the commands, and return the first bytes of each buffer in `wanted`."""
        usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
        copies = [self._device.create_buffer(size=max(size + -size % 4, 4), usage=usage) for _, size in wanted]
        for (buffer, _), copy in zip(wanted, copies, strict=True):
            encoder.copy_buffer_to_buffer(buffer, 0, copy, 0, copy.size)
        self._device.queue.submit([encoder.finish()])
        self.submissions += 1
        if self.submissions % _MOST_QUEUED_CALLS == 0:
            self.wait()
        return [_read(copy) for copy in copies]

    def wait(self) -> None:
        _refuse_if_forked()
        self._device.queue.on_submitted_work_done_sync()

    def trim(self) -> None:
        if self.pool.trim():
            self.bind_group.cache_clear()


def _read(copy: wgpu.GPUBuffer) -> Any:
    copy.map_sync(wgpu.MapMode.READ)
    data = copy.read_mapped()
    copy.destroy()
    return data


_open = cache(WebGpuDevice)
_chosen: WebGpuDevice | None = None


def choose_device(fragment: str) -> WebGpuDevice:
    global _chosen
    _refuse_if_forked()
    _chosen = _open(find_adapter(fragment))
    return _chosen


def current_device() -> WebGpuDevice:
    return _chosen or choose_device(os.environ.get(ADAPTER_VARIABLE, ""))
