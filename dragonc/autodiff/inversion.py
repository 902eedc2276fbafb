"""Inverts the index map of a read, so that its adjoint is another read and not a scatter.

    before: d_x[i + 2] += f[i]
    after:  d_x[p] = f[p - 2]

The reader's axes are the unknowns of the equations `index == position`. Those left unsolved are summed over.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dragonc.ir.bounds import at_most
from dragonc.ir.dims import Dim, at_least_one, ceil_div, floor_div, is_zero, never_negative
from dragonc.ir.nodes import Apply, Axis, Const, Expr, InvertibleRead, Read, Size
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, all_of, apply, as_dim, as_expr, fresh_axis, from_linear_form, in_range, linear_form
from dragonc.ir.tensors import fresh_axes, row_in, shape_of, slot_of
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import I32_MAX

Equation: TypeAlias = tuple[Expr, Expr]

# An inverse that visits this many times more points than the read did loses to a scatter.
_MOST_WASTE = 64


@dataclass(frozen=True)
class Inverse:
    """The points that read one position: `values`, at each point of `over` where `condition` holds."""

    values: dict[Axis, Expr]
    over: tuple[Axis, ...]
    condition: Expr


def invert(indices: Sequence[Expr], axes: Sequence[Axis], position: Sequence[Axis], sizes: SizeFacts) -> Inverse | None:
    """Solve `indices == position` for `axes`. None means that only a scatter will do."""
    system = _System(indices, axes, position, sizes)
    while system.equations:
        if not system.advance():
            return None
    used = [axis for axis in position if any(axis in value.free for value in system.values.values())]
    visited = sizes.elements(shape_of([*used, *system.unknown]))
    if visited > _MOST_WASTE * (sizes.elements(shape_of(axes)) + sizes.elements(shape_of(position))):
        return None
    return Inverse(system.values, tuple(system.unknown), all_of(system.conditions))


def _width(expr: Expr) -> Dim | None:
    low, high = expr.bounds
    return None if low is None or high is None else high - low + 1


def _urgency(equation: Equation) -> int:
    """Plain axes go first, and `t // c` before `t % c`, which then only fixes the remainder."""
    index = equation[0]
    return 0 if isinstance(index, Axis) else 2 if isinstance(index, Apply) and index.op == "mod" else 1


class _System:
    def __init__(
        self, indices: Sequence[Expr], axes: Sequence[Axis], position: Sequence[Axis], sizes: SizeFacts
    ) -> None:
        self.sizes = sizes
        self.unknown = list(fresh_axes(axes, position))
        self.taken = {*position, *self.unknown}
        self.values: dict[Axis, Expr] = dict(zip(axes, self.unknown, strict=True))
        self.conditions: list[Expr] = []
        equations = zip((substitute(index, self.values) for index in indices), position, strict=True)
        self.equations: list[Equation] = sorted(equations, key=_urgency)

    def advance(self) -> bool:
        """Replace one equation by simpler ones, if any can be."""
        for place, (left, right) in enumerate(self.equations):
            del self.equations[place]
            if self._solve(left, right):
                return True
            self.equations.insert(place, (left, right))
        return False

    def _solve(self, left: Expr, right: Expr) -> bool:
        match left:
            case _ if left.free.isdisjoint(self.unknown):
                self.conditions.append(apply("eq", left, 0 if right.bounds == (0, 0) else right))
                return True
            case Axis() if left not in right.free:
                self._assign(left, right)
                return True
            case InvertibleRead(table, (index,), inverse, is_total):
                undone = row_in(right, table, inverse) if is_total else slot_of(right, inverse, table)
                self.equations.insert(0, (index, undone))
                return self._require(in_range(undone.indices[0], inverse.shape[0]))
            case Apply("where", (condition, InvertibleRead() as row, Const(-1))) if at_most(0, right.bounds.low):
                self.equations.insert(0, (row, right))
                return self._require(condition)
            case Apply("floordiv" | "mod" | "minimum" as op, (inner, other)) if (dim := as_dim(other)) is not None:
                rule = {"floordiv": self._quotient, "mod": self._remainder, "minimum": self._minimum}[op]
                low, high = inner.bounds
                return low is not None and high is not None and rule(inner, low, high, dim, right)
        return self._linear(left, right) or self._split(left, right)

    def _require(self, condition: Expr) -> bool:
        self.conditions.append(condition)
        return True

    def _new_unknown(self, name: str, size: Dim) -> Axis:
        axis = fresh_axis(name, size, self.taken)
        self.taken.add(axis)
        self.unknown.append(axis)
        return axis

    def _assign(self, axis: Axis, value: Expr) -> None:
        self.unknown.remove(axis)
        self._replace(axis, value)
        self.conditions.append(_within(value, axis.size))

    def _replace(self, old: Expr, new: Expr) -> None:
        swap = {old: new}
        self.values = {axis: substitute(value, swap) for axis, value in self.values.items()}
        self.conditions = [substitute(condition, swap) for condition in self.conditions]
        self.equations = [(substitute(left, swap), substitute(right, swap)) for left, right in self.equations]

    def _quotient(self, dividend: Expr, low: Dim, high: Dim, divisor: Dim, right: Expr) -> bool:
        """`i // g == p` holds for the g members of a group."""
        if isinstance(divisor, int) and divisor > 0:
            member = self._new_unknown("member", divisor)
            self._replace(dividend % divisor, member)
        elif low == 0 and never_negative(divisor):
            # A run-time divisor of 0 puts everything in group 0.
            member = self._new_unknown("member", divisor + (high + 1) * is_zero(divisor))
        else:
            return False
        if _width(right) is None:  # The product below could wrap into range.
            self.conditions.append(in_range(right - as_expr(floor_div(low, member.size)), high - low + 2))
        self.equations.insert(0, (dividend, right * as_expr(member.size) + member))
        return True

    def _remainder(self, dividend: Expr, low: Dim, high: Dim, divisor: Dim, right: Expr) -> bool:
        if at_most(high - low + 1, divisor):  # A rotation.
            value = (right - as_expr(low)) % as_expr(divisor) + as_expr(low)
        elif isinstance(divisor, int) and divisor > 0:
            first = floor_div(low, divisor) * divisor
            value = self._new_unknown("period", ceil_div(high + 1 - first, divisor)) * divisor + right + as_expr(first)
        else:
            return False
        self.conditions.append(in_range(right, divisor))
        self.equations.insert(0, (dividend, value))
        return True

    def _minimum(self, inner: Expr, low: Dim, high: Dim, limit: Dim, right: Expr) -> bool:
        """`minimum(h, m) == p` holds at `h == p`, and for `p == m` at every greater h too."""
        count = high - limit + 1
        excess = self._new_unknown("excess", count if at_most(1, count) else at_least_one(count))
        at_limit = apply("or", apply("eq", excess, 0), apply("eq", right, limit))
        self.conditions += [apply("le", right, limit), at_limit]
        self.equations.insert(0, (inner, right + excess))
        return True

    def _linear(self, left: Expr, right: Expr) -> bool:
        """Solve a sum for its widest term. Terms that fit between two of that term's values are the remainder."""
        terms, constant = linear_form(left)
        open_terms = [term for term in terms if not term.free.isdisjoint(self.unknown)]
        if left in terms or not open_terms or any(self._is_gather(term) for term in open_terms):
            return False
        open_terms.sort(key=lambda term: (self._span(term) * abs(terms[term]), abs(terms[term])), reverse=True)
        widest, *others = open_terms
        if any(not (widest.free & other.free).isdisjoint(self.unknown) for other in [*others, right]):
            return False
        if abs(terms[widest]) > 1 and self._span(widest) * abs(terms[widest]) > I32_MAX:
            return False
        sign = 1 if terms[widest] > 0 else -1
        digit, scale = _scaled(widest)
        stride = scale * abs(terms.pop(widest))
        remainder: Expr = Const(0)
        for term in others:
            if at_most(_width(wider := remainder + term * (sign * terms[term])), stride):
                remainder = wider
                del terms[term]
        if remainder is Const(0) and not isinstance(stride, int):  # Nothing shows that the stride is not 0.
            return False
        least = as_expr(remainder.bounds.low or 0)
        rest = from_linear_form(*linear_form((right - from_linear_form(terms, constant)) * sign - least))
        self.equations[:0] = [(digit, rest // as_expr(stride)), (remainder, rest % as_expr(stride) + least)]
        return True

    def _is_gather(self, term: Expr) -> bool:
        return any(isinstance(node, Read) and not node.free.isdisjoint(self.unknown) for node in subexpressions(term))

    def _span(self, term: Expr) -> int:
        inner, scale = _scaled(term)
        width = _width(inner)
        return 2 * I32_MAX if width is None else self.sizes.estimate(width * scale)

    def _split(self, left: Expr, right: Expr) -> bool:
        """Write an axis that is used whole and in parts, as in `n + 1 - 2 * (n % 2)`, as two axes."""
        for node in [] if self._is_gather(left) else subexpressions(left):
            match node:
                case Apply("floordiv" | "mod", (Axis() as axis, Const(int(size)))) if axis in self.unknown and size > 1:
                    self.equations.insert(0, (left, right))
                    group = self._new_unknown(axis.name, ceil_div(axis.size, size))
                    self._assign(axis, group * size + self._new_unknown("member", size))
                    return True
        return False


def _scaled(term: Expr) -> tuple[Expr, Dim]:
    """Return a term as (what varies, the run-time size that multiplies it or 1)."""
    match term:
        case Apply("mul", (Size(dim), inner) | (inner, Size(dim))):
            return inner, dim
    return term, 1


def _within(index: Expr, size: Dim) -> Expr:
    """Return `in_range`, knowing too that `t // c` lies below `ceil(T / c)`."""
    match index:
        case Apply("floordiv", (dividend, Const(int(divisor)))) if divisor > 0 and at_most(0, dividend.bounds.low):
            if dividend.bounds.high is not None and ceil_div(dividend.bounds.high + 1, divisor) == size:
                return TRUE
    return in_range(index, size)
