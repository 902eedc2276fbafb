"""Finds the parts of a loop that a mask lets a kernel skip.

before: for s in 0..T: total += where(s <= t, x[s], 0)
after:  for s in 0..t + 1: total += where(s <= t, x[s], 0)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import inf
from operator import mul
from random import Random
from typing import Any, NamedTuple, cast

from dragonc.ir.analysis.zeros import common_conditions, selection, support
from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Read, Tensor
from dragonc.ir.scalars import TRUE, all_of, apply, as_expr, guarded, linear_form
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.schedule.nest.nodes import Fetch, Fold

# Unknown integers are clamped to this before a bound is computed from them, so that the bound cannot wrap.
_FAR = 2**29
_SAMPLES = 512
_LONGEST_RARE_LOOP = 9
# The tiles that the edge of a mask runs through.
_EDGE_SHARE = 0.06


def stored_support(tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
    """Return the mask on positions that a stored tensor was written under."""
    if not isinstance(tensor, Compute) or not (conditions := selection(tensor.body, 0)):
        return TRUE
    positional = [c for c in conditions if not any(isinstance(part, Read) for part in subexpressions(c))]
    return substitute(all_of(positional), dict(zip(tensor.axes, indices, strict=True)))


def loop_conditions(folds: Iterable[Fold]) -> list[Expr]:
    """Return conditions outside which none of the folds' totals changes."""

    def of(fold: Fold) -> list[Expr]:
        return support(fold.body) if fold.op == "sum" else selection(fold.body, -inf if fold.op == "max" else inf)

    return common_conditions(map(of, folds))


class Inequality(NamedTuple):
    """`condition` says that `constant` plus the sum of the scaled `terms` is at least 0."""

    condition: Expr
    terms: dict[Expr, int]
    constant: int

    def extremes(self, span: Callable[[Expr], tuple[Expr, Expr]], skip: Axis | None = None) -> tuple[Expr, Expr]:
        """Return the least and greatest value of that sum without `skip`, given those of each term."""
        low = high = as_expr(self.constant)
        for term, coefficient in self.terms.items():
            if term is not skip:
                ends = span(term)
                if term.bounds.low is None or term.bounds.high is None:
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
            cannot_wrap = all(None not in side.bounds or side in terms for side in condition.args)
            # Clamping keeps an unknown integer's order with small ones only.
            large = sum(None in term.bounds for term in terms) + (abs(constant) > _FAR // 2)
            if cannot_wrap and large < 2 and all(isinstance(term, Axis) or is_uniform(term) for term in terms):
                found.append(Inequality(condition, terms, constant - (condition.op == "lt")))
    return found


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
    """Return the condition by which data ends a short loop. Such a loop is taken to be a rare path."""
    if not (isinstance(variable.size, int) and variable.size <= _LONGEST_RARE_LOOP):
        return None
    limits = limits_on(variable, inequalities(conditions, lambda term: isinstance(term, Fetch)))
    ends = (limit for limit in limits if limit.terms[variable] < 0)
    return next((end.condition for end in ends if any(isinstance(term, Fetch) for term in end.terms)), None)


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
