"""Turns a sum under an equality of integers into a gather or a scatter, which takes linear time.

    before: y[t] = sum[v](where(v == ids[t], table[v], 0))
    after:  y[t] = table[ids[t]]

Numerical condition: none. The terms are computed as written, in any order. A one-hot factor selects, so a NaN that
it multiplies by 0 is left out.
"""

from collections.abc import Sequence
from dataclasses import replace

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Node, Scatter, Tensor
from dragonc.ir.scalars import TRUE, conjuncts, in_range, promote
from dragonc.ir.tensors import compute, is_inlinable, reduction, unfold
from dragonc.ir.traverse import subexpressions, substitute, transform
from dragonc.ir.types import Kind
from dragonc.rewrite.guards import solve_for
from dragonc.rewrite.products import ProductChain, as_condition, flatten, is_sum, reads_within


def solve_equalities(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(roots, _solved)


def gather_pinned_axes(term: ProductChain, over: Sequence[Axis]) -> tuple[ProductChain, tuple[Axis, ...]]:
    """Return the term of a sum with each axis that an equality pins replaced by its value, and the axes left to sum."""
    term, gathered = _eliminate(_with_masks_as_guards(term), over, ())
    guards = tuple(guard for guard in term.guards if guard is not TRUE)
    return replace(term, guards=guards), tuple(axis for axis in over if axis not in gathered)


def _is_equality(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op == "eq" and expr.args[0].kind is Kind.INT


def _mentions_equality(expr: Expr) -> bool:
    bodies = [node.tensor.body for node in reads_within(expr, depth=1) if isinstance(node.tensor, Compute)]
    return any(map(_is_equality, subexpressions(expr, *bodies)))


def _with_masks_as_guards(product: ProductChain) -> ProductChain:
    masks = {factor: as_condition(factor) for factor in product.factors}
    conditions = [*product.guards, *filter(None, masks.values())]
    guards = [part for c in conditions for part in conjuncts(unfold(c) if is_inlinable(c) else c)]
    return replace(product.changed(lambda factor: None if masks[factor] else factor), guards=tuple(guards))


def _solved(node: Node) -> Node | None:
    if not is_sum(node) or not _mentions_equality(node.body):
        return None
    product, over = gather_pinned_axes(flatten(node.body, _mentions_equality), node.over)
    product, scattered = _eliminate(product, node.axes if over else (), over)
    body = promote(product.value, node.kind)
    if scattered:
        rest = tuple(axis for axis in node.axes if axis not in scattered)
        return Scatter(node.shape, (*rest, *over), tuple(scattered.get(a, a) for a in node.axes), body, node.note)
    return (
        compute(node.axes, reduction("sum", over, body, node.axes, node.note), node.note) if over != node.over else None
    )


def _eliminate(
    product: ProductChain, axes: Sequence[Axis], sources: Sequence[Axis]
) -> tuple[ProductChain, dict[Axis, Expr]]:
    """Substitute for each of `axes` that a guard pins to one value, dependent on `sources` if there are any."""
    values: dict[Axis, Expr] = {}
    for axis in axes:
        for guard in filter(_is_equality, product.guards):
            solved = solve_for(axis, *guard.operands)
            if solved is None or (sources and solved[1].free.isdisjoint(sources)):
                continue
            at = {axis: solved[1]}
            others = replace(product, guards=tuple(other for other in product.guards if other is not guard))
            product = others.at(at) * ProductChain(guards=(in_range(solved[1], axis.size),))
            values = {**{known: substitute(value, at) for known, value in values.items()}, **at}
            break
    return product, values
