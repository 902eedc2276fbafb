"""A manifest's steps at given sizes, as commands that can be bound again and again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import ffi

from dragonc.backends.wgsl.emit.manifest import LOOP_ALARM, Json, evaluate_size
from dragonc.backends.wgsl.emit.shader import MOST_WORKGROUPS
from dragonc.errors import TargetError
from dragonc.ir.types import I32_MAX
from dragonc.runtime.wgsl.device import UNIFORM_STRIDE, WebGpuDevice
from dragonc.runtime.wgsl.encoding import BoundCommand, BoundCopy, BoundDispatch
from dragonc.runtime.wgsl.memory import Memory, locate, spans

_UNIFORM_TYPES = {"f32": np.float32, "i32": np.int32}
_STRIDE_WORDS = UNIFORM_STRIDE // 4


class Shaders(NamedTuple):
    """A plan as a manifest describes it, and the text of each shader by file name."""

    program: Json
    files: dict[str, str]


class Dispatch(NamedTuple):
    """`views` are (binding, buffer's name, offset, bytes). `offsets` is a C array with the uniforms' offset, if any."""

    kernel: int
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout
    views: tuple[tuple[int, str, int, int], ...]
    uniform_bytes: int
    offsets: Any
    workgroups: tuple[int, int]


class Copy(NamedTuple):
    source: str
    source_offset: int
    to: str
    to_offset: int
    bytes: int


class Lifetime(NamedTuple):
    name: str
    begins: bool


class Commands:
    def __init__(self, device: WebGpuDevice, description: Shaders, sizes: Mapping[str, int]) -> None:
        self._device, self._files, self._kernels = device, description.files, description.program["kernels"]
        self.bytes = {name: evaluate_size(b["bytes"], sizes) for name, b in description.program["buffers"].items()}
        self._views = [self._views_of(kernel, sizes) for kernel in self._kernels]
        self.checks_loops = any(name == LOOP_ALARM for views in self._views for _, name, _, _ in views)
        self._commands: list[Dispatch | Copy | Lifetime] = []
        self._words: list[int] = []
        self._numbers: dict[tuple[str, str], list[int]] = {}
        self._add(description.program["steps"], sizes)
        self._uniforms = np.array(self._words, np.int32)
        self._uniform_buffer, self._uploaded = device.uniform_buffer(self._uniforms.nbytes), b""
        self._words.clear()

    @staticmethod
    def _views_of(kernel: Json, sizes: Mapping[str, int]) -> tuple[tuple[int, str, int, int], ...]:
        return tuple(
            (view["binding"], view["buffer"], evaluate_size(view["offset"], sizes), evaluate_size(view["bytes"], sizes))
            for view in kernel["bindings"]
        )

    def _add(self, steps: Sequence[Json], sizes: Mapping[str, int]) -> None:
        for step in steps:
            match step["op"]:
                case "allocate" | "release":
                    self._commands.append(Lifetime(step["buffer"], step["op"] == "allocate"))
                case "copy":
                    source, to, length = (
                        evaluate_size(step[key], sizes) for key in ("fromOffset", "toOffset", "bytes")
                    )
                    self._commands.append(Copy(step["from"], source, step["to"], to, length))
                case "repeat":
                    for counter in range(evaluate_size(step["count"], sizes)):
                        self._add(step["steps"], {**sizes, step["counter"]: counter})
                case "dispatch" if (count := evaluate_size(step["workgroups"], sizes)) > 0:
                    self._add_dispatch(step["kernel"], count, sizes)

    def _add_dispatch(self, number: int, count: int, sizes: Mapping[str, int]) -> None:
        kernel = self._kernels[number]
        if count > I32_MAX - MOST_WORKGROUPS:
            raise TargetError(f"the kernel {kernel['name']} needs {count} workgroups, more than WGSL can number")
        start = len(self._words)
        for uniform in kernel["uniforms"]:
            if "parameter" in uniform:
                self._numbers.setdefault((uniform["parameter"], uniform["type"]), []).append(len(self._words))
            self._words.append(evaluate_size(uniform.get("size", 0), sizes))
        self._words += [0] * (-len(self._words) % _STRIDE_WORDS)
        uniforms = 4 * (len(self._words) - start), ffi.new("uint32_t[]", [4 * start] if kernel["uniforms"] else [])
        rows = -(-count // MOST_WORKGROUPS)
        pipeline = self._device.pipeline(kernel, self._files[kernel["file"]])
        self._commands.append(Dispatch(number, *pipeline, self._views[number], *uniforms, (-(-count // rows), rows)))

    def _uniforms_for(self, arguments: Mapping[str, float]) -> wgpu.GPUBuffer:
        """An upload costs as much as the rest of a call, so it is made only when a number changes."""
        for (name, kind), places in self._numbers.items():
            self._uniforms.view(_UNIFORM_TYPES[kind])[places] = arguments[name]
        data, capture = self._uniforms.tobytes(), self._device.capture
        if capture is not None:
            if data not in capture.uniforms:
                capture.uniforms[data] = self._device.uniform_buffer(len(data))
                self._device.write((capture.uniforms[data],), self._uniforms)
            return capture.uniforms[data]
        if data != self._uploaded:
            self._device.write((self._uniform_buffer,), self._uniforms)
            self._uploaded = data
        return self._uniform_buffer

    def bind(
        self, buffers: dict[str, Memory], numbers: Mapping[str, float], repeats: Mapping[int, int]
    ) -> list[BoundCommand]:
        """`buffers` holds the arguments and results. The kernels in `repeats` run that often, to be timed."""
        uniforms, owner = self._uniforms_for(numbers), self._device.capture or self._device
        bound: list[BoundCommand] = []
        for command in self._commands:
            match command:
                case Dispatch():
                    bound += [_bound(command, buffers, uniforms, owner.bind_group)] * repeats.get(command.kernel, 1)
                case Lifetime(name, True):
                    buffers[name] = owner.pool.take(self.bytes[name])
                case Lifetime(name, False):
                    owner.pool.give_back(buffers.pop(name))
                case Copy():
                    bound += _copies(command, buffers)
        return bound


def _bound(
    dispatch: Dispatch,
    buffers: Mapping[str, Memory],
    uniforms: wgpu.GPUBuffer,
    bind_group: Callable[..., wgpu.GPUBindGroup],
) -> BoundDispatch:
    views = [(binding, *locate(buffers[name], offset), size) for binding, name, offset, size in dispatch.views]
    if dispatch.uniform_bytes:
        views.append((0, uniforms, 0, dispatch.uniform_bytes))
    group = bind_group(dispatch.layout, tuple(views))
    return BoundDispatch(dispatch.pipeline, group, dispatch.offsets, *dispatch.workgroups)


def _copies(copy: Copy, buffers: Mapping[str, Memory]) -> Iterator[BoundCopy]:
    for source, source_offset, start, length in spans(buffers[copy.source], copy.source_offset, copy.bytes):
        for to, to_offset, skipped, size in spans(buffers[copy.to], copy.to_offset + start, length):
            yield BoundCopy(source, source_offset + skipped, to, to_offset, size)
