"""Interval arithmetic for integer expressions. It proves reads in range and selects narrow instructions."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dragonc.ir.dims import Dim, evaluate_dim, floor_div, is_unwieldy, never_negative
from dragonc.ir.primitives import CASTS
from dragonc.ir.types import I32_MAX, I32_MIN


class Bounds(NamedTuple):
    """Inclusive limits. None is unknown."""

    low: Dim | None
    high: Dim | None

    def within(self, low: Dim, high: Dim) -> bool:
        return at_most(low, self.low) and at_most(self.high, high)


UNBOUNDED = Bounds(None, None)
# Stands in for a run-time size when asking whether arithmetic on it could wrap.
_LARGE_SIZES: dict[str, int] = defaultdict(lambda: 2**28)


@lru_cache(maxsize=2**14)
def at_most(a: Dim | None, b: Dim | None) -> bool:
    """Return whether a <= b is provable."""
    return a is not None and b is not None and never_negative(b - a)


def _least(a: Dim | None, b: Dim | None) -> Dim | None:
    return a if at_most(a, b) else b if at_most(b, a) else None


def _greatest(a: Dim | None, b: Dim | None) -> Dim | None:
    return b if at_most(a, b) else a if at_most(b, a) else None


def _first(*candidates: Dim | None) -> Dim | None:
    return next((candidate for candidate in candidates if candidate is not None), None)


def hull(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(_least(a.low, b.low), _greatest(a.high, b.high))


def _maximum(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(_first(_greatest(a.low, b.low), b.low, a.low), _greatest(a.high, b.high))


def _minimum(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(_least(a.low, b.low), _first(_least(a.high, b.high), b.high, a.high))


def _arithmetic(op: str, a: Bounds, b: Bounds) -> Bounds:
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return UNBOUNDED
    low: Dim
    high: Dim
    if op == "add":
        low, high = a.low + b.low, a.high + b.high
    elif op == "sub":
        low, high = a.low - b.high, a.high - b.low
    elif never_negative(a.low) and never_negative(b.low):
        low, high = a.low * b.low, a.high * b.high
    else:
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        constants = [corner for corner in corners if isinstance(corner, int)]
        if len(constants) < len(corners):
            return UNBOUNDED
        low, high = min(constants), max(constants)
    may_wrap = evaluate_dim(low, _LARGE_SIZES) < I32_MIN or evaluate_dim(high, _LARGE_SIZES) > I32_MAX
    return UNBOUNDED if may_wrap else Bounds(low, high)


def primitive_bounds(op: str, operands: Sequence[Bounds]) -> Bounds:
    """Return the bounds of an integer primitive's result. Float operands are unbounded."""
    bounds = _primitive_bounds(op, operands)
    return UNBOUNDED if any(map(is_unwieldy, bounds)) else bounds


def _primitive_bounds(op: str, operands: Sequence[Bounds]) -> Bounds:
    a, b = operands[0], operands[-1]
    constant = b.low if isinstance(b.low, int) and b.low == b.high else None
    if op in ("add", "sub", "mul"):
        return _arithmetic(op, a, b)
    if op in CASTS:
        return a if a.within(*CASTS[op].limits) else Bounds(*CASTS[op].limits)
    match op:
        case "neg":
            return _arithmetic("sub", Bounds(0, 0), a)
        case "to_int":
            return Bounds(0, 1)
        case "sign":
            return Bounds(-1, 1)
        case "abs" if isinstance(a.low, int) and isinstance(a.high, int) and a.low > I32_MIN:
            return Bounds(0, max(-a.low, a.high))
        case "relu":
            return _maximum(a, Bounds(0, 0))
        case "maximum":
            return _maximum(a, b)
        case "minimum":
            return _minimum(a, b)
        case "clamp":
            return _minimum(_maximum(a, operands[1]), b)
        case "where":
            return hull(operands[1], b)
        case "floordiv" if constant is not None and constant > 0:
            return Bounds(*(None if limit is None else floor_div(limit, constant) for limit in a))
        case "floordiv" if at_most(0, a.low) and at_most(0, b.low):
            return Bounds(0, a.high)
        case "mod" if b.high is not None and at_most(0, b.low):
            return Bounds(0, b.high - 1 if at_most(1, b.low) else b.high)
        case "bit_and" if constant is not None and constant >= 0:
            return Bounds(0, constant)
        case "shift_right" if constant is not None and constant > 0:
            return Bounds(0, 2 ** (32 - constant) - 1)
    return UNBOUNDED
