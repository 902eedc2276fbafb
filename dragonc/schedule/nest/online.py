"""Lets a sum of exp(x - max x) share one pass with its maximum.

before: for s: m = max(m, x[s]);  for s: total += exp(x[s] - m)
after:  for s: new = max(m, x[s]), total = total * exp(m - new) + exp(x[s] - new), m = new
"""

from functools import cache
from math import inf

from dragonc.ir.analysis.zeros import support
from dragonc.ir.nodes import Apply, Expr
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import apply, conjuncts, is_const
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.schedule.nest.nodes import Fold, RunningMax


def made_online(fold: Fold) -> Fold:
    if fold.op == "sum" and len(fold.over) == 1:
        for part in subexpressions(fold.body):
            match part:
                case Apply("exp", (Apply("sub", (value, Fold("max", fold.over) as running_max)),)):
                    is_maximum = is_maximum_of(running_max.body, value, support(fold.body))
                    if is_maximum and is_proportional(fold.body, part, running_max):
                        body = substitute(fold.body, {running_max: RunningMax(running_max)})
                        return Fold("sum", fold.over, body, fold.rounding, running_max)
    return fold


def is_maximum_of(body: Expr, value: Expr, counts: list[Expr]) -> bool:
    """Return whether the maximum of `body` is never below a value for which `counts` hold, so exp cannot overflow."""
    while body is not value and isinstance(body, Apply) and body.op == "where":
        condition, body, other = body.args
        if is_const(body, -inf):
            condition, body = apply("not", condition), other
        if not all(part in counts for part in conjuncts(condition)):
            return False
    return body is value


def is_proportional(body: Expr, weight: Expr, maximum: Expr) -> bool:
    """Return whether `body` is `weight` times something that does not depend on `maximum`."""

    @cache
    @any_depth
    def degree(expr: Expr) -> int | None:
        if expr is weight or expr is maximum:
            return 1 if expr is weight else None
        degrees = [degree(operand) for operand in expr.operands]
        if all(entry == 0 for entry in degrees):
            return 0
        match expr, degrees:
            case (
                (Apply("mul"), [0, 1] | [1, 0])
                | (Apply("div"), [1, 0])
                | (Apply("neg"), [1])
                | (Apply("add" | "sub"), [1, 1])
                | (Apply("where"), [0, 1, 1])
            ):
                return 1
            case (Apply("where", (_, _, other)), [0, 1, 0]) | (Apply("where", (_, other, _)), [0, 0, 1]):
                return 1 if is_const(other, 0) else None
        return None

    return degree(body) == 1
