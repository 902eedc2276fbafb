"""Opens the pickles of version 0.1.0, which hold an op's IR and no text.

Python makes their objects with today's classes, but they are only read for the fields that they had then. The
description that results is a stored format too, and the IR is built anew from it. So an IR class may gain fields with
defaults, and any other change needs a line in `_CHANGED`. The classes must stay where they are named
here, and accept their old fields.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from importlib import import_module
from typing import Any

from dragonc.ir.nodes import Loop
from dragonc.ir.recursion import any_depth
from dragonc.ir.scan_forms import AS_WRITTEN
from dragonc.ir.signature import Definition

_MODULES = {
    "dims": {"Poly": "terms", "Quotient": "numerator denominator"},
    "nodes": {
        "Note": "name lines",
        "Loop": "name length",
        "Const": "value",
        "Size": "dim",
        "Axis": "name size tag",
        "Step": "loop",
        "Apply": "op args",
        "Read": "tensor indices",
        "Input": "name dims dtype packed_axis",
        "Compute": "axes body note keep",
        "Reduce": "op axes over body note",
        "Scatter": "dims over indices body note",
        "Carry": "loop slot dims element name",
        "Scan": "loop reverse carries inits updates note form",
        "Final": "scan position",
        "Stack": "scan value",
    },
    "program": {"Output": "name tensor dtype packed_axis", "Program": "inputs outputs precision"},
    "signature": {
        "Parameter": "name dtype shape packed_axis broadcast default is_const",
        "Requirement": "dividend divisor text",
        "Signature": "name parameters results requirements",
    },
    "types": {"DType": "name", "Kind": "name"},
}
_CLASSES = {
    name: getattr(import_module(f"dragonc.ir.{module}"), name) for module, names in _MODULES.items() for name in names
}
_FIELDS = {name: names.split() for classes in _MODULES.values() for name, names in classes.items()}

# By class: the fields that are new or have changed, given the old ones.
_CHANGED: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "Note": lambda old: {"statements": old["lines"]},  # A line stood for a statement.
    "Scan": lambda old: {"form": AS_WRITTEN, "segments": None},
}


@dataclass(frozen=True)
class ReleasedDefinition(Definition):
    """It keeps its description, to be pickled as that again."""

    description: Any = field(default=None, compare=False, repr=False)


def describe_definition(definition: Any) -> Any:
    """Return the signature and the program, with a list [class, *fields] for each object. Shared parts stay shared.

    This also drops the hash that a pickled size remembers, which is wrong in any other process.
    """
    described: dict[int, Any] = {}

    @any_depth
    def describe(value: Any) -> Any:
        name = type(value).__name__
        if type(value) is tuple:
            return tuple(map(describe, value))
        if name in _FIELDS and id(value) not in described:
            described[id(value)] = [name, *(describe(getattr(value, own)) for own in _FIELDS[name])]
        return described[id(value)] if name in _FIELDS else value

    return describe((definition.signature, definition.program))


def rebuild_definition(description: Any) -> ReleasedDefinition:
    built: dict[int, Any] = {}

    @any_depth
    def build(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(build, value))
        if type(value) is list and id(value) not in built:
            built[id(value)] = _instance(value[0], dict(zip(_FIELDS[value[0]], map(build, value[1:]), strict=True)))
        return built[id(value)] if type(value) is list else value

    signature, program = build(description)
    return ReleasedDefinition(signature, program, description=description)


def _instance(name: str, old: dict[str, Any]) -> Any:
    kind = _CLASSES[name]
    if issubclass(kind, Enum):
        return kind[old["name"]]
    if kind is Loop:  # Serials are handed out by each process, so an old one could be mistaken for a new one.
        return Loop.fresh(**old)
    given = old | _CHANGED[name](old) if name in _CHANGED else old
    # Nodes are interned by the fields that are passed, so defaults are passed too.
    return kind(*(given[own.name] if own.name in given else _default(own) for own in fields(kind)))


def _default(own: Field[Any]) -> Any:
    return own.default if own.default_factory is MISSING else own.default_factory()
