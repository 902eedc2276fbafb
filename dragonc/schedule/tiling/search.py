"""Chooses how many lanes each variable of a kernel gets.

before: y[m < 4096, n < 4096] = sum[k < 1024](a[m, k] * b[k, n])
after:  128 lanes of m, 128 of n and 64 of k, say: 32 x 32 programs, each with a loop of 16 iterations
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from math import prod
from typing import NamedTuple

from dragonc.ir.dims import power_of_two_above
from dragonc.ir.nodes import Axis
from dragonc.ir.scalars import linear_form
from dragonc.kernel_ir.target import Price, Work
from dragonc.schedule.tiling.pattern import NestSummary, Pattern
from dragonc.schedule.tiling.structure import structure_of
from dragonc.schedule.tiling.workload import Sweep, Workload

_LONGEST_PRODUCT_SIDE = 256
_LONGEST_SIDE = 8192
# The tile that a length ends in is paid for in full.
_LONGEST_CACHE_TILE = 2048
# Below this, padding a side up to a matrix instruction wastes more than the instruction gains.
_SHORTEST_PRODUCT_SIDE = 4
# The process keeps what the searches of this many nests found, a few kibibytes each.
_REMEMBERED_NESTS = 2048
# A kernel with products starts a little sooner than one without, so the bound on its time allows for that.
_BOUND_MARGIN = 0.95
# A program that lies beyond a length must still be started, so a short length gains from fewer and larger ones.
_IDLE_PROGRAM_SECONDS = 0.5e-9
_IDLE = Work(
    programs=1, memory_bytes=0, products=[], accesses=[], operations=0, lane_reductions=0, iterations=0, serial_steps=0,
    held=0, largest_tile=1, temporaries=0,
)  # fmt: skip

Blocks = dict[Axis, int]


class _Workloads(dict[tuple[frozenset[Axis], bool, Axis | None], Workload]):
    """Those of one nest, by the tiled variables, `flipped` and the swept variable. Each is made on first use."""

    def __init__(self, summary: NestSummary) -> None:
        self.summary = summary

    def __missing__(self, key: tuple[frozenset[Axis], bool, Axis | None]) -> Workload:
        tiled, flipped, swept = key
        self[key] = Workload(Pattern(self.summary, tiled, flipped), swept)
        return self[key]


@dataclass(frozen=True)
class Tiling:
    """`blocks` holds the variables that have more than one lane. Few tilings are asked for more than their price."""

    workloads: _Workloads
    blocks: Blocks
    flipped: bool
    price: Price
    sweep: Sweep | None = None

    @property
    def workload(self) -> Workload:
        return self.workloads[frozenset(self.blocks), self.flipped, self.sweep.variable if self.sweep else None]

    @property
    def pattern(self) -> Pattern:
        return self.workload.pattern

    @property
    def work(self) -> Work:
        return self.workload.kept_work(self.blocks, self.sweep)

    @property
    def spans(self) -> Blocks:
        """As `blocks`, but a swept variable has the positions of a whole sweep."""
        swept = [self.sweep] if self.sweep else []
        return self.blocks | {variable: self.blocks[variable] * length for variable, length in swept}


class _RankedTiling(NamedTuple):
    """A tiling of any nest of one structure: its variables go by rank."""

    blocks: tuple[tuple[int, int], ...]
    flipped: bool
    price: Price
    is_best: bool


@lru_cache(maxsize=_REMEMBERED_NESTS)
def _findings(structure: Hashable) -> dict[bool, list[_RankedTiling]]:
    """The tilings that fit, of all that a quick and a thorough search tried. Threads that race store equal lists."""
    return {}


class TileSearch:
    """A descent from a few likely tilings, doubling and halving sides."""

    def __init__(self, summary: NestSummary) -> None:
        self.summary = summary
        self.tried: dict[tuple[frozenset[tuple[Axis, int]], bool], Tiling | None] = {}
        self.workloads = _Workloads(summary)
        nest, sizes = summary.nest, summary.setting.sizes
        self.least: Blocks = dict.fromkeys(summary.swapped, 2)
        self.most: Blocks = {v: min(power_of_two_above(summary.extent[v]), _LONGEST_SIDE) for v in summary.variables}
        self.possible = nest.serial not in self.least
        for variable in summary.cache_axes:
            self.most[variable] = min(self.most[variable], _LONGEST_CACHE_TILE)
        for variable in nest.whole:
            size = sizes.upper_bound(variable.size)
            self.possible &= size is not None
            # An axis that may be empty needs lanes, which can be masked.
            self.least[variable] = self.most[variable] = power_of_two_above(max(size or 1, 1 + (variable.size != 1)))
        for variable, (least, most) in nest.limits.items():
            self.possible &= self.least.get(variable, 1) <= most
            self.least[variable] = least
            self.most[variable] = max(min(power_of_two_above(summary.extent[variable]), most), least)
        for write in nest.writes:
            if write.accumulate:  # A lane that nothing depends on would be added once, not once for each position.
                used = write.value.free.union(*(index.free for index in write.indices))
                self.most.update({variable: 1 for variable in write.spans if variable not in used})

    def best(self, thorough: bool) -> Tiling | None:
        """A nest of the same structure as an earlier one takes over what that one's search found."""
        if not self.possible:
            return None
        known, rank = _findings(structure_of(self.summary)), self.summary.rank
        if thorough in known:
            return self._adopt(known[thorough])
        best = self._search(thorough)
        known[thorough] = [
            _RankedTiling(tuple([(rank[v], block) for v, block in t.blocks.items()]), t.flipped, t.price, t is best)
            for t in self.tried.values()
            if t
        ]
        return best

    def least_seconds(self) -> float:
        """Return a time that no tiling beats: that of a launch with this memory traffic and no other work."""
        traffic = _IDLE._replace(memory_bytes=self.summary.memory_bytes)
        price = self.summary.setting.target.price(traffic)
        return _BOUND_MARGIN * price.seconds if price else 0.0

    def _adopt(self, findings: list[_RankedTiling]) -> Tiling | None:
        best, variables = None, {rank: variable for variable, rank in self.summary.rank.items()}
        for by_rank, flipped, price, is_best in findings:
            blocks = {variables[rank]: block for rank, block in by_rank}
            tiling = self.tried[frozenset(blocks.items()), flipped] = Tiling(self.workloads, blocks, flipped, price)
            best = tiling if is_best else best
        return best

    def _search(self, thorough: bool) -> Tiling | None:
        starts = [
            tiling for blocks, flipped in self._product_seeds() if (tiling := self._shrunk_to_fit(blocks, flipped))
        ]
        if thorough or not any(tiling.pattern.products and min(tiling.blocks.values()) >= 32 for tiling in starts):
            starts += [tiling for blocks in self._plain_seeds() if (tiling := self._shrunk_to_fit(blocks, False))]
            starts += filter(None, [self._shrunk_to_fit(*seed) for seed in self._step_seeds()])
        starts.sort(key=_seconds)
        if not (thorough or self.summary.knows_sizes):
            return starts[0] if starts else None
        wide = thorough and (self.summary.knows_sizes or len(self.summary.variables) < 6)
        return min((self._descend(start, wide) for start in starts[: 3 if wide else 1]), key=_seconds, default=None)

    def ranked(self) -> list[Tiling]:
        return sorted(filter(None, self.tried.values()), key=_seconds)

    def evaluate(self, blocks: Blocks, flipped: bool) -> Tiling | None:
        least = self.least
        if least:
            blocks = {v: max(block, least.get(v, 1)) for v, block in (least | blocks).items()}
        blocks = {variable: block for variable, block in blocks.items() if block > 1}
        workload = self.workloads[frozenset(blocks), flipped, None]
        for variable, shortest in workload.shortest_sides.items():
            if not shortest <= blocks[variable] <= _LONGEST_PRODUCT_SIDE:
                longest = max(_LONGEST_PRODUCT_SIDE, least.get(variable, 1))
                blocks[variable] = min(max(blocks[variable], shortest), longest)
        if self.summary.nest.whole:
            self._match_renamed(blocks)
        if any(not low <= blocks.get(v, 1) <= high for v, (low, high) in self.summary.nest.limits.items()):
            return None  # A matrix instruction needs other sides than the partial sums have.
        key = (frozenset(blocks.items()), flipped)
        if key not in self.tried:
            price = self.summary.setting.target.price(work := workload.work(blocks))
            if price and self.summary.grid_under_lengths:
                price = price._replace(seconds=price.seconds + work.programs * _IDLE_PROGRAM_SECONDS)
            self.tried[key] = price and Tiling(self.workloads, blocks, flipped, price)
        return self.tried[key]

    def _match_renamed(self, blocks: Blocks) -> None:
        """Whole variables of one size may stand for each other, so they get the same padding."""
        whole = [variable for variable in self.summary.nest.whole if variable in blocks]
        for variable in whole:
            blocks[variable] = max(blocks[other] for other in whole if other.size == variable.size)

    def _shrunk_to_fit(self, blocks: Blocks, flipped: bool) -> Tiling | None:
        blocks = {variable: min(block, self.most[variable]) for variable, block in blocks.items()}
        while not (tiling := self.evaluate(blocks, flipped)):
            reducible = [v for v in blocks if blocks[v] > self.least.get(v, 1)]
            if not reducible:
                return None
            blocks[max(reducible, key=blocks.__getitem__)] //= 2
        return tiling

    def _descend(self, tiling: Tiling, thorough: bool) -> Tiling:
        # Nothing is to be gained on a kernel that is mostly its launch.
        while thorough or _seconds(tiling) > 1.5 * self.summary.setting.target.launch_seconds:
            options = (self.evaluate(blocks, flipped) for blocks, flipped in self._moves(tiling, thorough))
            best = min(filter(None, options), key=_seconds, default=tiling)
            if _seconds(best) >= _seconds(tiling) * (0.999 if thorough else 0.97):
                return tiling
            tiling = best
        return tiling

    def _moves(self, tiling: Tiling, thorough: bool) -> Iterator[tuple[Blocks, bool]]:
        blocks, flipped = tiling.blocks, tiling.flipped
        growing = [v for v in blocks if blocks[v] < self.most[v]]
        shrinking = [v for v in blocks if blocks[v] > max(self.least.get(v, 1), 1 if thorough else 2)]
        for variable in growing:
            yield blocks | {variable: blocks[variable] * 2}, flipped
        for variable in shrinking:
            yield blocks | {variable: blocks[variable] // 2}, flipped
        if not thorough:
            return
        for up, down in permutations(blocks, 2):
            if up in growing and down in shrinking:
                yield blocks | {up: blocks[up] * 2, down: blocks[down] // 2}, flipped
        if tiling.pattern.products:
            yield blocks, not flipped
        elif len(blocks) < 4:
            for variable in self.summary.variables:
                if variable not in blocks and self.most[variable] > 1:
                    yield blocks | {variable: min(4, self.most[variable])}, flipped

    # --- Where to start

    def _product_seeds(self) -> Iterator[tuple[Blocks, bool]]:
        summary = self.summary
        shapes = [
            [shape for shape in summary.product_shapes(fold) if all(map(self._suits_product, shape))]
            for fold in sorted(reversed(summary.folds), key=lambda f: -prod(summary.extent[v] for v in f.body.free))
        ]
        shapes = [options for options in shapes if options]
        for first in sorted(shapes[0], key=lambda shape: self._merit(shape, {}), reverse=True)[:2] if shapes else ():
            blocks = dict.fromkeys(first, 64)
            for options in shapes[1:]:
                blocks |= dict.fromkeys(max(options, key=lambda shape: self._merit(shape, blocks)), 64)
            for variable in self._contiguous_variables:
                if variable not in blocks and self._stays_flat(blocks | {variable: 64}):
                    blocks[variable] = 64
            yield blocks, False
            yield blocks, True
            yield from self._resident_seeds(blocks, len(shapes))

    def _resident_seeds(self, blocks: Blocks, products: int) -> Iterator[tuple[Blocks, bool]]:
        """A second product can take each tile of the first at once if their outer widths need no loop.

        A descent gets there from short sides, but every step towards the longest ones costs more than it gains.
        """
        widths = {v: self.most[v] for v in blocks if self.most[v] == _LONGEST_PRODUCT_SIDE}
        if products > 1 and widths and self.summary.knows_sizes and not self.summary.nest.serial:
            rest = {v: 128 if v in self.summary.nest.grid else 32 for v in blocks}
            yield from ((rest | widths, flipped) for flipped in (False, True))

    def _step_seeds(self) -> Iterator[tuple[Blocks, bool]]:
        serial = self.summary.nest.serial
        if serial is not None and serial in self.most:
            leading = list(dict.fromkeys([*self._contiguous_variables, *reversed(self.summary.nest.grid)]))
            others = [variable for variable in leading if variable is not serial and self.most[variable] > 1]
            yield (
                {serial: 1024} if leading[:1] in ([], [serial]) else {serial: 64} | dict.fromkeys(others[:1], 16),
                False,
            )
            if self.summary.folds or len(self.least) > 1:
                free = [variable for variable in others if variable not in self.summary.nest.whole]
                yield from (({serial: 8} | dict.fromkeys(free[:1], 32), flipped) for flipped in (False, True))

    def _plain_seeds(self) -> Iterator[Blocks]:
        grid = [variable for variable in reversed(self.summary.nest.grid) if self.most[variable] > 1]
        leading = list(dict.fromkeys(self._contiguous_variables + grid))
        leading = [variable for variable in leading if variable is not self.summary.nest.serial]
        yield dict(zip(leading, (1024,), strict=False))
        yield dict(zip(leading, (64, 16), strict=False))
        # A row that is reduced and then used again is loaded once if one tile spans it each time.
        alike = [variable for variable in leading if variable.size == leading[0].size]
        sweeps = [loop for loop in self.summary.shares if leading and leading[0] in loop.over]
        if len(sweeps) > 1 or (len(alike) > 1 and self.summary.folds):
            rows = [variable for variable in leading if variable not in alike][:1]
            width = self.most[alike[0]]
            yield dict.fromkeys(alike, width) | dict.fromkeys(rows, max(1024 // width, 1))
        # A sum down long columns.
        down = max((v for v in self.summary.variables if v not in leading), key=self.most.__getitem__, default=None)
        if down and len(leading) == 1 and self.most[down] >= 64 and down not in self.summary.nest.whole:
            yield {leading[0]: 16, down: 128}
        if len(leading) > 2:
            yield dict(zip(leading, (32, 8, 8), strict=False))

    def _suits_product(self, variable: Axis) -> bool:
        return variable is not self.summary.nest.serial and self.summary.extent[variable] >= _SHORTEST_PRODUCT_SIDE

    def _merit(self, shape: tuple[Axis, ...], tiled: Blocks) -> tuple[int, int, int]:
        shared = sum(variable in tiled or variable in self.summary.nest.whole for variable in shape)
        volume = prod(min(self.summary.extent[variable], 64) for variable in shape)
        return shared, volume, sum(self.summary.rank[variable] for variable in shape)

    def _stays_flat(self, blocks: Blocks) -> bool:
        return all(len(fetch.free & blocks.keys()) <= 2 for fetch in self.summary.fetches) and all(
            len(write.value.free & blocks.keys()) <= 2 for write in self.summary.nest.writes
        )

    @cached_property
    def _contiguous_variables(self) -> list[Axis]:
        """Return the variables that run along memory, those of the largest tensors first."""
        summary = self.summary
        accesses = [(f.tensor, f.indices) for f in summary.fetches] + [
            (w.tensor, w.indices) for w in summary.nest.writes
        ]
        found = []
        for tensor, indices in sorted(accesses, key=lambda access: -summary.setting.elements(access[0])):
            strides = summary.setting.buffer(tensor).strides
            for index, stride in zip(reversed(indices), reversed(strides), strict=False):
                if stride == 1:
                    terms = sorted(linear_form(index)[0].items(), key=lambda term: abs(term[1]))
                    found += [v for v, _ in terms if isinstance(v, Axis) and self.most.get(v, 1) > 1]
        return list(dict.fromkeys(found))


def _seconds(tiling: Tiling) -> float:
    return tiling.price.seconds
