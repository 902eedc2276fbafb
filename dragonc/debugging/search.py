"""Finds the first fault of each kind that reaches a call's results: one run tags it, and a second describes it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dragonc.debugging.blame import LITERAL, MASK, NOWHERE, Blame, NotFinite, OutOfRange, Traced, is_gathered
from dragonc.debugging.report import Fault, describe, explained
from dragonc.debugging.sites import Site
from dragonc.debugging.statements import Statements
from dragonc.debugging.tracing import Tracer
from dragonc.driver import pipeline
from dragonc.driver.variant import Variant
from dragonc.frontend.files import exposed_definition
from dragonc.interpreter.primitives import Array
from dragonc.ir.nodes import Input, Read
from dragonc.ir.program import Program
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType
from dragonc.runtime import arrays
from dragonc.runtime.binding import bind, number_value
from dragonc.runtime.stages import Runtime
from dragonc.runtime.values import plain_value
from dragonc.runtime.wgsl.array import DeviceArray


class _DescribedError(Exception):
    """Ends the second run, once it has passed the points that it is for."""


def find_faults(runtime: Runtime, values: Sequence[Any]) -> list[Fault]:
    """The forward pass is searched first, and then each derivative until one has a value that is not finite."""
    values, precision = _on_host(values)
    binding = bind(runtime.signature, arrays.describe(values), runtime.consts(values), precision)
    variant = Variant(binding.precision, {**binding.sizes, **binding.consts}, binding.full, binding.absent)
    source, given = runtime.source, dict(zip(runtime.names, values, strict=True))
    statements = Statements(exposed_definition(source.definition), bool(source.derivatives))
    describing = partial(describe, statements=statements, signature=runtime.signature)
    faults: list[Fault] = []
    for order in range(len(source.derivatives) + 1):
        derived = replace(source, definition=statements.definition, derivatives=source.derivatives[:order])
        program = pipeline.as_written(derived, variant)
        arguments = {node.name: _argument(runtime.name, node, given[node.name]) for node in program.inputs}
        if order == 0 and _gathers(program):
            faults += _first(OutOfRange(), program, arguments, describing)
        if found := _first(NotFinite(), program, arguments, describing):
            return faults + found
    return faults


def _first(
    blame: Blame, program: Program, arguments: Mapping[str, Array], describing: Callable[[Site, int], Fault]
) -> list[Fault]:
    results = Tracer(blame, arguments, lambda _: None).results(program)
    tag = np.min([complex(NOWHERE), *(_earliest(result) for result in results if result.values.size)])
    if tag.real >= MASK:
        return []
    numbers = [int(number) for number in (tag.real, tag.imag) if number < MASK]
    described: dict[int, Fault] = {}

    def visit(site: Site) -> None:
        described.update((n, describing(site, n)) for n in numbers if site.start <= n < site.stop)
        if site.stop > max(numbers):
            raise _DescribedError

    with suppress(_DescribedError):
        Tracer(blame, arguments, visit).results(program)
    fault, *related = (described[number] for number in numbers)
    return [explained(fault, *related) if related else fault]


def _earliest(result: Traced) -> complex:
    """An argument's -inf passes for a mask only as long as it stays -inf."""
    tags = result.tags
    is_turned = (result.values > 0) & (tags.real >= MASK) & (tags.real < LITERAL)
    return complex(np.where(is_turned, tags - MASK, tags).min())


def _gathers(program: Program) -> bool:
    return any(isinstance(node, Read) and any(map(is_gathered, node.indices)) for node in all_nodes(program.roots))


def _on_host(values: Sequence[Any]) -> tuple[list[Any], DType | None]:
    """Return the arguments as NumPy's, and the precision that torch's autocast would give them."""
    tensor_type, precision = getattr(sys.modules.get("torch"), "Tensor", ()), None
    if any(isinstance(value, tensor_type) for value in values):
        from dragonc.runtime.torch.launcher import to_numpy
        from dragonc.runtime.torch.tensors import autocast_precision

        precision = autocast_precision(values)
        values = [to_numpy(value) if isinstance(value, tensor_type) else value for value in values]
    return [value.numpy() if isinstance(value, DeviceArray) else plain_value(value) for value in values], precision


def _argument(op: str, node: Input, value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        return np.asarray(number_value(op, node, value))
    with np.errstate(over="ignore"):  # Autocast may overflow, which the search then reports.
        return arrays.as_interpreted(node, value, {})
