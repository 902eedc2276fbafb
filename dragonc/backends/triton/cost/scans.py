"""What a tile of steps costs, from the layout that Triton is likely to give it.

Triton passes elements between threads one after another, and waits for each. So a scan or a sum costs little along a
lane that lies within each thread, and much along any other.
"""

from math import ceil, log2, prod

from dragonc.backends.triton.cost import calibration
from dragonc.backends.triton.passes.halving import LONGEST_ROW_BESIDE_SCANS
from dragonc.kernel_ir.target import StepTile, Work

_VECTOR_BYTES, _SECTOR_BYTES, _SCHEDULERS = 16, 32, 4


class ScanDemand:
    """Counts for one thread and one tile of steps."""

    def __init__(self, work: Work, tile: StepTile, warps: int, warp: int) -> None:
        self.work, self.tile, self.warps, self.costs = work, tile, warps, calibration.CONSTANTS.scans
        threads, elements = warps * warp, prod(tile.sides)
        self.elements = max(elements / threads, 1)
        self._lay_out(warp, max(elements // threads, 1))
        # Shuffles that wait for each other, and all that goes through shuffles or shared memory.
        self.chain = self.exchanges = self.between_warps = 0.0
        lanes, sharers = self.lanes[0], self.sharers[0]
        runs = self.elements / self.vectors[0]
        for values in tile.scans:
            self.chain += runs * (log2(lanes) + (lanes > 1))
            self.exchanges += runs * values * (log2(lanes) + (lanes > 1) + sharers * (sharers > 1))
            self._count_sum((0,), threads)
        for axes in tile.sums:
            self._count_sum(axes, threads)
        # Each thread gets its own copy of a tile that lacks some sides, through shared memory.
        own = [side // (self.lanes[axis] * self.sharers[axis]) for axis, side in enumerate(tile.sides)]
        copied = sum([prod([own[axis] for axis in axes]) for axes in tile.broadcasts])
        self.operations = work.operations / work.serial_steps / threads + self.costs.broadcast * copied + 1
        crosses = lanes * sharers > 1
        held = sum([values if crosses else 1 for values in tile.scans]) * self.costs.registers_per_value
        held += self.costs.registers_per_replay * tile.replays + self.costs.registers_across_threads * crosses
        self.registers = self.costs.base_registers + self.elements * held

    def _lay_out(self, warp: int, share: int) -> None:
        """Threads, and then warps, go to the lane that runs along memory first, and then to the last lanes."""
        sides, along = self.tile.sides, self.tile.along
        self.vectors, self.lanes, self.sharers = ([1] * len(sides) for _ in range(3))
        if along is not None:
            self.vectors[along] = min(_VECTOR_BYTES // self.tile.element_bytes, sides[along], share)
        warps = self.warps
        for axis in sorted(reversed(range(len(sides))), key=lambda axis: axis != along):
            room = sides[axis] // self.vectors[axis]
            self.lanes[axis] = min(room, warp)
            self.sharers[axis] = min(room // self.lanes[axis], warps)
            warp, warps = warp // self.lanes[axis], warps // self.sharers[axis]

    def _count_sum(self, axes: tuple[int, ...], threads: int) -> None:
        sides = self.tile.sides
        lanes, sharers, length = (prod([each[axis] for axis in axes]) for each in (self.lanes, self.sharers, sides))
        if self.tile.replays and axes == (len(sides) - 1,) and len(sides) > 2 and length <= LONGEST_ROW_BESIDE_SCANS:
            self.exchanges += 2 * self.elements
            return
        partial = self.elements * lanes * sharers / length
        shuffles = partial * log2(lanes) + max(prod(sides) / length * sharers / threads, 1) * log2(sharers)
        self.chain += shuffles
        self.exchanges += shuffles
        self.between_warps += partial * log2(sharers)

    def seconds(self, processors: int, memory_rate: float, stages: int, resident: int) -> float:
        work, costs = self.work, self.costs
        per_processor = ceil(work.programs / processors)
        together = min(resident, per_processor)
        issue = costs.operation * self.operations + costs.exchange * self.exchanges
        issue += costs.partial_sum * self.between_warps
        busy = issue * self.warps / _SCHEDULERS
        waits = costs.shuffle_wait * self.chain + costs.tile_wait * (1 + log2(self.warps))
        alone = (
            max(issue, busy) + waits + costs.load_wait / stages**costs.hiding + costs.crowding * busy * (together - 1)
        )
        inner_loops = (work.iterations - work.serial_steps) * costs.load_wait
        on_chip = ceil(per_processor / together) * (work.serial_steps * alone + inner_loops)
        runs = [(a.elements * a.element_bytes * a.times, a.run * a.element_bytes) for a in work.accesses]
        moved = sum([size * (max(_SECTOR_BYTES / run, 1) + costs.short_run / run) for size, run in runs])
        memory = work.memory_bytes * moved / max(sum([size for size, _ in runs]), 1) / memory_rate
        parts = (on_chip, per_processor * work.serial_steps * busy, memory)
        return float(sum([part**costs.sharpness for part in parts]) ** (1 / costs.sharpness))
