"""Commands whose buffers are chosen, and how they reach a command encoder."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import wgpu
from wgpu.backends.wgpu_native import lib


class BoundDispatch(NamedTuple):
    """`offsets` is a C array with the dynamic offset of the uniforms, or an empty one."""

    pipeline: wgpu.GPUComputePipeline
    group: wgpu.GPUBindGroup
    offsets: Any
    columns: int
    rows: int


class BoundCopy(NamedTuple):
    source: wgpu.GPUBuffer
    source_offset: int
    to: wgpu.GPUBuffer
    to_offset: int
    bytes: int


BoundCommand: TypeAlias = BoundDispatch | BoundCopy


def encode(encoder: wgpu.GPUCommandEncoder, commands: Sequence[BoundCommand]) -> None:
    run: Any
    for kind, run in groupby(commands, type):
        if kind is BoundCopy:
            for copy in run:
                encoder.copy_buffer_to_buffer(*copy)
        else:
            _encode_pass(encoder.begin_compute_pass(), run)


def _encode_pass(compute: wgpu.GPUComputePassEncoder, dispatches: Sequence[BoundDispatch]) -> None:
    """The methods of wgpu-py cost several times what their C functions do, so those are called directly.

    No error is lost by that: a pass reports its faults when it ends or its encoder finishes.
    """
    handle = compute._internal
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, group, offsets, columns, rows in dispatches:
        set_pipeline(handle, pipeline._internal)
        set_bind_group(handle, 0, group._internal, len(offsets), offsets)
        dispatch(handle, columns, rows, 1)
    compute.end()
