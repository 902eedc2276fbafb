"""Joins two matrix products that share an operand.

    before: sum[k](a[m, k] * x[k, n]) + sum[k](b[m, k] * x[k, n])
    after:  sum[k]((a[m, k] + b[m, k]) * x[k, n])

It arises where one tensor is both query and key, and its gradient has a term for each role.

Numerical condition: `a + b` is rounded no worse than the two products were. Each of `a` and `b` must be in range
without `x`, as the operand of any matrix product must.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from dragonc.ir.analysis.products import is_matrix_product
from dragonc.ir.analysis.zeros import without_implied
from dragonc.ir.nodes import Apply, Compute, Expr, Node, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, sum_of
from dragonc.ir.tensors import compute, is_inlinable, read, reduction, unfold
from dragonc.ir.traverse import all_nodes, reads, rebuild, subexpressions, substitute
from dragonc.rewrite.guards import is_positional
from dragonc.rewrite.merge import Numbering
from dragonc.rewrite.products import ProductChain, flatten, is_float_sum, points, reads_within

_MOST_ADDENDS = 16
_DEEPEST_SYMMETRY = 4
# A sum this short is one or two tiles, so a triangular mask saves none of it.
_UNTRIMMED_LENGTH = 128


def factor_contractions(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    nodes = all_nodes(roots)
    uses = Counter[Node](roots)
    for node in nodes:
        if not isinstance(node, Expr):
            uses.update(child for child in node.children if isinstance(child, Tensor))
            uses.update(source.tensor for source in (reads(node) if isinstance(node, Tensor) else ()))
    factoring = _Factoring(sizes)
    done: dict[Node, Any] = {}
    for node in nodes:
        done[node] = new = rebuild(node, done)
        if isinstance(new, Compute) and not new.keep:
            done[node] = factoring.factored(new)
        if uses[node] == 1:
            factoring.private.add(done[node])
    return [done[root] for root in roots]


class _Factoring:
    def __init__(self, sizes: SizeFacts) -> None:
        self.sizes = sizes
        self.private: set[Node] = set()
        """The tensors with one reader. Opening any other would compute it twice."""

    def _opens(self, expr: Expr) -> bool:
        return is_inlinable(expr) and expr.tensor in self.private

    def _addends(self, expr: Expr) -> list[Expr]:
        found: list[Expr] = []
        pending = [expr]
        while pending and len(found) + len(pending) < _MOST_ADDENDS:
            term = pending.pop()
            opened = unfold(term) if is_inlinable(term) and self._opens(term) else term
            if isinstance(opened, Apply) and opened.op == "add":
                pending += reversed(opened.args)
            else:
                found.append(term)
        return found + pending

    def factored(self, tensor: Compute) -> Tensor:
        if not (isinstance(tensor.body, Apply) and tensor.body.op == "add"):
            return tensor
        addends = self._addends(tensor.body)
        scaled = {place: found for place, term in enumerate(addends) if (found := self._scaled_sum(term))}
        merged: dict[int, list[Expr]] = {}
        for (i, (scale, first)), (j, (other_scale, second)) in combinations(scaled.items(), 2):
            if i not in merged and j not in merged and scale == other_scale and (both := self._merged(first, second)):
                merged |= {i: [(ProductChain((both,)) * scale).value], j: []}
        if not merged:
            return tensor
        terms = (term for place, addend in enumerate(addends) for term in merged.get(place, [addend]))
        return compute(tensor.axes, sum_of(terms), tensor.note)

    def _scaled_sum(self, term: Expr) -> tuple[ProductChain, Read] | None:
        product = flatten(term, self._opens)
        sums = [
            f for f in product.factors if isinstance(f, Read) and is_float_sum(f.tensor) and f.tensor in self.private
        ]
        return (product.without(sums[0]), sums[0]) if len(sums) == 1 else None

    def _merged(self, first: Read, second: Read) -> Expr | None:
        total, other = first.tensor, second.tensor
        assert isinstance(total, Reduce) and isinstance(other, Reduce)
        place = dict(zip(first.indices, total.axes, strict=True))
        if len(place) != len(total.axes) or Counter(second.indices) != Counter(first.indices):
            return None
        axes = [*(place[index] for index in second.indices), *total.over]
        if [axis.size for axis in axes] != [axis.size for axis in other.axes + other.over]:
            return None
        a, b = (
            flatten(total.body),
            flatten(substitute(other.body, dict(zip(other.axes + other.over, axes, strict=True)))),
        )
        shared = next(
            (f for f in a.factors if f in b.factors and self._pays(total, f, a.without(f), b.without(f))), None
        )
        if shared is None:
            return None
        operand = _with_symmetric_reads_merged(_operand(a.without(shared)) + _operand(b.without(shared)))
        merged = reduction("sum", total.over, operand * shared, total.axes, total.note)
        return read(compute(total.axes, merged, total.note), first.indices)

    def _pays(self, total: Reduce, shared: Expr, a: ProductChain, b: ProductChain) -> bool:
        if a.free != b.free or not is_matrix_product([shared, a.value], total.axes, total.over, self.sizes):
            return False
        length = points(total.over, self.sizes)
        is_trimmed = length > _UNTRIMMED_LENGTH and any(map(is_positional, a.guards + b.guards))
        # Two triangles that are recomputed tile by tile cost less than one square. Stored, they cost the same.
        return not is_trimmed or points(shared.free - a.free, self.sizes) >= length


def _operand(product: ProductChain) -> Expr:
    return without_implied(all_of(product.guards), product.unguarded.value)


def _with_symmetric_reads_merged(expr: Expr) -> Expr:
    """sum[n](q[t, n] * q[s, n]) is the same at [t, s] and at [s, t], so one read can serve for both."""
    original = expr
    for _ in range(_DEEPEST_SYMMETRY):
        leading = [e for e in subexpressions(expr) if is_inlinable(e) and any(map(_mirrored, reads_within(e)))]
        expr = substitute(expr, {node: unfold(node) for node in leading})
    mirrors: dict[Expr, Expr] = {}
    found = subexpressions(expr)
    for node in found:
        if isinstance(node, Read) and node not in mirrors and (mirror := _mirrored(node)) and mirror in found:
            mirrors[mirror] = node
    return substitute(expr, mirrors) if mirrors else original


def _mirrored(node: Read) -> Expr | None:
    total = node.tensor
    if not isinstance(total, Reduce):
        return None
    numbering = Numbering()
    number = numbering.of_expressions([total.body], total.axes + total.over)
    for i, j in combinations(range(len(total.axes)), 2):
        order = [{i: j, j: i}.get(place, place) for place in range(len(total.axes))]
        swapped = [*(total.axes[place] for place in order), *total.over]
        if total.shape[i] == total.shape[j] and numbering.of_expressions([total.body], swapped) == number:
            return read(total, [node.indices[place] for place in order])
    return None
