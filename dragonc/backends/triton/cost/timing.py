"""How long one tiling takes on a card, given how many of its programs share a processor."""

from dataclasses import dataclass
from math import ceil, hypot, sqrt

from dragonc.backends.triton.cost import calibration
from dragonc.backends.triton.cost.resources import is_thin, uses_warp_groups
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Access, Product, Target, Work

_SECTOR_BYTES, _VECTOR = 32, 8
# Elements that lie at most this far apart share their sectors.
_SHORT_STEP = 4
# With this long a time of products, a launch was measured to go no faster than the cache's sustained rate.
_LONG_LAUNCH_SECONDS = 1e-3
# The steps in each iteration of a scan without products.
UNROLLS = (1, 4, 8, 16, 32)


@dataclass(frozen=True)
class Hardware(Target):
    """Rates are per second. `memory_rate` is for the card and the others are for one processor."""

    name: str
    processors: int
    shared_bytes: int
    memory_rate: float
    cache_rate: float
    matrix_rate: float
    scalar_rate: float
    # Whether matrix instructions run asynchronously, 64 rows at a time, and a copy engine can feed them.
    has_warp_groups: bool = False
    warp: int = 32
    # Of the tensor memory in which such instructions accumulate, if they do not in registers.
    tensor_columns: int = 0
    specialises_warps: bool = False

    launch_seconds = 3.5e-6


class Traffic:
    """What one program's loads and stores take, however many warps it has. The `late` ones are outside all loops."""

    def __init__(self, card: Hardware, work: Work) -> None:
        self.card, self.work, constants = card, work, calibration.CONSTANTS
        self.costs = constants.for_kernel(bool(work.products))
        self.common, self.matrix = constants.any_kernel, constants.with_products
        self.seconds = self.late_seconds = self.streamed_bytes = self.tma_wait = self.tile_wait = 0.0
        self.late_bytes = self.streamed_elements = 0
        matrix = self.matrix
        for a in work.accesses:
            self.seconds += (seconds := self._access_seconds(a))
            if a.in_loop:
                if not a.is_store:
                    self.streamed_elements += a.elements
                    self.streamed_bytes += a.elements * a.element_bytes * a.times
                if a.is_tma:
                    self.tma_wait += (matrix.tma_operand_wait if a.feeds_product else matrix.tma_wait) * a.times
            elif not a.feeds_product:
                self.late_seconds += seconds
                self.late_bytes += a.elements * a.element_bytes
            if not a.feeds_product and a.elements > 1024 and (a.is_store or not a.in_loop):
                self.tile_wait += (matrix.store_wait if a.is_store else matrix.load_wait) * a.times
        self.longest_streamed_run = max([a.run for a in work.accesses if a.in_loop and not a.is_store], default=0)
        self.sustained_seconds = 0.0
        if work.matrix_operations > _LONG_LAUNCH_SECONDS * card.matrix_rate * card.processors:
            rate = card.cache_rate * card.processors * matrix.sustained_cache
            self.sustained_seconds = self.streamed_bytes * work.programs / rate
        # An inner loop's other iterations take the elements between these, as from a vector beside packed weights.
        sparse = [
            a for a in work.accesses if _SHORT_STEP < a.step <= _SECTOR_BYTES / a.element_bytes and not a.is_store
        ]
        self.interleaved_loads = 0.0 if work.products else sum([a.times for a in sparse if len(a.loops) > 1])

    def _access_seconds(self, access: Access) -> float:
        costs, matrix = self.costs, self.matrix
        # Triton sees that elements are adjacent only along one lane.
        run = access.vector * access.element_bytes
        short_run = matrix.short_run_by_tma if access.is_tma else costs.short_run
        waste = 1 + short_run / run if run >= _SECTOR_BYTES else _SECTOR_BYTES / run * (1 + short_run / _SECTOR_BYTES)
        is_strided = 1 < access.step <= _SHORT_STEP and access.step * access.element_bytes < _SECTOR_BYTES
        if is_strided or (run >= _SECTOR_BYTES and not (access.is_aligned or access.is_tma)):
            unaligned = matrix.unaligned_operand if access.feeds_product else costs.unaligned
            waste = (access.step if is_strided else waste) * unaligned
            waste *= self.common.scattered if is_strided and self.work.rank > 2 else 1
        if not self.work.products:
            cost = costs.store if access.is_store else costs.load
        elif access.feeds_product:
            by_pointers = matrix.operand_in_loop if access.in_loop else matrix.operand
            cost = matrix.operand_by_tma if access.is_tma else by_pointers
        else:
            if access.is_tma:
                cost = matrix.store_by_tma if access.is_store else matrix.load_by_tma
            else:
                cost = matrix.store if access.is_store else matrix.load
            cost += (matrix.crosswise_in_loop if access.in_loop else matrix.crosswise) * access.crosswise
        return access.elements * access.element_bytes * waste * cost * access.times / self.card.cache_rate


class Demand:
    """Seconds for one program: `busy` of a processor that overlaps it with others, `alone` of one that does not."""

    def __init__(self, traffic: Traffic, warps: int) -> None:
        card, work = traffic.card, traffic.work
        self.card, self.work, self.traffic, self.warps = card, work, traffic, warps
        has_products, constants = bool(work.products), calibration.CONSTANTS
        self.costs = costs = constants.for_kernel(has_products)
        self.common, self.plain, self.matrix = constants.any_kernel, constants.without_products, constants.with_products
        common, matrix = self.common, self.matrix
        products = sum(map(self._product_seconds, work.products))
        operations = work.operations + matrix.swap * work.swapped * has_products
        if work.crosswise_reductions:
            # Threads that the other lanes cannot fill with whole vectors must share the reduction through memory.
            filled = _VECTOR * warps * card.warp
            operations += common.exchange * filled * sum([n for kept, n in work.crosswise_reductions if kept < filled])
        arithmetic = operations / card.scalar_rate * costs.arithmetic
        # Where every operand comes from memory, the other work cannot start until the products are done.
        has_epilogue = has_products and all([p.loaded == (True, True) for p in work.products])
        if warps > 4 and card.has_warp_groups and any([any(p.from_products) for p in work.products]):
            # In a chain of products, warp groups only share out rows. Each does all the work on a shorter tile.
            short = sum([p.m * p.n * p.times for p in work.products if p.m < 16 * warps])
            arithmetic *= 1 + matrix.repeated_rows * short / sum([p.m * p.n * p.times for p in work.products])
        arithmetic += self.plain.interleaved_load * warps * traffic.interleaved_loads
        if work.serial_steps and not has_products and traffic.longest_streamed_run > _VECTOR * card.warp:
            arithmetic += self.plain.reduction_by_warp * (warps - 1) * work.lane_reductions
        greatest = max(products, traffic.seconds, arithmetic)
        overlap = matrix.overlap_with_epilogue if has_epilogue else costs.overlap
        busy = greatest + overlap * (products + traffic.seconds + arithmetic - greatest)
        # Loads run ahead, but a warp waits for its products before it does arithmetic on them.
        if has_epilogue:
            serial = matrix.serial_wide_with_epilogue if warps > 4 else matrix.serial_with_epilogue
        else:
            serial = matrix.serial_wide if warps > 4 else matrix.serial
        alone = max(max(products, arithmetic) + serial * min(products, arithmetic), busy)
        alone += matrix.late_traffic * traffic.late_seconds * has_products
        scale = 1.0 if work.rank <= 2 else common.three_lanes if work.rank == 3 else common.more_lanes
        self.busy, self.alone = scale * busy, scale * alone * max(4 / warps, 1) + self._waiting()
        streamed = traffic.streamed_bytes
        missed = min(work.memory_bytes / max(streamed * work.programs, 1), 1)
        # The wait of an iteration for its loads, in units of the wait for the cache.
        self.streams = 1 + costs.miss * sqrt(missed) if streamed else 0
        # For the whole launch, where the work before or after the products cannot overlap them.
        self.in_turn = 0.0
        if has_epilogue or len(work.products) == 1:
            late_bytes = traffic.late_bytes
            computing = matrix.products_in_turn * products + matrix.arithmetic_in_turn * arithmetic
            self.in_turn = matrix.memory_in_turn * min(late_bytes * work.programs, work.memory_bytes) / card.memory_rate
            self.in_turn += computing * work.programs / card.processors

    def seconds(self, stages: int, resident: int) -> float:
        card, work, costs = self.card, self.work, self.costs
        per_processor = ceil(work.programs / card.processors)
        alone = self.alone + work.iterations * costs.unhidden[stages] * self.streams
        together = resident if resident < per_processor else per_processor
        waves = per_processor / resident if resident < per_processor else 1
        # Where data gives programs different lengths, short ones fill the gaps, but none ends before the longest.
        longest = work.longest_over_mean * alone
        waves += costs.last_wave * (ceil(waves) - waves) * (work.longest_over_mean == 1)
        # Programs that share a processor get in each other's way before any unit of it is full.
        alone += costs.crowding * self.busy * (together - 1)
        sharpness, memory = costs.sharpness, work.memory_bytes / card.memory_rate
        if work.reloaded:
            running = min(work.programs, card.processors * resident)
            crowd = (work.revisited * running / self.common.cached_bytes) ** 2
            memory += work.reloaded * work.programs * crowd / (1 + crowd) / card.memory_rate
        if self.streams and stages == 1 and not work.products:
            warps = self.warps * min(work.programs / card.processors, resident)
            memory *= hypot(1, self.plain.saturating_warps / warps)
        overlapped = soft_maximum(per_processor * self.busy, max(waves * alone, longest), sharpness)
        overlapped = max(overlapped, self.traffic.sustained_seconds)
        on_chip = soft_maximum(overlapped, self.in_turn, sharpness) if self.in_turn else overlapped
        return card.launch_seconds + soft_maximum(on_chip, memory, costs.memory_sharpness)

    def _waiting(self) -> float:
        work, costs, matrix = self.work, self.costs, self.matrix
        waiting = costs.start + costs.iteration * work.iterations
        waiting += self.common.column_wait * work.column_reductions
        reduction = costs.reduction if work.products or self.warps > 1 else self.plain.reduction_in_warp
        waiting += reduction * work.lane_reductions
        if work.products:
            waiting += matrix.restart * work.nested_loops
            waiting += sum([matrix.product_wait[p.loaded.count(False)] * p.times for p in work.products])
            waiting += self.traffic.tma_wait
            waiting += self.traffic.tile_wait
            waiting += matrix.gather_wait * max([a.times for a in work.accesses if a.gathers_in_loop], default=0)
        return waiting

    def _product_seconds(self, product: Product) -> float:
        card, warps, matrix, m, n, k = self.card, self.warps, self.matrix, product.m, product.n, product.k
        if product.dtype is DType.F32:
            per_thread = m * n / (warps * card.warp)
            rate = 2 * card.scalar_rate * per_thread / (per_thread + 12)
        elif is_thin(product):
            # Shared memory gives as many bytes in a cycle as there are scalar units.
            rate = 2 * m * card.scalar_rate * 8 / product.dtype.bits
        else:
            rate = card.matrix_rate * 16 / product.dtype.bits
            if uses_warp_groups(product, card.has_warp_groups and warps >= 4):
                # Each warp group reads its 64 rows and all its columns from shared memory.
                columns = n * min(1, m / (16 * warps))
                halving = matrix.columns_loaded if product.loaded[0] else matrix.columns_computed
                rate *= min(matrix.peak_rate * columns / (columns + halving), 1.05)
                rate *= matrix.split_columns if m < 16 * warps else 1
            else:
                rate *= matrix.small_product if card.has_warp_groups else min(1, sqrt(m * n / warps) / 56)
        # A computed right operand goes through shared memory, and a computed left one out of it.
        staging = matrix.staging_of_product if product.from_products[1] else matrix.staging
        staged = k * n * (not product.loaded[1]) * staging
        staged += m * k * (not product.loaded[0] and not product.from_products[0]) * matrix.prologue
        if product.dtype in (DType.I8, DType.TF32) and not product.k_major:  # The instruction cannot transpose these.
            staged += k * n * matrix.byte_transpose
        return (2 * m * n * k / rate + staged / card.scalar_rate) * product.times


def soft_maximum(a: float, b: float, sharpness: float) -> float:
    """The maximum is soft, so that the search still sees the limit that is not the tightest."""
    less, more = (a, b) if a < b else (b, a)
    return float(more * (1 + (less / more) ** sharpness) ** (1 / sharpness))
