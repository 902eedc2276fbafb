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
_SHORTEST_SWEEP, _SWEEP_LENGTHS = 2, 3


def specialised_tilings(search: TileSearch) -> Iterator[Tiling]:
    """It tiles the same variables as the best tilings that `search` has found."""
    summary, plain = search.summary, [tiling for tiling in search.ranked() if tiling.pattern.products]
    target, nest = summary.setting.target, summary.nest
    if not (target.specialises_warps and plain and plain[0].price.seconds > _SHORTEST_SECONDS):
        return
    if nest.serial or nest.shared_targets or summary.swapped:
        return
    for tiled in list(dict.fromkeys(frozenset(tiling.blocks) for tiling in plain))[:_MOST_PATTERNS]:
        for flipped in (False, True) if len(tiled) <= _MOST_LANES else ():
            workload = search.workloads[tiled, flipped, None]
            for blocks in _all_blocks(search, workload):
                for sweep in (None, *_sweeps(summary, blocks)):
                    work = search.workloads[tiled, flipped, sweep and sweep.variable].work(blocks, sweep)
                    for price in target.specialised_prices(work):
                        yield Tiling(search.workloads, blocks, flipped, price, sweep)


def _all_blocks(search: TileSearch, workload: Workload) -> Iterator[Blocks]:
    """The warps share out rows, so every product must have the same ones, and no reduction may run down them."""
    rows, lanes = {each.term.m for each in workload.multiplications}, workload.pattern.lanes
    if len(rows) != 1 or workload.pattern.transposes or any(rows & set(over) for over, _ in workload.lane_reductions):
        return

    def sides(variable: Axis) -> list[int]:
        least, most = search.least.get(variable, 1), search.most[variable]
        return [side for side in (_ROWS if variable in rows else _SIDES) if max(least, min(most, 32)) <= side <= most]

    for chosen in product(*map(sides, lanes)):
        yield dict(zip(lanes, chosen, strict=True))


def _sweeps(summary: NestSummary, blocks: Blocks) -> Iterator[Sweep]:
    """Yield the longest sweeps that leave a program for most processors. Each of their tiles takes the same work."""
    trips = {variable: -(-summary.extent[variable] // blocks.get(variable, 1)) for variable in summary.nest.grid}
    masks = [*summary.shared_masks, *(condition for loop in summary.shares for condition in loop.conditions)]
    for variable in trips:
        if variable not in blocks or any(variable in mask.free for mask in masks):
            continue
        if all(variable in fold.free for fold in summary.folds):
            others = prod(trips.values()) // trips[variable]
            parts = max(summary.setting.target.processors // others, 1)
            lengths = dict.fromkeys(-(-trips[variable] // (parts << more)) for more in range(_SWEEP_LENGTHS))
            yield from (Sweep(variable, length) for length in lengths if length >= _SHORTEST_SWEEP)
