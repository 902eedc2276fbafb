"""Names the constants of the cost model, and reads their values for an H100 from calibration.json.

That file has two tables. `python -m examples.calibration fit` writes those that are `fitted`, and keeps those that are
`held`, which were set by hand or from other measurements. docs/performance.md gives the method.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class RegisterCosts:
    """The registers of a kernel with products: a base for each thread, and more for each element or operation."""

    base: float
    base_with_pointers: float  # Where a loop has pointers to step.
    held: float
    temporaries: float
    widest_temporary: float
    largest_tile: float
    computed_operands: float
    pointer_bytes: float  # For each byte that a loop moves by pointers.
    # For each element that is loaded for arithmetic.
    loaded_in_loops: float
    loaded_outside_loops: float
    loaded_by_pointers: float
    stored: float  # Beyond one tile.
    swapped: float
    operations_outside_loops: float
    operations_in_loops: float
    waiting: float  # The share of a long chain's earlier products that is still needed later.
    doubt: float  # Left to itself, ptxas takes this many times the registers that it needs.


@dataclass(frozen=True)
class CommonCosts:
    """These are the same with and without matrix products."""

    spilled_word: float  # The slowdown for each word that a compiled kernel spills.
    exchange: float  # In additions, for each element of a reduction that threads must share.
    # The cost of any work on tiles of over two lanes, which Triton lays out less well.
    three_lanes: float
    more_lanes: float
    scattered: float  # How many times as much a byte costs where such a tile's elements lie apart.
    cached_bytes: float  # What stays in the cache until a program loads it again.
    column_wait: float  # Seconds for each reduction down a product's rows.


@dataclass(frozen=True)
class KernelCosts:
    """Each of these has one value for kernels with matrix products, and one for those without."""

    spill: float  # The slowdown for each unit by which the registers wanted exceed a share of those at hand.
    spill_onset: float  # That share.
    arithmetic: float  # The cost of an operation.
    # The cost of a byte that moves by pointers.
    load: float
    store: float
    short_run: float  # The length of run, in bytes, that doubles a byte's cost.
    unaligned: float  # How many times as much a byte costs by pointers that are not aligned.
    # Seconds of waiting: at the start, in each iteration, and at each reduction across lanes.
    start: float
    iteration: float
    reduction: float
    unhidden: Mapping[int, float]  # For each iteration's loads, by stages or, without products, by steps unrolled.
    miss: float  # How much longer the wait is for memory than for the cache.
    overlap: float  # How much of the lesser kinds of work shows beside the greatest on a full processor.
    crowding: float  # The share of each neighbour's work that delays a program.
    last_wave: float  # How much of a last, partial wave of programs counts as a whole one.
    # Of the soft maximum of throughput and latency, and of that and memory traffic.
    sharpness: float
    memory_sharpness: float


@dataclass(frozen=True)
class CostsWithoutProducts(KernelCosts):
    interleaved_load: float  # For each warp, since all of them repeat a sparse load that they broadcast.
    reduction_by_warp: float  # What each further warp adds to a reduction in a step, where warps share a loaded row.
    reduction_in_warp: float  # Takes the place of `reduction` where a program is one warp.
    saturating_warps: float  # The warps on a processor whose loops, not unrolled, keep enough loads under way.


@dataclass(frozen=True)
class CostsWithProducts(KernelCosts):
    # As `spill`, where a limit on registers makes room for one more program.
    squeeze: float
    squeeze_onset: float
    # Matrix instructions: the share of the card's rate, and the width at which it halves for each kind of left operand.
    peak_rate: float
    columns_computed: float
    columns_loaded: float
    repeated_rows: float  # The arithmetic that is added where warp groups hold the same rows of a chain of products.
    split_columns: float  # The share left when warp groups split the columns of one tile.
    small_product: float  # The share left when there are too few rows for a warp group.
    # In additions, for each element.
    staging: float  # Of a computed right operand.
    staging_of_product: float  # Of one that a product made.
    prologue: float  # Of a computed left operand.
    byte_transpose: float
    swap: float
    # The cost of a byte.
    load_by_tma: float
    store_by_tma: float
    operand: float  # Outside a loop, where it passes through registers.
    operand_in_loop: float
    operand_by_tma: float
    # What a crosswise tile adds to it.
    crosswise: float
    crosswise_in_loop: float
    short_run_by_tma: float
    unaligned_operand: float
    sustained_cache: float  # The share of the cache's rate that a long launch gets.
    # Seconds of waiting.
    product_wait: Mapping[int, float]  # At each product, by how many of its operands are computed.
    restart: float  # At each start of an inner loop.
    load_wait: float  # For each tile that is no operand.
    store_wait: float
    tma_wait: float  # For each TMA tile that a loop moves.
    tma_operand_wait: float
    gather_wait: float  # In each iteration that loads which rows an operand has.
    overlap_with_epilogue: float
    # As `overlap`, of products and arithmetic for one program alone. A wide program has over four warps.
    serial: float
    serial_wide: float
    serial_with_epilogue: float
    serial_wide_with_epilogue: float
    late_traffic: float  # How much of the traffic outside all loops adds to the time of one program.
    # The shares of its work that a launch with an epilogue or a prologue takes in turn.
    memory_in_turn: float
    products_in_turn: float
    arithmetic_in_turn: float


@dataclass(frozen=True)
class ScanCosts:
    """Of a kernel that runs a tile of steps at once."""

    # Seconds of a scheduler for one warp: an operation, and a shuffle or an access to shared memory.
    operation: float
    exchange: float
    partial_sum: float  # And a partial sum that it hands to other warps.
    broadcast: float  # In operations, for each element that a thread gets of a tile with fewer sides.
    # Seconds of waiting: for a shuffle, in each tile, and for the loads of a tile.
    shuffle_wait: float
    tile_wait: float
    load_wait: float
    hiding: float  # The wait for loads falls with this power of the number of stages.
    crowding: float
    short_run: float
    sharpness: float
    spill: float
    # The registers of a thread: a base, and more for each of its elements.
    base_registers: float
    registers_per_value: float
    registers_per_replay: float
    registers_across_threads: float


@dataclass(frozen=True)
class SpecialisedCosts:
    """Of a kernel whose warps have separate roles."""

    peak_rate: float  # The share of the card's rate that matrix instructions reach.
    columns_loaded: float  # What a left operand in shared memory adds to the width of a product.
    columns_passing: float  # And what each tile adds that is read from there to compute one.
    # What the products and the arithmetic of a program add to the time of one consumer.
    in_turn: float
    deferred_in_turn: float
    arithmetic: float
    # The cost of a byte that moves outside all loops.
    load: float
    store: float
    memory: float  # The cost of a byte that crosses the memory bus.
    # Seconds of waiting: at the start of a program, at each product, at the stores of an iteration, and for a tile.
    start: float
    product_wait: float
    load_wait: float  # For each tile that is read into registers.
    store_wait: float
    latency: float
    # Of the soft maximum of work and loads, and of that and memory traffic.
    sharpness: float
    memory_sharpness: float
    chain: float  # The other model overrates the time of a chain of products by this factor, so this one must too.
    base_registers: float
    worst_excess: float  # The share by which the registers wanted may exceed those at hand.


@dataclass(frozen=True)
class Calibration:
    registers: RegisterCosts
    any_kernel: CommonCosts
    without_products: CostsWithoutProducts
    with_products: CostsWithProducts
    scans: ScanCosts
    specialised: SpecialisedCosts

    @staticmethod
    def of(values: Mapping[str, float]) -> "Calibration":
        """Each value is named `group.field`, or `group.field.key` within a mapping."""
        groups: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            group, field, *key = name.split(".")
            if key:
                groups.setdefault(group, {}).setdefault(field, {})[int(*key)] = value
            else:
                groups.setdefault(group, {})[field] = value
        types: dict[str, Any] = {field.name: field.type for field in fields(Calibration)}
        return Calibration(**{group: types[group](**members) for group, members in groups.items()})

    def for_kernel(self, has_products: bool) -> KernelCosts:
        return self.with_products if has_products else self.without_products


def read_tables(file: Path = FILE) -> tuple[dict[str, float], dict[str, float]]:
    """Return the fitted constants and the held ones."""
    tables = json.loads(file.read_bytes())
    return tables["fitted"], tables["held"]


CONSTANTS = Calibration.of({name: value for table in read_tables() for name, value in table.items()})
