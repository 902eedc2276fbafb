"""Turns a sum into matrix instructions, and chooses where each scale and guard is applied.

before: sum[k](where(k <= m, a[m, k] * b[k, n], 0) * 0.5)
after:  0.5 * matmul(where(k <= m, a[m, k], 0), b[k, n])

Numerical condition: in f32 a scale stays in the operand that it is written in, which it may keep in range. In 16 bits
one along `k` alone may move to the other operand, so that a loaded tile can go straight to the instruction.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from itertools import combinations

from dragonc.ir.analysis.products import matrix_factors
from dragonc.ir.analysis.zeros import selection
from dragonc.ir.nodes import Apply, Axis, Expr
from dragonc.ir.scalars import all_of, as_expr, guarded, is_const, product_of, promote
from dragonc.ir.types import DType, Kind
from dragonc.schedule.nest.gathers import masked_access
from dragonc.schedule.nest.masks import is_on_data
from dragonc.schedule.nest.nodes import Fetch, Fold

# Shared subexpressions can expand exponentially. A sum that is longer than this is added up element by element.
_MOST_TERMS = 32


@dataclass(frozen=True)
class Contraction:
    """`scale[m, n]` times the sum over k of `left[m, k] * right[k, n]`, and 0 unless `condition[m, n]`."""

    m: Axis
    n: Axis
    k: Axis
    left: Expr
    right: Expr
    scale: Expr
    condition: Expr

    def transposed(self) -> "Contraction":
        return replace(self, m=self.n, n=self.m, left=self.right, right=self.left)


def contractions(fold: Fold, tiled: Set[Axis], order: Callable[[Axis], int]) -> list[Contraction] | None:
    """Return the fold's terms as matrix products, if all of them are when just `tiled` have more than one lane."""
    reduced = [variable for variable in fold.over if variable in tiled]
    kept = sorted(fold.free & tiled, key=order)
    if fold.op != "sum" or len(reduced) != 1 or len(kept) != 2:
        return None
    return _split_sum(fold.body, (kept[0], kept[1], reduced[0]), fold.rounding)


def product_shapes(fold: Fold, order: Callable[[Axis], int]) -> Iterator[tuple[Axis, Axis, Axis]]:
    """Yield each choice of (m, n, k) that makes the fold a sum of matrix products."""
    if fold.op == "sum":
        for k in fold.over:
            for m, n in combinations(sorted(fold.free, key=order), 2):
                if _split_sum(fold.body, (m, n, k), fold.rounding):
                    yield m, n, k


def _split_sum(
    body: Expr, axes: tuple[Axis, Axis, Axis], rounding: DType, room: int = _MOST_TERMS
) -> list[Contraction] | None:
    m, n, k = axes
    if room < 1:
        return None
    match body:
        case Apply("add" | "sub" as op, (a, b)) if {m, n, k} <= body.free:
            terms = (a, b if op == "add" else -b)
        case Apply("where", (condition, Apply("add" | "sub" as op, (a, b)), other)) if (
            is_const(other, 0) and {m, n, k} <= a.free & b.free
        ):
            terms = (guarded(condition, a), guarded(condition, b if op == "add" else -b))
        case _:
            found = matrix_factors(body, m, n, k, frees_scales=body.kind is Kind.FLOAT and rounding.bits == 16)
            single = found and _assign_sides(found.factors, found.guards, axes, body.kind)
            return [single] if single else None
    first = _split_sum(terms[0], axes, rounding, room - 1)
    second = first and _split_sum(terms[1], axes, rounding, room - len(first))
    return first + second if first and second else None


def _masked(guards: list[Expr], operand: Expr) -> Expr:
    """A mask on data that an inlined operand applies itself is not applied again."""
    applied = selection(operand, 0)
    return masked_access(all_of(guard for guard in guards if not (guard in applied and is_on_data(guard))), operand)


def _assign_sides(
    factors: list[Expr], guards: list[Expr], axes: tuple[Axis, Axis, Axis], kind: Kind
) -> Contraction | None:
    m, n, k = axes
    sides = [[f for f in factors if {own, k} <= f.free] for own in (m, n)]
    masks = [[g for g in guards if k in g.free and other not in g.free] for other in (n, m)]
    outside: list[Expr] = []
    for factor in factors:
        if factor in sides[0] or factor in sides[1]:
            continue
        # A side that is computed anyway takes the factor for free. Constants wait, or f16 could underflow.
        fitting = [side for side, other in zip(sides, (n, m), strict=True) if other not in factor.free]
        computed = [side for side in fitting if len(side) != 1 or not isinstance(side[0], Fetch)]
        if k in factor.free or (computed and kind is Kind.FLOAT and factor.free):
            (computed or fitting)[0].append(factor)
        else:
            outside.append(factor)
    left, right = (_masked(mask, promote(product_of(side), kind)) for side, mask in zip(sides, masks, strict=True))
    if not ({m, k} <= left.free and {n, k} <= right.free):
        return None
    if kind is Kind.INT and not all(side.bounds.within(*DType.I8.limits) for side in (left, right)):
        return None
    condition = all_of(guard for guard in guards if k not in guard.free)
    return Contraction(m, n, k, left, right, product_of(outside) if outside else as_expr(1), condition)
