"""Calls under `torch.func`. Each transform turns a call into a call of another op: a batched one, or a `vjp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dragonc.driver.variant import Variant
from dragonc.errors import ArgumentError
from dragonc.ir.types import DType, Kind
from dragonc.runtime.binding import ArrayInfo, bind, storage_name
from dragonc.runtime.stages import Runtime
from dragonc.runtime.torch import tensors
from dragonc.runtime.torch.launcher import needs_dispatcher

FORWARD_MODE = "is under forward-mode autograd, which ops do not support; use reverse mode, such as torch.func.jacrev"


@dataclass(frozen=True)
class Call:
    """All of a call but its values. It keeps the precision, since a backward pass runs outside autocast."""

    runtime: Runtime
    target: str | None
    consts: tuple[int, ...]
    precision: DType | None

    @classmethod
    def of(cls, runtime: Runtime, target: str | None, values: Sequence[Any], precision: DType | None) -> Call:
        # A const decides what is compiled, so a traced one becomes a guard of the graph.
        concrete = [
            int(value) if parameter.is_const and isinstance(value, torch.SymInt | torch.SymBool) else value
            for parameter, value in zip(runtime.signature.parameters, values, strict=True)
        ]
        return cls(runtime, target, runtime.consts(concrete), precision)

    def __call__(self, values: Sequence[Any], dispatched: bool) -> Sequence[Tensor]:
        if torch._C._are_functorch_transforms_active() and not self.runtime.inout:
            return Transformable.apply(self, *values)  # type: ignore[no-any-return]
        return tensors.run(self.runtime, self.target, values, self.consts, self.precision, dispatched)


class Transformable(torch.autograd.Function):
    """It saves only the arguments: what the kernels would save has no batch axis and no derivative of its own."""

    @staticmethod
    def forward(call: Call, *values: Any) -> tuple[Tensor, ...]:
        return tuple(call(values, needs_dispatcher(values)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *values = inputs
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        runtime = ctx.call.runtime
        values = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        wanted = [position for position, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        given = [c for r, c in zip(runtime.signature.results, cotangents, strict=True) if r.dtype.kind is Kind.FLOAT]
        gradients: list[Tensor | None] = [None] * len(values)
        if any(cotangent is not None for cotangent in given):
            vjp = replace(ctx.call, runtime=runtime.vjp(tuple(runtime.names[position] for position in wanted)))
            for position, gradient in zip(wanted, Transformable.apply(vjp, *values, *given), strict=True):
                # A scalar may have been given with axes of one entry, or on the CPU.
                gradients[position] = gradient.reshape(values[position].shape).to(values[position].device)
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        runtime = ctx.call.runtime
        name = next(name for name, tangent in zip(runtime.names, tangents[1:], strict=True) if tangent is not None)
        raise ArgumentError(f"{runtime.name}: argument '{name}' {FORWARD_MODE}")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], call: Call, *values: Any) -> tuple[tuple[Tensor, ...], int]:
        runtime, dims = call.runtime, in_dims[1:]
        # Faults are named in terms of one sample, which is what the caller wrote.
        samples = [_sample(value, dim) for value, dim in zip(values, dims, strict=True)]
        variant = Variant(bind(runtime.signature, samples, call.consts, call.precision).precision)
        batched = runtime.batched(frozenset(n for n, dim in zip(runtime.names, dims, strict=True) if dim is not None))
        device = next(value.device for value, dim in zip(values, dims, strict=True) if dim is not None)
        arguments = []
        for own, wide, value, dim in zip(
            runtime.signature.parameters, batched.signature.parameters, values, dims, strict=True
        ):
            if dim is not None:
                value = value.movedim(dim, 0) if own.shape else value.reshape(info.batch_size)
            elif value is not None and wide.shape != own.shape:
                # Each sample has its own gradient of a shared argument, so it sees its own view of that.
                if not isinstance(value, Tensor):
                    dtype = getattr(torch, storage_name(variant.concrete(own.dtype), None))
                    value = torch.full((), value, dtype=dtype, device=device)
                value = value if own.shape else value.reshape(()).to(device)
                value = value.expand(info.batch_size, *value.shape)
            arguments.append(value)
        call = replace(call, runtime=batched)
        if forward_ad._current_level >= 0:  # The kernels would drop a tangent without a word.
            return Transformable.apply(call, *arguments), 0
        return tuple(call(arguments, needs_dispatcher(arguments))), 0


def _sample(value: Any, dim: int | None) -> ArrayInfo | type:
    if not isinstance(value, Tensor):
        return type(value)
    return ArrayInfo(
        tuple(size for axis, size in enumerate(value.shape) if axis != dim), tensors.type_name(value.dtype)
    )
