"""The conditions that travel with a cotangent, so that a branch that `where` did not pick adds not even NaN."""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Axis, Expr, Note, Read
from dragonc.ir.scalars import TRUE, all_of, any_of, apply, as_expr, conjuncts, guarded, linear_form
from dragonc.ir.tensors import in_bounds, reduction
from dragonc.ir.traverse import subexpressions, substitute

_LARGEST_MASK = 16
_LARGEST_TRAVELLING_CONDITION = 64


def masked(guard: Expr, value: Expr) -> Expr:
    """`value` under `guard`, less the conditions that a read applies by itself."""
    implied = conjuncts(in_bounds(value.indices, value.tensor.shape)) if isinstance(value, Read) else []
    return guarded(all_of(part for part in conjuncts(guard) if part not in implied), value)


def is_mask(condition: Expr) -> bool:
    """Whether it is a short comparison of positions, which costs nothing to repeat and lets loops be trimmed."""
    nodes = subexpressions(condition)
    costly = any(isinstance(node, Read) or (isinstance(node, Apply) and node.op in ("mix", "or")) for node in nodes)
    return bool(condition.free or condition.loops) and not costly and len(nodes) <= _LARGEST_MASK


def travels(condition: Expr) -> bool:
    """Return whether it is short enough to be repeated in the gradients of other statements."""
    return len(subexpressions(condition)) <= _LARGEST_TRAVELLING_CONDITION


def matrix_operands(body: Expr, over: Sequence[Axis]) -> list[Read]:
    """Return the reads that vary along `over`, if two of them span a matrix product's rows and columns apart."""
    varying = [node for node in subexpressions(body) if isinstance(node, Read) and not node.free.isdisjoint(over)]
    return varying if varying and not any(body.free <= node.free for node in varying) else []


def same_statement(a: Note, b: Note) -> bool:
    """Whether two tensors may have been written in one statement, within which every condition is passed on."""
    return not a.statements or not b.statements or not set(a.statements).isdisjoint(b.statements)


def somewhere(condition: Expr, over: Sequence[Axis], scope: Sequence[Axis], note: Note) -> Expr:
    """Whether the condition holds at any point of `over`."""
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
