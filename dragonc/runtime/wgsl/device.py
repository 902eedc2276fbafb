"""WebGPU adapters, and one device with its pipelines and its queue."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from dragonc.backends.wgsl.cost.target import MOST_THREADS
from dragonc.backends.wgsl.emit.manifest import Json
from dragonc.backends.wgsl.emit.shader import MOST_WORKGROUPS
from dragonc.backends.wgsl.emit.storage import Limits
from dragonc.backends.wgsl.lower.exchange import WORKGROUP_BYTES
from dragonc.errors import TargetError
from dragonc.runtime.wgsl.encoding import BoundCommand, BoundCopy, encode
from dragonc.runtime.wgsl.memory import Memory, Pool, spans

ADAPTER_VARIABLE = "DRAGONC_WGSL_ADAPTER"
UNIFORM_STRIDE = 256

_PREFERRED_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_FLOAT_ATOMICS, _SUBGROUPS = "shader-float32-atomic", "subgroup"
_NVIDIA, _WARP = 0x10DE, 32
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


@dataclass
class Capture:
    """The calls of a recording. They have a pool of their own, so that no other call ever gets their buffers.

    `kept` holds the arrays that they use from other pools.
    """

    pool: Pool
    bind_group: Callable[..., wgpu.GPUBindGroup]
    commands: list[BoundCommand] = field(default_factory=list)
    kept: list[object] = field(default_factory=list)
    uniforms: dict[bytes, wgpu.GPUBuffer] = field(default_factory=dict)
    loop_alarm: Memory | None = None


class WebGpuDevice:
    """It asks for WebGPU's default limits, but for as large buffers as the adapter has. Hold `lock` to use it."""

    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self.name = adapter_name(adapter)
        features: Any = [name for name in (_FLOAT_ATOMICS, _SUBGROUPS) if name in adapter.features]
        buffer_bytes = adapter.limits["max-buffer-size"]
        binding_bytes = (
            1 << min(adapter.limits["max-storage-buffer-binding-size"], buffer_bytes, 2**31).bit_length() - 1
        )
        # wgpu reports neither a subgroup's true size nor how f16 is converted. NVIDIA's cards all agree on both.
        is_nvidia = adapter.info["vendor_id"] == _NVIDIA
        self.limits = Limits(
            binding_bytes,
            float_atomics=_FLOAT_ATOMICS in features,
            software_mesa="llvmpipe" in self.name,
            subgroup_size=_WARP if is_nvidia and _SUBGROUPS in features else 1,
            exact_halves=is_nvidia,
        )
        required = {
            "max-buffer-size": buffer_bytes,
            "max-storage-buffer-binding-size": binding_bytes,
            "max-storage-buffers-per-shader-stage": self.limits.storage_buffers + self.limits.software_mesa,
            "max-compute-workgroup-storage-size": WORKGROUP_BYTES,
            "max-compute-invocations-per-workgroup": MOST_THREADS,
            "max-compute-workgroups-per-dimension": MOST_WORKGROUPS,
        }
        self._device = adapter.request_device_sync(required_features=features, required_limits=required)
        self.pool = Pool(self._device, buffer_bytes // binding_bytes * binding_bytes)
        self.capture: Capture | None = None
        self._lock = threading.RLock()
        self.submissions = 0
        self._pipeline = lru_cache(_PIPELINES_KEPT)(self._create_pipeline)
        self.bind_group = lru_cache(_BIND_GROUPS_KEPT)(self._create_bind_group)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        _refuse_if_forked()
        return self._lock

    @contextmanager
    def capturing(self) -> Iterator[Capture]:
        """Other threads wait for the lock meanwhile, so only this thread's calls are captured."""
        with self.lock:
            self.refuse_while_recording("record()")
            self.capture = Capture(Pool(self._device, self.pool.largest), cache(self._create_bind_group))
            try:
                yield self.capture
            finally:
                self.capture = None

    def refuse_while_recording(self, action: str) -> None:
        if self.capture is not None:
            raise TargetError(f"{action} cannot be recorded, since only calls of ops are; do it outside record()")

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

    def write(self, memory: Memory, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        data = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
        for buffer, offset, start, size in spans(memory, 0, data.size):
            self._device.queue.write_buffer(buffer, offset, data[start : start + size])

    def upload(self, array: np.ndarray) -> Memory:
        memory = self.pool.take(array.nbytes)
        self.write(memory, array)
        return memory

    def encoded(self, commands: Sequence[BoundCommand]) -> wgpu.GPUCommandBuffer:
        encoder = self._device.create_command_encoder()
        encode(encoder, commands)
        return encoder.finish()

    def submit(self, encoded: wgpu.GPUCommandBuffer) -> None:
        self._device.queue.submit([encoded])
        self.submissions += 1
        if self.submissions % _MOST_QUEUED_CALLS == 0:
            self.wait()

    def run(self, commands: Sequence[BoundCommand], wanted: Sequence[tuple[Memory, int]] = ()) -> list[Any]:
        """Submit the commands, and return the first bytes of each memory in `wanted`."""
        copies = [[self._readback(*span) for span in spans(memory, 0, size + -size % 4)] for memory, size in wanted]
        self.submit(self.encoded([*commands, *(copy for parts in copies for copy in parts)]))
        found = [[_read(copy.to) for copy in parts] for parts in copies]
        return [parts[0] if len(parts) == 1 else bytearray().join(parts) for parts in found]

    def _readback(self, buffer: wgpu.GPUBuffer, offset: int, _: int, size: int) -> BoundCopy:
        usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
        return BoundCopy(buffer, offset, self._device.create_buffer(size=size, usage=usage), 0, size)

    def check_loop_alarm(self, name: str, alarm: Memory, data: Any = None) -> None:
        """`data` is the alarm's contents, if they have been read already."""
        if any(data or self.run((), [(alarm, 4)])[0]):
            self.write(alarm, np.zeros(1, np.uint32))
            raise TargetError(
                f"{name}: the driver of {self.name} ends a shader's loops after 65,535 iterations, and "
                "these sizes need more; use shorter inputs, a GPU or a newer Mesa"
            )

    def wait(self) -> None:
        _refuse_if_forked()
        self._device.queue.on_submitted_work_done_sync()

    def trim(self) -> None:
        if self.pool.trim():
            self.bind_group.cache_clear()


def _read(copy: wgpu.GPUBuffer) -> Any:
    # The copy has been submitted, so wgpu-py need not submit again.
    copy.map_sync("READ_NOSYNC")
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
