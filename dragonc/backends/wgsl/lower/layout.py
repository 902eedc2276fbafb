"""Which thread of a workgroup holds which elements of a tile."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import NamedTuple, TypeAlias

from dragonc.ir.nodes import Axis

VECTOR = 4
# So many threads with a vector each read whole cache lines. Further threads serve the other lanes first.
_COALESCING_THREADS = 16

# For each lane of a layout, in order, how far an element lies from the thread's first one.
Point: TypeAlias = tuple[int, ...]


def size_of(lane: Axis) -> int:
    assert isinstance(lane.size, int)
    return lane.size


class Spread(NamedTuple):
    """`threads` threads, numbered `stride` apart, take turns to hold `run` neighbouring positions of `lane`."""

    lane: Axis
    run: int
    threads: int
    stride: int

    @staticmethod
    def of(lane: Axis, run: int, threads: int, stride: int) -> Spread:
        """Return the spread in one spelling, so that `==` compares placements."""
        return Spread(lane, run, threads, stride) if threads > 1 else Spread(lane, size_of(lane), 1, 0)

    @property
    def offsets(self) -> list[int]:
        starts = range(0, size_of(self.lane), self.run * self.threads)
        return [start + step for start in starts for step in range(self.run)]

    @property
    def width(self) -> int:
        return min(self.run, VECTOR)


@dataclass(frozen=True)
class Layout:
    """Threads whose numbers differ only in bits that no spread uses hold copies of the same elements."""

    spreads: tuple[Spread, ...]

    @property
    def lanes(self) -> tuple[Axis, ...]:
        return tuple(spread.lane for spread in self.spreads)

    @property
    def points(self) -> list[Point]:
        """The first lane varies fastest."""
        return [point[::-1] for point in itertools.product(*(spread.offsets for spread in reversed(self.spreads)))]

    @property
    def registers(self) -> int:
        return prod(size_of(spread.lane) // spread.threads for spread in self.spreads)

    @property
    def used_bits(self) -> int:
        return sum((spread.threads - 1) * spread.stride for spread in self.spreads)

    @property
    def vector(self) -> Spread | None:
        """Return the spread along which a thread's elements form vectors."""
        return max(self.spreads, key=lambda spread: spread.width, default=None)

    def spread(self, lane: Axis) -> Spread:
        return self.spreads[self.lanes.index(lane)]

    def packs(self, along: Axis | None = None, most: int = VECTOR) -> list[list[Point]]:
        """Return the points, grouped into vectors."""
        spread = self.vector if along is None else self.spread(along)
        if spread is None:
            return [[()]]
        at, width = self.spreads.index(spread), min(spread.run, most)
        starts = (point for point in self.points if point[at] % width == 0)
        return [[(*p[:at], p[at] + step, *p[at + 1 :]) for step in range(width)] for p in starts]

    def restricted(self, lanes: Container[Axis]) -> Layout:
        return Layout(tuple(spread for spread in self.spreads if spread.lane in lanes))

    def renamed(self, lanes: Mapping[Axis, Axis]) -> Layout:
        """A lane may give way to a longer one: the threads then hold more of it."""
        return Layout(tuple(spread._replace(lane=lanes.get(spread.lane, spread.lane)) for spread in self.spreads))


def _deal(lanes: Sequence[Axis], runs: Mapping[Axis, int], shares: Mapping[Axis, int]) -> Layout:
    spreads, stride = [], 1
    for lane in lanes:
        spreads.append(Spread.of(lane, runs[lane], shares[lane], stride))
        stride *= shares[lane]
    return Layout(tuple(spreads))


def coalesced_layout(lanes: Sequence[Axis], preferred_runs: Mapping[Axis, int], threads: int) -> Layout:
    """Neighbouring threads are neighbours along the first lane. Each holds runs of `preferred_runs`, or of 1."""
    runs = {lane: min(preferred_runs.get(lane, 1), size_of(lane)) for lane in lanes}
    shares = dict.fromkeys(lanes, 1)
    for turn, lane in enumerate([*lanes, *lanes[:1]]):
        more = min(size_of(lane) // (runs[lane] * shares[lane]), threads if turn else min(threads, _COALESCING_THREADS))
        shares[lane] *= more
        threads //= more
    return _deal(lanes, runs, shares)


def register_block(rows: int, columns: int, threads: int) -> tuple[int, int]:
    """Return one thread's part of a product's result: as square as it can be, since each side is read once per term."""
    share = max(rows * columns // threads, 1)
    wide = min(max(isqrt(share << (share.bit_length() + 1) % 2), VECTOR, share // rows), columns)
    return max(share // wide, 1), wide


def product_layout(row: Axis, column: Axis, threads: int) -> Layout:
    tall, wide = register_block(size_of(row), size_of(column), threads)
    runs = {column: min(wide, VECTOR), row: min(tall, VECTOR)}
    return _deal([column, row], runs, {column: size_of(column) // wide, row: size_of(row) // tall})
