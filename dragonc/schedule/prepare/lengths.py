"""Repeats a mask on a length in each sum that it spares work, so that it still does where tensors are stored between.

before: score[s] = sum[n](q[n] * k[s, n]);  p[s] = where(s < used, exp(score[s]), 0);  y[d] = sum[s](p[s] * v[s, d])
after:  score[s] = sum[n](where(s < used, q[n] * k[s, n], 0));  y[d] = sum[s](where(s < used, p[s] * v[s, d], 0))

Numerical condition: none for finite values, which keep their bits. A NaN or an infinity that meets only the zeros
beyond the length is left out, as it is by a kernel that holds both the mask and the sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from dragonc.ir.analysis.zeros import common_conditions, selection, support
from dragonc.ir.nodes import Apply, Compute, Expr, Node, Read, Reduce, Tensor
from dragonc.ir.scalars import all_of, apply, conjuncts, guarded
from dragonc.ir.traverse import all_nodes, rebuild, subexpressions, substitute, transform
from dragonc.ir.types import Kind
from dragonc.schedule.nest.masks import length_limits

_DEEPEST_MASK = 4

Masks = list[Expr]


def with_length_masks(roots: Sequence[Tensor]) -> list[Tensor]:
    if not _on_lengths(node for node in all_nodes(roots) if isinstance(node, Apply)):
        return list(roots)
    return _mask_unread_sums(_mask_zero_terms(roots))


def _on_lengths(conditions: Iterable[Expr]) -> Masks:
    return [limit.condition for limit in length_limits(conditions)]


def _is_sum(node: Node) -> bool:
    return isinstance(node, Reduce) and node.op == "sum" and node.kind is Kind.FLOAT and not node.loops


def _masked(tensor: Reduce, masks: Masks) -> Node:
    body = guarded(all_of(mask for mask in masks if mask not in selection(tensor.body)), tensor.body)
    return tensor.with_children([body, *tensor.children[1:]])


def _mask_zero_terms(roots: Sequence[Tensor]) -> list[Tensor]:
    """Give each sum the masks outside which its terms are 0."""

    def rule(node: Node) -> Node | None:
        if not (isinstance(node, Reduce) and _is_sum(node)):
            return None
        masks = _on_lengths(support(node.body, _DEEPEST_MASK))
        return _masked(node, [mask for mask in masks if not mask.free.isdisjoint(node.over)])

    return transform(roots, rule)


def _mask_unread_sums(roots: Sequence[Tensor]) -> list[Tensor]:
    """Give each sum the masks outside which nothing reads it."""
    nodes = all_nodes(roots)
    needed: dict[Node, Masks] = {root: [] for root in roots}
    for node in reversed(nodes):
        if isinstance(node, Compute | Reduce):
            for source, masks in _reads_under(node.body, needed.get(node, [])):
                _narrow(needed, source.tensor, _on_own_axes(source, masks))
        elif not isinstance(node, Expr):
            parts = subexpressions(*(child for child in node.children if isinstance(child, Expr)))
            needed |= {child: [] for user in (node, *parts) for child in user.children}
    done: dict[Node, Node] = {}
    for node in nodes:
        done[node] = rebuild(node, done)
        if isinstance(tensor := done[node], Reduce) and _is_sum(tensor):
            done[node] = _masked(tensor, needed.get(node, []))
    return [cast(Tensor, done[root]) for root in roots]


def _narrow(needed: dict[Node, Masks], node: Node, masks: Masks) -> None:
    needed[node] = common_conditions([needed.get(node, masks), masks])


def _reads_under(body: Expr, masks: Masks) -> Iterator[tuple[Read, Masks]]:
    """Yield each read with the masks that hold wherever its value is picked."""
    needed: dict[Node, Masks] = {body: masks}
    for part in reversed(subexpressions(body)):
        picks: list[Masks] = [[] for _ in part.operands]
        if isinstance(part, Apply) and part.op == "where":
            picks[1:] = (_on_lengths(conjuncts(c)) for c in (part.args[0], apply("not", part.args[0])))
        for operand, own in zip(part.operands, picks, strict=True):
            _narrow(needed, operand, needed[part] + own)
        if isinstance(part, Read):
            yield part, needed[part]


def _on_own_axes(source: Read, masks: Masks) -> Masks:
    if not (isinstance(source.tensor, Compute | Reduce) and source.kind is Kind.FLOAT):
        return []
    axes = {index: axis for index, axis in zip(source.indices, source.tensor.axes, strict=True)}
    return [substitute(mask, {v: axes[v] for v in mask.free}) for mask in masks if mask.free <= axes.keys()]
