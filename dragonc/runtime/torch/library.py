"""The operator `dragonc::call`, and the choice between it and the direct path.

It is a composite: tracing it leaves the conversions and a `dragonc::launch` for each of forward and backward.
torch.compile traces `call` as far as that operator, so what comes before must stay plain Python.
An op with `inout` parameters goes through `dragonc::call_in_place`, whose schema says which tensors it mutates.
An export gets neither, but the operators of `stored_operators.py`.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from dragonc.errors import ArgumentError
from dragonc.runtime.binding import ARRAY_TYPES
from dragonc.runtime.stages import Runtime
from dragonc.runtime.torch import exported, tensors
from dragonc.runtime.torch import keys as torch_keys
from dragonc.runtime.torch.launcher import from_numpy, needs_dispatcher
from dragonc.runtime.torch.transforms import FORWARD_MODE, Call
from dragonc.runtime.values import plain_value

_TENSOR, _INOUT, _NUMBER, _ABSENT = "t", "w", "n", "-"
_NUMBER_TYPES = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def call(runtime: Runtime, target: str | None, values: list[Any]) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        operator, arguments = operator_call(runtime, target, values)  # It checks the types for an export too.
        if text := exported.text_to_export(runtime.token, target):
            values = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in values]
            return exported.record(text, runtime, values, tensors.autocast_precision(values))
        return operator(*arguments)  # type: ignore[no-any-return]
    if needs_dispatcher(values) or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        values = [_admitted(runtime, name, value) for name, value in zip(runtime.names, values, strict=True)]
        if _is_sharded(values):
            return _on_shards(Call.of(runtime, target, values, tensors.autocast_precision(values)), values)
        operator, arguments = operator_call(runtime, target, values)
        return operator(*arguments)  # type: ignore[no-any-return]
    return tensors.run(runtime, target, values, runtime.consts(values), tensors.autocast_precision(values), False)


def operator_call(runtime: Runtime, target: str | None, values: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return the operator and its arguments.

    A schema has no mixed lists, so `kinds` records how the tensors and numbers interleave.
    """
    token, kinds, numbers = runtime.token, "", []
    arrays: list[Tensor] = []
    inout: list[Tensor] = []
    for position, value in enumerate(values):
        if value is None:
            kinds += _ABSENT
        elif isinstance(value, _NUMBER_TYPES):
            kinds += _NUMBER
            numbers.append(value)
        elif isinstance(value, (Tensor, np.ndarray)):
            is_inout = bool(runtime.inout) and runtime.names[position] in runtime.inout
            kinds += _INOUT if is_inout else _TENSOR
            (inout if is_inout else arrays).append(value if isinstance(value, Tensor) else torch.from_numpy(value))
        else:
            raise ArgumentError(f"{_fingerprint(token).split(':')[0]} takes tensors and numbers, not {type(value)}")
    arguments = _fingerprint(token), target or "", kinds, arrays, numbers
    return (CALL_IN_PLACE, (*arguments, inout)) if inout else (CALL, arguments)


def _fingerprint(token: str) -> str:
    return torch_keys.fingerprint(Runtime.by_token[token])


# What torch.compiler.assume_constant_result does, without the seconds that importing the tracer takes.
_fingerprint._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _call(
    op: str, target: str, kinds: str, arrays: list[Tensor], numbers: list[Any], inout: Sequence[Tensor] = ()
) -> list[Tensor]:
    runtime = torch_keys.runtime_for(op)
    remaining = {_TENSOR: iter(arrays), _INOUT: iter(inout), _NUMBER: iter(numbers)}
    values = [None if kind == _ABSENT else next(remaining[kind]) for kind in kinds]
    call = Call.of(runtime, target or None, values, tensors.autocast_precision(values))
    try:
        return _on_shards(call, values) if _is_sharded(values) else list(call(values, dispatched=True))
    except ArgumentError as error:
        if not torch.compiler.is_compiling():
            raise
        raise _UntraceableError(*error.args) from None


def _is_sharded(values: Sequence[Any]) -> bool:
    # No argument can be one unless the caller has imported their module, which takes a second.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(isinstance(value, kind) for value in values)


def _on_shards(call: Call, values: Sequence[Any]) -> list[Tensor]:
    from dragonc.runtime.torch.distributed import call_on_shards

    return call_on_shards(call, values)


class _UntraceableError(ArgumentError, NotImplementedError):
    """torch.compile wraps other errors in its own. On this one it runs the call eagerly, which raises the real one."""


def _why_unwritable(value: Any) -> str | None:
    if isinstance(value, Tensor):
        return "is a lazily negated view" if value.is_neg() else None
    from dragonc.runtime.arrays import why_unwritable

    is_array = isinstance(value, np.ndarray) and value.dtype.name in ARRAY_TYPES
    is_copied = is_array and value.size and from_numpy(value).data_ptr() != value.ctypes.data
    return why_unwritable(value, None) or ("torch cannot view its strides; pass only arrays" if is_copied else None)


def _admitted(runtime: Runtime, name: str, value: Any) -> Any:
    """Return the value as the operator takes it."""
    if name in runtime.inout and (problem := _why_unwritable(value)):
        raise ArgumentError(f"{runtime.name}: argument '{name}' is `inout`, but {problem}")
    value = plain_value(value)
    if isinstance(value, np.ndarray) and value.dtype.name in ARRAY_TYPES:
        return from_numpy(value)
    if value is None or isinstance(value, _NUMBER_TYPES):
        return value
    if not isinstance(value, Tensor):
        given = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        problem = f"is {given}; expected a tensor or a number"
    elif value.layout is not torch.strided or value.is_nested:
        problem = "is not a dense tensor"
    elif torch._C._functorch.is_functionaltensor(value):
        problem = "is under torch.func.functionalize, which ops do not support"
    elif torch._C._functorch.is_functorch_wrapped_tensor(value):
        if not runtime.inout:
            return value
        problem = (
            f"is under torch.func, which cannot transform an op with the `inout` parameter '{runtime.inout[0]}'; "
            "call it outside the transform, with a batch axis of its own in place of vmap"
        )
    elif forward_ad.unpack_dual(value).tangent is not None:
        problem = FORWARD_MODE  # The kernels would drop the tangent without a word.
    else:
        return value
    raise ArgumentError(f"{runtime.name}: argument '{name}' {problem}")


_PARAMETERS = "str op, str target, str kinds, Tensor[] tensors, Scalar[] numbers"
torch.library.define("dragonc::call", f"({_PARAMETERS}) -> Tensor[]")
torch.library.define("dragonc::call_in_place", f"({_PARAMETERS}, Tensor(a!)[] inout) -> Tensor[]")
torch.library.impl("dragonc::call", "CompositeImplicitAutograd", _call)
torch.library.impl("dragonc::call_in_place", "CompositeImplicitAutograd", _call)
# This key comes before any transform of torch.func has seen the call, in a trace too.
torch.library.impl("dragonc::call", "FuncTorchDynamicLayerFrontMode", _call)
CALL, CALL_IN_PLACE = torch.ops.dragonc.call.default, torch.ops.dragonc.call_in_place.default
