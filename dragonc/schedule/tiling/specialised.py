"""Tiles a kernel for a target that can give its warps separate roles.

Its loads then run ahead of the arithmetic, so a program may sweep: it loops over many tiles of its result, and loads
only once the operands that they have in common.

before: y[t, n] = relu(sum[e < 256](x[t, e] * w[e, n])), where each tile of y is a program that loads x and w
after:  a program loads 128 rows of x, and for each tile of n it loads w and stores y
"""

from collections.abc import Iterator
from itertools import product
from math import prod

from dragonc.ir.nodes import Axis
from dragonc.schedule.tiling.pattern import NestSummary
from dragonc.schedule.tiling.search import Blocks, TileSearch, Tiling
from dragonc.schedule.tiling.workload import Sweep, Workload

# The host takes longer than this to describe a kernel's tiles to the copy engine.
_SHORTEST_SECONDS = 60e-6
_ROWS, _SIDES = (128, 256), (16, 32, 64, 128, 256)
_MOST_LANES, _MOST_PATTERNS = 5, 2
# The operands that all running sweeps come back to must stay in the cache.
_CACHED_BYTES = 40e6
_SHORTEST_SWEEP, _SWEEP_LENGTHS = 2, 3


def specialised_tilings(search: TileSearch, thorough: bool = True) -> Iterator[Tiling]:
    """It tiles the same variables as the best tilings that `search` has found."""
    summary, nest, target = search.summary, search.summary.nest, search.summary.setting.target
    if not target.specialises_warps or nest.serial or nest.shared_targets or summary.swapped or summary.lists_tiles:
        return
    if not (plain := search.ranked()) or plain[0].price.seconds <= _SHORTEST_SECONDS:
        return
    # Where a mask trims loops, one wave of programs lasts as long as one that runs every iteration.
    longest = 1 / min([share for chain in summary.shares.values() for _, share in chain if share >= 0.5], default=1)
    patterns = dict.fromkeys(frozenset(tiling.blocks) for tiling in plain if len(tiling.blocks) <= _MOST_LANES)
    for tiled, flipped in product(list(patterns)[: _MOST_PATTERNS if thorough else 1], (False, True)):
        for blocks in _all_blocks(search, search.workloads[tiled, flipped, None], thorough):
            for sweep in (None, *_sweeps(summary, blocks, _SWEEP_LENGTHS if thorough else 1)):
                work = search.workloads[tiled, flipped, sweep and sweep.variable].work(blocks, sweep)
                for price in target.specialised_prices(work._replace(longest_over_mean=longest)):
                    yield Tiling(search.workloads, blocks, flipped, price, sweep)


def _all_blocks(search: TileSearch, workload: Workload, thorough: bool) -> Iterator[Blocks]:
    """The warps share out rows, so every product must have the same ones, and no reduction may run down them."""
    rows, lanes = {each.term.m for each in workload.multiplications}, workload.pattern.lanes
    if len(rows) != 1 or workload.pattern.transposes or any(rows & set(over) for over, _ in workload.lane_reductions):
        return
    if not all(each.loaded[1] for each in workload.multiplications) or any(t.repeats for t in workload.transfers):
        return

    def sides(variable: Axis) -> list[int]:
        least, most = search.least.get(variable, 1), search.most[variable]
        options = _ROWS[: 1 + thorough] if variable in rows else _SIDES
        return [side for side in options if max(least, min(most, 32)) <= side <= most]

    for chosen in product(*map(sides, lanes)):
        yield dict(zip(lanes, chosen, strict=True))


def _sweeps(summary: NestSummary, blocks: Blocks, count: int) -> Iterator[Sweep]:
    """Yield the longest sweeps that leave a program for most processors.

    So few programs cannot even out the different lengths that a mask would give them.
    """
    if summary.masked_grid or any(share < 1 for chain in summary.shares.values() for _, share in chain):
        return
    trips = {variable: -(-summary.extent[variable] // blocks.get(variable, 1)) for variable in summary.nest.grid}
    for variable in trips:
        if variable in blocks and all(variable in fold.free for fold in summary.folds):
            if summary.bytes_shared_along(variable, blocks) * summary.setting.target.processors > _CACHED_BYTES:
                continue
            others = prod(trips.values()) // trips[variable]
            parts = max(summary.setting.target.processors // others, 1)
            lengths = dict.fromkeys(-(-trips[variable] // (parts << more)) for more in range(count))
            yield from (Sweep(variable, length) for length in lengths if length >= _SHORTEST_SWEEP)
