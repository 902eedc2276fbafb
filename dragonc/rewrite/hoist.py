"""Takes factors out of a sum.

    before: sum[k](a[m, k] * b[k, n] * f[m, n])
    after:  sum[k](a[m, k] * b[k, n]) * f[m, n]

Numerical condition: the terms that remain must be in range without the factor, so a factor leaves only if

- the source applies it last, or it is mild, or it has an axis of its own and so scales nothing;
- all that remains has a unit scale, but for one operand, as in a softmax's average or a product of int8 codes; or
- the sum reads the state of a chunked scan, which has its own condition.

Even then the sum can be its length times as large as the result, and overflow that much earlier. So nothing leaves a
sum unless that frees a matrix operand, drops an axis, or saves a sweep.

In bf16 alone, a normaliser also leaves a product of computed weights and values, which makes it one sweep.
There, a weight times a value must be within f32's range before it is normalised.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonc.ir.analysis.products import is_matrix_product
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Note, Read, Reduce, Stack, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, guarded, is_const, product_of, promote, where
from dragonc.ir.scan_forms import ScanKind
from dragonc.ir.tensors import compute, in_bounds, is_inlinable, outline, read, reduction, unfold
from dragonc.ir.traverse import substitute, transform
from dragonc.ir.types import I32_MAX, DType, Kind
from dragonc.rewrite.guards import holds_somewhere
from dragonc.rewrite.magnitudes import has_one_scale, has_unit_scale, is_mild, marks_empty_rows
from dragonc.rewrite.products import SEARCH_BUDGET, flatten, free_in, is_sum, points, reads_within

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
        """Return whether an empty sum stays 0 under it."""
        return isinstance(self.value, Const) and math.isfinite(self.value.value) and self.value.value != 0


@dataclass(frozen=True)
class _SearchPoint:
    """Where in a body the search is. `varying` are the summed axes, and no term varies along `spare`.

    With `within_product`, what is found here is multiplied by something else before it is summed.
    """

    varying: frozenset[Axis]
    spare: frozenset[Axis]
    within_product: bool = False


_Split = tuple[list[_Factor], Expr]


def hoist_factors(roots: Sequence[Tensor], sizes: SizeFacts, precision: DType) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        if not is_sum(node):
            return None
        return compute(node.axes, hoisted_sum(node.over, node.body, node.axes, node.note, sizes, precision), node.note)

    return transform(roots, rule)


def hoisted_sum(
    over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note, sizes: SizeFacts, precision: DType
) -> Expr:
    """Return the sum of `body` over `over`, with the factors that may leave it applied afterwards."""
    kept = [axis for axis in scope if axis in body.free and axis not in over]
    body = _with_outer_products_opened(body, over)
    start = _SearchPoint(frozenset(over), _spare_axes(body, over))
    factors, inner = _Splitter(over, points(kept, sizes), sizes, cautious=False).split(body, start)
    if factors and not _may_all_leave(factors, inner, over, precision):
        factors, inner = _Splitter(over, points(kept, sizes), sizes, cautious=True).split(body, start)
    if not factors or not _is_worthwhile(factors, inner, kept, over, sizes):
        return reduction("sum", over, body, scope, note)
    total = promote(reduction("sum", over, _as_integer(inner, over, sizes), scope, note), body.kind)
    for factor in factors:  # One at a time, since the product of two factors may be out of range.
        total = apply("div" if factor.divides else "mul", total, _where_used(factor, over, scope, note))
    return total


def _spare_axes(body: Expr, over: Sequence[Axis]) -> frozenset[Axis]:
    """Return the axes of the factors that are the same in every term, which no other factor has."""
    return body.free - free_in(part for part in flatten(body).parts if not part.free.isdisjoint(over))


def _with_outer_products_opened(body: Expr, over: Sequence[Axis]) -> Expr:
    """Write out a named product, such as `kv[i, j] = k[i] * v[j]`, if the sum can then drop an axis."""
    for factor in flatten(body).factors:
        if is_inlinable(factor) and not factor.free.isdisjoint(over):
            opened = substitute(body, {factor: unfold(factor)})
            if _spare_axes(opened, over) > _spare_axes(body, over):
                return opened
    return body


def _may_all_leave(factors: list[_Factor], inner: Expr, over: Sequence[Axis], precision: DType) -> bool:
    operands = flatten(inner)
    if inner.kind is not Kind.FLOAT or has_one_scale(operands) or any(map(_is_chunked_state, operands.factors)):
        return True
    scalings = [factor for factor in factors if not is_mild(factor.value)]
    computes_weights = any(is_sum(node.tensor) and not node.free.isdisjoint(over) for node in reads_within(inner, 1))
    normalises = len(scalings) == 1 and _sweeps_for(scalings[0], over) == {"sum"}
    return precision is DType.BF16 and normalises and computes_weights


def _is_chunked_state(expr: Expr) -> bool:
    tensor = expr.tensor if isinstance(expr, Read) else None
    return isinstance(tensor, Stack) and tensor.scan.form.kind is ScanKind.ACROSS_CHUNKS


def _is_worthwhile(
    factors: list[_Factor], inner: Expr, kept: Sequence[Axis], over: Sequence[Axis], sizes: SizeFacts
) -> bool:
    if not inner.free.issuperset(kept) or is_matrix_product(flatten(inner).parts, kept, over, sizes):
        return True
    cannot_overflow = has_unit_scale(inner) or inner.kind is not Kind.FLOAT
    # The mark of an empty row scales nothing, and would make the sum wait for its maximum.
    scalings = [_unmarked(factor) for factor in factors if not marks_empty_rows(factor.value)]
    # A maximum is how a formula scales values whose plain sum would overflow.
    return cannot_overflow or not scalings or any(_sweeps_for(factor, over) == {"sum"} for factor in scalings)


def _unmarked(factor: _Factor) -> _Factor:
    marks, rest = flatten(factor.value, is_inlinable).partition(marks_empty_rows)
    return _Factor(rest.value) if marks.parts else factor


def _sweeps_for(factor: _Factor, over: Sequence[Axis]) -> set[str]:
    """Return the kinds of reduction of the same length that the factor comes from. Each needs a sweep beforehand."""
    tensors, lengths = [node.tensor for node in reads_within(factor.value)], [axis.size for axis in over]
    return {t.op for t in tensors if isinstance(t, Reduce) and any(axis.size in lengths for axis in t.over)}


def _where_used(factor: _Factor, over: Sequence[Axis], scope: Sequence[Axis], note: Note) -> Expr:
    """Return the factor, or 1 where no term used it: there the sum is 0, even if the factor is 1 / 0."""
    if factor.is_harmless:
        return factor.value
    condition = all_of(factor.guards)
    used = holds_somewhere(condition, over)
    if used is None:
        count = reduction("sum", over, guarded(condition, Const(1.0)), scope, note.renamed(f"{note.name}_terms"))
        used = apply("lt", 0, count)
    return where(used, factor.value, 1)


def _as_integer(body: Expr, over: Sequence[Axis], sizes: SizeFacts) -> Expr:
    """Return a product of converted integers as an integer product, if its sum cannot wrap."""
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
    """Splits a body into factors, innermost first, and a remainder that keeps its shape, guards and tensors.

    A `cautious` one leaves in place whatever may be scaling an operand of a product.
    """

    def __init__(self, over: Sequence[Axis], results: int, sizes: SizeFacts, cautious: bool) -> None:
        self.over, self.results, self.sizes, self.cautious = over, results, sizes, cautious
        self.budget, self.depth = SEARCH_BUDGET, 0

    def split(self, expr: Expr, position: _SearchPoint) -> _Split:
        if expr.free.isdisjoint(position.varying):
            leaves = self._may_leave(expr, position) and not is_const(expr, 1)
            return ([_Factor(expr)], promote(Const(1), expr.kind)) if leaves else ([], expr)
        self.budget -= 1
        factors, inner = self._opened(expr, position) if self.budget > 0 else ([], expr)
        return factors, inner if factors else expr

    def _may_leave(self, factor: Expr, position: _SearchPoint) -> bool:
        may_scale = self.cautious and position.within_product and not is_mild(factor)
        return factor.free.isdisjoint(position.varying) and not (may_scale and factor.free.isdisjoint(position.spare))

    def _opened(self, expr: Expr, position: _SearchPoint) -> _Split:
        def operand(part: Expr, other: Expr) -> _Split:
            is_last = part.free.isdisjoint(position.varying) or self._may_leave(other, position)
            return self.split(part, position if is_last else replace(position, within_product=True))

        match expr:
            case Apply("mul", (a, b)) if a is not b:  # In (x / largest) ** 2 the divisor is there to stop an overflow.
                (left, new_a), (right, new_b) = operand(a, b), operand(b, a)
                return right + left if a.free.isdisjoint(position.varying) else left + right, new_a * new_b
            case Apply("div", (a, b)):
                factors, a = operand(a, b)
                return ([*factors, _Factor(b, divides=True)], a) if self._may_leave(b, position) else (factors, a / b)
            case Apply("add", (a, b)) if a is b:  # As in the gradient of a square.
                factors, a = self.split(a, position)
                return factors, a + a
            case Apply("neg", (a,)):
                factors, a = self.split(a, position)
                return factors, -a
            case Apply("where", (condition, a, Const(0))):
                factors, a = self.split(a, position)
                return self._guarded(factors, condition, position.varying), guarded(condition, a)
            case Apply("where", (condition, Const(0) as nothing, b)):
                return self.split(where(apply("not", condition), b, nothing), position)
        return self._through(expr, position) if is_inlinable(expr) and self.depth < _DEEPEST_FACTOR else ([], expr)

    def _guarded(self, factors: list[_Factor], condition: Expr, varying: frozenset[Axis]) -> list[_Factor]:
        """Return the factors under one more guard, or none if it costs too much to tell whether that ever holds."""
        if not factors:
            return []
        known = holds_somewhere(condition, [axis for axis in varying if axis in condition.free]) is not None
        if known or all(factor.is_harmless for factor in factors) or self._any_normalises(factors):
            return [factor.under(condition) for factor in factors]
        return []

    def _through(self, node: Read, position: _SearchPoint) -> _Split:
        tensor = node.tensor
        assert isinstance(tensor, Compute)
        at = dict(zip(tensor.axes, node.indices, strict=True))
        moving = frozenset(axis for axis, index in at.items() if not index.free.isdisjoint(position.varying))
        self.depth += 1
        factors, core = self.split(tensor.body, _SearchPoint(moving, frozenset(), position.within_product))
        self.depth -= 1
        if not factors or not self._pays(tensor, factors, core):
            return [], node
        factors = [
            _Factor(substitute(f.value, at), f.divides, tuple(substitute(guard, at) for guard in f.guards))
            for f in factors
        ]
        inside = in_bounds(node.indices, tensor.shape)
        remainder = compute(tensor.axes, outline(core, tensor.axes, tensor.note), tensor.note)
        return self._guarded(factors, inside, position.varying), read(remainder, node.indices)

    def _pays(self, tensor: Compute, factors: list[_Factor], core: Expr) -> bool:
        """Return whether to read `core` in place of `tensor`, which other readers may still need."""
        match core:
            case Apply("to_float", (Read(Reduce()),)):
                return False  # The scale is what brings that sum back into the range of 16 bits.
            case Apply("to_float"):
                return True
        return self.sizes.elements(tensor.shape) >= self.results and self._any_normalises(factors)

    def _any_normalises(self, factors: list[_Factor]) -> bool:
        return any(_sweeps_for(factor, self.over) for factor in factors)
