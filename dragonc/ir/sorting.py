"""Sorts integer keys stably, in the tensor IR. It adds only integers, so its result never varies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dragonc.ir.dims import Dim, ceil_div
from dragonc.ir.nodes import Axis, Expr, Note, Scatter
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, as_expr, fresh_axis, guarded, in_range, promote, where
from dragonc.ir.tensors import compute, read, reduction, shape_of
from dragonc.ir.types import I32_MAX, Kind

# A sequence, as the expression for its element at a position.
Series: TypeAlias = Callable[[Expr], Expr]

_DIGIT_BITS = 8
_TILE = _RADIX = 2**_DIGIT_BITS
# Up to this length, to compare every pair of keys takes less time than the launches of a radix sort.
_LONGEST_PAIRWISE = 2048


@dataclass
class SeriesBuilder:
    """Builds tensors that hold one series for each point of `outer`. New axes stay clear of `taken`."""

    outer: tuple[Axis, ...]
    taken: set[Axis]
    note: Note
    sizes: SizeFacts

    def axis(self, name: str, size: Dim) -> Axis:
        axis = fresh_axis(name, size, self.taken)
        self.taken.add(axis)
        return axis

    def bound(self, size: Dim) -> int:
        """Return the greatest value that a size can have at run time."""
        bound = self.sizes.upper_bound(size)
        return I32_MAX if bound is None else bound

    def tensor(self, name: str, length: Dim, series: Series, inner: tuple[Axis, ...] = ()) -> Series:
        """Return the same series as a tensor, which can be stored and is 0 outside its length."""
        position = self.axis(name, length)
        tensor = compute((*self.outer, position, *inner), series(position), self.named(name))
        return lambda at: read(tensor, (*self.outer, at, *inner))

    def total(
        self,
        name: str,
        length: Dim,
        series: Series,
        at: Expr,
        inner: tuple[Axis, ...] = (),
        over: tuple[Axis, ...] = (),
    ) -> Expr:
        """Return the sum of the series, and over `over` too. Its terms may depend on the axes of `at` and `inner`."""
        return self.reduced("sum", name, length, series, at, inner, over)

    def reduced(
        self,
        op: str,
        name: str,
        length: Dim,
        series: Series,
        at: Expr,
        inner: tuple[Axis, ...] = (),
        over: tuple[Axis, ...] = (),
    ) -> Expr:
        term = self.axis("term", length)
        own = sorted(at.free.difference(self.outer), key=lambda axis: (axis.name, axis.tag))
        return reduction(op, (term, *over), series(term), (*self.outer, *own, *inner), self.named(name))

    def placed(self, name: str, length: Dim, count: Dim, places: Series, values: Series) -> Series:
        """Return a series of integers that holds each of `count` values at its place, and 0 elsewhere."""
        entry = self.axis("entry", count)
        dims, over = (*shape_of(self.outer), length), (*self.outer, entry)
        tensor = Scatter(dims, over, (*self.outer, places(entry)), values(entry), self.named(name))
        return lambda at: read(tensor, (*self.outer, at))

    def named(self, name: str) -> Note:
        return self.note.renamed(f"{self.note.name}_{name}")


def bisection(length: int, holds: Series) -> Expr:
    """Return at how many of the first positions a test holds, if it holds at none after. `length` is a power of two."""
    count = as_expr(0)
    for step in [*(length >> shift for shift in range(1, length.bit_length())), 1]:
        count = count + promote(holds(count + (step - 1)), Kind.INT) * step
    return count


def sorted_order(builder: SeriesBuilder, keys: Series, length: Dim, greatest: Dim) -> Series:
    """Return, for each place in sorted order, the position of its key. Keys lie between 0 and `greatest`."""
    if builder.bound(length) <= _LONGEST_PAIRWISE:
        return builder.placed("order", length, length, _pairwise_ranks(builder, keys, length), as_expr)
    order: Series = as_expr
    for shift in range(0, max(builder.bound(greatest).bit_length(), 1), _DIGIT_BITS):
        digits = builder.tensor("digit", length, _digits(keys, order, shift))
        order = builder.placed("order", length, length, _digit_ranks(builder, digits, length), order)
    return order


def _digits(keys: Series, order: Series, shift: int) -> Series:
    return lambda at: apply("bit_and", apply("shift_right", keys(order(at)), shift), _RADIX - 1)


def _pairwise_ranks(builder: SeriesBuilder, keys: Series, length: Dim) -> Series:
    def rank(at: Expr) -> Expr:
        def precedes(other: Expr) -> Expr:
            return apply("lt", keys(other), keys(at) + where(apply("lt", other, at), 1, 0))

        return builder.total("rank", length, precedes, at)

    return rank


def _digit_ranks(builder: SeriesBuilder, digits: Series, length: Dim) -> Series:
    """Rank by a counting sort: an entry follows all lower digits, and its own digit in earlier tiles and places."""
    tiles = ceil_div(length, _TILE)

    def count(cell: Expr) -> Expr:
        def matches(lane: Expr) -> Expr:
            at = cell % as_expr(tiles) * _TILE + lane
            return all_of([in_range(at, length), apply("eq", digits(at), cell // as_expr(tiles))])

        return builder.total("count", _TILE, matches, cell)

    cells = tiles * _RADIX
    before = builder.tensor("start", cells, _sums_before(builder, builder.tensor("cell", cells, count), cells))

    def rank(at: Expr) -> Expr:
        def precedes(lane: Expr) -> Expr:
            return all_of([apply("lt", lane, at % _TILE), apply("eq", digits(at // _TILE * _TILE + lane), digits(at))])

        return before(digits(at) * as_expr(tiles) + at // _TILE) + builder.total("rank", _TILE, precedes, at)

    return rank


def _sums_before(builder: SeriesBuilder, values: Series, length: Dim, bound: int | None = None) -> Series:
    """Return the exclusive prefix sums, tile by tile."""
    bound = builder.bound(length) if bound is None else bound

    def within_tile(at: Expr) -> Expr:
        def earlier(lane: Expr) -> Expr:
            return guarded(apply("lt", lane, at % _TILE), values(at // _TILE * _TILE + lane))

        return builder.total("prefix", _TILE, earlier, at)

    def whole_tile(tile: Expr) -> Expr:
        return builder.total("tile_sum", _TILE, lambda lane: values(tile * _TILE + lane), tile)

    if bound <= _TILE:
        return within_tile
    tiles = ceil_div(length, _TILE)
    above = _sums_before(builder, builder.tensor("tile", tiles, whole_tile), tiles, -(-bound // _TILE))
    stored = builder.tensor("tile_start", tiles, above)
    return lambda at: stored(at // _TILE) + within_tile(at)
