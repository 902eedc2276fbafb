"""Constructors for expressions. They promote kinds and make only the folds that change no value and no gradient."""

import math
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from dragonc.errors import ArgumentError
from dragonc.ir.bounds import at_most
from dragonc.ir.dims import Dim, Poly, floor_div, is_unwieldy
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Size
from dragonc.ir.primitives import CASTS, COMPARISONS, PRIMITIVES
from dragonc.ir.types import I32_MAX, I32_MIN, Kind, wrap_i32

Operand: TypeAlias = Expr | Poly | float

TRUE, FALSE = Const(True), Const(False)
_LARGEST_UNROLLED_POWER = 16
_GOLDEN_RATIO_BITS = wrap_i32(0x9E3779B9)


def as_expr(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else Size(value) if isinstance(value, Poly) else Const(value)


def fresh_axis(name: str, size: Dim, taken: Container[Axis] = ()) -> Axis:
    tag = 0
    while Axis(name, size, tag) in taken:
        tag += 1
    return Axis(name, size, tag)


def zero(kind: Kind) -> Const:
    return Const((False, 0, 0.0)[kind])


def identity(reduction: str, kind: Kind) -> Const:
    """Return what a reduction gives over nothing."""
    if reduction == "sum":
        return zero(kind)
    least, greatest = (-math.inf, math.inf) if kind is Kind.FLOAT else (I32_MIN, I32_MAX)
    return Const(least if reduction == "max" else greatest)


def is_const(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def as_dim(expr: Expr) -> Dim | None:
    """Return the size that an expression equals, if it is one."""
    if isinstance(expr, Const) and type(expr.value) is int:
        return expr.value
    return expr.dim if isinstance(expr, Size) else None


def promote(expr: Expr, kind: Kind) -> Expr:
    if expr.kind is Kind.BOOL and kind > Kind.BOOL:
        expr = apply("to_int", expr)
    return apply("to_float", expr) if expr.kind < kind else expr


def truth(expr: Expr) -> Expr:
    return expr if expr.kind is Kind.BOOL else apply("ne", expr, 0)


def apply(op: str, *operands: Operand) -> Expr:
    return _applied(op, *map(as_expr, operands))


@lru_cache(maxsize=2**14)
def _applied(op: str, *operands: Expr) -> Expr:
    args = list(operands)
    conditions = len(args) if op in ("and", "or", "not") else 1 if op == "where" else 0
    kind = max([PRIMITIVES[op].least, *(arg.kind for arg in args[conditions:])])
    args = [truth(arg) if position < conditions else promote(arg, kind) for position, arg in enumerate(args)]
    return _fold_constants(op, args, kind) or _fold_identities(op, args, kind) or Apply(op, tuple(args))


def where(condition: Operand, picked: Operand, otherwise: Operand) -> Expr:
    return apply("where", condition, picked, otherwise)


def guarded(condition: Expr, value: Expr) -> Expr:
    return where(condition, value, zero(value.kind))


def all_of(conditions: Iterable[Expr]) -> Expr:
    total: Expr = TRUE
    for part in {part: None for condition in conditions if condition is not TRUE for part in conjuncts(condition)}:
        total = apply("and", total, part)
    return total


def conjuncts(condition: Expr) -> list[Expr]:
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if isinstance(part, Apply) and part.op == "and":
            pending += reversed(part.args)
        elif part is not TRUE:
            found.append(part)
    return found


def common_part(guards: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """Return the conditions that all the guards share, and what is left of each."""
    parts = [conjuncts(guard) for guard in guards]
    shared = [part for part in parts[0] if all(part in others for others in parts)]
    return all_of(shared), [all_of(part for part in own if part not in shared) for own in parts]


def any_of(guards: Sequence[Expr]) -> Expr:
    shared, rests = common_part(guards)
    if any(apply("not", rest) in rests for rest in rests):
        return shared
    return all_of([shared, reduce(lambda a, b: apply("or", a, b), dict.fromkeys(rests))])


def sum_of(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.add, terms, as_expr(0))


def product_of(factors: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, factors, as_expr(1))


@lru_cache(maxsize=2**12, typed=True)
def in_range(index: Expr, size: Dim) -> Expr:
    """Return `0 <= index < size`, less whatever is provable."""
    return all_of([apply("le", 0, index), apply("lt", index, size)])


def random(*integers: Expr) -> Expr:
    """Return a number that is uniform in [0, 1).

    Integers are hashed in from the left, so the work on a common prefix is shared.
    """
    state: Expr = Const(_GOLDEN_RATIO_BITS)
    for integer in integers:
        state = apply("mix", apply("bit_xor", state, integer * _GOLDEN_RATIO_BITS))
    return apply("shift_right", state, 8) * 2.0**-24


def linear_form(expr: Expr) -> tuple[dict[Expr, int], int]:
    """Return an integer expression as (coefficient of each term, constant)."""
    if isinstance(expr, Axis):
        return {expr: 1}, 0
    terms, constant = _linear_form(expr)
    return dict(terms), constant


@lru_cache(maxsize=2**12)
def _linear_form(expr: Expr) -> tuple[dict[Expr, int], int]:
    terms: dict[Expr, int] = {}
    constant = 0
    pending = [(expr, 1)]
    while pending:
        part, scale = pending.pop()
        match part:
            case Const(value):
                constant += scale * int(value)
            case Apply("add" | "sub" as op, (a, b)) if a is not b:
                pending += [(b, scale if op == "add" else -scale), (a, scale)]
            case Apply("neg", (a,)):
                pending.append((a, -scale))
            case Apply("mul", (Const(value), a) | (a, Const(value))):
                pending.append((a, scale * int(value)))
            case _:
                terms[part] = terms.get(part, 0) + scale
    return {term: coefficient for term, coefficient in terms.items() if coefficient}, constant


def from_linear_form(terms: dict[Expr, int], constant: int) -> Expr:
    total = sum_of(term * wrap_i32(coefficient) for term, coefficient in terms.items() if coefficient > 0)
    total = total + wrap_i32(max(constant, 0))
    for term, coefficient in terms.items():
        if coefficient < 0:
            total = total - term * wrap_i32(-coefficient)
    return total - wrap_i32(max(-constant, 0))


_CONSTANT_RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    "div": operator.truediv,
    "div_exact": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "maximum": max,
    "minimum": min,
    "not": operator.not_,
    "to_int": int,
    "to_float": float,
    "bit_and": operator.and_,
    "bit_xor": operator.xor,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "exp": math.exp,
    "log": math.log,
}
_DIM_RULES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": floor_div,
}


def _fold_constants(op: str, args: list[Expr], kind: Kind) -> Expr | None:
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) < len(args):
        dims = [as_dim(arg) for arg in args] if op in _DIM_RULES else [None]
        if None in dims:
            return None
        folded = _DIM_RULES[op](*dims)
        # A size is never taken to wrap, so arithmetic that might stays an operation.
        return as_expr(folded) if Apply(op, tuple(args)).bounds.low is not None and not is_unwieldy(folded) else None
    if op not in _CONSTANT_RULES or any(map(math.isnan, values)):
        return None
    try:
        value = _CONSTANT_RULES[op](*values)
    except (ArithmeticError, ValueError):
        return Const(0) if kind is Kind.INT else None
    return Const(wrap_i32(value) if type(value) is int else value)


def _fold_identities(op: str, args: list[Expr], kind: Kind) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "add" if is_const(a, 0):
            return b
        case "add" | "sub" if is_const(b, 0):
            return a
        case "mul" if is_const(a, 1):
            return b
        case "mul" | "div" | "div_exact" if is_const(b, 1):
            return a
        case "neg" | "not" if isinstance(a, Apply) and a.op == op:
            return a.args[0]
        case "not" if isinstance(a, Apply) and a.op in ("lt", "le") and a.args[0].kind is Kind.INT:
            return apply("le" if a.op == "lt" else "lt", *reversed(a.args))
        case "and" | "or" if isinstance(a, Const) or isinstance(b, Const) or a is b:
            constant, other = (a, b) if isinstance(a, Const) else (b, a)
            return constant if constant is Const(op == "or") else other
        case "where" if isinstance(a, Const) or args[1] is b:
            return args[1] if a is TRUE else b
        case "where" if isinstance(args[1], Apply) and args[1].op == "where" and args[1].args[::2] == (a, b):
            return args[1]
        case "stop_grad" if isinstance(a, Const):
            return a
        case "pow" | "int_pow" if isinstance(b, Const):
            return _fold_power(a, b.value, kind)
    return _fold_integers(op, args) if kind is Kind.INT else None


def _fold_power(base: Expr, exponent: float, kind: Kind) -> Expr | None:
    if kind is Kind.FLOAT and not (abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent == int(exponent)):
        return None
    if exponent < 0 and kind is Kind.INT:
        raise ArgumentError(f"an integer is raised to the const power {exponent}; cast it with f32(...) first")
    result = promote(Const(1), kind)
    for bit in f"{abs(int(exponent)):b}":
        result = result * result * (base if bit == "1" else 1)
    return 1.0 / result if exponent < 0 else result


def _fold_integers(op: str, args: list[Expr]) -> Expr | None:
    a, b = args[0], args[-1]
    a_is_least = a is b or at_most(a.bounds.high, b.bounds.low)
    b_is_least = a is b or at_most(b.bounds.high, a.bounds.low)
    match op:
        case "mul" if is_const(a, 0) or is_const(b, 0):
            return Const(0)
        case "sub" if a is b:
            return Const(0)
        case "sub" if is_const(a, 0):
            return -b
        case "shift_left" | "shift_right" if is_const(b, 0):
            return a
        case "minimum" | "maximum" if a_is_least or b_is_least:
            return a if a_is_least == (op == "minimum") else b
        case "le" | "lt" | "eq" | "ne":
            return _fold_comparison(op, a, b)
        case "floordiv" | "mod" if isinstance(b, Const) and b.value > 0:
            return _fold_division(op, a, int(b.value))
        case _ if op in CASTS and (op == "i32" or a.bounds.within(*CASTS[op].limits)):
            return a
    return None


def _below(a: Expr, b: Expr) -> bool:
    return a.bounds.high is not None and at_most(a.bounds.high + 1, b.bounds.low)


def _fold_comparison(op: str, a: Expr, b: Expr) -> Expr | None:
    if a is b:
        return Const(op in ("le", "eq"))
    if _below(a, b) or _below(b, a):
        return Const(op == "ne" or (op != "eq" and _below(a, b)))
    if op == "le" and at_most(a.bounds.high, b.bounds.low):
        return TRUE
    return FALSE if op == "lt" and at_most(b.bounds.high, a.bounds.low) else None


def _fold_division(op: str, dividend: Expr, divisor: int) -> Expr | None:
    """(divisor * q + r) // divisor is q + r // divisor: this undoes the split of an axis."""
    if divisor == 1:
        return dividend if op == "floordiv" else Const(0)
    if dividend.bounds.low is None or dividend.bounds.high is None:  # It may have wrapped.
        return None
    terms, constant = linear_form(dividend)
    whole = {term: c // divisor for term, c in terms.items() if c % divisor == 0}
    rest = from_linear_form({term: c for term, c in terms.items() if term not in whole}, constant % divisor)
    low, high = rest.bounds
    if isinstance(low, int) and isinstance(high, int) and low // divisor == high // divisor:
        if op == "mod":
            return rest - low // divisor * divisor
        return from_linear_form(whole, constant // divisor + low // divisor)
    if not whole or not at_most(0, low):
        return None
    return rest % divisor if op == "mod" else from_linear_form(whole, constant // divisor) + rest // divisor
