"""Decides what it can of a condition on positions, without running through them."""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Axis, Const, Expr, Read
from dragonc.ir.scalars import all_of, any_of, apply, as_expr, conjuncts, from_linear_form, linear_form
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind


def is_positional(expr: Expr) -> bool:
    """Return whether it depends on positions and sizes alone."""
    return not any(isinstance(node, Read) for node in subexpressions(expr))


def solve_for(axis: Axis, a: Expr, b: Expr) -> tuple[int, Expr] | None:
    """Return (sign, value) such that the integer `a - b` is `sign * (axis - value)`."""
    terms, constant = linear_form(a - b)
    sign = terms.pop(axis, 0)
    if abs(sign) != 1 or any(axis in term.free for term in terms):
        return None
    return sign, from_linear_form({term: -sign * scale for term, scale in terms.items()}, -sign * constant)


def holds_somewhere(condition: Expr, over: Sequence[Axis]) -> Expr | None:
    """Return whether `condition` holds somewhere in `over`, if it only bounds each axis and skips one entry of it."""
    lows: dict[Axis, list[Expr]] = {axis: [Const(0)] for axis in over}
    highs = {axis: [as_expr(axis.size - 1)] for axis in over}
    needed, skipped = [], {}
    for part in conjuncts(condition):
        match [axis for axis in over if axis in part.free], part:
            case [], _:
                needed.append(part)
            case [axis], Apply("lt" | "le" as op, (a, b)) if a.kind is Kind.INT:
                solved = solve_for(axis, a + int(op == "lt"), b)
                if solved is None:
                    return None
                (highs if solved[0] > 0 else lows)[axis].append(solved[1])
            case [axis], Apply("ne", (a, b)) if a.kind is Kind.INT and axis not in skipped:
                solved = solve_for(axis, a, b)
                if solved is None:
                    return None
                skipped[axis] = solved[1]
            case _:
                return None
    for axis, entry in skipped.items():  # It is the only entry if it is both the first and the last.
        needed.append(any_of([all_of(apply("ne", end, entry) for end in ends[axis]) for ends in (lows, highs)]))
    gaps = [high - low for axis in over for low in lows[axis] for high in highs[axis]]
    return all_of([*needed, *(apply("le", 0, from_linear_form(*linear_form(gap))) for gap in gaps)])
