"""Finds the parts of a loop that a mask lets a kernel skip.

before: for s in 0..T: total += where(s <= t, x[s], 0)
after:  for s in 0..t + 1: total += where(s <= t, x[s], 0)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from operator import mul
from random import Random
from typing import Any, NamedTuple, cast

from dragonc.ir.analysis.zeros import common_conditions, selection, support
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Input, Read, Size, Tensor, Unlikely, Update
from dragonc.ir.program import SizeFacts
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import TRUE, all_of, apply, as_expr, guarded, identity, linear_form, where
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.schedule.nest.nodes import Fetch, Fold

# Unknown integers are clamped to this before a bound is computed from them, so that the bound cannot wrap.
_FAR = 2**29
_SAMPLES = 512
# The tiles that the edge of a mask runs through.
_EDGE_SHARE = 0.06
# What a mask on data is taken to leave of a loop.
_DATA_SHARE = 0.25
# The language lets a NaN spread this far under a mask, and a shorter loop is not worth a list of its tiles.
LONGEST_UNLISTED = 256


def stored_support(tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
    """Return the mask on positions that a stored tensor was written under."""
    if not isinstance(tensor, Compute) or not (conditions := selection(tensor.body, 0)):
        return TRUE
    positional = [c for c in conditions if not any(isinstance(part, Read) for part in subexpressions(c))]
    return substitute(all_of(positional), dict(zip(tensor.axes, indices, strict=True)))


def loop_conditions(folds: Iterable[Fold]) -> list[Expr]:
    """Return conditions outside which none of the folds' totals changes."""

    def of(fold: Fold) -> list[Expr]:
        return support(fold.body) if fold.op == "sum" else selection(fold.body, identity(fold.op, fold.kind).value)

    return common_conditions(map(of, folds))


class Inequality(NamedTuple):
    """`condition` says that `constant` plus the sum of the scaled `terms` is at least 0.

    With `may_wrap`, as in `s <= at + t`, it says so only while the unknown integer is not huge.
    """

    condition: Expr
    terms: dict[Expr, int]
    constant: int
    may_wrap: bool

    def extremes(self, span: Callable[[Expr], tuple[Expr, Expr]], skip: Axis | None = None) -> tuple[Expr, Expr]:
        """Return the least and greatest value of that sum without `skip`, given those of each term."""
        low = high = as_expr(self.constant)
        for term, coefficient in self.terms.items():
            if term is not skip:
                ends = span(term)
                if None in term.bounds and self.may_wrap:
                    is_near = all_of([apply("le", -_FAR, ends[0]), apply("le", ends[1], _FAR)])
                    ends = (where(is_near, ends[0], -_FAR), where(is_near, ends[1], _FAR))
                elif None in term.bounds:
                    ends = (apply("clamp", ends[0], -_FAR, _FAR), apply("clamp", ends[1], -_FAR, _FAR))
                if coefficient > 0:
                    low, high = low + ends[0] * coefficient, high + ends[1] * coefficient
                else:
                    low, high = low - ends[1] * -coefficient, high - ends[0] * -coefficient
        return low, high


def inequalities(conditions: Iterable[Expr], is_uniform: Callable[[Expr], bool]) -> list[Inequality]:
    """Return those conditions that are affine in variables and in terms that are the same across a tile."""
    found = []
    for condition in dict.fromkeys(conditions):
        if isinstance(condition, Apply) and condition.op in ("lt", "le") and condition.args[0].kind is Kind.INT:
            left, right = condition.args
            terms, constant = linear_form(Apply("sub", (right, left)))
            wrapping = [side for side in condition.args if None in side.bounds and side not in terms]
            # Clamping keeps an unknown integer's order with small ones only.
            large = sum(None in term.bounds for term in terms) + (abs(constant) > _FAR // 2)
            is_safe = large < 2 and len(wrapping) < 2 and all(map(_is_offset_length, wrapping))
            if is_safe and all(isinstance(term, Axis) or is_uniform(term) for term in terms):
                found.append(Inequality(condition, terms, constant - (condition.op == "lt"), bool(wrapping)))
    return found


def _is_offset_length(side: Expr) -> bool:
    terms, constant = linear_form(side)
    unknown = [(_is_length(term), abs(scale)) for term, scale in terms.items() if None in term.bounds]
    return unknown == [(True, 1)] and abs(constant) <= _FAR // 2


@lru_cache(maxsize=2**12)
@any_depth
def _is_length(term: Expr) -> bool:
    """Return whether it is an integer that the caller gives, such as how much of a cache is used."""
    if not isinstance(term, Read | Fetch) or term.kind is not Kind.INT or term.loops:
        return False
    if isinstance(term.tensor, Compute):
        sources = [part for part in subexpressions(term.tensor.body) if isinstance(part, Read)]
        return bool(sources) and all(map(_is_length, sources))
    return isinstance(term.tensor, Input | Update)


def length_limits(conditions: Iterable[Expr]) -> list[Inequality]:
    """Return those conditions that compare a position with a length, such as `s < used[b]` and `s <= at + t`."""
    everyday = (condition for condition in conditions if not isinstance(condition, Unlikely))
    return [
        limit
        for limit in inequalities(everyday, lambda term: isinstance(term, Size) or _is_length(term))
        if any(map(_is_length, limit.terms)) and any(isinstance(term, Axis) for term in limit.terms)
    ]


def limits_on(variable: Axis, candidates: Iterable[Inequality]) -> list[Inequality]:
    """Return those that give `variable` a lower or an upper limit."""
    return [
        inequality
        for inequality in candidates
        if abs(inequality.terms.get(variable, 0)) == 1
        and not any(variable in term.free for term in inequality.terms if term is not variable)
    ]


def unmasked_share(limits: Sequence[Inequality], extent: Mapping[Any, int]) -> float:
    """Return roughly how many of a loop's tiles are left by those limits that tie its variable to others."""
    ties = [limit for limit in limits if len(limit.terms) > 1]
    variables = list(dict.fromkeys(term for limit in ties for term in limit.terms))
    rows = tuple((limit.constant, *(limit.terms.get(v, 0) for v in variables)) for limit in ties)
    return _share(rows, tuple(extent[variable] for variable in variables)) if ties else 1.0


def rare_condition(variable: Axis, conditions: Sequence[Expr]) -> Expr | None:
    """Return the condition by which everyday data leaves a loop no iteration."""
    unlikely = [condition for condition in conditions if isinstance(condition, Unlikely)]
    limits = limits_on(variable, inequalities(unlikely, lambda term: isinstance(term, Fetch)))
    return next((limit.condition for limit in limits), None)


@lru_cache(maxsize=2**12)
def is_on_integers(condition: Expr) -> bool:
    """Return whether only positions and integers in memory decide it."""
    parts = subexpressions(condition)
    return all(
        part.kind is not Kind.FLOAT and isinstance(part, Apply | Axis | Const | Size | Fetch | Fold) for part in parts
    )


@lru_cache(maxsize=2**12)
def is_on_data(condition: Expr) -> bool:
    """A boolean for every element does not count: it is a stored activation or dropout, and rules out no whole tile."""
    fetches = [part for part in subexpressions(condition) if isinstance(part, Fetch) and part.free]
    is_dense = [len(f.free) > 1 and f.kind is Kind.BOOL and not any(map(_divides, f.indices)) for f in fetches]
    return bool(fetches) and is_on_integers(condition) and not any(is_dense)


def _divides(index: Expr) -> bool:
    return any(isinstance(part, Apply) and part.op == "floordiv" for part in subexpressions(index))


def is_tied_by_data(variable: Axis, conditions: Sequence[Expr], extent: Mapping[Axis, int]) -> bool:
    """Return whether data decides which values of a long loop's variable meet which of another.

    A cache may be full, so the length that ends a loop does not count.
    """
    ends = [limit.condition for limit in length_limits(conditions) if limit.terms.get(variable, 0) < 0]
    tying = (c for c in conditions if variable in c.free and len(c.free) > 1 and is_on_data(c) and c not in ends)
    return extent[variable] > LONGEST_UNLISTED and any(tying)


def constant_run(value: Expr, variable: Axis) -> int:
    """Return a power of two such that the value is the same in each aligned run of that many positions."""
    strides = [1] if value is variable else []
    for part in subexpressions(value):
        match part:
            case Apply("floordiv", (Axis() as dividend, Const(int(divisor)))) if dividend is variable and divisor > 0:
                strides.append(divisor & -divisor)
            case Read(tensor, indices) if variable in indices:
                inner = getattr(tensor, "body", None)
                own = [
                    axis for axis, index in zip(getattr(tensor, "axes", ()), indices, strict=False) if index is variable
                ]
                strides += [constant_run(inner, axis) for axis in own] if inner and own else [1]
            case _ if variable in part.operands:
                strides.append(1)
    return min(strides, default=1)


def data_share(
    variable: Axis, conditions: Sequence[Expr], fetches: Iterable[Fetch], extent: Mapping[Axis, int], sizes: SizeFacts
) -> float:
    """Return what a mask on data leaves of a loop. Runs that data starts and ends are taken not to overlap."""
    orderings = (c for c in conditions if isinstance(c, Apply) and c.op in ("lt", "le") and variable in c.free)
    if not any(map(is_on_data, orderings)):
        return _DATA_SHARE
    shares = [_DATA_SHARE]
    for fetch in fetches:
        for index, size in zip(fetch.indices, fetch.tensor.shape, strict=True):
            terms = dict(linear_form(index)[0])
            if terms.pop(variable, 0) == 1 and terms and all(variable not in t.free and is_on_data(t) for t in terms):
                shares.append(max(sizes.estimate(size), 1) / prod([extent[v] for v in index.free]))
    return min(shares)


def with_loads_inside(body: Expr, variable: Axis) -> Expr:
    """Tie the loads of a rare loop to its variable, or they would be hoisted and made even where it does not run."""
    runs = rare_condition(variable, selection(body, 0))
    if runs is None:
        return body
    tied: dict[Expr, Expr] = {}
    for fetch in subexpressions(body):
        if isinstance(fetch, Fetch) and variable not in fetch.free and not fetch.free <= runs.free:
            plain = next((index for index in fetch.indices if index.free and index.free <= runs.free), None)
            tied[fetch] = cast(
                Expr, fetch.with_children([guarded(runs, i) if i is plain else i for i in fetch.indices])
            )
    return substitute(body, tied)


@lru_cache(1024)
def _share(rows: tuple[tuple[int, ...], ...], extents: tuple[int, ...]) -> float:
    draw = Random(0).randrange
    points = [(1, *map(draw, extents)) for _ in range(_SAMPLES)]
    inside = sum(all(sum(map(mul, row, point)) >= 0 for row in rows) for point in points) / _SAMPLES
    # Rounding to eighths gives all triangles the same share.
    return min(round(inside * 8) / 8 + _EDGE_SHARE, 1.0)
