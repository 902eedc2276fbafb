"""Calls on torch tensors: devices, conversions, autocast and autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from dragonc.errors import ArgumentError, TargetError
from dragonc.ir.nodes import Input
from dragonc.ir.types import I32_MAX, I32_MIN, DType, Kind
from dragonc.runtime import targets
from dragonc.runtime.binding import ArrayInfo, bind, storage_name
from dragonc.runtime.stages import Request, Runtime
from dragonc.runtime.torch.launcher import Launcher, from_numpy, needs_dispatcher, refuse_overlaps, to_numpy
from dragonc.runtime.values import plain_value

# A tensor's (shape, type, device, whether it needs a gradient), or the Python type of anything else.
Described: TypeAlias = tuple[Sequence[int], torch.dtype, torch.device, bool] | type
Conversion: TypeAlias = Callable[[Tensor], Tensor]

_CPU = torch.device("cpu")
_AUTOCAST_TYPES = {torch.float32: DType.F32, torch.float16: DType.F16, torch.bfloat16: DType.BF16}
_BACKWARDS_KEPT = 16


class PreparedCall:
    """Everything about a call that follows from its shapes, types and devices, worked out once."""

    def __init__(
        self,
        runtime: Runtime,
        target: str | None,
        described: tuple[Described, ...],
        consts: tuple[int, ...],
        precision: DType | None,
        with_gradients: bool,
    ) -> None:
        arguments = [d if isinstance(d, type) else ArrayInfo(tuple(d[0]), type_name(d[1])) for d in described]
        binding = bind(runtime.signature, arguments, consts, precision)
        tensors = {name: d for name, d in zip(runtime.names, described, strict=True) if not isinstance(d, type)}
        home = _home(runtime, {name: d[2] for name, d in tensors.items()})
        self._target = target or ("triton" if home.type == "cuda" else "interp")
        if home.type == "meta":
            self._target = "interp"
        device = home if home.type == "meta" else _working_device(self._target, home)
        self._home = None if home == device else home
        variant, sizes = runtime.variant(self._target, binding)
        self._wrt = tuple(name for name, d in tensors.items() if d[3] and with_gradients)
        if self._wrt and runtime.inout:
            problem = f"requires a gradient, but an op with the `inout` parameter '{runtime.inout[0]}' has none"
            fix = "call it under torch.no_grad(), or detach the argument"
            raise ArgumentError(f"{runtime.name}: argument '{self._wrt[0]}' {problem}; {fix}")
        self._runtime, self._consts = runtime, consts
        self._apply, self._record = _recorders(runtime.name)
        self.forward = Launcher(runtime, Request(self._target, variant, str(device), self._wrt), sizes)
        self.stage = self.forward.stage
        self.result_count = len(runtime.signature.results)
        self._backward = lru_cache(_BACKWARDS_KEPT)(self._prepare_backward)
        inputs = self.stage.program.inputs
        self._positions = [runtime.names.index(node.name) for node in inputs]
        self._gradient_positions = [position for position, node in enumerate(inputs) if node.name in self._wrt]
        self._conversions = [
            (position, conversion)
            for position, node in enumerate(inputs)
            if node.name in tensors
            for conversion in _conversions(node, *tensors[node.name][:3], device, node.name in runtime.inout)
        ]
        # These are copied to the device and back.
        self._moved = [at for at in self.forward.inout_positions if tensors[inputs[at].name][2] != device]

    def __call__(self, values: Sequence[Any], dispatched: bool) -> Sequence[Tensor]:
        inputs = [values[position] for position in self._positions]
        # The launch sees only what is left after conversions and tracing.
        if self._runtime.inout and (dispatched or self._moved):
            refuse_overlaps(self._runtime, values)
        for position, convert in self._conversions:
            inputs[position] = convert(inputs[position])
        launch, record = (self.forward.dispatch, self._apply) if dispatched else (self.forward.run, self._record)
        results = record(self, launch, *inputs) if self._wrt else launch(inputs)
        for position in self._moved:
            values[self._positions[position]].copy_(inputs[position])
        return results if self._home is None else [result.to(self._home) for result in results]

    def gradients(self, inputs: list[Any], kept: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Any]:
        """Return one entry for each input."""
        cotangents = [c.to_dense() if c is not None and c.is_sparse else c for c in cotangents]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        gradients: list[Any] = [None] * len(inputs)
        if not given:
            return gradients
        if torch.is_grad_enabled():
            found = self._differentiable_gradients(inputs, cotangents)
        else:
            (launcher, saved), values = self._backward(*[c is not None for c in cotangents]), [*inputs, *given, *kept]
            spent = () if torch._C._autograd._get_current_graph_task_keep_graph() else saved
            found = launcher.dispatch(values) if needs_dispatcher(values) else launcher.run_last(values, spent)
        for position, gradient in zip(self._gradient_positions, found, strict=True):
            gradients[position] = gradient
        return gradients

    def _prepare_backward(self, *present: bool) -> tuple[Launcher, tuple[int, ...]]:
        """Also return the positions of those inputs that were saved for it alone, and are no results."""
        used = tuple(result.name for result, has in zip(self._runtime.signature.results, present, strict=True) if has)
        kept = enumerate(self.stage.kept, len(self._positions) + len(used))
        saved = tuple(position for position, output in kept if output >= self.result_count)
        return Launcher(self._runtime, self.stage.request._replace(used=used), self.forward.sizes), saved

    def _differentiable_gradients(self, inputs: list[Any], cotangents: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Saved tensors have no history, so a backward pass that is differentiated again starts from the inputs."""
        signature = self._runtime.signature
        values: list[Any] = [None] * len(signature.parameters)
        for position, value in zip(self._positions, inputs, strict=True):
            values[position] = value
        values += [
            c for result, c in zip(signature.results, cotangents, strict=True) if result.dtype.kind is Kind.FLOAT
        ]
        vjp, precision = self._runtime.vjp(self._wrt), self.stage.request.variant.precision
        return run(vjp, self._target, values, self._consts, precision, needs_dispatcher(values))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: PreparedCall, launch: Callable[..., Sequence[Tensor]], *inputs: Any
    ) -> tuple[Tensor, ...]:
        outputs = launch(inputs)
        saved, ctx.call, ctx.numbers = list(inputs), call, {}
        for position in call.stage.number_positions:
            ctx.numbers[position], saved[position] = saved[position], None
        for position in call.stage.kept:
            saved.append(outputs[position])
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs[: call.result_count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        call, saved = ctx.call, list(ctx.saved_tensors)
        for position, number in ctx.numbers.items():
            saved[position] = number
        count = len(call.stage.program.inputs)
        return None, None, *call.gradients(saved[:count], saved[count:], cotangents)


@cache
def _recorders(op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the `apply` of a function that anomaly mode and profiles show under the op's name.

    The second lacks its Python half, which serves only torch.func and would take a fifth of the call's time.
    """
    named: Any = type(f"dragonc_{op}_", (_Differentiable,), {})
    return named.apply, super(torch.autograd.Function, named).apply


def run(
    runtime: Runtime,
    target: str | None,
    values: Sequence[Any],
    consts: tuple[int, ...],
    precision: DType | None,
    dispatched: bool,
) -> Sequence[Tensor]:
    """Floating tensors are cast to fit `precision`, if it is given. With `dispatched`, launches are operators."""
    described = tuple(
        [(v.shape, v.dtype, v.device, v.requires_grad) if isinstance(v, Tensor) else type(v) for v in values]
    )
    key: tuple[Any, ...] = (target, described, consts, precision, torch.is_grad_enabled())
    if dispatched and any(type(size) is not int for v in values if isinstance(v, Tensor) for size in v.shape):
        return PreparedCall(runtime, *key)(values, dispatched)  # Symbolic sizes belong to one trace.
    return runtime.prepared(PreparedCall, *key)(values, dispatched)  # type: ignore[no-any-return]


def autocast_precision(values: Sequence[Any]) -> DType | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    device = "cpu"
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu:
            device = "cuda" if value.is_cuda else value.device.type
            break
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return _AUTOCAST_TYPES[torch.get_autocast_dtype(device)] if enabled else None


def call_on_arrays(runtime: Runtime, values: Sequence[Any]) -> list[np.ndarray]:
    """Run Triton on NumPy arrays."""
    from dragonc.runtime.arrays import check_inout, describe

    if runtime.inout:
        check_inout(runtime, "triton", values)
    values = [plain_value(value) for value in values]
    consts = runtime.consts(values)
    # Faults are named in NumPy's terms, before torch refuses a type that it lacks.
    bind(runtime.signature, describe(values), consts)
    tensors = [from_numpy(value) if isinstance(value, np.ndarray) else value for value in values]
    results = run(runtime, "triton", tensors, consts, None, dispatched=False)
    for position in map(runtime.names.index, runtime.inout):
        if tensors[position].data_ptr() != values[position].ctypes.data:  # torch could not view it.
            values[position][...] = to_numpy(tensors[position])
    return [to_numpy(result) for result in results]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _home(runtime: Runtime, devices: dict[str, torch.device]) -> torch.device:
    """Where the arguments lie, and so the results. As in torch, a scalar on the CPU goes with any device."""
    scalars = {parameter.name for parameter in runtime.signature.parameters if not parameter.shape}
    placed = [(name, device) for name, device in devices.items() if name not in scalars or device != _CPU]
    for name, device in placed:
        if device != placed[0][1]:
            first = f"'{placed[0][0]}' is on {placed[0][1]}"
            raise ArgumentError(f"{runtime.name}: argument '{name}' is on {device}, but {first}; move them together")
    return placed[0][1] if placed else _CPU


def _working_device(target: str, home: torch.device) -> torch.device:
    if target != "triton":
        return _CPU
    targets.require_triton()
    if home.type == "cuda":
        return home
    if targets.triton_is_interpreted():
        return _CPU
    if not torch.cuda.is_available():
        raise TargetError(
            f"the target 'triton' needs a GPU, and torch {torch.__version__} finds none; "
            "set TRITON_INTERPRET=1 to run the kernels slowly on the CPU, or use the target 'interp' or 'wgsl'"
        )
    return torch.device("cuda", torch.cuda.current_device())


def _conversions(
    node: Input, shape: Sequence[int], dtype: torch.dtype, lies_on: torch.device, device: torch.device, is_inout: bool
) -> list[Conversion]:
    """Return the steps from an argument to exactly the input that the stage takes. Autograd sees each."""
    stored = getattr(torch, storage_name(node.dtype, node.packed_axis))
    steps: list[Conversion] = []
    if len(shape) != len(node.shape):
        steps.append(lambda tensor: tensor.reshape(()))
    if dtype is torch.int64:
        steps.append(partial(Tensor.clamp, min=I32_MIN, max=I32_MAX))
    if dtype is not stored and not is_inout:
        steps.append(lambda tensor: tensor.view(stored) if dtype is torch.uint32 else tensor.to(stored))
    if dtype is torch.uint32 and node.packed_axis is None:
        # torch cannot clamp uint32. Seen as int32, the values that must saturate are negative.
        steps.append(lambda tensor: torch.where(tensor < 0, I32_MAX, tensor))
    if lies_on != device:
        # Only a copy to the GPU is complete, as far as its source is concerned, without waiting.
        steps.append(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned()))
    return steps
