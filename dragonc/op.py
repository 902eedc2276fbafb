"""Ops as Python callables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.errors import ArgumentError, TargetError, UnknownOpError
from dragonc.ir.printer import format_conditions
from dragonc.ir.signature import Definition, Parameter
from dragonc.ir.types import DType
from dragonc.runtime import targets
from dragonc.runtime.binding import format_type, in_order
from dragonc.runtime.stages import Runtime

if TYPE_CHECKING:
    from dragonc.debugging.report import Fault


class Op:
    """A checked op. It runs CUDA tensors on Triton, DeviceArrays on WGSL, and anything else on the interpreter."""

    def __init__(self, definition: Definition | Runtime, target: str | None = None) -> None:
        self._runtime = definition if isinstance(definition, Runtime) else Runtime(Source.of(definition))
        self._target = target

    @property
    def name(self) -> str:
        return self._runtime.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One result is returned bare, several as a tuple, and none as None."""
        runtime = self._runtime
        results = _call(runtime, self._target, in_order(runtime.name, runtime.names, args, kwargs))
        return results[0] if len(results) == 1 else tuple(results) or None

    def compile(
        self, target: str, *, tune: bool = False, scans: str = "auto", rewrite: bool = True, deterministic: bool = False
    ) -> Op:
        """Return this op on "interp", "triton" or "wgsl", wherever its arguments lie. Kernels are built on first use.

        With `tune`, Triton kernels and those of the gradients are chosen by timing, and the choice is kept on disk.
        `scans` may force the form "sequential" or "chunked". Without `rewrite`, kernels compute the formula as written.
        With `deterministic`, every run gives the same bits. All of these hold for the gradients too.
        """
        if target not in targets.NAMES:
            raise TargetError(f"there is no target {target!r}; choose from {', '.join(targets.NAMES)}")
        if tune and target != "triton":
            raise TargetError(f"only the target 'triton' can be tuned; compile for {target!r} without tune=True")
        options = Options(scans, rewrite, deterministic)
        if tune and deterministic:
            raise ArgumentError(
                "tune=True chooses kernels by timing, so deterministic=True cannot hold; leave one of them out"
            )
        return Op(self._runtime.with_choices(bool(tune), options), target)

    def vjp(self, wrt: str | Sequence[str] | None = None) -> Op:
        """Return the op that also takes `d_<result>` for each floating result, and gives `grad_<name>` for `wrt`.

        Left out, `wrt` is every floating parameter.
        """
        names = None if wrt is None else tuple(map(str, wrt)) if _is_collection(wrt) else (str(wrt),)
        return Op(self._runtime.vjp(names), self._target)

    def intermediates(self, names: str | Sequence[str] | None, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the values that these names, or with None all names, take in this call on this op's target.

        A name in a scan has a value for each step. `s#2` is the second assignment to `s`, and `attend.score` is a name
        in the called op `attend`. No argument is written, and the values have no gradients.
        """
        from dragonc.debugging.intermediates import probe

        runtime = self._runtime
        labels, probing, values = probe(runtime, names, in_order(runtime.name, runtime.names, args, kwargs))
        return dict(zip(labels, _call(probing, self._target, values), strict=True))

    def find_faults(self, /, *args: Any, **kwargs: Any) -> list[Fault]:
        """Return the first gathered read out of range, and the first NaN or infinity, that reach this call's results.

        The formula runs as written on the interpreter, at f32's range. A `vjp` op searches the backward pass too.
        """
        from dragonc.debugging.search import find_faults

        return find_faults(self._runtime, in_order(self.name, self._runtime.names, args, kwargs))

    def torch_operator(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """Return the registered operator of this call and its arguments, as `torch.library.opcheck` takes them."""
        from dragonc.runtime.torch import library as torch_library

        values = in_order(self.name, self._runtime.names, args, kwargs)
        return torch_library.operator_call(self._runtime, self._target, values)

    def __repr__(self) -> str:
        signature = self._runtime.signature
        parameters, results = (", ".join(map(_declaration, part)) for part in (signature.parameters, signature.results))
        conditions = "".join(f" {line}" for line in format_conditions(signature))
        return (
            f"<op {self.name}({parameters}) -> ({results}){conditions}{f' on {self._target}' if self._target else ''}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from dragonc.pickling.format import StoredOp, describe_op

        runtime = self._runtime
        return _unpickle, (describe_op(StoredOp(runtime.source, runtime.tunes, runtime.options, self._target)),)


class Ops(Mapping[str, Op]):
    """The ops of one file, by name."""

    def __init__(self, definitions: Mapping[str, Definition], origin: str) -> None:
        self._definitions, self._origin = definitions, origin
        self._ops: dict[str, Op] = {}

    def __getitem__(self, name: str) -> Op:
        if name not in self._ops:
            if name not in self._definitions:
                raise UnknownOpError(f"{self._origin} has no op {name!r}; it has {', '.join(self) or 'none'}")
            self._ops.setdefault(name, Op(self._definitions[name]))
        return self._ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def __len__(self) -> int:
        return len(self._definitions)

    def __repr__(self) -> str:
        return f"<ops of {self._origin}: {', '.join(self)}>"


def load(path: str | os.PathLike[str]) -> Mapping[str, Op]:
    """Return the ops of a .dragon file, by name."""
    from dragonc.frontend import load_definitions

    return Ops(load_definitions(path), os.fspath(path))


def parse(text: str, filename: str = "<text>") -> Mapping[str, Op]:
    """Return the ops of a program's text, by name. `filename` appears in errors, and imports are relative to it."""
    from dragonc.frontend import parse_definitions

    return Ops(parse_definitions(text, filename), filename)


def _call(runtime: Runtime, target: str | None, values: list[Any]) -> Sequence[Any]:
    # No argument can be a tensor unless the caller has imported torch. Another thread may be half-way through that.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor_type is not None:
        for value in values:
            if isinstance(value, tensor_type):
                import dragonc.runtime.torch.library

                return dragonc.runtime.torch.library.call(runtime, target, values)
    if target == "triton":
        targets.require_triton()
        from dragonc.runtime.torch.tensors import call_on_arrays

        return call_on_arrays(runtime, values)
    from dragonc.runtime import arrays

    return arrays.call(runtime, target, values)


def _is_collection(wrt: Any) -> bool:
    return not isinstance(wrt, str) and hasattr(wrt, "__iter__")


def _declaration(parameter: Parameter) -> str:
    default = str(parameter.default).lower() if parameter.dtype is DType.BOOL else parameter.default
    return f"{'inout ' * parameter.is_inout}{parameter.name}: {format_type(parameter)}" + (
        "" if parameter.default is None else f" = {default}"
    )


def _unpickle(data: dict[str, Any]) -> Op:
    """Pickles name this function."""
    from dragonc.pickling.format import rebuild_op

    source, tunes, options, target = rebuild_op(data)
    return Op(Runtime(source, tunes, options), target)


def _restore(source: Any, target: str | None, tunes: bool) -> Op:
    """The pickles of version 0.1.0 name this function."""
    from dragonc.pickling.format import describe_released_op

    return _unpickle(describe_released_op(source, target, tunes))
