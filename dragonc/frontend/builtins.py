"""The language's operators, functions and reductions, in terms of the IR's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from dragonc.ir import scalars
from dragonc.ir.nodes import Axis, Const, Expr, Note, Ranking
from dragonc.ir.primitives import CASTS, FLOAT_FUNCTIONS, PRIMITIVES, ROUNDINGS
from dragonc.ir.scalars import apply, in_range, product_of, promote, truth, where
from dragonc.ir.tensors import outline, read, reduction
from dragonc.ir.types import I32_MAX, Kind


class Builtin(NamedTuple):
    """With no `arity`, it takes one or more integers."""

    arity: int | None
    lower: Callable[..., Expr]


_PRIMITIVE_FUNCTIONS = ("where", "abs", "sign", "relu", "maximum", "minimum", "clamp", "ste")

FUNCTIONS = {
    **{
        name: Builtin(PRIMITIVES[name].arity, partial(apply, name))
        for name in (*_PRIMITIVE_FUNCTIONS, *FLOAT_FUNCTIONS, *ROUNDINGS, *CASTS)
    },
    "bool": Builtin(1, truth),
    "stop_grad": Builtin(1, lambda x: apply("stop_grad", x) if x.kind is Kind.FLOAT else x),
    "random": Builtin(None, lambda *integers: scalars.random(*(promote(i, Kind.INT) for i in integers))),
}
CONSTANTS: dict[str, Expr] = {"inf": Const(math.inf), "pi": Const(math.pi)}
REDUCTIONS = ("sum", "max", "min", "mean", "argmax", "argtop")

_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow",
    "<": "lt", "<=": "le", "==": "eq", "!=": "ne", "and": "and", "or": "or",
}  # fmt: skip
_MIRRORED = {">": "<", ">=": "<="}


def unary(operator: str, operand: Expr) -> Expr:
    return promote(operand, Kind.INT) if operator == "+" else apply("neg" if operator == "-" else "not", operand)


def binary(operator: str, left: Expr, right: Expr) -> Expr:
    if operator in _MIRRORED:
        return binary(_MIRRORED[operator], right, left)
    return apply(_OPERATORS[operator], left, right)


def usage(reduction: str) -> str:
    return f"{reduction}[i]({'..., rank' if reduction == 'argtop' else '...'})"


def argtop(axis: Axis, body: Expr, rank: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    axes, rank = tuple(other for other in scope if other in body.free), promote(rank, Kind.INT)
    ranking = Ranking(axes, axis, promote(body, Kind.INT), note.renamed(f"{note.name}_ranking"))
    return where(in_range(rank, axis.size), read(ranking, (*axes, rank)), -1)


def reduce(name: str, over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    """`scope` holds the axes around the reduction."""
    if name == "argmax":
        return _argmax(over[0], body, scope, note)
    if name == "mean":
        count = product_of(promote(apply("maximum", axis.size, 0), Kind.FLOAT) for axis in over)
        return reduction("sum", over, promote(body, Kind.FLOAT), scope, note.renamed(f"{note.name}_sum")) / count
    return reduction(name, over, body, scope, note)


def _argmax(axis: Axis, body: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    value = outline(promote(body, Kind.INT), [*scope, axis], note.renamed(f"{note.name}_values"), keep=True)
    is_greatest = apply("eq", value, reduction("max", [axis], value, scope, note.renamed(f"{note.name}_max")))
    if value.kind is Kind.FLOAT:
        is_greatest = apply("or", is_greatest, apply("is_nan", value))
    first = reduction("min", [axis], where(is_greatest, axis, I32_MAX), scope, note.renamed(f"{note.name}_first"))
    return where(apply("lt", 0, axis.size), first, 0)
