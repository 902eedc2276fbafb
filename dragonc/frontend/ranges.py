"""Finds the range of an index that does not state one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dragonc.frontend import syntax
from dragonc.frontend.diagnostics import Position, SourceError
from dragonc.frontend.scope import Scope
from dragonc.frontend.sizes import same_size
from dragonc.ir.dims import Dim


class RangeEvidence(NamedTuple):
    size: Dim
    source: str
    at: Position


def infer_range(binder: syntax.Binder, body: syntax.Expression, scope: Scope, declared: Sequence[RangeEvidence]) -> Dim:
    name = binder.name
    evidence = [*declared, *_reads_alone(name, body, scope)]
    if not evidence:
        message = f"the range of `{name}` is unknown, since it stands alone in no read"
        raise SourceError(binder.at, message, f"state it, as in `{name} < N`")
    first = evidence[0]
    for other in evidence[1:]:
        if not same_size(first.size, other.size, scope.requirements):
            message = f"`{name}` runs over {first.size} in {first.source}, but over {other.size} in {other.source}"
            fix = f"check the order of the indices, or state the range: `{name} < {first.size}`"
            raise SourceError(other.at, message, fix)
    return first.size


def _reads_alone(name: str, body: syntax.Expression, scope: Scope) -> Iterator[RangeEvidence]:
    pending: list[syntax.SyntaxNode] = [body]
    while pending:
        node = pending.pop()
        if isinstance(node, syntax.ReductionExpression) and any(binder.name == name for binder in node.binders):
            continue
        if isinstance(node, syntax.Subscript):
            for size, index in zip(scope.tensor(node).shape, node.indices, strict=True):
                if isinstance(index, syntax.Name) and index.name == name:
                    yield RangeEvidence(size, f"`{node.name}`", index.at)
        pending += reversed(syntax.children(node))
