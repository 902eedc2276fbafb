"""The ways to find a row's first ranks. All compare by one strict order, so all give the same positions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from dragonc.ir.dims import Dim, ceil_div
from dragonc.ir.nodes import Carry, Compute, Expr, Loop, Read, Scan, Stack, Tensor
from dragonc.ir.scalars import apply, as_expr, guarded, identity, in_range, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.sorting import Series, SeriesBuilder, bisection
from dragonc.ir.tensors import filled, read, reduction, shape_of
from dragonc.ir.types import I32_MAX, I32_MIN, Kind
from dragonc.rewrite.ranks.methods import FIRST_RUN, MERGED_RUNS, Method, MethodChooser


class Entry(NamedTuple):
    """`tie` is the position. A NaN counts as infinity with the sign bit of `tie` set, so it beats a real one."""

    value: Expr
    tie: Expr

    def precedes(self, other: "Entry") -> Expr:
        wins_tie = apply("and", apply("eq", self.value, other.value), apply("lt", self.tie, other.tie))
        return apply("or", apply("lt", other.value, self.value), wins_tie)


Entries: TypeAlias = Callable[[Expr], Entry]


def _position(tie: Expr) -> Expr:
    return apply("bit_and", tie, I32_MAX)


@dataclass(frozen=True)
class Row:
    """`length` values for each point of the builder's outer axes, of which the first `count` ranks are wanted."""

    builder: SeriesBuilder
    chooser: MethodChooser
    values: Series
    length: Dim
    count: Dim

    def ranked(self, may_cut: bool = True) -> Series:
        """Return the position of each rank. It has no meaning past the length."""
        choice = self.chooser.choose(self.length, self.count, may_cut)
        if choice.method is Method.BEST_BLOCKS:
            return self._among_best_blocks(choice.block)
        return self._among(self._entry, self.length, choice.method)

    def _padded(self, position: Expr) -> Expr:
        value = self.values(position)
        return where(in_range(position, self.length), value, identity("max", value.kind))

    def _entry(self, position: Expr) -> Entry:
        """Positions past the end follow all others."""
        value = self._padded(position)
        if value.kind is not Kind.FLOAT:
            return Entry(value, position)
        is_nan = apply("is_nan", value)
        tie = where(is_nan, apply("bit_xor", position, I32_MIN), position)
        return Entry(where(is_nan, identity("min", Kind.FLOAT), value), tie)

    def _stored(self, name: str, length: Dim, positions: Series) -> Entries:
        values = self.builder.tensor(f"{name}_value", length, lambda at: self._entry(positions(at)).value)
        ties = self.builder.tensor(f"{name}_tie", length, lambda at: self._entry(positions(at)).tie)
        return lambda at: Entry(values(at), ties(at))

    def _among(self, entries: Entries, length: Dim, method: Method) -> Series:
        if method is Method.ONE_BY_ONE:
            return self._one_by_one(entries, length)
        return self._pairwise(entries, length) if method is Method.PAIRWISE else self._merge_sorted(entries, length)

    def _among_best_blocks(self, block: int) -> Series:
        """The first k entries lie in the k blocks whose maxima come first."""
        builder, blocks = self.builder, ceil_div(self.length, block)

        def greatest(number: Expr) -> Expr:
            return builder.reduced("max", "block_max", block, lambda at: self._padded(number * block + at), number)

        maxima = Row(builder, self.chooser, builder.tensor("block", blocks, greatest), blocks, self.count)
        best = builder.tensor("best_block", self.count, maxima.ranked(self.chooser.is_limited(self.length)))

        def position(at: Expr) -> Expr:
            rank = at // block
            return where(apply("lt", rank, blocks), best(rank), rank) * block + at % block

        length = self.count * block
        method = self.chooser.choose(length, self.count, in_order=False).method
        return self._among(self._stored("candidate", length, position), length, method)

    def _pairwise(self, entries: Entries, length: Dim) -> Series:
        """An entry's rank is the number of those that precede it."""
        builder = self.builder

        def count_before(at: Expr) -> Expr:
            return builder.total("before", length, lambda other: entries(other).precedes(entries(at)), at)

        ranks = builder.tensor("rank", length, count_before)

        def position(rank: Expr) -> Expr:
            def if_it_has_the_rank(at: Expr) -> Expr:
                return guarded(apply("eq", ranks(at), rank), _position(entries(at).tie))

            # A sum would become a scatter, which a scan's kernel cannot hold.
            return builder.reduced("max", "position", length, if_it_has_the_rank, rank)

        return position

    def _one_by_one(self, entries: Entries, length: Dim) -> Series:
        """Each rank is the first of the entries that follow the rank before it."""
        builder, outer, at = self.builder, self.builder.outer, self.builder.axis("entry", length)
        value, tie = entries(at)

        def first_from(start: Entry) -> Entry:
            is_left = apply("not", entries(at).precedes(start))
            left = where(is_left, value, identity("max", value.kind))
            best = reduction("max", [at], left, outer, builder.named("value"))
            ties = where(apply("and", is_left, apply("eq", value, best)), tie, I32_MAX)
            return Entry(best, reduction("min", [at], ties, outer, builder.named("tie")))

        start = Entry(identity("min", value.kind), as_expr(I32_MIN))
        if self.chooser.in_scan:
            assert isinstance(self.count, int)
            found = [first_from(start)]
            while len(found) < self.count:
                found.append(first_from(Entry(found[-1].value, found[-1].tie + 1)))
            return lambda rank: _position(_picked([entry.tie for entry in found], rank))

        def tensor(name: str, body: Expr) -> Tensor:
            return Compute(outer, body, builder.named(name), False)

        loop, shape, names = Loop.fresh("rank", self.count), shape_of(outer), ("next_value", "next_tie")
        carries = tuple(Carry(loop, slot, shape, part.kind, names[slot]) for slot, part in enumerate(start))
        best = first_from(Entry(*(Read(carry, outer) for carry in carries)))
        inits = tuple(filled(shape, part, builder.named(name)) for name, part in zip(names, start, strict=True))
        updates = tensor(names[0], best.value), tensor(names[1], best.tie + 1)
        form = ScanForm(ScanKind.SEQUENTIAL, "one rank at each step")
        scan = Scan(loop, False, carries, inits, updates, builder.note, form, None)
        positions = Stack(scan, tensor("position", _position(best.tie)))
        return lambda rank: read(positions, (rank, *outer))

    def _merge_sorted(self, entries: Entries, length: Dim) -> Series:
        run, joined = 1, FIRST_RUN
        while True:
            order = self._merged(entries, length, run, joined)
            run, bound = run * joined, self.chooser.bound(length)
            if run >= bound:
                return order
            entries, joined = self._stored("sorted", length, order), min(MERGED_RUNS, -(-bound // run))

    def _merged(self, entries: Entries, length: Dim, run: int, joined: int) -> Series:
        """Join sorted runs, `joined` at a time. A binary search in each counts the entries that precede one."""

        def place(at: Expr) -> Expr:
            first = at // run // joined * joined

            def precedes(probe: Expr) -> Expr:
                return apply("and", in_range(probe, length), entries(probe).precedes(entries(at)))

            def count_in(number: Expr) -> Expr:
                return bisection(run, lambda offset: precedes((first + number) * run + offset))

            return first * run + self.builder.total("before", joined, count_in, at)

        return self.builder.placed("order", length, length, place, lambda at: _position(entries(at).tie))


def _picked(values: list[Expr], position: Expr) -> Expr:
    picked = values[0]
    for number, value in enumerate(values[1:], 1):
        picked = where(apply("eq", position, number), value, picked)
    return picked
