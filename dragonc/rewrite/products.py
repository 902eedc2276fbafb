"""Takes an expression apart into a product, or a sum of products, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeGuard

from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Read, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, conjuncts, guarded, is_const
from dragonc.ir.tensors import is_inlinable, shape_of, unfold
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import Kind

# Shared subexpressions can expand exponentially, so every search for a pattern stops after this many nodes.
SEARCH_BUDGET = 96
_MOST_TERMS = 12

Change: TypeAlias = Callable[[Expr], Expr | None]


def _unchanged(part: Expr) -> Expr:
    return part


def is_sum(node: Node) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.op == "sum"


def is_float_sum(node: Node) -> TypeGuard[Reduce]:
    return is_sum(node) and node.kind is Kind.FLOAT


def reads_within(expr: Expr, depth: int = 3) -> list[Read]:
    """Return what the expression reads, and what the Computes among those read, `depth` tensors down."""
    found = [node for node in subexpressions(expr) if isinstance(node, Read)]
    bodies = dict.fromkeys(node.tensor.body for node in found if depth and isinstance(node.tensor, Compute))
    return found + [node for body in bodies for node in reads_within(body, depth - 1)]


def free_in(exprs: Iterable[Expr]) -> frozenset[Axis]:
    return frozenset().union(*(expr.free for expr in exprs))


def points(axes: Iterable[Axis], sizes: SizeFacts) -> int:
    return sizes.elements(shape_of(axes))


@dataclass(frozen=True)
class Divisor:
    value: Expr


@dataclass(frozen=True)
class ProductChain:
    """The links of `chain` applied from left to right where every guard holds, and 0 elsewhere.

    A link that is a ProductChain stands in brackets. They are kept because `(a / m) * (b / n)` can be in range
    where `a * b / m / n` is not.
    """

    chain: tuple[Expr | Divisor | ProductChain, ...] = ()
    guards: tuple[Expr, ...] = ()

    def __mul__(self, other: ProductChain) -> ProductChain:
        added = (other.unguarded,) if self.chain and other.chain[1:] else other.chain
        return ProductChain(self.chain + added, self.guards + other.guards)

    @cached_property
    def _links(self) -> tuple[Expr | Divisor, ...]:
        return tuple(
            leaf for link in self.chain for leaf in (link._links if isinstance(link, ProductChain) else [link])
        )

    @property
    def factors(self) -> tuple[Expr, ...]:
        return tuple(link for link in self._links if isinstance(link, Expr))

    @property
    def divisors(self) -> tuple[Expr, ...]:
        return tuple(link.value for link in self._links if isinstance(link, Divisor))

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.factors + self.divisors + self.guards

    @property
    def free(self) -> frozenset[Axis]:
        return free_in(self.parts)

    @property
    def unguarded(self) -> ProductChain:
        return ProductChain(self.chain)

    @property
    def value(self) -> Expr:
        total: Expr = Const(1)
        for link in self.chain:
            total = apply("div" if isinstance(link, Divisor) else "mul", total, _value_of(link))
        return guarded(all_of(self.guards), total)

    def changed(self, factor: Change, divisor: Change = _unchanged, guard: Change = _unchanged) -> ProductChain:
        """Return it with each part passed through the function for its role. A part that becomes None is dropped."""
        product = ProductChain(guards=tuple(filter(None, map(guard, self.guards))))
        for link in self.chain:
            if isinstance(link, ProductChain):
                product *= link.changed(factor, divisor)
            elif new := (divisor if isinstance(link, Divisor) else factor)(_value_of(link)):
                product *= ProductChain((Divisor(new) if isinstance(link, Divisor) else new,))
        return product

    def partition(self, wanted: Callable[[Expr], object]) -> tuple[ProductChain, ProductChain]:
        """Return the wanted parts, and the others."""

        def side(is_wanted: bool) -> ProductChain:
            return self.changed(*[lambda part: part if bool(wanted(part)) == is_wanted else None] * 3)

        return side(True), side(False)

    def without(self, factor: Expr) -> ProductChain:
        """Return it with one occurrence of the factor removed."""
        pending = {factor: None}
        return self.changed(lambda part: pending.pop(part, part))

    def at(self, values: dict[Axis, Expr]) -> ProductChain:
        return self.changed(*[lambda part: substitute(part, values)] * 3)


def _value_of(link: Expr | Divisor | ProductChain) -> Expr:
    return link if isinstance(link, Expr) else link.value


def _guard(condition: Expr) -> ProductChain:
    return ProductChain(guards=tuple(conjuncts(condition)))


class _Expansion:
    """A sum is multiplied out by the factors that do not vary along `fixed`. With None, no sum is opened at all."""

    def __init__(self, opens: Callable[[Expr], object]) -> None:
        self.opens, self.budget = opens, SEARCH_BUDGET

    def terms(self, expr: Expr, fixed: Collection[Axis] | None) -> list[ProductChain]:
        self.budget -= 1
        terms = self._opened(expr, fixed) if self.budget > 0 else None
        return [ProductChain((expr,))] if terms is None or len(terms) > _MOST_TERMS else terms

    def _opened(self, expr: Expr, fixed: Collection[Axis] | None) -> list[ProductChain] | None:
        def scaled(part: Expr, scale: ProductChain) -> list[ProductChain]:
            return [term * scale for term in self.terms(part, fixed)]

        def beside(part: Expr, other: Expr) -> list[ProductChain]:
            return self.terms(part, fixed if fixed is not None and other.free.isdisjoint(fixed) else None)

        minus = ProductChain((Const(-1),))
        match expr:
            case Const(0):
                return []
            case Apply("mul", (a, b)):
                right = beside(b, a)
                return [left * other for left in beside(a, b) for other in right]
            case Apply("div", (a, b)):
                return [term * ProductChain((Divisor(b),)) for term in beside(a, b)]
            case Apply("neg", (a,)):
                return scaled(a, minus)
            case Apply("where", (condition, a, Const(0))):
                return scaled(a, _guard(condition))
            case Apply("where", (condition, Const(0), b)):
                return scaled(b, _guard(apply("not", condition)))
            case Apply("add" | "sub" | "where") if fixed is None:
                return None
            case _ if not self.opens(expr):
                return None
            case Apply("add", (a, b)):
                return self.terms(a, fixed) + self.terms(b, fixed)
            case Apply("sub", (a, b)):
                return self.terms(a, fixed) + scaled(b, minus)
            case Apply("where", (condition, a, b)):
                return scaled(a, _guard(condition)) + scaled(b, _guard(apply("not", condition)))
        return self.terms(unfold(expr), fixed) if is_inlinable(expr) else None


def expand(expr: Expr, opens: Callable[[Expr], object]) -> list[ProductChain]:
    """Return the terms of `expr`. Sums, choices and Computes are multiplied out where `opens` says so.

    That can turn an exact difference into a cancellation, so the caller must know why its sums are safe to open.
    """
    return _Expansion(opens).terms(expr, ())


def addends(expr: Expr, over: Collection[Axis], opens: Callable[[Expr], object]) -> list[ProductChain]:
    """Return the terms of a sum's body like `expand`, but multiply out by no factor that varies along `over`."""
    return _Expansion(opens).terms(expr, over)


def flatten(expr: Expr, opens: Callable[[Expr], object] = lambda _: False) -> ProductChain:
    """Return `expr` as one product, looking into the Computes that `opens` picks."""
    terms = _Expansion(opens).terms(expr, None)
    return terms[0] if terms else ProductChain((Const(0),))


def as_condition(expr: Expr) -> Expr | None:
    """Return the condition that a factor of 0 or 1 stands for."""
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
