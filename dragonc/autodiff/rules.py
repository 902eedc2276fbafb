"""Gives the local derivative of each float primitive."""

import math
from collections.abc import Callable
from typing import TypeAlias

from dragonc.ir.nodes import Apply, Expr
from dragonc.ir.primitives import CASTS, ROUNDINGS
from dragonc.ir.scalars import FALSE, all_of, apply, guarded, where
from dragonc.ir.types import Kind

# From (the result's cotangent, the result, *the operands) to one operand's cotangent.
Rule: TypeAlias = Callable[..., Expr]


def _same(d: Expr, *_: Expr) -> Expr:
    return d


def _negated(d: Expr, *_: Expr) -> Expr:
    return -d


def _halved_in_a_tie(d: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    return where(apply("eq", a, b), d * 0.5, d)


def _power_base(d: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    # 0 ** 0 has slope 0, not 0 * inf.
    flat = apply("and", apply("eq", exponent, 0), apply("eq", base, 0))
    return d * (exponent * apply("pow", where(flat, 1.0, base), exponent - 1))


def _power_exponent(d: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    return d * (y * apply("log", where(apply("eq", base, 0), 1.0, base)))


_QUOTIENT = (lambda d, y, a, b: d / b, lambda d, y, a, b: -(d * y / b))

# One entry for each operand. None sends it no gradient.
RULES: dict[str, tuple[Rule | None, ...]] = {
    **dict.fromkeys((*ROUNDINGS, "sign", "stop_grad", "to_float"), (None,)),
    **{name: (_same,) for name, dtype in CASTS.items() if dtype.kind is Kind.FLOAT},
    "neg": (_negated,),
    "abs": (lambda d, y, x: d * apply("sign", x),),
    "relu": (lambda d, y, x: guarded(apply("lt", 0, y), d),),
    "exp": (lambda d, y, x: d * y,),
    "expm1": (lambda d, y, x: d * apply("exp", x),),
    "log": (lambda d, y, x: d / x,),
    "log1p": (lambda d, y, x: d / (1 + x),),
    "sqrt": (lambda d, y, x: d * (0.5 / y),),
    "rsqrt": (lambda d, y, x: d * (-0.5 * y * y * y),),
    "sin": (lambda d, y, x: d * apply("cos", x),),
    "cos": (lambda d, y, x: d * -apply("sin", x),),
    "tanh": (lambda d, y, x: d * (1 - y * y),),
    "sigmoid": (lambda d, y, x: d * (y * (1 - y)),),
    "logsigmoid": (lambda d, y, x: d * apply("sigmoid", -x),),
    "softplus": (lambda d, y, x: d * apply("sigmoid", x),),
    "erf": (lambda d, y, x: d * (2 / math.sqrt(math.pi) * apply("exp", -(x * x))),),
    "add": (_same, _same),
    "sub": (_same, _negated),
    "mul": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "div": _QUOTIENT,
    "div_exact": _QUOTIENT,
    "floordiv": (None, None),
    "mod": (_same, lambda d, y, a, b: d * -(a // b)),
    "pow": (_power_base, _power_exponent),
    # These apply only where `PICKED` says so.
    **dict.fromkeys(("maximum", "minimum"), (_halved_in_a_tie, _halved_in_a_tie)),
    "clamp": (_same, _same, _same),
    "where": (None, _same, _same),
    "ste": (None, _same),
}

# Where a choice picks each of its operands. The condition joins the guard that travels with the cotangent, so that
# an operand that is not picked adds nothing, even if its own slope is not finite.
PICKED: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "where": lambda condition, a, b: (FALSE, condition, apply("not", condition)),
    "maximum": lambda a, b: (apply("le", b, a), apply("le", a, b)),
    "minimum": lambda a, b: (apply("le", a, b), apply("le", b, a)),
    "clamp": lambda x, low, high: (
        all_of([apply("le", low, x), apply("le", x, high)]),
        all_of([apply("lt", x, low), apply("le", low, high)]),
        apply("or", apply("lt", high, x), apply("lt", high, low)),
    ),
}


def differentiable_operands(expr: Expr) -> list[Expr]:
    if not isinstance(expr, Apply) or expr.kind is not Kind.FLOAT:
        return []
    return [operand for operand, rule in zip(expr.args, RULES[expr.op], strict=True) if rule]
