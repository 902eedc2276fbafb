"""The GPUs that Triton kernels are planned for, and what a tiling costs on one."""

from dataclasses import asdict, dataclass
from math import ceil, sqrt
from types import MappingProxyType
from typing import NamedTuple

from dragonc.backends.triton import calibration as fitted
from dragonc.ir.types import DType
from dragonc.schedule.target import Access, Price, Product, Target, Work

_REGISTERS_PER_PROCESSOR = 65536
_THREADS_PER_PROCESSOR = 2048
_MOST_REGISTERS = 255
_SECTOR_BYTES = 32
# Wanting more than this many times the registers at hand rules a tiling out.
_WORST_SHORTAGE = 1.25


class _Demand(NamedTuple):
    """Seconds for one program: of a processor that overlaps it with others, of one that runs it alone, and of waiting.

    `streams` is the wait of a round for its loads, in units of the wait for the cache.
    """

    busy: float
    alone: float
    waiting: float
    streams: float
    in_turn: float  # For the whole launch, where the work before or after the products cannot overlap them.


@dataclass(frozen=True)
class Card(Target):
    """Rates are per second. `memory_rate` is for the card and the others are for one processor."""

    name: str
    processors: int
    shared_bytes: int
    memory_rate: float
    cache_rate: float
    matrix_rate: float
    scalar_rate: float
    # Whether matrix instructions run asynchronously, 64 rows at a time, out of shared memory.
    has_warp_groups: bool = False
    warp: int = 32

    launch_seconds = 3.5e-6
    swaps_pairs = True
    least_product = MappingProxyType(
        {DType.F32: (16, 16), DType.F16: (16, 16), DType.BF16: (16, 16), DType.I8: (16, 32)}
    )

    def price(self, work: Work) -> Price | None:
        return min(self.prices(work), default=None)

    def prices(self, work: Work) -> list[Price]:
        if work.transposes:  # Triton before 3.7.1 miscompiles that on Hopper.
            return []
        return sorted(price for warps in self._warp_counts(work) for price in self._prices_with(work, warps))

    def _warp_counts(self, work: Work) -> tuple[int, ...]:
        elements = max(work.largest_tile, work.held, work.temporaries)
        if work.products:
            return (4, 8) if elements > 4096 else (2, 4) if elements <= 512 or len(work.products) > 1 else (4,)
        return (1,) if elements <= 128 else (1, 2, 4) if elements <= 1024 else (4, 8) if elements <= 8192 else (8, 16)

    def _prices_with(self, work: Work, warps: int) -> list[Price]:
        threads = warps * self.warp
        wanted, most = self._registers(work, threads), min(_MOST_REGISTERS, _REGISTERS_PER_PROCESSOR // threads)
        if wanted > most * _WORST_SHORTAGE:
            return []
        demand = self._demand(work, warps)
        loads = sum([access.elements for access in work.accesses if access.in_loop and not access.is_store])
        fixed, per_stage = self._shared_bytes(work)
        prices = []
        for stages in self._stage_counts(work, warps, streaming=loads > 0):
            shared = fixed + per_stage * stages
            ahead = 0 if work.products else loads * (stages - 1) / threads
            if shared > self.shared_bytes or (ahead and wanted + ahead > most):
                continue
            room = max(min(self.shared_bytes // (shared + 1024), _THREADS_PER_PROCESSOR // threads, 32), 1)
            resident = min(
                _REGISTERS_PER_PROCESSOR // int(min((wanted + ahead) * fitted.REGISTER_DOUBT, most) * threads), room
            )
            seconds = self._seconds(work, demand, warps, stages, resident) * (
                1 + fitted.SPILL * max(wanted / most - 0.95, 0)
            )
            prices.append(Price(seconds, threads, *((stages, 1) if work.products else (1, stages))))
        return prices

    def _stage_counts(self, work: Work, warps: int, streaming: bool) -> tuple[int, ...]:
        """A scan without products loads ahead by unrolling, and the count is of steps."""
        if not work.products:
            return (1, 4, 8) if streaming and work.serial_steps > 8 and work.iterations == work.serial_steps else (1,)
        # ptxas 12.8 can give a wrong address to one of several narrow products that are not pipelined.
        grouped = [product for product in work.products if self._uses_warp_groups(product, warps)]
        unsafe = len(grouped) > 1 and any(min(p.n, p.k) * p.dtype.bits < 1024 for p in grouped)
        return (1, 2, 3, 4)[unsafe : 4 if streaming else 1]

    def _registers(self, work: Work, threads: int) -> float:
        if not work.products:
            return 20 + (work.held + 1.7 * work.largest_tile) / threads
        base, held, temporary, widest, operand, streamed, loaded, tile = fitted.REGISTERS
        computed = sum([p.m * p.k * (not p.loaded[0]) + p.k * p.n * (not p.loaded[1]) for p in work.products])
        moving = sum([a.elements * a.element_bytes for a in work.accesses if a.in_loop])
        tiles = held * work.held + temporary * work.temporaries + operand * computed + streamed * moving
        tiles += widest * work.widest_temporary
        tiles += loaded * sum([a.elements for a in work.accesses if not a.feeds_product and not a.is_store])
        # Other products than those of warp groups hold their operands in registers too.
        for p in work.products:
            if not self._uses_warp_groups(p, threads // self.warp):
                tiles += p.k * sqrt(p.m * p.n * threads) * (1 if p.dtype is DType.F32 else 0.15)
        return base + (tiles + tile * work.largest_tile) / threads

    def _uses_warp_groups(self, product: Product, warps: int) -> bool:
        return self.has_warp_groups and product.dtype is not DType.F32 and product.m >= 64 and warps >= 4

    def _shared_bytes(self, work: Work) -> tuple[int, int]:
        """What a kernel needs in any case, and for each stage of its pipeline."""
        loads = [access for access in work.accesses if not access.is_store]
        per_stage = sum([a.elements * a.element_bytes for a in loads if a.in_loop and work.products])
        fixed = sum([a.elements * a.element_bytes for a in loads if a.feeds_product and not a.in_loop])
        for p in work.products:
            sizes = (0 if self._uses_warp_groups(p, 4) else p.m * p.k, p.k * p.n)
            fixed += sum(size for size, loaded in zip(sizes, p.loaded, strict=True) if not loaded) * p.dtype.bits // 8
        # A result changes its layout through shared memory on its way out.
        leaving = [a.elements * a.element_bytes for a in work.accesses if a.is_store and a.in_loop]
        return fixed + min(max(leaving, default=0), 32768), per_stage

    def _product_seconds(self, product: Product, warps: int) -> float:
        m, n, k = product.m, product.n, product.k
        if product.dtype is DType.F32:
            per_thread = m * n / (warps * self.warp)
            rate = 2 * self.scalar_rate * per_thread / (per_thread + 12)
        else:
            rate = self.matrix_rate * (2 if product.dtype is DType.I8 else 1)
            if self._uses_warp_groups(product, warps):
                # Each warp group reads its 64 rows and all its columns from shared memory.
                columns = n * min(1, m / (16 * warps))
                rate *= min(fitted.PEAK * columns / (columns + fitted.COLUMNS[product.loaded[0]]), 1.05)
                rate *= fitted.SPLIT_COLUMNS if m < 16 * warps else 1
            else:
                rate *= fitted.SMALL_PRODUCT if self.has_warp_groups else min(1, sqrt(m * n / warps) / 56)
        # A computed right operand goes through shared memory, and a computed left one out of it.
        staged = k * n * (not product.loaded[1]) * fitted.STAGING[product.from_products[1]]
        staged += m * k * (not product.loaded[0] and not product.from_products[0]) * fitted.PROLOGUE
        if product.dtype is DType.I8 and not product.k_major:  # The instruction cannot transpose bytes.
            staged += k * n * fitted.BYTE_TRANSPOSE
        return (2 * m * n * k / rate + staged / self.scalar_rate) * product.times

    def _access_seconds(self, access: Access) -> float:
        # Triton sees that elements are adjacent only along one lane.
        run = access.vector * access.element_bytes
        waste = max(_SECTOR_BYTES / run, 1) * (1 + fitted.SHORT_RUN / max(run, _SECTOR_BYTES))
        cost = (
            fitted.STORE
            if access.is_store
            else fitted.OPERAND_LOAD[access.in_loop]
            if access.feeds_product
            else fitted.LOAD
        )
        return access.elements * access.element_bytes * waste * cost * access.times / self.cache_rate

    def _demand(self, work: Work, warps: int) -> _Demand:
        has_products = bool(work.products)
        products = sum([self._product_seconds(product, warps) for product in work.products])
        arithmetic = work.operations / self.scalar_rate * fitted.ARITHMETIC[has_products]
        operands = sum([self._access_seconds(a) for a in work.accesses if a.feeds_product])
        others = sum([self._access_seconds(a) for a in work.accesses if not a.feeds_product])
        # Where every operand comes from memory, the other work cannot start until the products are done.
        has_epilogue = has_products and all(p.loaded[0] and p.loaded[1] for p in work.products)
        parts = (products, operands + others, arithmetic)
        busy = max(parts) + fitted.OVERLAP[has_epilogue] * (sum(parts) - max(parts))
        alone = busy + fitted.SERIAL[has_epilogue] * (sum(parts) - busy)
        scale = fitted.RANK[min(max(work.rank - 2, 0), 2)]
        waiting = fitted.START + fitted.ROUND * work.iterations + fitted.COLUMN_WAIT * work.column_reductions
        waiting += fitted.REDUCTION_WAIT[warps > 1 and not has_products] * work.lane_reductions
        if has_products:
            waiting += fitted.RESTART * work.nested_loops + fitted.PRODUCT_WAIT * sum([p.times for p in work.products])
            tiles = [a for a in work.accesses if not a.feeds_product and a.elements > 1024]
            waiting += sum([fitted.TILE_WAIT[a.is_store] * a.times for a in tiles if a.is_store or not a.in_loop])
        streamed = sum([a.elements * a.element_bytes * a.times for a in work.accesses if a.in_loop and not a.is_store])
        missed = min(work.memory_bytes / max(streamed * work.programs, 1), 1)
        streams = 1 + fitted.MISS * sqrt(missed) if streamed else 0
        late = sum([a.elements * a.element_bytes for a in work.accesses if not (a.in_loop or a.feeds_product)])
        in_turn = min(late * work.programs, work.memory_bytes) / self.memory_rate
        has_prologue = len(work.products) == 1 and not has_epilogue
        in_turn += (products + arithmetic) * work.programs / self.processors
        in_turn *= has_epilogue or has_prologue
        return _Demand(scale * busy, scale * alone * max(4 / warps, 1), waiting, streams, in_turn)

    def _seconds(self, work: Work, demand: _Demand, warps: int, stages: int, resident: int) -> float:
        rounds, busy = ceil(work.programs / self.processors), demand.busy
        unhidden = fitted.UNHIDDEN[stages - 1] if work.products else fitted.UNHIDDEN_ALONE[stages // 4]
        alone = demand.alone + demand.waiting + work.iterations * unhidden * demand.streams
        waves = max(rounds / resident, 1)
        waves += fitted.LAST_WAVE * (ceil(waves) - waves)
        # Programs that share a processor get in each other's way before any unit of it is full.
        alone += fitted.CROWDING * busy * (min(resident, rounds) - 1)
        on_chip = _soft_maximum(rounds * busy, waves * alone, fitted.SHARPNESS[0])
        on_chip = _soft_maximum(on_chip, demand.in_turn, fitted.SHARPNESS[0])
        return self.launch_seconds + _soft_maximum(on_chip, work.memory_bytes / self.memory_rate, fitted.SHARPNESS[1])


def _soft_maximum(a: float, b: float, sharpness: float) -> float:
    """Soft, so that the search still sees the limit that is not the tightest."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))


class _Interpreter(Card):
    """An H100's kernels in few tiles, since each takes Triton's CPU interpreter about a millisecond."""

    def prices(self, work: Work) -> list[Price]:
        excess = max(work.programs * (1 + work.iterations) - 12, 0)
        return [price._replace(seconds=price.seconds + 1e-5 * excess) for price in super().prices(work)]


H100 = Card("sm_90", 132, 227 * 1024, 3.0e12, 80e9, 6.0e12, 220e9, has_warp_groups=True)
INTERPRETER = _Interpreter(**asdict(H100))
TARGETS = {
    card.name: card
    for card in (
        H100,
        Card("sm_80", 108, 163 * 1024, 1.7e12, 50e9, 2.6e12, 90e9),
        Card("sm_89", 128, 99 * 1024, 0.9e12, 45e9, 1.3e12, 300e9),
        Card("gfx942", 304, 64 * 1024, 4.0e12, 50e9, 2.2e12, 130e9, warp=64),
    )
}
