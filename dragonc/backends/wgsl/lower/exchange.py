"""Moves tiles between threads through workgroup memory.

Nothing lives there for longer than one exchange, and a tile that is too large goes through in slices. So every kernel
fits, whatever its tiles.
"""

from dragonc.backends.wgsl.lower.address import Address
from dragonc.backends.wgsl.lower.builder import Position, ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.layout import VECTOR, Layout, Point, size_of
from dragonc.backends.wgsl.lower.thread_ir import Component, Pack, Put, Slot
from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import all_of, apply, promote, truth, where, zero
from dragonc.ir.types import Kind

WORKGROUP_BYTES = 16384
SLOTS = WORKGROUP_BYTES // (4 * VECTOR)
# Slots that together span the memory's banks once.
_BANK_SLOTS = 8


class SharedTile:
    """Where in workgroup memory a tile lies. A slot holds one of the writer's vectors, so no threads share one."""

    def __init__(self, builder: ThreadBuilder, kind: Kind, writer: Layout, reader: Layout, first_slot: int = 0) -> None:
        self._kind, self._first_slot = kind, first_slot
        self._stored_kind = max(kind, Kind.INT)
        self._epoch = builder.serial()
        self._vector = writer.vector
        self._strides: dict[Axis, int] = {}
        self.slots = 1
        for spread in sorted(writer.spreads, key=lambda spread: spread is not self._vector):
            self._strides[spread.lane] = self.slots
            self.slots *= size_of(spread.lane) // self._width(spread.lane)
        builder.reserve(first_slot + min(self.slots, SLOTS), self._stored_kind)
        self._swizzle = self._choose_swizzle(reader)
        self._located: dict[Address, tuple[Expr, Expr]] = {}

    def _width(self, lane: Axis) -> int:
        return self._vector.width if self._vector is not None and lane is self._vector.lane else 1

    def _choose_swizzle(self, reader: Layout) -> tuple[int, int] | None:
        """If neighbouring readers would meet in one bank, some high bits of the slot's number flip its low bits."""
        neighbours = [s for s in reader.spreads if s.lane in self._strides and 0 < s.stride < _BANK_SLOTS]
        if not neighbours or self.slots <= _BANK_SLOTS:
            return None
        spread = min(neighbours, key=lambda spread: spread.stride)
        apart = self._strides[spread.lane] * spread.run // self._width(spread.lane)
        return (max(apart, _BANK_SLOTS), min(apart, _BANK_SLOTS)) if apart > 1 else None

    def _locate(self, position: Position) -> tuple[Expr, Expr, Expr]:
        """Return the slice, the slot in it and the component."""
        parts = [position[lane].split(self._width(lane)) for lane in self._strides]
        slot = Address.total([whole.times(s) for (whole, _), s in zip(parts, self._strides.values(), strict=True)])
        if slot not in self._located:
            turn, within = (Address((), 0), slot) if self.slots <= SLOTS else _split_address(slot, SLOTS)
            self._located[slot] = turn.expr, self._swizzled(within).moved(self._first_slot).expr
        return *self._located[slot], parts[0][1] if parts else Const(0)

    def _swizzled(self, slot: Address) -> Address:
        if self._swizzle is None:
            return slot
        step, count = self._swizzle
        row, column = slot.split(_BANK_SLOTS)
        flip = slot.split(step)[0].split(count)[1]
        return Address.total([row.times(_BANK_SLOTS), Address.of(apply("bit_xor", column, flip))])

    def put(self, position: Position, values: Pack) -> tuple[Expr, Put]:
        """Return the slice in which a vector that starts at `position` goes, and the instruction."""
        turn, slot, _ = self._locate(position)
        return turn, Put(slot, tuple(promote(value, self._stored_kind) for value in values))

    def read(self, position: Position, turn: int = 0) -> tuple[Expr, Expr]:
        """Return the slice that holds an element, and the element while that slice is there."""
        own_turn, slot, component = self._locate(position)
        element = Component(Slot(self._stored_kind, slot, (self._epoch, turn)), component)
        return own_turn, truth(element) if self._kind is Kind.BOOL else element


def _split_address(address: Address, unit: int) -> tuple[Address, Address]:
    quotient, remainder = address.split(unit)
    return quotient, Address.of(remainder)


def convert(builder: ThreadBuilder, name: str, tile: Tile, layout: Layout) -> Tile:
    """Return the same tile, in registers under another layout."""
    if set(layout.spreads) == set(tile.layout.spreads):
        return tile.broadcast(layout)
    shared = SharedTile(builder, tile.kind, tile.layout, layout)
    owns = builder.owns(tile.layout)
    puts = [shared.put(builder.position(tile.layout, pack[0]), tile.pack(pack)) for pack in tile.layout.packs()]
    elements: dict[Point, Expr] = dict.fromkeys(layout.points, zero(tile.kind))
    for turn in range(-(-shared.slots // SLOTS)):
        builder.exchange([(all_of([owns, apply("eq", own_turn, turn)]), put) for own_turn, put in puts])
        for point, earlier in elements.items():
            own_turn, element = shared.read(builder.position(layout, point), turn)
            elements[point] = where(apply("eq", own_turn, turn), element, earlier)
        elements = dict(builder.hold(name, Tile(layout, elements)).elements)
    return Tile(layout, elements)
