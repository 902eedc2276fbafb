"""sum[k](f * x[k]) is f * sum[k](x[k])."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Note, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, guarded, is_const, product_of, promote, where
from dragonc.ir.tensors import compute, in_bounds, outline, read, reduction
from dragonc.ir.traverse import substitute, transform
from dragonc.ir.types import I32_MAX
from dragonc.rewrite.guards import holds_somewhere
from dragonc.rewrite.products import SEARCH_BUDGET, flatten, is_inlinable, is_sum, points, reads_within

# Each Compute that gives up a factor leaves a second tensor behind, so a chain of them is not followed far.
_DEEPEST_FACTOR = 3


@dataclass(frozen=True)
class _Factor:
    """What leaves the sum, and the conditions under which a term used it."""

    value: Expr
    divides: bool = False
    guards: tuple[Expr, ...] = ()

    def under(self, condition: Expr) -> "_Factor":
        return _Factor(self.value, self.divides, (*self.guards, condition))

    @property
    def is_harmless(self) -> bool:
        """Whether an empty sum stays 0 under it."""
        return isinstance(self.value, Const) and math.isfinite(self.value.value) and self.value.value != 0


_Split = tuple[list[_Factor], Expr]


def hoist_factors(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        if not is_sum(node):
            return None
        return compute(node.axes, hoisted_sum(node.over, node.body, node.axes, node.note, sizes), node.note)

    return transform(roots, rule)


def hoisted_sum(over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note, sizes: SizeFacts) -> Expr:
    """The sum of `body` over `over`, with whatever does not depend on them applied afterwards."""
    splitter = _Splitter(over, points((axis for axis in scope if axis in body.free and axis not in over), sizes), sizes)
    factors, inner = splitter.split(body, frozenset(over))
    if not factors:
        return reduction("sum", over, body, scope, note)
    total = promote(reduction("sum", over, _as_integer(inner, over, sizes), scope, note), body.kind)
    scales = [(_where_used(factor, over, scope, note), factor.divides) for factor in factors]
    total = total * product_of(value for value, divides in scales if not divides)
    for value, divides in scales:
        total = total / value if divides else total
    return total


def _where_used(factor: _Factor, over: Sequence[Axis], scope: Sequence[Axis], note: Note) -> Expr:
    """The factor, or 1 where no term used it: there the sum is 0, even if the factor is 1 / 0."""
    if factor.is_harmless:
        return factor.value
    condition = all_of(factor.guards)
    used = holds_somewhere(condition, over)
    if used is None:
        count = reduction("sum", over, guarded(condition, Const(1.0)), scope, note.renamed(f"{note.name}_terms"))
        used = apply("lt", 0, count)
    return where(used, factor.value, 1)


def _as_integer(body: Expr, over: Sequence[Axis], sizes: SizeFacts) -> Expr:
    """A product of converted integers as an integer product, if its sum cannot wrap."""
    product = flatten(body, is_inlinable)
    integers = [part.args[0] for part in product.factors if isinstance(part, Apply) and part.op == "to_float"]
    if len(integers) < 2 or len(integers) < len(product.parts):
        return body
    exact = product_of(integers)
    low, high = exact.bounds
    counts = [sizes.upper_bound(axis.size) for axis in over]
    if not isinstance(low, int) or not isinstance(high, int) or None in counts:
        return body
    return exact if max(-low, high) * math.prod(count or 0 for count in counts) <= I32_MAX else body


class _Splitter:
    """Splits a body into factors and a remainder. The remainder keeps its shape, its guards and its tensors."""

    def __init__(self, over: Sequence[Axis], results: int, sizes: SizeFacts) -> None:
        self.lengths = [axis.size for axis in over]
        self.results, self.sizes = results, sizes
        self.budget, self.depth = SEARCH_BUDGET, 0

    def split(self, expr: Expr, varying: frozenset[Axis]) -> _Split:
        if expr.free.isdisjoint(varying) and not is_const(expr, 1):
            return [_Factor(expr)], promote(Const(1), expr.kind)
        self.budget -= 1
        factors, inner = self._opened(expr, varying) if self.budget > 0 else ([], expr)
        return factors, inner if factors else expr

    def _opened(self, expr: Expr, varying: frozenset[Axis]) -> _Split:
        match expr:
            case Apply("mul", (a, b)) if a is not b:  # In (x / largest) ** 2 the divisor is there to stop an overflow.
                (left, a), (right, b) = self.split(a, varying), self.split(b, varying)
                return left + right, a * b
            case Apply("div", (a, b)):
                factors, a = self.split(a, varying)
                return ([*factors, _Factor(b, divides=True)], a) if b.free.isdisjoint(varying) else (factors, a / b)
            case Apply("add", (a, b)) if a is b:  # As in the gradient of a square.
                factors, a = self.split(a, varying)
                return factors, a + a
            case Apply("neg", (a,)):
                factors, a = self.split(a, varying)
                return factors, -a
            case Apply("where", (condition, a, Const(0))):
                factors, a = self.split(a, varying)
                return self._guarded(factors, condition, varying), guarded(condition, a)
            case Apply("where", (condition, Const(0) as nothing, b)):
                return self.split(where(apply("not", condition), b, nothing), varying)
        return self._through(expr, varying) if is_inlinable(expr) and self.depth < _DEEPEST_FACTOR else ([], expr)

    def _guarded(self, factors: list[_Factor], condition: Expr, varying: frozenset[Axis]) -> list[_Factor]:
        """The factors under one more guard, or none if it would cost too much to tell whether that ever holds."""
        if not factors:
            return []
        known = holds_somewhere(condition, [axis for axis in varying if axis in condition.free]) is not None
        if known or all(factor.is_harmless for factor in factors) or any(map(self._normalises, factors)):
            return [factor.under(condition) for factor in factors]
        return []

    def _through(self, node: Read, varying: frozenset[Axis]) -> _Split:
        tensor = node.tensor
        assert isinstance(tensor, Compute)
        at = dict(zip(tensor.axes, node.indices, strict=True))
        moving = frozenset(axis for axis, index in at.items() if not index.free.isdisjoint(varying))
        self.depth += 1
        factors, core = self.split(tensor.body, moving)
        self.depth -= 1
        if not factors or not self._pays(tensor, factors, core):
            return [], node
        factors = [
            _Factor(substitute(f.value, at), f.divides, tuple(substitute(guard, at) for guard in f.guards))
            for f in factors
        ]
        inside = in_bounds(node.indices, tensor.shape)
        remainder = compute(tensor.axes, outline(core, tensor.axes, tensor.note), tensor.note)
        return self._guarded(factors, inside, varying), read(remainder, node.indices)

    def _pays(self, tensor: Compute, factors: list[_Factor], core: Expr) -> bool:
        """Whether to read `core` in place of `tensor`, which other readers may still need."""
        match core:
            case Apply("to_float", (Read(Reduce()),)):
                return False  # The scale is what brings that sum back into the range of 16 bits.
            case Apply("to_float"):
                return True
        return self.sizes.elements(tensor.shape) >= self.results and any(map(self._normalises, factors))

    def _normalises(self, factor: _Factor) -> bool:
        """Whether it comes from a reduction of the same length, which would need a sweep of its own first."""
        tensors = [node.tensor for node in reads_within(factor.value)]
        return any(axis.size in self.lengths for t in tensors if isinstance(t, Reduce) for axis in t.over)
