"""Chooses the conditions that travel with a cotangent, so that a branch that `where` did not pick adds not even NaN."""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Axis, Expr, Note, Read
from dragonc.ir.scalars import TRUE, any_of, apply, as_expr, linear_form
from dragonc.ir.tensors import reduction
from dragonc.ir.traverse import subexpressions, substitute

_LARGEST_MASK = 16
_LARGEST_TRAVELLING_CONDITION = 64


def is_mask(condition: Expr) -> bool:
    """Return whether it is a short comparison of positions, which costs nothing to repeat and lets loops be trimmed."""
    nodes = subexpressions(condition)
    costly = any(isinstance(node, Read) or (isinstance(node, Apply) and node.op in ("mix", "or")) for node in nodes)
    return bool(condition.free or condition.loops) and not costly and len(nodes) <= _LARGEST_MASK


def travels(condition: Expr) -> bool:
    """Return whether it is short enough to be repeated in the gradients of other statements."""
    return len(subexpressions(condition)) <= _LARGEST_TRAVELLING_CONDITION


def same_statement(a: Note, b: Note) -> bool:
    """Return whether two tensors may have been written in one statement, within which every condition is passed on."""
    return not a.statements or not b.statements or not set(a.statements).isdisjoint(b.statements)


def somewhere(condition: Expr, over: Sequence[Axis], scope: Sequence[Axis], note: Note) -> Expr:
    """Return whether the condition holds at any point of `over`."""
    over = [axis for axis in over if axis in condition.free]
    if condition is TRUE or not over:
        return condition
    if len(over) == 1 and _is_monotonic(condition, over[0]):
        return any_of([substitute(condition, {over[0]: as_expr(end)}) for end in (0, over[0].size - 1)])
    return apply("lt", 0, reduction("max", over, condition, scope, note.renamed("picked")))


def _is_monotonic(condition: Expr, axis: Axis) -> bool:
    match condition:
        case Apply("lt" | "le", (a, b)) if a.bounds.low is not None and b.bounds.low is not None:
            return all(term is axis or axis not in term.free for term in linear_form(a - b)[0])
    return False
