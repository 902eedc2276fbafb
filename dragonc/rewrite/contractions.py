"""Reshapes sums into matrix products: it splits a sum of several products, and orders a sum over several axes."""

from collections.abc import Sequence

from dragonc.ir.nodes import Axis, Expr, Node, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import promote, sum_of
from dragonc.ir.tensors import compute, reduction
from dragonc.ir.traverse import transform
from dragonc.rewrite.hoist import hoisted_sum
from dragonc.rewrite.products import Product, expand, flatten, is_float_sum, is_matrix_product, is_sum, points


def split_sums(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    """sum[k](a * b + c * d) is sum[k](a * b) + sum[k](c * d), where that uncovers a matrix product."""
    return transform(roots, lambda node: _split(node, sizes) if is_sum(node) else None)


def _split(total: Reduce, sizes: SizeFacts) -> Node | None:
    def is_matrix(product: Product) -> bool:
        return is_matrix_product(product.parts, total.axes, total.over, sizes)

    def joins(expr: Expr) -> bool:
        return whole <= expr.free

    product = flatten(total.body)
    whole = total.body.free
    joining = [factor for factor in product.factors if joins(factor)]
    # A square of a difference stays: multiplied out, it would cancel.
    if len(total.axes) < 2 or len(joining) != 1 or is_matrix(product):
        return None
    if sum(map(joins, flatten(joining[0], joins).factors)) != 1:
        return None
    terms = expand(total.body, joins)
    if len(terms) < 2 or not any(map(is_matrix, terms)) or sum(whole <= t.free and not is_matrix(t) for t in terms) > 1:
        return None
    sums = [reduction("sum", total.over, promote(term.value, total.kind), total.axes, total.note) for term in terms]
    return compute(total.axes, sum_of(sums), total.note)


def order_sums(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    """sum[h, t](a[h, t] * x[t]) is sum[t](sum[h](a[h, t]) * x[t])."""

    def rule(node: Node) -> Node | None:
        if not is_float_sum(node) or len(node.over) < 2:
            return None
        return compute(node.axes, _ordered(node, node.over, node.body, sizes), node.note)

    return transform(roots, rule)


def _ordered(total: Reduce, over: tuple[Axis, ...], body: Expr, sizes: SizeFacts) -> Expr:
    first = _first_axes(total, over, body, sizes)
    if not first:
        return reduction("sum", over, body, total.axes, total.note)
    later = tuple(axis for axis in over if axis not in first)
    inner = hoisted_sum(first, body, (*total.axes, *later), total.note.renamed(f"{total.label}_part"), sizes)
    return _ordered(total, later, inner, sizes)


def _first_axes(total: Reduce, over: tuple[Axis, ...], body: Expr, sizes: SizeFacts) -> tuple[Axis, ...]:
    """The axes to sum over before the others, if that saves work or makes a matrix product."""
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
