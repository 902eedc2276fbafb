"""Tiles in registers, and the builder that collects one thread's instructions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from dragonc.backends.wgsl.lower.address import Address
from dragonc.backends.wgsl.lower.layout import Layout, Point, Spread
from dragonc.backends.wgsl.lower.thread_ir import (
    Assign,
    Branch,
    BufferRead,
    BufferWrite,
    Component,
    Declare,
    Exchange,
    Instruction,
    Pack,
    Section,
    ThreadLoop,
    Variable,
)
from dragonc.ir.bounds import Bounds
from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import FALSE, TRUE, apply
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import TileValue

# Where an element is among one thread's, and where in the whole tile.
Place: TypeAlias = Mapping[Axis, int]
Position: TypeAlias = Mapping[Axis, Address]


class Tile:
    """One thread's elements of a tile, as expressions."""

    def __init__(self, layout: Layout, elements: Mapping[Point, Expr]) -> None:
        self.layout = layout
        self.lanes = layout.lanes
        self.elements = elements

    @staticmethod
    def of(layout: Layout, element: Callable[[Place], Expr]) -> Tile:
        lanes = layout.lanes
        return Tile(layout, {point: element(dict(zip(lanes, point, strict=True))) for point in layout.points})

    @property
    def kind(self) -> Kind:
        return next(iter(self.elements.values())).kind

    def at(self, place: Place) -> Expr:
        """`place` may have more lanes than the tile."""
        return self.elements[tuple([place[lane] for lane in self.lanes])]

    def place(self, point: Point) -> Place:
        return dict(zip(self.lanes, point, strict=True))

    def pack(self, points: Sequence[Point]) -> Pack:
        return tuple([self.elements[point] for point in points])

    def broadcast(self, layout: Layout) -> Tile:
        return self if layout == self.layout else Tile.of(layout, self.at)


def _variable_of(element: Expr) -> Variable | None:
    holder = element.vector if isinstance(element, Component) else element
    return holder if isinstance(holder, Variable) else None


def _is_settled(element: Expr) -> bool:
    variable = _variable_of(element)
    return isinstance(element, Const) if variable is None else not variable.mutable


class ThreadBuilder:
    def __init__(self, threads: int, subgroup_size: int) -> None:
        self.threads, self.subgroup_size = threads, subgroup_size
        self._serials = itertools.count()
        self.thread = self.index("thread", threads)
        self.name_hints: dict[Expr, str] = {}
        self._coordinates: dict[tuple[int, int], Expr] = {}
        self._has_exchanged = False
        self.body: list[Instruction] = []
        self.loop_depth = 0
        self.has_loops = False
        self.slots = 0
        self.slot_kinds: set[Kind] = set()
        self.fetches: dict[BufferRead, None] = {}
        self.writes: list[BufferWrite] = []

    def serial(self) -> int:
        return next(self._serials)

    def index(self, name: str, count: int) -> TileValue:
        """Return a fresh integer below `count`. Its serial is negative, so it is none of the scheduler's."""
        return TileValue(name, -1 - self.serial(), Kind.INT, (), Bounds(0, count - 1))

    def along(self, spread: Spread, offset: int) -> Address:
        """Where along its lane this thread's element at `offset` lies."""
        if spread.threads == 1:
            return Address((), offset)
        key = spread.stride, spread.threads
        if key not in self._coordinates:
            self._coordinates[key] = coordinate = self.thread // spread.stride % spread.threads
            self.name_hints.setdefault(coordinate, f"{spread.lane.name}_thread")
        return Address(((self._coordinates[key], spread.run),), offset)

    def position(self, layout: Layout, point: Point) -> dict[Axis, Address]:
        return {spread.lane: self.along(spread, offset) for spread, offset in zip(layout.spreads, point, strict=True)}

    def owns(self, layout: Layout) -> Expr:
        """Pick one of the threads that hold copies of the same elements."""
        spare_bits = (self.threads - 1) & ~layout.used_bits
        return apply("eq", apply("bit_and", self.thread, spare_bits), 0) if spare_bits else TRUE

    def emit(self, instruction: Instruction) -> None:
        self.body.append(instruction)

    def declare(self, name: str, values: Pack, mutable: bool = False) -> Pack:
        if not mutable and all(map(_is_settled, values)):
            return values
        variable = Variable(values[0].kind, name, self.serial(), len(values), mutable)
        self.emit(Declare(variable, values))
        return (variable,) if len(values) == 1 else tuple(Component(variable, Const(c)) for c in range(len(values)))

    def hold(self, name: str, tile: Tile, mutable: bool = False) -> Tile:
        """Evaluate a tile into registers."""
        held: dict[Point, Expr] = {}
        for points in tile.layout.packs():
            held.update(zip(points, self.declare(name, tile.pack(points), mutable), strict=True))
        return Tile(tile.layout, held)

    def assign(self, variables: Tile, values: Tile) -> None:
        """`variables` must come from a mutable `hold`."""
        for points in variables.layout.packs():
            variable = _variable_of(variables.elements[points[0]])
            assert variable is not None
            self.emit(Assign(variable, values.pack(points)))

    @contextmanager
    def appending_to(self, body: list[Instruction]) -> Iterator[list[Instruction]]:
        outer, self.body = self.body, body
        yield body
        self.body = outer

    @contextmanager
    def nested(self, wrap: Callable[[tuple[Instruction, ...]], Instruction]) -> Iterator[None]:
        with self.appending_to([]) as body:
            yield
        if body:
            self.emit(wrap(tuple(body)))

    @contextmanager
    def loop(self, counter: Expr, start: Expr, stop: Expr) -> Iterator[None]:
        self.loop_depth += 1
        self.has_loops = True
        with self.nested(lambda body: ThreadLoop(counter, start, stop, body)):
            yield
        self.loop_depth -= 1

    @contextmanager
    def repeat(self, name: str, count: int) -> Iterator[Expr]:
        if count == 1:
            yield Const(0)
            return
        counter = self.index(name, count)
        with self.loop(counter, Const(0), Const(count)):
            yield counter

    @contextmanager
    def section(self, construct: str, **facts: str | int) -> Iterator[None]:
        with self.nested(lambda body: Section(construct, tuple(facts.items()), body)):
            yield

    def emit_guarded(self, guarded: Iterable[tuple[Expr, Instruction]]) -> None:
        """Run each instruction under its condition. Their order is free, so equal conditions share a branch."""
        groups: dict[Expr, list[Instruction]] = {}
        for condition, instruction in guarded:
            groups.setdefault(condition, []).append(instruction)
        for condition, body in groups.items():
            if condition is TRUE:
                self.body += body
            elif condition is not FALSE:
                self.emit(Branch(condition, tuple(body)))

    def reserve(self, slots: int, kind: Kind) -> None:
        self.slots = max(self.slots, slots)
        self.slot_kinds.add(kind)

    def exchange(self, puts: Iterable[tuple[Expr, Instruction]]) -> None:
        in_use, self._has_exchanged = self._has_exchanged or self.loop_depth > 0, True
        with self.nested(lambda body: Exchange(in_use, body)):
            self.emit_guarded(puts)
