"""The operator `dragonc::call`, and the choice between it and the direct path.

It is a composite: tracing it leaves the conversions and a `dragonc::launch` for each of forward and backward.
torch.compile traces `call` as far as that operator, so what comes before must stay plain Python.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from dragonc.errors import ArgumentError
from dragonc.runtime.binding import ARRAY_TYPES
from dragonc.runtime.stages import Runtime
from dragonc.runtime.torch import keys as torch_keys
from dragonc.runtime.torch import tensors
from dragonc.runtime.torch.launcher import from_numpy, needs_dispatcher
from dragonc.runtime.values import plain_value

_TENSOR, _NUMBER, _ABSENT = "t", "n", "-"
_NUMBER_TYPES = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def call(runtime: Runtime, target: str | None, values: list[Any]) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        return CALL(*call_arguments(runtime.token, target, values))  # type: ignore[no-any-return]
    if needs_dispatcher(values) or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        values = [_admitted(runtime, name, value) for name, value in zip(runtime.names, values, strict=True)]
        return CALL(*call_arguments(runtime.token, target, values))  # type: ignore[no-any-return]
    return tensors.run(runtime, target, values, runtime.consts(values), tensors.autocast_precision(values), False)


def call_arguments(token: str, target: str | None, values: Sequence[Any]) -> tuple[Any, ...]:
    """An operator's schema has no mixed lists, so `kinds` records how the tensors and numbers interleave."""
    kinds, arrays, numbers = "", [], []
    for value in values:
        if value is None:
            kinds += _ABSENT
        elif isinstance(value, _NUMBER_TYPES):
            kinds += _NUMBER
            numbers.append(value)
        elif isinstance(value, (Tensor, np.ndarray)):
            kinds += _TENSOR
            arrays.append(value if isinstance(value, Tensor) else torch.from_numpy(value))
        else:
            raise ArgumentError(f"{_fingerprint(token).split(':')[0]} takes tensors and numbers, not {type(value)}")
    return _fingerprint(token), target or "", kinds, arrays, numbers


def _fingerprint(token: str) -> str:
    return torch_keys.fingerprint(Runtime.by_token[token])


# What torch.compiler.assume_constant_result does, without the seconds that importing the tracer takes.
_fingerprint._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _call(op: str, target: str, kinds: str, arrays: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    runtime = torch_keys.runtime_for(op)
    remaining = {_TENSOR: iter(arrays), _NUMBER: iter(numbers)}
    values = [None if kind == _ABSENT else next(remaining[kind]) for kind in kinds]
    # A const decides what is compiled, so a traced one becomes a guard of the graph.
    consts = runtime.consts(
        [_concrete(v) if p.is_const else v for p, v in zip(runtime.signature.parameters, values, strict=True)]
    )
    try:
        return list(tensors.run(runtime, target or None, values, consts, tensors.autocast_precision(values), True))
    except ArgumentError as error:
        if not torch.compiler.is_compiling():
            raise
        raise _UntraceableError(*error.args) from None


class _UntraceableError(ArgumentError, NotImplementedError):
    """torch.compile wraps other errors in its own. On this one it runs the call eagerly, which raises the real one."""


def _concrete(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt | torch.SymBool) else value


def _admitted(runtime: Runtime, name: str, value: Any) -> Any:
    """Return the value as the operator takes it."""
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
    elif torch._C._functorch.is_functorch_wrapped_tensor(value) or forward_ad.unpack_dual(value).tangent is not None:
        # The kernels would drop a tangent or a batch axis without a word.
        problem = (
            "is under torch.func or forward-mode autograd, which ops do not support; "
            "use torch.autograd or op.vjp, and give the op a batch axis in place of vmap"
        )
    else:
        return value
    raise ArgumentError(f"{runtime.name}: argument '{name}' {problem}")


torch.library.define("dragonc::call", "(str op, str target, str kinds, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")
torch.library.impl("dragonc::call", "CompositeImplicitAutograd", _call)
CALL = torch.ops.dragonc.call.default
