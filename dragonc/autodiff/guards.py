"""The conditions that travel with a cotangent, so that a branch that `where` did not pick adds not even NaN."""

from collections.abc import Sequence
from functools import reduce

from dragonc.ir.nodes import Apply, Axis, Expr, Note, Read
from dragonc.ir.scalars import TRUE, all_of, apply, as_expr, conjuncts, guarded, linear_form
from dragonc.ir.tensors import in_bounds, reduction
from dragonc.ir.traverse import subexpressions, substitute

_LARGEST_MASK = 16


def masked(guard: Expr, value: Expr) -> Expr:
    """`value` under `guard`, less the conditions that a read applies by itself."""
    implied = conjuncts(in_bounds(value.indices, value.tensor.shape)) if isinstance(value, Read) else []
    return guarded(all_of(part for part in conjuncts(guard) if part not in implied), value)


def common_part(guards: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """The conditions that all the guards share, and what is left of each."""
    parts = [conjuncts(guard) for guard in guards]
    shared = [part for part in parts[0] if all(part in others for others in parts)]
    return all_of(shared), [all_of(part for part in own if part not in shared) for own in parts]


def any_of(guards: Sequence[Expr]) -> Expr:
    shared, rests = common_part(guards)
    if any(apply("not", rest) in rests for rest in rests):
        return shared
    return all_of([shared, reduce(lambda a, b: apply("or", a, b), dict.fromkeys(rests))])


def is_mask(condition: Expr) -> bool:
    """Whether it is a short comparison of positions, which costs nothing to repeat and lets loops be trimmed."""
    nodes = subexpressions(condition)
    costly = any(isinstance(node, Read) or (isinstance(node, Apply) and node.op in ("mix", "or")) for node in nodes)
    return bool(condition.free or condition.loops) and not costly and len(nodes) <= _LARGEST_MASK


def same_statement(a: Note, b: Note) -> bool:
    """Whether two tensors may have been written in one statement, which is as far as the language protects a branch."""
    return not a.lines or not b.lines or not set(a.lines).isdisjoint(b.lines)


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
