"""The syntax tree, which the parser and the builder both make. Nodes compare by identity."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, dataclass_transform

from dragonc.frontend.diagnostics import Position

RESERVED_WORDS = frozenset(
    {"op", "fn", "import", "scan", "reverse", "packed", "const", "and", "or", "not", "true", "false"}
)


@dataclass_transform(eq_default=False)
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)


class Node(_Fields):
    at: Position


class Literal(Node):
    value: bool | int | float


class Name(Node):
    name: str


class Unary(Node):
    operator: str
    operand: Expression


class Binary(Node):
    operator: str
    left: Expression
    right: Expression


class Comparison(Node):
    """`a < b <= c` has two operators and three operands."""

    operators: tuple[str, ...]
    operands: tuple[Expression, ...]


class Read(Node):
    name: str
    indices: tuple[Expression, ...]


class Argument(Node):
    keyword: str | None
    value: Expression


class Call(Node):
    name: str
    arguments: tuple[Argument, ...]


class Binder(Node):
    """`i`, or `i < limit`."""

    name: str
    limit: Expression | None


class Reduction(Node):
    name: str
    binders: tuple[Binder, ...]
    body: Expression


Expression: TypeAlias = Literal | Name | Unary | Binary | Comparison | Read | Call | Reduction


class Target(Node):
    name: str
    binders: tuple[Binder, ...]


class Assignment(Node):
    targets: tuple[Target, ...]
    value: Expression


class Scan(Node):
    counter: str
    length: Expression
    reverse: bool
    body: tuple[Statement, ...]


class Require(Node):
    condition: Expression


Statement: TypeAlias = Assignment | Scan | Require


class Dimension(Node):
    size: Expression
    packed: bool
    or_one: bool


class Parameter(Node):
    """A parameter or a result. The type of a compile-time value is `const`."""

    name: str
    type: Name
    dimensions: tuple[Dimension, ...]
    default: Expression | None


class Op(Node):
    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    body: tuple[Statement, ...]


class Function(Node):
    name: str
    parameters: tuple[Name, ...]
    body: Expression


class Import(Node):
    path: str


Item: TypeAlias = Op | Function | Import


def children(node: Node) -> list[Node]:
    parts: list[Any] = []
    for value in vars(node).values():
        parts += value if isinstance(value, tuple) else [value]
    return [part for part in parts if isinstance(part, Node)]


def walk(root: Node) -> Iterator[Node]:
    """Each node before its children, from left to right."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(children(node))
