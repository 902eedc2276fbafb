"""Gives each row a slot, so that a group's rows lie together, in their own order, from the start of a tile.

    groups of the rows: 1 0 1 1      rows in tiles of 2 slots: (1, -1) (0, 2) (3, -1)

It is a counting sort over blocks of rows. Each slot looks up its own row, so nothing is cleared or added atomically.
"""

from functools import cached_property

from dragonc.ir.dims import ceil_div, floor_div
from dragonc.ir.flattening import flattened
from dragonc.ir.nodes import Axis, Compute, Expr, Note, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import TRUE, all_of, apply, guarded, in_range, promote, where
from dragonc.ir.sorting import bisection
from dragonc.ir.tensors import axes_of, compute, fresh_axes, in_bounds, note_of, read, row_in, shape_of, slot_of
from dragonc.ir.traverse import reads, rebuild, subexpressions, substitute
from dragonc.ir.types import I32_MAX, Kind
from dragonc.rewrite.grouping.cost import FEW_BLOCKS, block_length, tile_length
from dragonc.rewrite.grouping.keys import Key

# No tile of a summed axis is likely to be longer, so a loop that ends on a multiple needs no masked iteration.
_SUMMED_TILE = 64
# Tiles and slots stand beside the axes of any product, so they have a tag that `fresh_axis` never gives.
_OWN_TAG = -1


def is_member_axis(axis: Axis) -> bool:
    """Return whether it runs along the rows of one group."""
    return (axis.name, axis.tag) == ("member", _OWN_TAG)


class Slots:
    """Its tensors depend on the key's values alone, so all products with that key share them, in both passes."""

    def __init__(self, key: Key, sizes: SizeFacts) -> None:
        self.key = key
        self.length, self._lanes = tile_length(key, sizes), block_length(key, sizes)
        tiles = floor_div(key.rows, self.length) + key.groups
        self.tile, self.slot = Axis("tile", tiles, _OWN_TAG), Axis("slot", tiles * self.length, _OWN_TAG)
        self.member = Axis("member", self.length, _OWN_TAG)
        self._row, self._group = Axis("row", key.rows, 0), Axis("group", key.groups, 0)
        self._block, self._lane = Axis("block", ceil_div(key.rows, self._lanes), 0), Axis("lane", self._lanes, 0)
        source = next(part.tensor for part in subexpressions(key.group_at(self._row)) if isinstance(part, Read))
        self._note = Note(source.label, note_of(source).lines)
        most_rows = sizes.upper_bound(key.rows)
        self._most_blocks = (I32_MAX if most_rows is None else most_rows) // self._lanes + 1
        self._copies: dict[tuple[Tensor, tuple[Expr | None, ...]], Tensor] = {}
        self._from_slots: dict[Tensor, bool] = {}
        self._count()

    def _table(self, name: str, axes: tuple[Axis, ...], body: Expr, over: Axis | None = None) -> Tensor:
        note = self._note.renamed(f"{self._note.name}_{name}")
        return Reduce("sum", axes, (over,), promote(body, Kind.INT), note) if over else Compute(axes, body, note, False)

    def _limit(self, name: str, axis: Axis, body: Expr) -> Tensor:
        """Return a table that is always stored, since only what a kernel loads can bound its loops."""
        return Compute((axis,), body, self._note.renamed(f"{self._note.name}_{name}"), True)

    def _stored_if_long(self, table: Tensor) -> Tensor:
        """The scheduler may compute a table again in each program, which is cheap only at the sizes that it assumes."""
        axes = axes_of(table)
        return table if self._most_blocks <= FEW_BLOCKS else compute(axes, Read(table, axes), note_of(table), keep=True)

    def _count(self) -> None:
        row, group, block, lane, tile = self._row, self._group, self._block, self._lane, self.tile
        other_group, other_block, other_lane = fresh_axes((group, block, lane), (group, block, lane))
        self._groups = self._table("group", (row,), self.key.group_at(row))
        own = read(self._groups, [block * self._lanes + lane])
        matches = all_of([in_range(block * self._lanes + lane, row.size), apply("eq", own, group)])
        counts = self._stored_if_long(self._table("count", (group, block), matches, lane))
        same = apply("eq", read(self._groups, [block * self._lanes + other_lane]), own)
        ranks = self._table("rank", (block, lane), all_of([apply("lt", other_lane, lane), same]), other_lane)
        self._places = self._table("place", (block, lane), own * self._lanes + read(ranks, (block, lane)))
        earlier = guarded(apply("lt", other_block, block), read(counts, (group, other_block)))
        self._before = self._stored_if_long(self._table("before", (group, block), earlier, other_block))
        totals = self._table("sum", (group,), read(counts, (group, block)), block)
        self._totals = self._limit("total", group, read(totals, [group]))
        tiles = (read(self._totals, [other_group]) + (self.length - 1)) // self.length
        self._first_tiles = self._table(
            "first_tile", (group,), guarded(apply("lt", other_group, group), tiles), other_group
        )
        # Spare tiles fall to the last group, past the end of its rows.
        begun = self._table("begun", (tile,), apply("le", read(self._first_tiles, [group]), tile), group)
        self._tile_groups = self._table("tile_group", (tile,), read(begun, [tile]) - 1)

    def group_in(self, tile: Expr) -> Expr:
        return read(self._tile_groups, [tile])

    def _rows_before(self, tile: Expr) -> Expr:
        return (tile - read(self._first_tiles, [self.group_in(tile)])) * self.length

    def _is_among_rows(self, name: str, counts: Expr) -> Expr:
        left = read(self._totals, [self.group_in(self.tile)]) - self._rows_before(self.tile)
        table = self._limit(name, self.tile, guarded(counts, left))
        return apply("lt", self.slot % self.length, read(table, [self.slot // self.length]))

    @cached_property
    def is_filled(self) -> Expr:
        """Whether `slot` holds a row."""
        return self._is_among_rows("filled", TRUE)

    @cached_property
    def is_in_range(self) -> Expr:
        """Whether `slot` holds a row whose picks are all in range."""
        picks = self.key.picks_of(self.group_in(self.tile))
        return self._is_among_rows("in_range", in_bounds(picks, tuple(pick.size for pick in self.key.picks)))

    def members_of(self, group: Expr) -> tuple[Axis, Expr, Expr]:
        """Return an axis along a group, the slot there, and whether the group reaches it or ends just before."""
        unit = min(self.length, _SUMMED_TILE)
        units = ceil_div(self.key.rows, unit)
        member = Axis("member", units * unit, _OWN_TAG)
        first = apply("clamp", read(self._first_tiles, [group]), 0, self.tile.size) * self.length
        end = apply("clamp", (read(self._totals, [group]) + (unit - 1)) // unit, 0, units) * unit
        return member, first + member, apply("lt", member, end)

    @cached_property
    def _slots(self) -> Tensor:
        row, lanes = self._row, self._lanes
        group, place = read(self._groups, [row]), read(self._places, (row // lanes, row % lanes))
        start = read(self._first_tiles, [group]) * self.length + read(self._before, (group, row // lanes))
        return self._table("slot", (row,), start + place % lanes)

    @cached_property
    def _rows(self) -> Tensor:
        slot, block, lane = self.slot, self._block, self._lane
        group, rank = self.group_in(slot // self.length), self._rows_before(slot // self.length) + slot % self.length

        def has_begun(at: Expr) -> Expr:
            return all_of([in_range(at, block.size), apply("le", read(self._before, (group, at)), rank)])

        if self._most_blocks <= FEW_BLOCKS:
            begun = self._table("blocks", (slot,), has_begun(block), block)
        else:
            begun = self._table("blocks", (slot,), bisection(1 << self._most_blocks.bit_length(), has_begun))
        home = read(begun, [slot]) - 1
        place = group * self._lanes + rank - read(self._before, (group, home))
        found = self._table("lane", (slot,), guarded(apply("eq", read(self._places, (home, lane)), place), lane), lane)
        rows = self._limit("found", slot, home * self._lanes + read(found, [slot]))
        return self._table("row", (slot,), where(self.is_filled, read(rows, [slot]), -1))

    def slot_of(self, row: Expr) -> Expr:
        return slot_of(row, self._slots, self._rows)

    # --- Values in the order of the slots

    @cached_property
    def _at_slot(self) -> dict[Axis, Expr]:
        return self.key.axes_at(row_in(self.slot, self._slots, self._rows))

    def sorted(self, expr: Expr) -> Expr:
        """Return the expression at the row in `slot`. It reads copies in that order, which are 0 in empty slots.

        The scheduler stores a copy only if that pays.
        """
        return self._from_copies(substitute(expr, self._at_slot))

    def is_copy(self, expr: Expr) -> bool:
        return isinstance(expr, Read) and expr.tensor in self._copies.values()

    @any_depth
    def _from_copies(self, expr: Expr) -> Expr:
        own_slot = self.slot_of(flattened(list(self._at_slot.values()), shape_of(self.key.axes)))
        done: dict[Expr, Expr] = {}
        for node in subexpressions(expr):
            done[node] = self.slot if node is own_slot else rebuild(node, done)
            if isinstance(access := done[node], Read) and self.slot in access.free and len(access.free) > 1:
                pattern = tuple(index if self.slot in index.free else None for index in access.indices)
                if self.slot not in pattern and all(len(index.free) == 1 for index in filter(None, pattern)):
                    others = [index for index in access.indices if self.slot not in index.free]
                    done[node] = Read(self._copy(access.tensor, pattern), (self.slot, *others))
        return done[expr]

    def _copy(self, tensor: Tensor, pattern: tuple[Expr | None, ...]) -> Tensor:
        """Element-wise work on grouped products stays in their order, so the next product gathers nothing."""
        if (tensor, pattern) not in self._copies:
            axes = fresh_axes(axes_of(tensor), [self.slot])
            indices = [index or axis for index, axis in zip(pattern, axes, strict=True)]
            rows = {(index, axis.size) for axis, index in self._at_slot.items()}
            is_by_rows = rows == {(index, size) for index, size in zip(pattern, tensor.shape, strict=True) if index}
            if isinstance(tensor, Compute) and is_by_rows and self._comes_from_slots(tensor):
                value = self._from_copies(substitute(tensor.body, dict(zip(tensor.axes, indices, strict=True))))
                is_zero_if_empty = isinstance(value, Read) and self.slot in value.indices
            else:
                value = read(tensor, indices)
                is_zero_if_empty = self._at_slot[self.key.axes[0]] in pattern
            value = value if is_zero_if_empty else guarded(self.is_filled, value)
            note = note_of(tensor).renamed(f"{tensor.label}_sorted")
            self._copies[tensor, pattern] = compute((self.slot, *(a for a in axes if a in indices)), value, note)
        return self._copies[tensor, pattern]

    @any_depth
    def _comes_from_slots(self, tensor: Tensor) -> bool:
        if tensor not in self._from_slots:
            inner = [node.tensor for node in reads(tensor)] if isinstance(tensor, Compute) and not tensor.keep else []
            self._from_slots[tensor] = self._slots in inner or any(map(self._comes_from_slots, inner))
        return self._from_slots[tensor]
