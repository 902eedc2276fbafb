"""Calls on DTensors: they are moved as the chosen rule needs, and each device runs the op on its own shards."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dragonc.errors import ArgumentError
from dragonc.ir.dims import extent
from dragonc.ir.types import DType
from dragonc.runtime.binding import ArrayInfo, bind, storage_shape
from dragonc.runtime.shards import Layout, MeshAxis, lay_out
from dragonc.runtime.stages import Runtime
from dragonc.runtime.torch.launcher import needs_dispatcher
from dragonc.runtime.torch.tensors import type_name
from dragonc.runtime.torch.transforms import Call
from dragonc.sharding import Placement, Whole

# A tensor's shape, its type and how it lies along each axis of the mesh, or the Python type of anything else.
_Described = tuple[ArrayInfo, tuple[Placement, ...]] | type


def call_on_shards(call: Call, values: Sequence[Any]) -> list[Tensor]:
    """A plain tensor among the arguments counts as the same on every device."""
    runtime = call.runtime
    mesh = _mesh_of(runtime, values)
    values = [_replicated(value, mesh) if _is_plain(value) else value for value in values]
    described = tuple(map(_describe, values))
    key = (described, call.consts, call.precision, tuple(zip(mesh.shape, mesh.get_coordinate() or (), strict=True)))
    is_symbolic = any(type(size) is not int for value in values if isinstance(value, Tensor) for size in value.shape)
    layout, shapes = _prepare(runtime, *key) if is_symbolic else runtime.prepared(_prepare, *key)

    local = {
        name: _shard_of(name, value, layout, name in runtime.inout)
        for name, value in zip(runtime.names, values, strict=True)
    }
    device = next(value.device for value in local.values() if isinstance(value, Tensor))
    local |= layout.numbers
    local |= {name: torch.empty(shape, dtype=torch.bool, device=device) for name, shape in layout.empty.items()}

    def run(stage: Runtime) -> Sequence[Tensor]:
        own = [local.get(name) for name in stage.names]
        return replace(call, runtime=stage, consts=call.consts if stage is runtime else ())(own, needs_dispatcher(own))

    for stage in layout.stages[:-1]:
        for result, tensor in zip(stage.signature.results, run(stage), strict=True):
            local[result.name] = _from_all_devices(tensor, mesh, layout.time_axis)
    return [
        _Assemble.apply(
            tensor, mesh, tuple(_for_torch(axis.results[position]) for axis in layout.axes), shapes[position]
        )
        for position, tensor in enumerate(run(layout.stages[-1]))
    ]


def _prepare(
    runtime: Runtime,
    described: Sequence[_Described],
    consts: tuple[int, ...],
    precision: DType | None,
    position: Sequence[tuple[int, int]],
) -> tuple[Layout, list[list[int]]]:
    """Also return the results' whole shapes. Faults are named in terms of the whole arguments."""
    binding = bind(runtime.signature, [d if isinstance(d, type) else d[0] for d in described], consts, precision)
    tensors = {name: d for name, d in zip(runtime.names, described, strict=True) if not isinstance(d, type)}
    mesh = [
        MeshAxis(devices, rank, {name: placements[axis] for name, (_, placements) in tensors.items()})
        for axis, (devices, rank) in enumerate(position)
    ]
    layout = lay_out(runtime, binding, {name: prod(info.shape) for name, (info, _) in tensors.items()}, mesh)
    for name, dimension in layout.uncut[:1]:
        message = f"{runtime.name} cannot be split along dimension {dimension} of '{name}', so that is gathered first"
        warnings.warn(message, stacklevel=1)
    sizes = {**binding.sizes, **binding.consts}
    for parameter in runtime.signature.parameters:
        sizes |= {own: extent(parameter.shape[at], sizes) for at, own in parameter.broadcast if own in binding.full}
    results = runtime.signature.results
    return layout, [storage_shape(each.stored_shape, each.dtype, each.packed_axis, sizes) for each in results]


def _mesh_of(runtime: Runtime, values: Sequence[Any]) -> DeviceMesh:
    (first, mesh), *others = (
        (name, value.device_mesh)
        for name, value in zip(runtime.names, values, strict=True)
        if isinstance(value, DTensor)
    )
    for name, other in others:
        if other != mesh:
            raise ArgumentError(f"{runtime.name}: argument '{name}' is on {other}, but '{first}' is on {mesh}")
    if mesh.get_coordinate() is None:
        raise ArgumentError(f"{runtime.name}: argument '{first}' is on {mesh}, which does not include this process")
    return mesh


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor)


def _replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _describe(value: Any) -> _Described:
    """A placement that no rule gives, such as a strided shard, needs to be moved like a partial sum."""
    if not isinstance(value, DTensor):
        return type(value)
    placements = (
        each.dim if type(each) is Shard else Whole.COPY if each.is_replicate() else Whole.PARTIAL_SUM
        for each in value.placements
    )
    return ArrayInfo(tuple(value.shape), type_name(value.dtype)), tuple(placements)


def _for_torch(placement: Placement) -> Shard | Replicate | Partial:
    return Shard(placement) if isinstance(placement, int) else Replicate() if placement is Whole.COPY else Partial()


def _shard_of(name: str, value: Any, layout: Layout, is_inout: bool) -> Any:
    if not isinstance(value, DTensor):
        return value
    if is_inout:
        return value.to_local()
    needed = [_for_torch(axis.arguments.get(name, Whole.COPY)) for axis in layout.axes]
    # Where the work is cut, each device finds only its own part of a copy's gradient.
    of_gradient = [
        Partial() if axis.is_cut and p.is_replicate() else p for axis, p in zip(layout.axes, needed, strict=True)
    ]
    return value.redistribute(placements=needed).to_local(grad_placements=of_gradient)


def _from_all_devices(tensor: Tensor, mesh: DeviceMesh, axis: int | None) -> Tensor:
    """Stack the tensors along one axis of the mesh. Calling them copies along the others keeps those out of it."""

    def only_there(placement: Shard | Partial) -> list[Any]:
        return [placement if each == axis else Replicate() for each in range(mesh.ndim)]

    stacked = DTensor.from_local(tensor.unsqueeze(0), mesh, only_there(Shard(0)))
    return stacked.redistribute(placements=[Replicate()] * mesh.ndim).to_local(grad_placements=only_there(Partial()))


class _Assemble(torch.autograd.Function):
    """It is `DTensor.from_local`, except that every part of a partial sum always gets the whole cotangent."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: DeviceMesh, placements: tuple[Any, ...], shape: list[int]) -> DTensor:
        ctx.placements = [Replicate() if each.is_partial() else each for each in placements]
        ctx.set_materialize_grads(False)
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=strides)

    @staticmethod
    def backward(ctx: Any, cotangent: DTensor | None) -> tuple[Tensor | None, ...]:
        own = None if cotangent is None else cotangent.redistribute(placements=ctx.placements).to_local()
        return own, None, None, None
