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


class SyntaxNode(_Fields):
    at: Position


class Literal(SyntaxNode):
    value: bool | int | float


class Name(SyntaxNode):
    name: str


class Unary(SyntaxNode):
    operator: str
    operand: Expression


class Binary(SyntaxNode):
    operator: str
    left: Expression
    right: Expression


class Comparison(SyntaxNode):
    """`a < b <= c` has two operators and three operands."""

    operators: tuple[str, ...]
    operands: tuple[Expression, ...]


class Subscript(SyntaxNode):
    name: str
    indices: tuple[Expression, ...]


class CallArgument(SyntaxNode):
    keyword: str | None
    value: Expression


class CallExpression(SyntaxNode):
    name: str
    arguments: tuple[CallArgument, ...]


class Binder(SyntaxNode):
    """`i`, or `i < limit`."""

    name: str
    limit: Expression | None


class ReductionExpression(SyntaxNode):
    name: str
    binders: tuple[Binder, ...]
    body: Expression


Expression: TypeAlias = Literal | Name | Unary | Binary | Comparison | Subscript | CallExpression | ReductionExpression


class AssignmentTarget(SyntaxNode):
    name: str
    binders: tuple[Binder, ...]


class Assignment(SyntaxNode):
    targets: tuple[AssignmentTarget, ...]
    value: Expression


class ScanStatement(SyntaxNode):
    counter: str
    length: Expression
    reverse: bool
    body: tuple[Statement, ...]


class Require(SyntaxNode):
    condition: Expression


Statement: TypeAlias = Assignment | ScanStatement | Require


class Dimension(SyntaxNode):
    size: Expression
    packed: bool
    or_one: bool


class ParameterDeclaration(SyntaxNode):
    """A parameter or a result. The type of a compile-time value is `const`."""

    name: str
    type: Name
    dimensions: tuple[Dimension, ...]
    default: Expression | None


class OpDeclaration(SyntaxNode):
    name: str
    parameters: tuple[ParameterDeclaration, ...]
    results: tuple[ParameterDeclaration, ...]
    body: tuple[Statement, ...]


class FunctionDeclaration(SyntaxNode):
    name: str
    parameters: tuple[Name, ...]
    body: Expression


class Import(SyntaxNode):
    path: str


Item: TypeAlias = OpDeclaration | FunctionDeclaration | Import


def children(node: SyntaxNode) -> list[SyntaxNode]:
    parts: list[Any] = []
    for value in vars(node).values():
        parts += value if isinstance(value, tuple) else [value]
    return [part for part in parts if isinstance(part, SyntaxNode)]


def walk(root: SyntaxNode) -> Iterator[SyntaxNode]:
    """Yield each node before its children, from left to right."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(children(node))
