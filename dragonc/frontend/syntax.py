"""The syntax tree, which the parser and the builder both make. Nodes compare by identity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, dataclass_transform

from dragonc.frontend.diagnostics import Position, SourceError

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
    """`rank` is the second argument of `argtop`."""

    name: str
    binders: tuple[Binder, ...]
    body: Expression
    rank: Expression | None


Expression: TypeAlias = Literal | Name | Unary | Binary | Comparison | Subscript | CallExpression | ReductionExpression


def as_index(subscript: Expression) -> Binder | Expression:
    """Return a binder if it has the form of one."""
    match subscript:
        case Name(at, name):
            return Binder(at, name, None)
        case Comparison(_, ("<",), (Name(at, name), limit)):
            return Binder(at, name, limit)
    return subscript


def as_binders(subscripts: Iterable[Binder | Expression]) -> tuple[Binder, ...]:
    binders = []
    for subscript in subscripts:
        binder = subscript if isinstance(subscript, Binder) else as_index(subscript)
        if not isinstance(binder, Binder):
            fix = "write `i` or `i < N`, and compute positions in the reads instead"
            raise SourceError(binder.at, "only the name of an index can stand here", fix)
        binders.append(binder)
    return tuple(binders)


class AssignmentTarget(SyntaxNode):
    """Only an `inout` parameter may have `indices` that are not binders."""

    name: str
    indices: tuple[Binder | Expression, ...]

    @property
    def binders(self) -> tuple[Binder, ...]:
        return as_binders(self.indices)


class Assignment(SyntaxNode):
    """With no `targets`, it is the call of an op that has no results."""

    targets: tuple[AssignmentTarget, ...]
    value: Expression


class SegmentClause(SyntaxNode):
    """`by counter in offsets`."""

    counter: str
    offsets: Name


class ScanStatement(SyntaxNode):
    counter: str
    length: Expression
    segments: SegmentClause | None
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
    is_inout: bool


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
