"""Lets training save a softmax's weights in bf16, in place of its scores, which would need f32.

before: top = max[v](z[v]);  each reader computes exp(z[v] - top)
after:  pivot[p] = max[v in p](z[v]);  weight[v] = exp(z[v] - pivot[v // 256]);  top = max[p](pivot[p])
        each reader computes weight[v] * exp(pivot[v // 256] - top)

The kernel that makes a tile of scores knows its pivot, though not yet the maximum, so it can store the weights itself.

Numerical condition: weights may be rounded to bf16, as they are anyway on their way into a product. The largest of a
row is exactly 1, so `p - 1` keeps its digits. The sum of a row's weights is taken before they are rounded.
"""

from collections.abc import Sequence
from math import inf

from dragonc.ir.nodes import Apply, Compute, Expr, Node, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, apply, as_expr, where
from dragonc.ir.tensors import in_bounds, shape_of
from dragonc.ir.traverse import all_tensors, replace, transform
from dragonc.schedule.fusion.splitting import Parts

# A part is one tile of a product.
_PART_LENGTH = 256


def with_weights_for(scores: Tensor, roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor] | None:
    """Return None unless a long maximum runs along the last axis of these scores."""
    maxima = (t for t in all_tensors(roots) if isinstance(t, Reduce) and t.op == "max" and len(t.over) == 1)
    top = next((t for t in maxima if t.body is Read(scores, (*t.axes, *t.over)) and not t.loops), None)
    if top is None or not isinstance(length := top.over[0].size, int) or length <= _PART_LENGTH:
        return None
    softmax = _Softmax(scores, top, -(-length // _PART_LENGTH), sizes)
    return replace(transform(roots, softmax.rewritten), {top: softmax.top_of_pivots})


class _Softmax:
    def __init__(self, scores: Tensor, top: Reduce, count: int, sizes: SizeFacts) -> None:
        self.scores, self.top, rows, note = scores, top, top.axes, top.note.renamed(f"{scores.label}_weight")
        parts = Parts(Reduce("sum", rows, top.over, top.body, note), count, sizes)
        pivots, self.top_of_pivots = Parts(top, count, sizes).split()
        (part,), (position,), self.length = parts.spread, top.over, as_expr(parts.over[0].size)

        def weight(own_part: Expr) -> Expr:
            """A part of nothing but -inf has no weight."""
            pivot = Read(pivots, (own_part, *rows))
            return apply("exp", top.body - where(apply("eq", pivot, -inf), 0.0, pivot))

        self.weights = Compute((*rows, position), weight(position // self.length), note, False)
        # Both are kept, so that they stay in f32 however large they are.
        at, subtotals = (part, *rows), parts.partial(weight(part))
        scale = apply("exp", Read(pivots, at) - Read(top, rows))
        self.scales = Compute(at, scale, note.renamed(f"{scores.label}_scale"), True)
        shares = Compute(at, Read(subtotals, at) * Read(self.scales, at), note.renamed(f"{scores.label}_share"), True)
        self.total = parts.total(Read(shares, at))

    def weight_at(self, at: tuple[Expr, ...]) -> Expr:
        return Read(self.weights, at) * Read(self.scales, (at[-1] // self.length, *at[:-1]))

    def weight_for(self, node: Node) -> Expr | None:
        match node:
            case Apply("exp", (Apply("sub", (Read(tensor, (*row, at)), centre)),)) if tensor is self.scores:
                if centre is Read(self.top, tuple(row)) and in_bounds((*row, at), tensor.shape) is TRUE:
                    return self.weight_at((*row, at))
        return None

    def rewritten(self, node: Node) -> Node | None:
        if isinstance(node, Reduce) and node.op == "sum" and len(node.over) == 1:
            at = (*node.axes, *node.over)
            if shape_of(at) == self.scores.shape and node.body is self.weight_at(at):
                return Reduce("sum", self.total.axes, self.total.over, self.total.body, node.note)
        match node:
            case Apply("mul", (Apply("mul", (Read(weights) as weight, scale)), factor)) | Apply(
                "mul", (factor, Apply("mul", (Read(weights) as weight, scale)))
            ) if weights is self.weights and factor.free < weight.free:
                # Neither a weight nor a scale exceeds 1, so this order overflows no sooner.
                return weight * (scale * factor)
        return self.weight_for(node)
