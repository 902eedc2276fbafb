"""Replaces each floating scatter, whose atomic adds land in any order, by sums in a fixed order.

    grad[V, D] = scatter[t, d](ids[t], d) += dy[t, d]

becomes, with `order` a stable sort of `ids` and `first[v]` the place in it where the run of `v` starts,

    grad[v, d] = sum[j](where(ids[order[first[v] + j]] == v, dy[order[first[v] + j], d], 0))

`j` ends with its block of the sorted entries, and the rest of a long run comes from sums over later blocks. So the work
is linear however the ids are spread, and no loop is long. Only the order of the terms changes, and a term meets no
other element's terms, so a NaN stays where it belongs.
"""

import warnings

from dragonc.errors import TargetError
from dragonc.ir.dims import Dim, ceil_div, product
from dragonc.ir.flattening import flattened, unflattened
from dragonc.ir.nodes import Axis, Expr, Node, Scatter, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scalars import all_of, apply, guarded
from dragonc.ir.sorting import Series, SeriesBuilder, sorted_order
from dragonc.ir.tensors import compute, in_bounds, reduction, shape_of
from dragonc.ir.traverse import substitute, transform
from dragonc.ir.types import I32_MAX, Kind

# With this few entries or destinations, each destination looks at every entry, unless that makes a long loop.
_FEW, _LONGEST_LOOP = 16, 2**15
_SHORTEST_BLOCK, _LONGEST_BLOCK, _UPPER_BLOCK = 8, 1024, 64


def with_ordered_sums(program: Program, sizes: SizeFacts, warn_only: bool) -> Program:
    """Return the program with no atomic add whose order could change a result."""

    def rule(node: Node) -> Node | None:
        if not isinstance(node, Scatter) or node.kind is not Kind.FLOAT:
            return None
        scatter = _Analysed(node, sizes)
        if scatter.is_sortable():
            return scatter.ordered()
        places = ", ".join(f"{file}:{line}" for file, line in node.note.lines)
        problem = f"{places}: `{node.label}` cannot be deterministic: it has over 2**31 entries or destinations to sort"
        if not warn_only:
            raise TargetError(f"{problem}; split the call")
        warnings.warn(problem, stacklevel=1)
        return None

    return program.with_roots(transform(program.roots, rule))


class _Analysed:
    """A scatter, with its axes told apart by how they reach its indices.

    An axis that is an index by itself is `outer` if the other indices use it, and else `inner`. Those other indices
    together are the key. The remaining axes are `entries` if the key uses them, and else `summed`.
    """

    def __init__(self, scatter: Scatter, sizes: SizeFacts) -> None:
        self.scatter, self.sizes = scatter, sizes
        self.plain: dict[Axis, int] = {}
        for position, index in enumerate(scatter.indices):
            if isinstance(index, Axis):
                self.plain.setdefault(index, position)
        self.keyed = [position for position in range(len(scatter.dims)) if position not in self.plain.values()]
        used = {axis for position in self.keyed for axis in scatter.indices[position].free}
        others = [axis for axis in scatter.over if axis not in self.plain]
        self.inner = tuple(axis for axis in self.plain if axis not in used)
        self.entries = tuple(axis for axis in others if axis in used)
        self.summed = tuple(axis for axis in others if axis not in used)
        outer = tuple(axis for axis in self.plain if axis in used)
        self.builder = SeriesBuilder(outer, set(scatter.over), scatter.note, sizes)
        self.key_shape = tuple(scatter.dims[position] for position in self.keyed)
        self.length, self.destinations = product(shape_of(self.entries)), product(self.key_shape)

    def is_sortable(self) -> bool:
        largest = (self.sizes.upper_bound(size) or 0 for size in (self.length, self.destinations))
        return not self.entries or max(largest) <= I32_MAX

    def ordered(self) -> Tensor:
        scatter, builder, estimate = self.scatter, self.builder, self.sizes.estimate
        if not self.entries:  # No element is added to twice.
            over = tuple(axis for axis in scatter.over if axis not in self.summed)
            body = reduction("sum", self.summed, scatter.body, over, builder.named("term"))
            return Scatter(scatter.dims, over, scatter.indices, body, scatter.note)
        indices = [scatter.indices[position] for position in self.keyed]
        # Keys count from 1. So 0, which a read out of range gives, marks an entry that is dropped.
        key = guarded(in_bounds(indices, self.key_shape), flattened(indices, self.key_shape) + 1)
        keys = builder.tensor("key", self.length, lambda entry: self._at(key, entry))
        is_small = min(estimate(self.length), estimate(self.destinations)) <= _FEW
        totals = (
            self._by_search(keys) if is_small and estimate(self.length) <= _LONGEST_LOOP else self._by_sorting(keys)
        )
        axes = [builder.axis("i", size) for size in scatter.dims]
        total = builder.tensor("total", self.destinations, totals, self.inner)
        element = total(flattened([axes[position] for position in self.keyed], self.key_shape))
        return compute(axes, substitute(element, {axis: axes[at] for axis, at in self.plain.items()}), scatter.note)

    def _at(self, expr: Expr, entry: Expr) -> Expr:
        return substitute(expr, dict(zip(self.entries, unflattened(entry, shape_of(self.entries)), strict=True)))

    def _by_search(self, keys: Series) -> Series:
        def total(destination: Expr) -> Expr:
            def term(entry: Expr) -> Expr:
                return _selected(apply("eq", keys(entry), destination + 1), self._value, entry)

            return self.builder.total("sum", self.length, term, destination, self.inner, self.summed)

        return total

    def _value(self, entry: Expr) -> Expr:
        return self._at(self.scatter.body, entry)

    def _by_sorting(self, unsorted: Series) -> Series:
        builder, length = self.builder, self.length
        order = sorted_order(builder, unsorted, length, self.destinations)
        keys = builder.tensor("sorted", length, lambda at: unsorted(order(at)))

        def starts_run(at: Expr) -> Expr:
            return guarded(apply("ne", keys(at), keys(at - 1)), keys(at)) - 1

        first = builder.placed("first", self.destinations, length, starts_run, lambda at: at + 1)
        # With blocks as long as the mean run, the blocks' sums take no more memory than the result.
        mean_run = self.sizes.estimate(length) // max(self.sizes.estimate(self.destinations), 1)
        block = min(max(1 << mean_run.bit_length(), _SHORTEST_BLOCK), _LONGEST_BLOCK)
        rest = self._rest_of_run(
            keys, lambda at: self._value(order(at)), length, builder.bound(length), block, self.summed
        )
        return lambda destination: rest(first(destination) - 1)

    def _rest_of_run(
        self, keys: Series, values: Series, length: Dim, bound: int, block: int, summed: tuple[Axis, ...] = ()
    ) -> Series:
        """Return, for each place, the sum of the values from there to the end of its run of equal keys."""
        builder = self.builder

        def within_block(at: Expr) -> Expr:
            def term(offset: Expr) -> Expr:
                in_run = [apply("ne", keys(at), 0), apply("eq", keys(at + offset), keys(at))]
                return _selected(all_of([apply("lt", at % block + offset, block), *in_run]), values, at + offset)

            return builder.total("sum", block, term, at, self.inner, summed)

        if bound <= block:
            return within_block
        blocks = ceil_div(length, block)
        heads = builder.tensor("head", blocks, lambda at: within_block(at * block), self.inner)
        above = self._rest_of_run(lambda at: keys(at * block), heads, blocks, -(-bound // block), _UPPER_BLOCK)
        later = builder.tensor("later", blocks, above, self.inner)

        def rest(at: Expr) -> Expr:
            following = at // block + 1
            return within_block(at) + _selected(apply("eq", keys(following * block), keys(at)), later, following)

        return rest


def _selected(condition: Expr, values: Series, at: Expr) -> Expr:
    """The position depends on the condition too, or the sum could become a product with a mask and spread a NaN."""
    return guarded(condition, values(guarded(condition, at)))
