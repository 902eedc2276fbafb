"""The GPUs that Triton kernels are planned for, and what a tiling costs on one."""

from dataclasses import dataclass
from math import ceil, sqrt
from types import MappingProxyType

from dragonc.ir.types import DType
from dragonc.schedule.target import Access, Price, Product, Target, Work

_REGISTERS_PER_PROCESSOR = 65536
_MOST_REGISTERS = 255
# Seconds: a load from memory, a round of a loop, a matrix instruction's wait, a reduction across lanes.
_MEMORY_LATENCY, _ROUND_LATENCY, _PRODUCT_LATENCY, _REDUCTION_LATENCY = 700e-9, 30e-9, 70e-9, 70e-9
_SECTOR_BYTES = 32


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

    launch_seconds = 2.5e-6
    swaps_pairs = True
    least_product = MappingProxyType(
        {DType.F32: (16, 16), DType.F16: (16, 16), DType.BF16: (16, 16), DType.I8: (16, 32)}
    )

    def price(self, work: Work) -> Price | None:
        return min(self.prices(work), default=None)

    def prices(self, work: Work) -> list[Price]:
        return sorted(price for warps in self._warp_counts(work) for price in self._prices(work, warps))

    def _warp_counts(self, work: Work) -> tuple[int, ...]:
        elements = max(work.largest_tile, work.held, work.temporaries)
        if work.products:
            return (4, 8) if elements > 2048 else (2, 4) if elements <= 512 else (4,)
        return (1,) if elements <= 128 else (1, 2, 4) if elements <= 1024 else (4, 8) if elements <= 8192 else (8, 16)

    def _prices(self, work: Work, warps: int) -> list[Price]:
        threads = warps * self.warp
        registers = self._registers(work, threads)
        if registers > min(_MOST_REGISTERS, _REGISTERS_PER_PROCESSOR // threads):
            return []
        parts = (
            sum(self._product_seconds(product, warps) for product in work.products),
            sum(self._access_seconds(access) for access in work.accesses),
            work.operations / self.scalar_rate,
        )
        pipelined = bool(work.products) and any(access.in_loop and not access.is_store for access in work.accesses)
        prices = []
        for stages in (1, 2, 3, 4) if pipelined else (1,):
            shared = self._shared_bytes(work, stages)
            if shared <= self.shared_bytes:
                resident = min(_REGISTERS_PER_PROCESSOR // (registers * threads), self.shared_bytes // (shared + 1024))
                seconds = self._seconds(work, parts, warps, stages, max(min(resident, 2048 // threads, 32), 1))
                prices.append(Price(seconds, threads, stages))
        return prices

    def _registers(self, work: Work, threads: int) -> int:
        if not work.products:
            return 20 + (work.held + 2 * work.largest_tile) // threads
        computed = sum(p.m * p.k // 2 for p in work.products if not p.loaded[0])
        # f32 products are multiply-adds on operands in registers.
        plain = max((p.k * sqrt(p.m * p.n / threads) * 2 for p in work.products if p.dtype is DType.F32), default=0)
        tiles = max(work.held + work.temporaries * 3 // 4 + computed, work.largest_tile)
        return 48 + tiles // threads + int(plain) // 2

    def _shared_bytes(self, work: Work, stages: int) -> int:
        if not work.products:
            return 0
        loads = (access for access in work.accesses if not access.is_store)
        total = sum(a.elements * a.element_bytes * (stages if a.in_loop else a.feeds_product) for a in loads)
        for p in work.products:
            in_registers = self.has_warp_groups and p.dtype is not DType.F32 and p.m >= 64
            sizes = (0 if in_registers else p.m * p.k, p.k * p.n)
            total += sum(size for size, loaded in zip(sizes, p.loaded, strict=True) if not loaded) * p.dtype.bits // 8
        # A result changes its layout through shared memory on its way out.
        leaving = [(a.elements * a.element_bytes, a.in_loop) for a in work.accesses if a.is_store]
        return max([total, *(size + total if in_loop else min(size, 32768) for size, in_loop in leaving)])

    def _product_seconds(self, product: Product, warps: int) -> float:
        m, n, k = product.m, product.n, product.k
        if product.dtype is DType.F32:
            per_thread = m * n / (warps * self.warp)
            rate = 2 * self.scalar_rate * per_thread / (per_thread + 12)
        else:
            rate = self.matrix_rate * (2 if product.dtype is DType.I8 else 1)
            if not self.has_warp_groups:
                rate *= min(1, sqrt(m * n / warps) / 56)
            elif m < 64 or warps < 4:
                rate *= 0.35
            else:
                # Each warp group reads its 64 rows and all its columns from shared memory.
                columns = n * min(1, m / (16 * warps))
                rate *= min(1, 1.6 * columns / (columns + 64 * product.loaded[0])) * min(1, columns / 48)
            if product.dtype is DType.I8 and not product.k_major:
                rate *= 0.2
        return 2 * m * n * k * product.count / rate

    def _access_seconds(self, access: Access) -> float:
        run = access.run * access.element_bytes
        # Short runs waste part of a sector and, below 16 bytes, need more instructions too.
        waste = max(_SECTOR_BYTES / run, 1) * (1 + 12 / max(run, _SECTOR_BYTES))
        return access.elements * access.element_bytes * waste * access.count / self.cache_rate

    def _seconds(self, work: Work, parts: tuple[float, ...], warps: int, stages: int, resident: int) -> float:
        rounds = ceil(work.programs / self.processors)
        together = min(resident, rounds)
        overlap = 0.2 if together > 1 else 0.35 if warps > 4 else 0.55
        busy = max(parts) + overlap * (sum(parts) - max(parts))
        waiting = _MEMORY_LATENCY if stages == 1 else max(_MEMORY_LATENCY / (stages - 1) - busy / work.iterations, 0)
        waiting *= any(access.in_loop and not access.is_store for access in work.accesses)
        latency = 2 * _MEMORY_LATENCY + work.iterations * (_ROUND_LATENCY + waiting)
        latency += _PRODUCT_LATENCY * sum(p.count for p in work.products) + _REDUCTION_LATENCY * work.lane_reductions
        alone = latency + busy * max(4 / warps, 1)
        limits = (work.memory_bytes / self.memory_rate, rounds * busy, ceil(rounds / resident) * alone)
        # A soft maximum, so that the search still sees the limits that are not the tightest.
        return self.launch_seconds + sum(limit**4 for limit in limits) ** 0.25 * (1 + 0.002 * stages)


H100 = Card("sm_90", 132, 227 * 1024, 3.0e12, 80e9, 6.0e12, 220e9, has_warp_groups=True)
TARGETS = {
    card.name: card
    for card in (
        H100,
        Card("sm_80", 108, 163 * 1024, 1.7e12, 50e9, 2.6e12, 90e9),
        Card("sm_89", 128, 99 * 1024, 0.9e12, 45e9, 1.3e12, 300e9),
        Card("gfx942", 304, 64 * 1024, 4.0e12, 50e9, 2.2e12, 130e9, warp=64),
    )
}
