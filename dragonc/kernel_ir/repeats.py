"""Finds the tiles that repeat each element along one side, as the words and scales of packed weights do.

before: load words[o, i // 8], for 64 lanes of i
after:  load 8 words of each row, and repeat each 8 times in registers
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from dragonc.ir.nodes import Apply, Axis, Const, Expr
from dragonc.ir.scalars import linear_form

# So many 16-bit neighbours make one wide store.
SHORTEST_RUN = 8


class Repeats(NamedTuple):
    """An element serves `run` neighbouring lanes of `axis`. That is a power of two."""

    axis: Axis
    run: int


def repeats_in(indices: Sequence[Expr], tiled: Set[Axis]) -> Repeats | None:
    """Return how a matrix repeats, if it does along just one of its sides."""
    spanning = [index for index in indices if not index.free.isdisjoint(tiled)]
    if len(spanning) != 2 or any(len(index.free & tiled) != 1 for index in spanning):
        return None
    found = [repeats for index in spanning if (repeats := _repeats_along(index, tiled))]
    return found[0] if len(found) == 1 and spanning[0].free & tiled != spanning[1].free & tiled else None


def _repeats_along(index: Expr, tiled: Set[Axis]) -> Repeats | None:
    match [term for term in linear_form(index)[0] if not term.free.isdisjoint(tiled)]:
        case [Apply("floordiv", (dividend, Const(int(divisor))))]:
            (axis,), run = dividend.free & tiled, divisor & -divisor
            return Repeats(axis, run) if run >= SHORTEST_RUN and linear_form(dividend)[0].get(axis) == 1 else None
    return None
