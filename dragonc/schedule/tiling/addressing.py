"""How the tiles of a load or store lie in memory."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from dragonc.ir.nodes import Apply, Axis, Expr
from dragonc.ir.scalars import all_of, conjuncts, is_const, linear_form
from dragonc.ir.traverse import substitute
from dragonc.kernel_ir.kernel import Buffer
from dragonc.kernel_ir.repeats import Repeats, repeats_in
from dragonc.kernel_ir.tma import rows_left, runs_are_aligned, tma_axes
from dragonc.schedule.nest.gathers import is_gathered, unguarded


class Addressing(NamedTuple):
    element_bytes: int
    contiguous: tuple[tuple[Axis, int], ...]  # Variables of the unit-stride index, by rising step.
    tma_sides: tuple[Axis, Axis] | None
    is_aligned: bool
    spans: tuple[frozenset[Axis], ...]  # The variables of each index.
    anonymous: Hashable  # Equal for indices that differ only in what they call their variables.


@lru_cache(maxsize=2**12)
def addressing(buffer: Buffer, indices: tuple[Expr, ...], tiled: frozenset[Axis]) -> Addressing:
    """`tiled` are those variables of the indices that have more than one lane."""
    contiguous = _contiguous(buffer, indices, tiled)
    return Addressing(
        element_bytes=buffer.dtype.bits // 8,
        contiguous=contiguous,
        tma_sides=_tma_sides(buffer, indices, tiled),
        is_aligned=not contiguous or runs_are_aligned(buffer, indices, contiguous[0][0]),
        spans=tuple([index.free for index in indices]),
        anonymous=tuple(map(_anonymous, indices)),
    )


@lru_cache(maxsize=2**12)
def repeated_addressing(
    buffer: Buffer, indices: tuple[Expr, ...], tiled: frozenset[Axis]
) -> tuple[Addressing, Repeats] | None:
    """If the tile repeats its elements, return how they lie when a lane stands for a whole run of them."""
    if not (repeats := repeats_in(indices, tiled)):
        return None
    once = tuple([repeats.axis if repeats.axis in index.free else index for index in indices])
    return addressing(buffer, once, tiled)._replace(tma_sides=None), repeats


def _tma_sides(buffer: Buffer, indices: tuple[Expr, ...], tiled: frozenset[Axis]) -> tuple[Axis, Axis] | None:
    guards, at = zip(*map(unguarded, indices), strict=True) if indices else ((), ())
    sides, conditions = tma_axes(buffer, at, tiled), conjuncts(all_of(guards))
    return None if sides and conditions and rows_left(buffer, conditions, sides[0], tiled) is None else sides


def _contiguous(buffer: Buffer, indices: tuple[Expr, ...], tiled: frozenset[Axis]) -> tuple[tuple[Axis, int], ...]:
    steps: list[tuple[Axis, int]] = []
    for index, stride in zip(indices, buffer.strides[len(buffer.strides) - len(indices) :], strict=True):
        if isinstance(stride, int) and stride and not tiled.isdisjoint(index.free):
            terms = [(_halved(term) or term, step) for term, step in linear_form(unguarded(index)[1])[0].items()]
            steps += [(term, abs(step) * stride) for term, step in terms if isinstance(term, Axis)]
    ordered = sorted(steps, key=lambda entry: entry[1])
    return tuple(entry for entry in ordered if entry[0] in tiled and entry[1] <= 256)


def _halved(term: Expr) -> Expr | None:
    """Neighbours then share an element. A variable with a greater divisor is split in two."""
    return term.args[0] if isinstance(term, Apply) and term.op == "floordiv" and is_const(term.args[1], 2) else None


@lru_cache(maxsize=2**12)
def _anonymous(index: Expr) -> Hashable:
    if is_gathered(index):
        return substitute(index, {variable: Axis("", variable.size, 0) for variable in index.free})
    terms, constant = linear_form(index)
    return constant, frozenset((term.size if isinstance(term, Axis) else term, step) for term, step in terms.items())
