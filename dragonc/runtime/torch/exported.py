"""Ops in `torch.export`, whose graphs hold each op's source text. `stored_operators.py` gives the format."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import dragonc.runtime.torch.stored_operators  # noqa: F401
from dragonc.ir.types import DType
from dragonc.pickling.format import StoredOp, from_json, has_text, to_json
from dragonc.runtime.stages import Runtime
from dragonc.runtime.torch.launcher import needs_dispatcher
from dragonc.runtime.torch.tensors import autocast_precision, run
from dragonc.runtime.torch.transforms import Call, Transformable

_TENSOR, _INTEGER, _FLOAT, _INOUT, _ABSENT = "t", "i", "f", "w", "-"
_OPS_KEPT = 1024


def text_to_export(token: str, target: str | None) -> str:
    """Return the op as JSON, or "" if no export is under way or the op has no source text."""
    runtime = Runtime.by_token[token]
    is_stored = torch.compiler.is_exporting() and has_text(runtime.source)
    return to_json(StoredOp(runtime.source, runtime.tunes, runtime.options, target)) if is_stored else ""


# torch.compile runs it and keeps the result. Traced, `is_exporting` is true outside an export in some versions.
text_to_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def record(text: str, runtime: Runtime, values: Sequence[Any], precision: DType | None) -> Sequence[Tensor]:
    """Call the stored operator on tensors and numbers. Strict export traces this, so it must stay plain Python."""
    kinds = ""
    lists: dict[str, list[Any]] = {_TENSOR: [], _INTEGER: [], _FLOAT: [], _INOUT: [], _ABSENT: []}
    for name, value in zip(runtime.names, values, strict=True):
        if value is None:
            kind = _ABSENT
        elif isinstance(value, Tensor):
            kind = _INOUT if name in runtime.inout else _TENSOR
        elif isinstance(value, (float, torch.SymFloat)):
            kind = _FLOAT
        else:
            kind, value = _INTEGER, int(value) if isinstance(value, (bool, torch.SymBool)) else value
        kinds += kind
        lists[kind].append(value)
    cast = "" if precision is None else precision.value
    arguments = text, cast, kinds, lists[_TENSOR], lists[_INTEGER] or None, lists[_FLOAT] or None
    if not lists[_INOUT]:
        return torch.ops.dragonc.exported.default(*arguments)  # type: ignore[no-any-return]
    results = torch.ops.dragonc.exported_in_place.default(*arguments, lists[_INOUT])
    return results[: len(runtime.signature.results)]  # type: ignore[no-any-return]


class _StoredCall(Call):
    """While an export is under way, it shows the stored operator itself, and so do its batched calls and gradients."""

    def __call__(self, values: Sequence[Any], dispatched: bool) -> Sequence[Tensor]:
        if not torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
            return super().__call__(values, dispatched)
        if torch.is_grad_enabled() and not self.runtime.inout:
            return Transformable.apply(self, *values)  # type: ignore[no-any-return]
        with torch._C._AutoDispatchBelowAutograd():
            return record(text_to_export(self.runtime.token, self.target), self.runtime, values, self.precision)


def with_autograd(*arguments: Any) -> list[Tensor]:
    call, values = _opened_call(*arguments)
    return _listed(call(values, needs_dispatcher(values)), values)


def below_autograd(*arguments: Any) -> list[Tensor]:
    call, values = _opened_call(*arguments)
    with torch.no_grad():
        results = run(call.runtime, call.target, values, call.consts, call.precision, needs_dispatcher(values))
    return _listed(results, values)


def _listed(results: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
    return list(results) or [next(value for value in values if isinstance(value, Tensor)).new_empty(0)]


def _opened_call(
    text: str,
    precision: str,
    kinds: str,
    tensors: list[Tensor],
    integers: list[Any] | None,
    floats: list[Any] | None,
    inout: Sequence[Tensor] = (),
) -> tuple[Call, list[Any]]:
    runtime, target = _opened(text)
    remaining = {
        _TENSOR: iter(tensors),
        _INTEGER: iter(integers or ()),
        _FLOAT: iter(floats or ()),
        _INOUT: iter(inout),
    }
    values = [None if kind == _ABSENT else next(remaining[kind]) for kind in kinds]
    # A later version may have given a standard op more optional parameters.
    values += [None] * (len(runtime.names) - len(values))
    cast = DType(precision) if precision else autocast_precision(values)
    return _StoredCall.of(runtime, target, values, cast), values


@lru_cache(_OPS_KEPT)
def _opened(text: str) -> tuple[Runtime, str | None]:
    source, tunes, options, target = from_json(text)
    return Runtime(source, tunes, options), target
