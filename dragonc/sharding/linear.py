"""Separates the terms of an expression that are linear in some tensors from the terms that lack them.

before: a * (s + b) - c        with the tensor s, and f for the other terms
after:  a * (s + f(b)) - f(c)
"""

from collections.abc import Callable, Container
from functools import cache

from dragonc.ir.nodes import Apply, Expr, Read, Tensor
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import apply
from dragonc.ir.traverse import subexpressions

# For each linear function, the sets of operands in which it is linear together.
_LINEAR_IN = {
    **dict.fromkeys(("add", "sub"), ({0, 1},)),
    **dict.fromkeys(("neg", "to_float", "f32", "div"), ({0},)),
    "mul": ({0}, {1}),
    "where": ({1, 2},),
}


class NotAffineError(Exception):
    pass


def with_constant_terms(
    expr: Expr, tensors: Container[Tensor], change: Callable[[Expr], Expr], may_drop: bool = True
) -> Expr:
    """Return the expression with `change` applied to each term that reads none of the tensors.

    Unless `may_drop`, a `where` that chooses between the tensors and such a term does not count as affine.
    """
    dependent: set[Expr] = set()
    for part in subexpressions(expr):
        if (isinstance(part, Read) and part.tensor in tensors) or not dependent.isdisjoint(part.operands):
            dependent.add(part)

    @cache
    @any_depth
    def changed(part: Expr) -> Expr:
        if part not in dependent:
            return change(part)
        positions = {position for position, operand in enumerate(part.operands) if operand in dependent}
        if not positions:
            return part
        if isinstance(part, Apply) and (may_drop or part.op != "where" or len(positions) == 2):
            for linear in _LINEAR_IN.get(part.op, ()):
                if positions <= linear:
                    return apply(part.op, *(changed(x) if at in linear else x for at, x in enumerate(part.args)))
        raise NotAffineError

    return changed(expr)
