"""Reshapes sums into matrix products: it splits a sum of several products, and orders a sum over several axes.

before: sum[k](a[m, k] * b[k, n] + c[m, k] * d[k, n])
after:  sum[k](a[m, k] * b[k, n]) + sum[k](c[m, k] * d[k, n])
"""

from collections.abc import Sequence

from dragonc.ir.analysis.products import is_matrix_product
from dragonc.ir.nodes import Axis, Expr, Node, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import promote, sum_of
from dragonc.ir.tensors import compute, reduction
from dragonc.ir.traverse import transform
from dragonc.ir.types import DType
from dragonc.rewrite.hoist import hoisted_sum
from dragonc.rewrite.products import ProductChain, addends, flatten, is_float_sum, is_sum, points


def split_sums(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    """Turn `sum[k](a * b + c * d)` into `sum[k](a * b) + sum[k](c * d)`, where that uncovers a matrix product.

    Numerical condition: this only reorders terms that the source rounds one by one. Nothing is multiplied out, so
    `w * (x[i] - x[j])` stays whole, and so do `w * x[i] - w * x[j]` and any difference with no product in it.
    """
    return transform(roots, lambda node: _split(node, sizes) if is_sum(node) else None)


def _split(total: Reduce, sizes: SizeFacts) -> Node | None:
    def is_matrix(product: ProductChain) -> bool:
        return is_matrix_product(product.parts, total.axes, total.over, sizes)

    def joins(expr: Expr) -> bool:
        return whole <= expr.free

    def holds_matrix(expr: Expr) -> bool:
        return joins(expr) and any(map(is_matrix, addends(expr, total.over, joins)))

    whole = total.body.free
    if len(total.axes) < 2 or is_matrix(flatten(total.body)):
        return None
    terms = addends(total.body, total.over, holds_matrix)
    matrices, others = [term for term in terms if is_matrix(term)], [term for term in terms if not is_matrix(term)]
    if len(terms) < 2 or not matrices or sum(whole <= term.free for term in others) > 1:
        return None
    operands = {factor for term in matrices for factor in term.factors if not factor.free.isdisjoint(total.over)}
    if any(len(term.factors) > 1 and not operands.isdisjoint(term.factors) for term in others):
        return None
    sums = [reduction("sum", total.over, promote(term.value, total.kind), total.axes, total.note) for term in terms]
    return compute(total.axes, sum_of(sums), total.note)


def order_sums(roots: Sequence[Tensor], sizes: SizeFacts, precision: DType) -> list[Tensor]:
    """Turn `sum[h, t](a[h, t] * x[t])` into `sum[t](sum[h](a[h, t]) * x[t])`.

    Numerical condition: that of `hoist`, which takes the factors out of the inner sum.
    """

    def rule(node: Node) -> Node | None:
        if not is_float_sum(node) or len(node.over) < 2:
            return None
        return compute(node.axes, _ordered(node, node.over, node.body, sizes, precision), node.note)

    return transform(roots, rule)


def _ordered(total: Reduce, over: tuple[Axis, ...], body: Expr, sizes: SizeFacts, precision: DType) -> Expr:
    first = _first_axes(total, over, body, sizes)
    if not first:
        return reduction("sum", over, body, total.axes, total.note)
    later = tuple(axis for axis in over if axis not in first)
    note = total.note.renamed(f"{total.label}_part")
    inner = hoisted_sum(first, body, (*total.axes, *later), note, sizes, precision)
    if not flatten(inner).parts[1:]:  # Nothing could leave, so nothing is gained.
        return reduction("sum", over, body, total.axes, total.note)
    return _ordered(total, later, inner, sizes, precision)


def _first_axes(total: Reduce, over: tuple[Axis, ...], body: Expr, sizes: SizeFacts) -> tuple[Axis, ...]:
    """Return the axes to sum over before the others, if that saves work or makes a matrix product."""
    product = flatten(body)
    whole = points(body.free, sizes)
    is_matrix = is_matrix_product(product.parts, total.axes, over, sizes)
    costs: dict[tuple[Axis, ...], int] = {}
    for axis in over:
        inner, outer = product.partition(lambda part: axis in part.free)  # noqa: B023
        first = tuple(other for other in over if other in inner.free and other not in outer.free)
        if not first or len(first) == len(over) or not (outer.factors or outer.divisors):
            continue
        cost = points(inner.free, sizes) + points(body.free - set(first), sizes)
        others = [other for other in (*total.axes, *over) if other not in first]
        if cost < whole or (not is_matrix and is_matrix_product(inner.parts, others, first, sizes)):
            costs[first] = cost
    return min(costs, key=lambda first: costs[first], default=())
