"""How long one tiling takes on a card, given how many of its programs share a processor."""

from dataclasses import dataclass
from math import ceil, hypot, sqrt

from dragonc.backends.triton.cost import calibration as fitted
from dragonc.backends.triton.cost.resources import uses_warp_groups
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Access, Product, Target, Work

_SECTOR_BYTES, _VECTOR = 32, 8
# Elements that lie at most this far apart share their sectors.
_SHORT_STEP = 4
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

    launch_seconds = 3.5e-6


class Demand:
    """Seconds for one program: `busy` of a processor that overlaps it with others, `alone` of one that does not."""

    def __init__(self, card: Hardware, work: Work, warps: int) -> None:
        self.card, self.work, self.warps = card, work, warps
        self.has_products = has_products = bool(work.products)
        products = sum([self._product_seconds(product) for product in work.products])
        operations = work.operations + fitted.SWAP * work.swapped * has_products
        # Threads that the other lanes cannot fill with whole vectors must share the reduction through memory.
        filled = _VECTOR * warps * card.warp
        operations += fitted.EXCHANGE * filled * sum([n for kept, n in work.crosswise_reductions if kept < filled])
        arithmetic = operations / card.scalar_rate * fitted.ARITHMETIC[has_products]
        timed = [(access, self._access_seconds(access)) for access in work.accesses]
        late = [(a, seconds) for a, seconds in timed if not (a.in_loop or a.feeds_product)]
        # Where every operand comes from memory, the other work cannot start until the products are done.
        has_epilogue = has_products and all(p.loaded[0] and p.loaded[1] for p in work.products)
        parts = (products, sum([seconds for _, seconds in timed]), arithmetic)
        busy = max(parts) + fitted.OVERLAP[has_products + has_epilogue] * (sum(parts) - max(parts))
        # Loads run ahead, but a warp waits for its products before it does arithmetic on them.
        serial = fitted.SERIAL[2 * has_epilogue + (warps > 4)] * min(products, arithmetic)
        alone = max(max(products, arithmetic) + serial, busy)
        alone += fitted.EPILOGUE * sum([seconds for _, seconds in late]) * has_products
        scale = fitted.RANK[min(max(work.rank - 2, 0), 2)]
        self.busy, self.alone = scale * busy, scale * alone * max(4 / warps, 1) + self._waiting()
        streamed = sum([a.elements * a.element_bytes * a.times for a in work.accesses if a.in_loop and not a.is_store])
        missed = min(work.memory_bytes / max(streamed * work.programs, 1), 1)
        # The wait of an iteration for its loads, in units of the wait for the cache.
        self.streams = 1 + fitted.MISS[has_products] * sqrt(missed) if streamed else 0
        # For the whole launch, where the work before or after the products cannot overlap them.
        self.in_turn = 0.0
        if has_epilogue or len(work.products) == 1:
            late_bytes = sum([a.elements * a.element_bytes for a, _ in late])
            memory_share, product_share, arithmetic_share = fitted.IN_TURN
            self.in_turn = memory_share * min(late_bytes * work.programs, work.memory_bytes) / card.memory_rate
            self.in_turn += (product_share * products + arithmetic_share * arithmetic) * work.programs / card.processors

    def seconds(self, stages: int, resident: int) -> float:
        card, work = self.card, self.work
        per_processor = ceil(work.programs / card.processors)
        unhidden = fitted.UNHIDDEN[stages - 1] if work.products else fitted.UNHIDDEN_ALONE[UNROLLS.index(stages)]
        alone = self.alone + work.iterations * unhidden * self.streams
        waves = max(per_processor / resident, 1)
        waves += fitted.LAST_WAVE[self.has_products] * (ceil(waves) - waves)
        # Programs that share a processor get in each other's way before any unit of it is full.
        alone += fitted.CROWDING[self.has_products] * self.busy * (min(resident, per_processor) - 1)
        sharpness, memory = fitted.SHARPNESS[self.has_products], work.memory_bytes / card.memory_rate
        if work.reloaded:
            crowd = (work.revisited * min(work.programs, card.processors * resident) / fitted.CACHED_BYTES) ** 2
            memory += work.reloaded * work.programs * crowd / (1 + crowd) / card.memory_rate
        if self.streams and stages == 1 and not work.products:
            warps = self.warps * min(work.programs / card.processors, resident)
            memory *= hypot(1, fitted.SATURATING_WARPS / warps)
        on_chip = _soft_maximum(
            _soft_maximum(per_processor * self.busy, waves * alone, sharpness), self.in_turn, sharpness
        )
        return card.launch_seconds + _soft_maximum(on_chip, memory, fitted.MEMORY_SHARPNESS[self.has_products])

    def _waiting(self) -> float:
        work = self.work
        waiting = fitted.START[self.has_products] + fitted.ITERATION[self.has_products] * work.iterations
        waiting += fitted.COLUMN_WAIT * work.column_reductions
        waiting += fitted.REDUCTION_WAIT[2 if work.products else self.warps > 1] * work.lane_reductions
        if work.products:
            waiting += fitted.RESTART * work.nested_loops
            waiting += sum([fitted.PRODUCT_WAIT[p.loaded.count(False)] * p.times for p in work.products])
            waiting += sum(
                [fitted.TMA_WAIT[a.feeds_product] * a.times for a in work.accesses if a.is_tma and a.in_loop]
            )
            tiles = [a for a in work.accesses if not a.feeds_product and a.elements > 1024]
            waiting += sum([fitted.TILE_WAIT[a.is_store] * a.times for a in tiles if a.is_store or not a.in_loop])
        return waiting

    def _product_seconds(self, product: Product) -> float:
        card, warps, (m, n, k) = self.card, self.warps, product[:3]
        if product.dtype is DType.F32:
            per_thread = m * n / (warps * card.warp)
            rate = 2 * card.scalar_rate * per_thread / (per_thread + 12)
        else:
            rate = card.matrix_rate * (2 if product.dtype is DType.I8 else 1)
            if uses_warp_groups(product, card.has_warp_groups and warps >= 4):
                # Each warp group reads its 64 rows and all its columns from shared memory.
                columns = n * min(1, m / (16 * warps))
                rate *= min(fitted.PEAK * columns / (columns + fitted.COLUMNS[product.loaded[0]]), 1.05)
                rate *= fitted.SPLIT_COLUMNS if m < 16 * warps else 1
            else:
                rate *= fitted.SMALL_PRODUCT if card.has_warp_groups else min(1, sqrt(m * n / warps) / 56)
        # A computed right operand goes through shared memory, and a computed left one out of it.
        staged = k * n * (not product.loaded[1]) * fitted.STAGING[product.from_products[1]]
        staged += m * k * (not product.loaded[0] and not product.from_products[0]) * fitted.PROLOGUE
        if product.dtype is DType.I8 and not product.k_major:  # The instruction cannot transpose bytes.
            staged += k * n * fitted.BYTE_TRANSPOSE
        return (2 * m * n * k / rate + staged / card.scalar_rate) * product.times

    def _access_seconds(self, access: Access) -> float:
        # Triton sees that elements are adjacent only along one lane.
        run = access.vector * access.element_bytes
        waste = max(_SECTOR_BYTES / run, 1) * (
            1 + fitted.SHORT_RUN[self.has_products + access.is_tma] / max(run, _SECTOR_BYTES)
        )
        is_strided = 1 < access.step <= _SHORT_STEP and access.step * access.element_bytes < _SECTOR_BYTES
        if is_strided or (run >= _SECTOR_BYTES and not (access.is_aligned or access.is_tma)):
            waste = (access.step if is_strided else waste) * fitted.UNALIGNED[self.has_products + access.feeds_product]
            waste *= fitted.SCATTERED if is_strided and self.work.rank > 2 else 1
        if not self.work.products:
            cost = fitted.ACCESS_ALONE[access.is_store]
        elif access.feeds_product:
            cost = fitted.OPERAND_LOAD[2 if access.is_tma else access.in_loop]
        else:
            cost = (fitted.STORE if access.is_store else fitted.LOAD)[access.is_tma]
            cost += fitted.CROSSWISE[access.in_loop] * access.crosswise
        return access.elements * access.element_bytes * waste * cost * access.times / self.card.cache_rate


def _soft_maximum(a: float, b: float, sharpness: float) -> float:
    """Soft, so that the search still sees the limit that is not the tightest."""
    less, more = (a, b) if a < b else (b, a)
    return float(more * (1 + (less / more) ** sharpness) ** (1 / sharpness))
