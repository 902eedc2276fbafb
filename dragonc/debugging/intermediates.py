"""Makes an op whose results are named intermediates of another, so that any target can compute them."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from dragonc.driver.source import Source, size_names
from dragonc.errors import ArgumentError
from dragonc.frontend.files import exposed_definition
from dragonc.ir.program import Output
from dragonc.ir.signature import Definition, Parameter
from dragonc.naming import Names
from dragonc.runtime.stages import Runtime
from dragonc.runtime.wgsl.array import DeviceArray, to_device

_PROBES_KEPT = 32


def probe(
    runtime: Runtime, names: str | Sequence[str] | None, values: Sequence[Any]
) -> tuple[tuple[str, ...], Runtime, list[Any]]:
    """Return the names, the op that gives them, and its arguments. A `vjp` op has the names of its forward pass."""
    names = [names] if isinstance(names, str) else names
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        fix = "the names come first, as a string, a list of strings, or None for all"
        raise ArgumentError(f"{runtime.name}: the first argument of `intermediates` is a {type(names).__name__}; {fix}")
    names, probing = _probing(runtime, None if names is None else tuple(names))
    given = zip(probing.signature.parameters, values, strict=False)
    return names, probing, [_detached(value, parameter.is_inout) for parameter, value in given]


@lru_cache(_PROBES_KEPT)
def _probing(runtime: Runtime, names: tuple[str, ...] | None) -> tuple[tuple[str, ...], Runtime]:
    exposed = exposed_definition(runtime.source.definition)
    signature, program = exposed.signature, exposed.program
    written = [output for output in program.outputs if output.in_place]
    assigned = [output for output in program.outputs if not output.in_place][len(signature.results) :]
    names = tuple(output.name for output in assigned) if names is None else names
    if not names:
        raise ArgumentError(f"{signature.name}: no name is asked for; give some, or None for all")
    identifiers = Names([*(parameter.name for parameter in signature.parameters), *size_names(signature)])
    chosen = [replace(_named(name, assigned, signature.name), name=identifiers.fresh(name)) for name in names]
    results = tuple(Parameter(output.name, output.dtype, output.tensor.shape) for output in chosen)
    definition = Definition(replace(signature, results=results), replace(program, outputs=(*chosen, *written)))
    return names, Runtime(Source.of(definition), options=runtime.options)


def _named(name: str, assigned: Sequence[Output], op: str) -> Output:
    """A part without a number means the last assignment or call."""
    pattern = re.compile(r"\.".join(re.escape(part) + r"(#\d+)?" for part in name.split(".")))
    for output in reversed(assigned):
        if pattern.fullmatch(output.name):
            return output
    raise ArgumentError(f"{op} assigns no name {name!r}; it has {', '.join(output.name for output in assigned)}")


def _detached(value: Any, is_written: bool) -> Any:
    """Return the argument without its history, and a copy of it if the op would write it."""
    tensor_type: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, tensor_type):
        return value.detach().clone() if is_written else value.detach()
    if is_written and isinstance(value, DeviceArray):
        return to_device(value.numpy())
    return value.copy() if is_written and isinstance(value, np.ndarray) else value
