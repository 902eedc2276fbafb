"""Programs and plans as JSON, and back, with no code for any one class.

A value becomes a table in which each row comes after its parts, so depth needs no recursion and sharing is kept:

    (Const(1), Const(1))  ->  classes ["dragonc.ir.nodes:Const", "builtins:tuple"], rows [1, [0, 0], [1, 1, 1]]

Dataclasses, named tuples, enums and Python's own containers need nothing more. An object is made again by calling its
class, which interns a node and computes its derived facts.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from dragonc.ir.nodes import Loop, Node

_ATOMS = frozenset([type(None), bool, int, float, str])
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, set, frozenset, dict)}


class EncodingError(TypeError):
    """Some part of a value is of a class that a table cannot hold."""


class _Codec(NamedTuple):
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[[list[Any]], Any]


@cache
def _codec(kind: Any) -> _Codec:
    if kind in (tuple, list):
        return _Codec(tuple, kind)
    if kind in (set, frozenset):
        return _Codec(lambda members: sorted(members, key=repr), kind)
    if kind is dict:
        return _Codec(lambda table: [*chain(*table.items())], lambda p: dict(zip(p[::2], p[1::2], strict=True)))
    if issubclass(kind, Enum):
        return _Codec(lambda member: [member.value], lambda parts: kind(*parts))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _Codec(tuple, lambda parts: kind(*parts))
    if not is_dataclass(kind):
        raise EncodingError(f"a {kind.__qualname__} is not plain data")
    names, make = [field.name for field in fields(kind) if field.init], kind
    assert callable(make)

    def build(parts: list[Any]) -> Any:
        return make(*parts) if issubclass(make, Node) else make(**dict(zip(names, parts, strict=True)))

    return _Codec(lambda instance: [getattr(instance, name) for name in names], build)


def encode(value: Any, merge_equal: bool = False) -> bytes:
    """Return the value's table. With `merge_equal`, it does not depend on which equal parts are one object."""
    rows: list[Any] = []
    kinds: dict[type, int] = {}
    serials: dict[int, int] = {}
    row_of_object: dict[int, int] = {}
    row_of_content: dict[Any, int] = {}

    def add(row: Any, content: Any) -> int:
        position = len(rows) if content is None else row_of_content.setdefault(content, len(rows))
        if position == len(rows):
            rows.append(row)
        return position

    def opened(part: Any) -> tuple[Any, Iterator[Any], list[int]]:
        kind: Any = type(part)
        parts = _codec(kind).parts(part)
        if kind is Loop:  # Serials are handed out by each process, so the table numbers them anew.
            parts = (part.name, part.length, serials.setdefault(part.serial, len(serials)))
        return part, iter(parts), [kinds.setdefault(kind, len(kinds))]

    pending = [opened((value,))]
    while pending:
        whole, remaining, row = pending[-1]
        for part in remaining:
            if type(part) in _ATOMS:  # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0.
                row.append(add(part, repr(part)))
            elif (position := row_of_object.get(id(part))) is not None:
                row.append(position)
            else:
                pending.append(opened(part))
                break
        else:
            pending.pop()
            row_of_object[id(whole)] = position = add(row, tuple(row) if merge_equal or type(whole) is tuple else None)
            if pending:
                pending[-1][2].append(position)
    names = [f"{kind.__module__}:{kind.__qualname__}" for kind in kinds]
    return json.dumps([names, rows], separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes) -> Any:
    """Return the value, with loops that no other program of this process has."""
    names, rows = json.loads(data)
    serials: dict[int, int] = {}

    def build_loop(parts: list[Any]) -> Loop:
        name, length, serial = parts
        # A rewrite gives the loops that it derives from one loop that loop's serial.
        return Loop(name, length, serials.setdefault(serial, Loop.fresh(name, length).serial))

    builders = [build_loop if kind is Loop else _codec(kind).build for kind in map(_class_named, names)]
    values: list[Any] = []
    for row in rows:
        values.append(builders[row[0]]([values[position] for position in row[1:]]) if type(row) is list else row)
    return values[-1][0]


def _class_named(name: str) -> Any:
    module, _, inner = name.partition(":")
    if module == "builtins":
        return _CONTAINERS[inner]
    if not module.startswith("dragonc."):
        raise EncodingError(f"{name} is not a class of dragonc")
    return getattr(import_module(module), inner)
