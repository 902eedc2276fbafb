"""An expression seen as a product, or as a sum of products, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeGuard

from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Read, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, conjuncts, guarded, is_const, product_of
from dragonc.ir.tensors import shape_of, unfold
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import Kind

# Shared subexpressions can expand exponentially, so every search for a pattern stops after this many nodes.
SEARCH_BUDGET = 96
_MOST_TERMS = 12
# The least side of a product that is worth a matrix instruction.
_MATRIX_SIDE = 16


def is_inlinable(expr: Expr) -> TypeGuard[Read]:
    return isinstance(expr, Read) and isinstance(expr.tensor, Compute) and not expr.tensor.keep


def is_sum(node: Node) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.op == "sum"


def is_float_sum(node: Node) -> TypeGuard[Reduce]:
    return is_sum(node) and node.kind is Kind.FLOAT


def reads_within(expr: Expr, depth: int = 3) -> list[Read]:
    """What the expression reads, and what the Computes among those read, `depth` tensors down."""
    found = [node for node in subexpressions(expr) if isinstance(node, Read)]
    bodies = dict.fromkeys(node.tensor.body for node in found if depth and isinstance(node.tensor, Compute))
    return found + [node for body in bodies for node in reads_within(body, depth - 1)]


def free_in(exprs: Iterable[Expr]) -> frozenset[Axis]:
    return frozenset().union(*(expr.free for expr in exprs))


def points(axes: Iterable[Axis], sizes: SizeFacts) -> int:
    return sizes.elements(shape_of(axes))


@dataclass(frozen=True)
class Product:
    """The factors over the divisors where every guard holds, and 0 elsewhere."""

    factors: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    guards: tuple[Expr, ...] = ()

    def __mul__(self, other: Product) -> Product:
        return Product(self.factors + other.factors, self.divisors + other.divisors, self.guards + other.guards)

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.factors + self.divisors + self.guards

    @property
    def free(self) -> frozenset[Axis]:
        return free_in(self.parts)

    @property
    def value(self) -> Expr:
        quotient = product_of(self.factors)
        for divisor in self.divisors:
            quotient = quotient / divisor
        return guarded(all_of(self.guards), quotient)

    def partition(self, wanted: Callable[[Expr], object]) -> tuple[Product, Product]:
        """The wanted parts, and the others."""
        groups = (self.factors, self.divisors, self.guards)
        return (
            Product(*(tuple(part for part in group if wanted(part)) for group in groups)),
            Product(*(tuple(part for part in group if not wanted(part)) for group in groups)),
        )

    def without(self, factor: Expr) -> Product:
        position = self.factors.index(factor)
        return replace(self, factors=self.factors[:position] + self.factors[position + 1 :])

    def at(self, values: dict[Axis, Expr]) -> Product:
        groups = (self.factors, self.divisors, self.guards)
        return Product(*(tuple(substitute(part, values) for part in group) for group in groups))


def _guard(condition: Expr) -> Product:
    return Product(guards=tuple(conjuncts(condition)))


class _Expansion:
    def __init__(self, opens: Callable[[Expr], object], distribute: bool) -> None:
        self.opens, self.distribute = opens, distribute
        self.budget = SEARCH_BUDGET

    def terms(self, expr: Expr) -> list[Product]:
        self.budget -= 1
        terms = self._opened(expr) if self.budget > 0 else None
        return [Product((expr,))] if terms is None or len(terms) > _MOST_TERMS else terms

    def _scaled(self, expr: Expr, scale: Product) -> list[Product]:
        return [term * scale for term in self.terms(expr)]

    def _opened(self, expr: Expr) -> list[Product] | None:
        minus = Product((Const(-1),))
        match expr:
            case Const(0):
                return []
            case Apply("mul", (a, b)):
                right = self.terms(b)
                return [left * other for left in self.terms(a) for other in right]
            case Apply("div", (a, b)):
                return self._scaled(a, Product(divisors=(b,)))
            case Apply("neg", (a,)):
                return self._scaled(a, minus)
            case Apply("where", (condition, a, Const(0))):
                return self._scaled(a, _guard(condition))
            case Apply("where", (condition, Const(0), b)):
                return self._scaled(b, _guard(apply("not", condition)))
            case _ if not self.opens(expr):
                return None
            case Apply("add", (a, b)) if self.distribute:
                return self.terms(a) + self.terms(b)
            case Apply("sub", (a, b)) if self.distribute:
                return self.terms(a) + self._scaled(b, minus)
            case Apply("where", (condition, a, b)) if self.distribute:
                return self._scaled(a, _guard(condition)) + self._scaled(b, _guard(apply("not", condition)))
        return self.terms(unfold(expr)) if is_inlinable(expr) else None


def expand(expr: Expr, opens: Callable[[Expr], object]) -> list[Product]:
    """The terms of `expr`. Sums, choices and Computes are multiplied out only where `opens` says so."""
    return _Expansion(opens, distribute=True).terms(expr)


def flatten(expr: Expr, opens: Callable[[Expr], object] = lambda _: False) -> Product:
    """`expr` as one product, looking into the Computes that `opens` picks."""
    terms = _Expansion(opens, distribute=False).terms(expr)
    return terms[0] if terms else Product((Const(0),))


def as_condition(expr: Expr) -> Expr | None:
    """The condition that a factor of 0 or 1 stands for."""
    for _ in range(SEARCH_BUDGET):
        match expr:
            case _ if expr.kind is Kind.BOOL:
                return expr
            case Apply("to_float" | "to_int" | "f32", (inner,)):
                expr = inner
            case Apply("where", (condition, a, b)) if is_const(a, 1) and is_const(b, 0):
                return condition
            case Apply("where", (condition, a, b)) if is_const(a, 0) and is_const(b, 1):
                return apply("not", condition)
            case _ if is_inlinable(expr):
                expr = unfold(expr)
            case _:
                break
    return None


def is_matrix_product(parts: Sequence[Expr], axes: Sequence[Axis], over: Collection[Axis], sizes: SizeFacts) -> bool:
    """Whether a sum of this product over `over` has rows and columns among `axes` that no one part has both of."""
    varying = [part.free for part in parts if not part.free.isdisjoint(over)]
    sides = [axis for axis in axes if sizes.estimate(axis.size) >= _MATRIX_SIDE and any(axis in f for f in varying)]
    return any(not any(m in free and n in free for free in varying) for m, n in combinations(sides, 2))
