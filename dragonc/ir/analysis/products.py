"""Recognises matrix products, however their factors are grouped and guarded.

    sum[k](where(k <= m, a[m, k] * g[k] * b[k, n], 0))
    factors: a[m, k], g[k], b[k, n]        guards: k <= m        rows: m, columns: n

A sum is a matrix product if it has rows and columns that no one part ties to each other and to the summed axis.
The rewrites and autodiff ask whether there are such axes. The scheduler asks for the operands too.
"""

from collections.abc import Collection, Iterable, Sequence, Set
from itertools import combinations
from typing import NamedTuple

from dragonc.ir.analysis.zeros import selected
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import promote
from dragonc.ir.traverse import subexpressions

# The least side of a product that is worth a matrix instruction. A tile that starts at a multiple is aligned.
MATRIX_SIDE = 16
# Shared subexpressions can expand exponentially. A longer product is not taken apart.
_MOST_FACTORS = 32


class Factored(NamedTuple):
    """The product of `factors` where all the `guards` hold, and 0 elsewhere."""

    factors: list[Expr]
    guards: list[Expr]


def _ties(parts: Iterable[Expr], over: Collection[Axis], m: Axis, n: Axis) -> bool:
    return any(m in part.free and n in part.free and not part.free.isdisjoint(over) for part in parts)


def _has_rows_and_columns(parts: Sequence[Expr], axes: Iterable[Axis], over: Collection[Axis]) -> bool:
    sides = [axis for axis in axes if _ties(parts, over, axis, axis)]
    return any(not _ties(parts, over, m, n) for m, n in combinations(sides, 2))


def is_matrix_product(parts: Sequence[Expr], axes: Sequence[Axis], over: Collection[Axis], sizes: SizeFacts) -> bool:
    """Return whether the sum of the parts' product has rows and columns among `axes` that fill an instruction."""
    return _has_rows_and_columns(parts, (axis for axis in axes if sizes.estimate(axis.size) >= MATRIX_SIDE), over)


def matrix_operands(body: Expr, over: Sequence[Axis]) -> list[Read]:
    """Return the reads that vary along `over`, if they span a matrix product's rows and columns apart."""
    varying = [node for node in subexpressions(body) if isinstance(node, Read) and not node.free.isdisjoint(over)]
    return varying if _has_rows_and_columns(varying, body.free - set(over), over) else []


def _factored(term: Expr, spanned: Set[Axis], k: Axis | None = None, frees_scales: bool = False) -> Factored | None:
    """Open the term only until no factor has all of `spanned`, or return None if one cannot be opened.

    With `k`, the summed axis of an instruction, it also frees signs and divisors, since the caller then chooses where
    to apply each. With `frees_scales`, so it does an operand's factors along `k` alone.
    """
    found, pending = Factored([], []), [term]
    while pending:
        if len(found.factors) > _MOST_FACTORS:
            return None
        match part := pending.pop():
            case Apply("mul", (a, b)) if frees_scales and a is not b and {k} in (a.free & spanned, b.free & spanned):
                pending += [b, a]
            case _ if not spanned <= part.free:
                found.factors.append(part)
            case Apply("mul", (a, b)) if a is not b:
                pending += [b, a]
            case Apply("div", (a, b)) if k and not spanned <= b.free:
                pending += [1.0 / b, a]
            case Apply("neg", (a,)) if k:
                pending += [promote(Const(-1), a.kind), a]
            case _ if picked := selected(part):
                found.guards.extend(picked.conditions)
                pending.append(picked.value)
            case _:
                return None
    return found


def matrix_factors(term: Expr, m: Axis, n: Axis, k: Axis, frees_scales: bool = False) -> Factored | None:
    """Return the term's parts, if its sum over `k` can be an [m, k] by [k, n] product."""
    found = _factored(term, {m, n, k}, k, frees_scales)
    return found if found and not _ties(found.guards, (k,), m, n) else None


class Operands(NamedTuple):
    """The factors of a matrix product's two operands, each with its widest first, and the product's guards."""

    sides: list[list[Expr]]
    guards: list[Expr]


def operands_of(tensor: Tensor) -> Operands | None:
    """Return the two operands, if the tensor is a matrix product."""
    if not (isinstance(tensor, Reduce) and tensor.op == "sum" and (found := _factored(tensor.body, tensor.body.free))):
        return None
    sides: list[list[Expr]] = []
    for factor in sorted(found.factors, key=lambda factor: -len(factor.free)):
        side = next((side for side in sides if factor.free <= side[0].free), None)
        if side is None:
            sides.append([factor])
        else:
            side.append(factor)
    is_product = len(sides) == 2 and not (sides[0][0].free & sides[1][0].free).isdisjoint(tensor.over)
    return Operands(sides, found.guards) if is_product else None


def operand_factors(tensor: Tensor) -> list[list[Expr]]:
    """Return the factors of each of the two operands, or no operands if the tensor is no matrix product."""
    return operands.sides if (operands := operands_of(tensor)) else []
