"""The cost model, for a large desktop GPU that is held to WebGPU's default limits."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, log, log1p, prod
from types import MappingProxyType

from dragonc.backends.wgsl.lower.address import WORD_BYTES
from dragonc.backends.wgsl.lower.exchange import SLOTS
from dragonc.backends.wgsl.lower.layout import VECTOR, register_block
from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Access, Price, Product, Target, Work

MOST_THREADS, STORAGE_BUFFERS = 256, 8
_LONGEST_PRODUCT_SIDE = 256
# A thread's share of a tile is written out element by element, so this also bounds the length of a shader.
_MOST_TILE_REGISTERS, _MOST_LIVE_REGISTERS = 64, 160

_CLOCK, _MEMORY_BYTES_PER_SECOND = 1.7e9, 2.8e12
# Of one processor.
_WARP, _SCHEDULERS, _REGISTER_FILE, _RESIDENT_THREADS, _RESIDENT_GROUPS = 32, 4, 65536, 2048, 14
_SECTOR_BYTES = 32  # What the cache delivers in a cycle.
# In cycles.
_LOAD_LATENCY, _EXCHANGE_LATENCY, _GROUP_START = 600, 100, 40
_VECTOR_READ, _STAGED_TERM, _RUN_START = 3, 0.08, 1.5
_LONE_ISSUE = 1.3  # Between two instructions of a warp that has its scheduler to itself.
# What it is worth to do e times less work in all. A large GPU can waste processors on a small problem; a phone cannot.
_THRIFT_SECONDS = 4e-6
# For each access that a shader spells out. Where speed hardly differs, this picks the shader that compiles sooner.
_SECONDS_PER_ACCESS = 5e-8

_register_block = lru_cache(maxsize=2**10)(register_block)


@dataclass
class _Cycles:
    """What one workgroup takes of a processor's arithmetic and of its path to memory, and how long it waits."""

    arithmetic: float = 0
    transfers: float = 0
    waits: float = 0


@dataclass(frozen=True)
class WebGpuTarget(Target):
    """Tiles live in registers and pass through workgroup memory in slices, so only registers limit their size."""

    name: str = "webgpu"
    processors: int = 132
    launch_seconds: float = 8e-6  # The host takes longer to encode a launch than the device to start it.
    least_product = MappingProxyType({**dict.fromkeys((DType.F32, DType.F16, DType.BF16), (4, 4)), DType.I8: (4, 16)})
    swaps_pairs = True
    narrow_scratch = False

    @property
    def scan_rates(self) -> ScanRates:
        """WebGPU has no matrix instructions, so 16-bit products gain nothing, and a sum passes through a barrier."""
        multiply_adds = _CLOCK * _WARP * _SCHEDULERS * self.processors
        return ScanRates(
            narrow_products=multiply_adds / 2,
            wide_products=multiply_adds / 2,
            arithmetic=multiply_adds / 6,
            memory_bytes=_MEMORY_BYTES_PER_SECOND,
            launch_seconds=self.launch_seconds,
            step_seconds=_LOAD_LATENCY / _CLOCK / 3,
            summing_step_seconds=(_LOAD_LATENCY + 2 * _EXCHANGE_LATENCY) / _CLOCK,
            processors=self.processors,
            widest_key=_LONGEST_PRODUCT_SIDE,
            sums_groups_cheaply=False,
        )

    def price(self, work: Work) -> Price | None:
        return next(iter(self.prices(work)), None)

    def prices(self, work: Work, every: bool = False) -> list[Price]:
        if any(max(product.m, product.n) > _LONGEST_PRODUCT_SIDE for product in work.products):
            return []
        largest = max([work.largest_tile, *(product.m * product.n for product in work.products)])
        shares = (VECTOR, 16, 32, 64) if work.products else (VECTOR, 16)
        choices = dict.fromkeys(
            min(max(largest // share, min(largest // VECTOR, _WARP), 1), MOST_THREADS) for share in shares
        )
        transfers = sum(map(_access_cycles, work.accesses))
        return sorted(filter(None, [self._price(work, largest, transfers, threads) for threads in choices]))

    def _price(self, work: Work, largest: int, transfers: float, threads: int) -> Price | None:
        tile = largest // threads
        live = max(tile, (work.held + work.temporaries) // threads)
        if largest > 1 and (tile > _MOST_TILE_REGISTERS or live > _MOST_LIVE_REGISTERS):
            return None
        warps = -(-threads // _WARP)
        instructions = _elementwise_instructions(work) / threads + 8 * work.iterations + _GROUP_START
        cycles = _Cycles(arithmetic=instructions * warps / _SCHEDULERS)
        cycles.transfers = transfers + work.lane_reductions * warps * 12
        cycles.waits = _LOAD_LATENCY * (2 + work.iterations) + 3 * _EXCHANGE_LATENCY * work.lane_reductions
        if steps := work.step_tile:
            # Threads that the other lanes leave over share the steps, and exchange them eight at a time.
            sharers = steps.sides[0] if steps.along == 0 else threads * VECTOR // prod(steps.sides[1:])
            exchanges = ceil(log(max(min(sharers, threads), 1), 8)) * (sum(steps.scans) + 2) * work.serial_steps
            cycles.transfers += exchanges * warps * 12
            cycles.waits += exchanges * _EXCHANGE_LATENCY
        for product in work.products:
            _add_product(cycles, product, threads)
        registers = min(48 + 1.6 * live, 255)
        resident = max(
            min(int(_REGISTER_FILE / registers) // (warps * _WARP), _RESIDENT_THREADS // threads, _RESIDENT_GROUPS), 1
        )
        each = -(-work.programs // self.processors)
        busy = _overlapped(cycles.arithmetic, cycles.transfers)
        alone = cycles.waits + max(busy, cycles.arithmetic * _LONE_ISSUE * _SCHEDULERS / warps)
        seconds = _overlapped(each * busy, -(-each // resident) * alone) / _CLOCK
        seconds = _overlapped(seconds, work.memory_bytes / _MEMORY_BYTES_PER_SECOND)
        seconds += _THRIFT_SECONDS * log1p(work.programs * busy / _CLOCK / _THRIFT_SECONDS)
        seconds += _written_accesses(work, threads) * _SECONDS_PER_ACCESS
        # Buffers that must share a binding are copied into it first, and each copy costs about what a launch does.
        copies = work.buffers - STORAGE_BUFFERS + 1 if work.buffers > STORAGE_BUFFERS else 0
        return Price((1 + copies) * self.launch_seconds + seconds, threads, 1)


def _overlapped(a: float, b: float) -> float:
    return max(a, b) + 0.2 * min(a, b)


def _elementwise_instructions(work: Work) -> float:
    if not work.products:
        # Each operation has its share of masks and addresses, and of loads that several threads repeat.
        return 3 * work.operations
    if all(product.dtype is not DType.I8 for product in work.products):
        return work.operations
    # Most operations unpack bytes, which a packed product skips. Operands that are stored wide must be packed instead.
    wide = (access for access in work.accesses if access.feeds_product and access.element_bytes > 1)
    return work.operations / 4 + sum(2 * access.elements * access.times for access in wide)


def _written_accesses(work: Work, threads: int) -> float:
    moved = sum([a.elements / threads if a.elements > threads else 1 for a in work.accesses if not a.feeds_product])
    staged = multiplied = 0.0
    for p in work.products:
        staged += min((p.m + p.n) * p.k, SLOTS * VECTOR) / threads
        multiplied += VECTOR * sum(_register_block(p.m, p.n, threads))
    # Work does not say how many reductions there are, only how often they run.
    if steps := work.step_tile:
        moved += sum(steps.scans) * (prod(steps.sides) / threads + 12)
    return moved + 2 * staged + multiplied + 12 * min(work.lane_reductions, 4)


def _access_cycles(access: Access) -> float:
    sectors = -(-access.run * access.element_bytes // _SECTOR_BYTES)
    return access.times * access.elements / access.run * (sectors + _RUN_START)


def _add_product(cycles: _Cycles, product: Product, threads: int) -> None:
    tall, wide = _register_block(product.m, product.n, threads)
    in_words = product.dtype is DType.I8
    terms = product.k // WORD_BYTES if in_words else product.k
    warps = -(-threads // _WARP)
    staged = (product.m + product.n) * terms
    slices = -(-staged // (SLOTS * VECTOR))
    reads = (tall + wide) * terms / VECTOR
    # A packed dot product issues at half the rate of a multiplication, and other instructions fill some gaps.
    instructions = tall * wide * terms * (1.6 if in_words else 1) + reads + terms + 30 * slices
    cycles.arithmetic += product.times * (instructions * warps / _SCHEDULERS + staged * _STAGED_TERM)
    cycles.transfers += product.times * (reads * warps * _VECTOR_READ + staged / _WARP)
    cycles.waits += product.times * (slices * _EXCHANGE_LATENCY + (slices - 1) * _LOAD_LATENCY * any(product.loaded))


WEBGPU = WebGpuTarget()
