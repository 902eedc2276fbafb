"""Brings every spelling of a mask to `where(c, x, 0)`, or `where(c, x, -inf)` under a max, which can bound a loop.

    before: exp(score[t, s] + where(s <= t, 0, -inf))
    after:  where(s <= t, exp(score[t, s]), 0)

Numerical condition: none for finite values, which keep their bits. A mask that was multiplied or added now selects,
so a NaN or an infinity that it covers is left out. A wholly masked softmax row stays NaN.
"""

import math
from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Const, Expr, Node, Read, Reduce, Size, Tensor
from dragonc.ir.scalars import TRUE, all_of, apply, guarded, where
from dragonc.ir.tensors import is_inlinable, unfold
from dragonc.ir.traverse import transform
from dragonc.ir.types import Kind
from dragonc.rewrite.guards import holds_somewhere, is_positional
from dragonc.rewrite.products import as_condition

_MINUS_INFINITY = Const(-math.inf)
_DEEPEST_MASK = 8


def normalise_masks(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(roots, _normalised)


def _normalised(node: Node) -> Node | None:
    match node:
        case Apply("mul", (a, b)):
            return _times_mask(a, b) or _times_mask(b, a)
        case Apply("exp", (exponent,)):
            return _masked_exponential(exponent)
        case Reduce("max", axes, over, body, note) if body.kind is Kind.FLOAT:
            condition, value = unmasked(body)
            return Reduce("max", axes, over, where(condition, value, _MINUS_INFINITY), note)
    return None


def _times_mask(value: Expr, mask: Expr) -> Expr | None:
    condition = as_condition(mask)
    return guarded(condition, value) if condition and condition.free and is_positional(condition) else None


def unmasked(expr: Expr, depth: int = _DEEPEST_MASK) -> tuple[Expr, Expr]:
    """Return (c, x) such that the expression is x where c holds, and -inf elsewhere."""
    condition, value = _opened(expr, depth - 1) if depth else (TRUE, expr)
    return condition, expr if condition is TRUE else value


def _opened(expr: Expr, depth: int) -> tuple[Expr, Expr]:
    match expr:
        case Apply("where", (condition, a, b)) if _MINUS_INFINITY in (a, b):
            further, value = unmasked(a if b is _MINUS_INFINITY else b, depth)
            return all_of([condition if b is _MINUS_INFINITY else apply("not", condition), further]), value
        case Apply("add", (a, b)):
            (left, a), (right, b) = unmasked(a, depth), unmasked(b, depth)
            return all_of([left, right]), a + b
        case Apply("sub", (a, Apply("where", (condition, Const(0), Const(math.inf))))):
            return unmasked(where(condition, a, _MINUS_INFINITY), depth)
        case Apply("mul" | "div" as op, (a, b)) if _is_positive(b):
            condition, a = unmasked(a, depth)
            return condition, apply(op, a, b)
        case Apply("mul", (a, b)) if _is_positive(a):
            condition, b = unmasked(b, depth)
            return condition, a * b
    return unmasked(unfold(expr), depth) if is_inlinable(expr) else (TRUE, expr)


def _is_positive(expr: Expr) -> bool:
    match expr:
        case Const(value):
            return 0 < value < math.inf
        case Apply("sqrt" | "to_float", (inner,)):
            return _is_positive(inner)
    return isinstance(expr, Size)


def _masked_exponential(exponent: Expr) -> Expr | None:
    score, shift = exponent.args if isinstance(exponent, Apply) and exponent.op == "sub" else (exponent, Const(0.0))
    condition, value = unmasked(score)
    if condition is TRUE:
        named = unfold(exponent) if is_inlinable(exponent) else None
        return _masked_exponential(named) if isinstance(named, Apply) and named.op == "sub" else None
    return masked_weight(condition, value - shift, shift)


def masked_weight(condition: Expr, exponent: Expr, shift: Expr) -> Expr:
    """Return exp(exponent), for an exponent that is a score less `shift`, and a score that is -inf outside the mask."""
    weight = guarded(condition, apply("exp", exponent))
    # In a wholly masked row the maximum is -inf too, and exp(-inf - -inf) is NaN.
    return weight if _sees_a_score(shift) else weight * where(apply("lt", _MINUS_INFINITY, shift), 1.0, math.nan)


def _sees_a_score(shift: Expr) -> bool:
    """Return whether it is a maximum over rows that the mask never empties."""
    match shift:
        case Apply("stop_grad", (inner,)):
            return _sees_a_score(inner)
        case Read(Reduce("max", _, over, body)):
            return holds_somewhere(unmasked(body)[0], over) is holds_somewhere(TRUE, over)
    return False
