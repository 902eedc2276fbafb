"""Finds cheaper spellings of the element-wise work between matrix instructions, which often takes longer.

before: exp(product[t, s] * c - m[t])
after:  exp2(product[t, s] * (c * log2(e)) - m[t] * log2(e))
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dragonc.ir.nodes import Apply, Const, Expr, Node
from dragonc.ir.primitives import MIX_STEPS
from dragonc.ir.scalars import apply, conjuncts, where
from dragonc.ir.traverse import postorder, rebuild
from dragonc.ir.types import I32_MAX, I32_MIN, Kind, wrap_i32
from dragonc.kernel_ir.kernel import (
    For,
    Kernel,
    LaneReduce,
    LaneScan,
    MatMul,
    Statement,
    Store,
    TileValue,
    all_statements,
    with_tiles,
)

_LOG2_E = math.log2(math.e)
_EXACT_INTEGERS = 2**23
_LONG_FUNCTIONS = ("softplus", "logsigmoid", "log", "log1p", "expm1", "tanh", "erf", "sin", "cos", "pow")


class Intrinsic(Expr):
    """A float function that only Triton has."""

    function: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = Kind.FLOAT

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: Sequence[Any]) -> Node:
        return Intrinsic(self.function, tuple(children))


def with_cheaper_arithmetic(kernel: Kernel) -> Kernel:
    rewriter = _Rewriter(kernel)
    body = rewriter.statements(kernel.body)
    labels = {rewriter.done.get(expr, expr): label for expr, label in kernel.labels.items()}
    return replace(kernel, body=body, labels=labels)


class _Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        products = [statement for statement in all_statements(kernel.body) if isinstance(statement, MatMul)]
        # Results of 16-bit products: a few more units of rounding in f32 are nothing to them.
        self.from_16bit: set[Expr] = {product.result for product in products if product.operand_type.bits == 16}
        self.scans = [statement for statement in all_statements(kernel.body) if isinstance(statement, LaneScan)]
        self.done: dict[Expr, Expr] = {}

    def statements(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(map(self.statement, body))

    def statement(self, statement: Statement) -> Statement:
        if isinstance(statement, For):
            statement = replace(statement, body=self.statements(statement.body))
        statement = with_tiles(statement, self.tile)
        if isinstance(statement, Store):
            return replace(statement, value=_where_it_holds(statement.mask, statement.value))
        if isinstance(statement, LaneReduce) and statement.op == "max" and (scaled := self.scaled(statement.operand)):
            self.done[statement.result] = statement.result * scaled[1]
            return replace(statement, operand=scaled[0])
        return statement

    def tile(self, root: Expr) -> Expr:
        for node in postorder([root], lambda node: () if node in self.done else node.operands):
            if node not in self.done:
                rebuilt = rebuild(node, self.done) if any(self.done[o] is not o for o in node.operands) else node
                self.done[node] = self.cheaper(rebuilt)
        return self.done[root]

    def scaled(self, expr: Expr) -> tuple[Expr, float] | None:
        """Return a 16-bit product's result and the positive constant that multiplies it."""
        match expr:
            case Apply("mul", (TileValue() as a, Const(float(c))) | (Const(float(c)), TileValue() as a)) if (
                a in self.from_16bit
            ):
                return (a, c) if 0 < c < math.inf else None
        return None

    def repeated_along(self, node: Expr) -> Expr | None:
        """Return the lane of steps, if the tile has it and is broadcast into the states of a replay."""
        replays = (scan for scan in self.scans if scan.reverse and len(node.free) > 1)
        return next((scan.lane for scan in replays if scan.lane in node.free and node.free < scan.result.free), None)

    def cheaper(self, node: Expr) -> Expr:
        match node:
            case Apply(op) if op in _LONG_FUNCTIONS and (lane := self.repeated_along(node)):
                return Intrinsic("computed_once", (node, lane))
            case Apply("sub", (a, b)) | Apply("add", (a, Apply("neg", (b,)) | Apply("mul", (Const(-1.0), b)))) if (
                a is b and a.kind is Kind.FLOAT
            ):
                # Fused with a product on one side only, this difference would be that product's rounding error.
                return Apply("add", (Apply("mul", (a, Const(0.0))), Const(0.0)))
            case Apply("div", (a, Const(float(c)))) if self.from_16bit and 1e-30 < abs(c) < 1e30:
                return a * (1 / c)
            case Apply("div", (a, b)) if self.from_16bit and b.free < a.free and len(a.free) > 1:
                return a * (1.0 / b)
            case Apply("exp", (Apply("sub", (a, b)),)) if (scaled := self.scaled(a)) and b.free < a.free:
                return Intrinsic("tl.exp2", (scaled[0] * (scaled[1] * _LOG2_E) - b * _LOG2_E,))
            case Apply("exp", (a,)) if (self.from_16bit or self.scans) and a.free:
                return Intrinsic("tl.exp2", (a * _LOG2_E,))
            case Apply("to_float", (Apply("add" | "sub" as op, (a, b)),)) if _converts_apart(a, b):
                if op == "sub" and Apply("to_float", (Apply(op, (b, a)),)) in self.done:
                    return -(apply("to_float", b) - apply("to_float", a))
                return apply(op, apply("to_float", a), apply("to_float", b))
            case Apply("to_float", (a,)) if len(a.free) > 1 and a.bounds.within(0, _EXACT_INTEGERS - 1):
                return Intrinsic("small_to_float", (a,))
            case Apply("to_float", (Apply("to_int", (test,)),)) if test.kind is Kind.BOOL:
                return where(test, 1.0, 0.0)
            case Apply("mul", (Apply("sign", (x,)), a) | (a, Apply("sign", (x,)))) if (
                self.from_16bit and x.kind is Kind.FLOAT
            ):
                return node if isinstance(a, Const) else Intrinsic("times_sign", (a, x))
            case Apply("add", (Apply("mul", (a, Const() as c)), Apply("mul", (b, d)))) if self.from_16bit and c is d:
                return (a + b) * c
            case Apply("mix", (Apply("bit_xor", (a, b)),)) if _broadcasts(a, b):
                return _mixed(a, b)
            case Apply("where", (condition, Apply("where", (same, picked, _)), otherwise)) if same is condition:
                return where(condition, picked, otherwise)
            case Apply("lt" | "le"):
                return _compared_as_integers(node) or node
        return node


def _where_it_holds(mask: Expr, value: Expr) -> Expr:
    match value:
        case Apply("where", (condition, picked, _)) if set(conjuncts(condition)) <= set(conjuncts(mask)):
            return picked
    return value


def _broadcasts(a: Expr, b: Expr) -> bool:
    return not (a.free <= b.free or b.free <= a.free)


def _mixed(a: Expr, b: Expr) -> Expr:
    """The first shift and xor distributes over a ^ b, so it is done on the vectors."""

    def scrambled(bits: Expr, shift: int) -> Expr:
        return apply("bit_xor", bits, apply("shift_right", bits, shift))

    (shift, multiplier), *rest = MIX_STEPS
    bits = apply("bit_xor", scrambled(a, shift), scrambled(b, shift)) * wrap_i32(multiplier)
    for shift, multiplier in rest:
        bits = scrambled(bits, shift) * wrap_i32(multiplier)
    return bits


def _compared_as_integers(node: Apply) -> Expr | None:
    """Compare a scalar with an integer tile that is scaled by a power of two, without converting the tile."""
    for side in (0, 1):
        match node.args[side], node.args[1 - side]:
            case Apply("mul", (Apply("to_float", (whole,)), Const(float(scale)))), limit if not limit.free:
                if whole.free and whole.bounds.within(0, 2**24) and 0 < scale < 1 and math.frexp(scale)[0] == 0.5:
                    rounded = apply(
                        "i32", apply("ceil" if (node.op == "lt") == (side == 0) else "floor", limit / scale)
                    )
                    bound = where(apply("is_nan", limit), I32_MAX if side else I32_MIN, rounded)
                    return apply(node.op, bound, whole) if side else apply(node.op, whole, bound)
    return None


def _converts_apart(a: Expr, b: Expr) -> bool:
    """Two vectors are cheaper to convert than the matrix that they make."""
    exact = all(side.bounds.within(-_EXACT_INTEGERS, _EXACT_INTEGERS) for side in (a, b))
    return exact and _broadcasts(a, b)
