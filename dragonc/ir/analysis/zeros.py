"""Finds where an expression is 0.

    where(s <= t, a[t, s], 0) * x[s - 1]
    selection: nothing, since no `where` stands outermost
    support:   s <= t, if x is finite
    vanishes:  for no condition, since a[t, s] or x[s - 1] may be NaN where the other is 0

`zero_rule` says how one node passes zeros on, and the questions differ only in how far they follow it. The nest and
the tile program register rules for their own nodes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce, singledispatch
from typing import NamedTuple

from dragonc.ir.nodes import Apply, Compute, Expr, Read
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import all_of, apply, conjuncts, guarded, is_const
from dragonc.ir.tensors import in_bounds, is_inlinable, unfold

_KEEPS_ZERO = ("neg", "abs", "relu", "to_float", "f32", "f16", "bf16")
# Shared subexpressions can expand exponentially, so a proof that a value vanishes goes no deeper than this.
_DEEPEST_PROOF = 8


class ZeroRule(NamedTuple):
    """A node is 0 where one of its `conditions` or `checks` fails, and where all of its `operands` are 0.

    `checks` are the range checks that an access to memory makes by itself. `absorbing` are operands of which one is
    enough to make the node 0, as long as the others are finite and no divisor is 0.
    """

    conditions: Sequence[Expr] = ()
    checks: Sequence[Expr] = ()
    operands: Sequence[Expr] = ()
    absorbing: Sequence[Expr] = ()


@singledispatch
def zero_rule(expr: Expr) -> ZeroRule:
    return ZeroRule()


@zero_rule.register
def _rule_of_read(expr: Read) -> ZeroRule:
    return ZeroRule(checks=conjuncts(in_bounds(expr.indices, expr.tensor.shape)))


@zero_rule.register
def _rule_of_primitive(expr: Apply) -> ZeroRule:
    if picked := selected(expr):
        return ZeroRule(conditions=picked.conditions, operands=[picked.value])
    match expr.op:
        case "to_int":
            return ZeroRule(conditions=conjuncts(expr.args[0]))
        case "mul":
            return ZeroRule(operands=expr.args, absorbing=expr.args)
        case "div":
            return ZeroRule(absorbing=expr.args[:1])
    return ZeroRule(operands=expr.args if expr.op in ("add", "sub", *_KEEPS_ZERO) else ())


class Selected(NamedTuple):
    conditions: list[Expr]
    value: Expr


def selected(expr: Expr, otherwise: float = 0) -> Selected | None:
    """Return what a `where` picks in place of `otherwise`, and under which conditions."""
    match expr:
        case Apply("where", (condition, value, other)) if is_const(other, otherwise):
            return Selected(conjuncts(condition), value)
        case Apply("where", (condition, other, value)) if is_const(other, otherwise):
            return Selected(conjuncts(apply("not", condition)), value)
    return None


def selection(expr: Expr, otherwise: float = 0) -> list[Expr]:
    """Return the conditions of the outermost `where`s, outside which the expression is exactly `otherwise`."""
    conditions: list[Expr] = []
    while picked := selected(expr, otherwise):
        conditions += picked.conditions
        expr = picked.value
    return conditions


def common_conditions(groups: Iterable[list[Expr]]) -> list[Expr]:
    return reduce(lambda a, b: [condition for condition in a if condition in b], groups)


def support(root: Expr, depth: int = 0) -> list[Expr]:
    """Return conditions, other than range checks, that hold wherever the expression is not 0, given finite factors.

    It looks into the element-wise tensors that are read, through at most `depth` of them.
    """

    @cache
    @any_depth
    def of(expr: Expr) -> list[Expr]:
        if depth and isinstance(expr, Read) and isinstance(expr.tensor, Compute):
            return support(unfold(expr), depth - 1)
        rule = zero_rule(expr)
        if rule.absorbing:
            inner = list(dict.fromkeys(condition for operand in rule.absorbing for condition in of(operand)))
        else:
            inner = common_conditions(map(of, rule.operands)) if rule.operands else []
        # A reduction hides the conditions on its own axes.
        return [*rule.conditions, *(condition for condition in inner if condition.free <= expr.free)]

    return of(root)


def vanishes(expr: Expr, unless: Expr, depth: int = _DEEPEST_PROOF) -> bool:
    """Return whether the expression is exactly 0 wherever `unless` is false, whatever its inputs hold."""
    if not depth or not unless.free <= expr.free:
        return False
    rule = zero_rule(expr)
    if unless in rule.conditions or unless in rule.checks:
        return True
    operands = [unfold(expr)] if is_inlinable(expr) else rule.operands
    return bool(operands) and all(vanishes(operand, unless, depth - 1) for operand in operands)


def without_implied(condition: Expr, value: Expr, may_drop: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """Return `where(condition, value, 0)`, less the parts of the condition outside which the value is 0 already."""
    return guarded(all_of(c for c in conjuncts(condition) if not (may_drop(c) and vanishes(value, c))), value)


def masked(condition: Expr, value: Expr) -> Expr:
    """Return `where(condition, value, 0)`, less the range checks of a value that is an access to memory.

    An access with no `where` around it can go straight to a matrix instruction. Other conditions stay, to bound loops.
    """
    return without_implied(condition, value, zero_rule(value).checks.__contains__)
