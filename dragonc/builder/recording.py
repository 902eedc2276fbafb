"""Collects the declarations and statements of the op that is being written."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from dragonc.builder.callers import here
from dragonc.frontend import limits, syntax
from dragonc.frontend.diagnostics import SourceError


@dataclass
class Draft:
    parameters: list[syntax.ParameterDeclaration] = field(default_factory=list)
    results: list[syntax.ParameterDeclaration] = field(default_factory=list)
    statements: list[syntax.Statement] = field(default_factory=list)
    inout: set[str] = field(default_factory=set)
    assignments: Counter[str] = field(default_factory=Counter)
    assignments_when_read: dict[syntax.SyntaxNode, int] = field(default_factory=dict)

    def is_stale(self, read: syntax.Name | syntax.Subscript) -> bool:
        """A Python variable holds a formula, not its value, so a read kept in one would see the newer value."""
        return read in self.assignments_when_read and self.assignments_when_read[read] != self.assignments[read.name]


class Recording:
    def __init__(self) -> None:
        self._draft: Draft | None = None

    @property
    def draft(self) -> Draft:
        if self._draft is None:
            raise SourceError(here(), "this belongs inside an op", 'put it under `with builder.op("name"):`')
        return self._draft

    @contextmanager
    def op(self) -> Iterator[Draft]:
        if self._draft is not None:
            raise SourceError(here(), "ops do not nest", "end the first `with` block, and call one op from the other")
        self._draft = Draft()
        try:
            yield self._draft
        finally:
            self._draft = None

    @contextmanager
    def block(self) -> Iterator[list[syntax.Statement]]:
        draft = self.draft
        outer, draft.statements = draft.statements, []
        try:
            yield draft.statements
        finally:
            draft.statements = outer

    def note_read(self, node: syntax.Name | syntax.Subscript) -> None:
        if self._draft is not None and (self._draft.assignments[node.name] or node.name in self._draft.inout):
            self._draft.assignments_when_read[node] = self._draft.assignments[node.name]

    def assign(self, targets: tuple[syntax.AssignmentTarget, ...], value: syntax.Expression) -> None:
        draft, statement = self.draft, syntax.Assignment((targets[0] if targets else value).at, targets, value)
        for node in islice(syntax.walk(statement), limits.INLINED_SIZE):
            if isinstance(node, syntax.Name | syntax.Subscript) and draft.is_stale(node):
                message = f"this read of `{node.name}` is used on line {statement.at.line}, after it is assigned again"
                raise SourceError(node.at, message, "assign the old value to a name of its own, or read it again")
        draft.statements.append(statement)
        draft.assignments.update(target.name for target in targets)
        if isinstance(value, syntax.CallExpression) and not any(target.indices for target in targets):
            # The callee is not known yet, so it is taken to write whatever it could.
            passed = (argument.value for argument in value.arguments)
            draft.assignments.update(n.name for n in passed if isinstance(n, syntax.Name) and n.name in draft.inout)
