"""The GPUs that Triton kernels are planned for, and the ways to run one tiling on them."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import lru_cache
from types import MappingProxyType

from dragonc.backends.triton.cost import calibration
from dragonc.backends.triton.cost.resources import SharedMemory, is_thin, registers, tensor_columns, uses_warp_groups
from dragonc.backends.triton.cost.scans import ScanDemand
from dragonc.backends.triton.cost.specialised import LAUNCHED_WARPS, specialised_prices
from dragonc.backends.triton.cost.timing import UNROLLS, Demand, Hardware, Traffic
from dragonc.backends.triton.gluon.protocol import Protocol
from dragonc.errors import TargetError
from dragonc.ir.scan_forms import TYPICAL_RATES, ScanRates
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Kernel
from dragonc.kernel_ir.plan import Launch
from dragonc.kernel_ir.target import Access, Price, StepTile, Work
from dragonc.kernel_ir.tma import ALIGNMENT_BYTES

LEAST_CAPABILITY = (8, 0)

_REGISTERS_PER_PROCESSOR = 65536
_THREADS_PER_PROCESSOR = 2048
_MOST_REGISTERS = 255
# Wanting more than this many times the registers at hand rules a tiling out.
_WORST_SHORTAGE = 1.25
# ptxas cannot spill the accumulators of a running product, and needs about this many registers beside them.
_BESIDE_ACCUMULATORS = 32
_WIDE_ROW_BYTES = 128
# A step of a scan with more operations on each element would take too long to compile many times over.
_LIGHT_STEP = 64
# What a scan across lanes may need of shared memory, beside its pipeline.
_EXCHANGED_BYTES = 65536
# The host takes about this long to make a descriptor, which only a longer kernel hides.
_DESCRIPTOR_SECONDS = 10e-6
# Bulky scratch must gain as much time as this many more trips over the memory bus would take.
_BULK_CROSSINGS = 8


class Card(Hardware):
    swaps_pairs = True
    loads_repeats_once = True
    row_alignment = ALIGNMENT_BYTES
    least_product = MappingProxyType(
        {**dict.fromkeys((DType.F32, DType.TF32, DType.F16, DType.BF16), (16, 16)), DType.I8: (16, 32)}
    )

    @property
    def bulk_rent(self) -> float:
        """On these cards, storing the result of a product is priced near running it again, so memory decides."""
        return _BULK_CROSSINGS / self.memory_rate if self.loads_fragments or self.tensor_columns else 0.0

    @property
    def scan_rates(self) -> ScanRates:
        """Within a chunk the products are small, and reach these shares of the card's rates."""
        return replace(
            TYPICAL_RATES,
            narrow_products=0.38 * self.matrix_rate * self.processors,
            wide_products=0.69 * self.scalar_rate * self.processors,
            arithmetic=0.17 * self.scalar_rate * self.processors,
            memory_bytes=self.memory_rate,
            processors=self.processors,
        )

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def loads_fragments(self) -> bool:
        """Return whether each warp loads the operands of every product into registers, piece by piece."""
        return not (self.has_warp_groups or self.is_amd)

    def price(self, work: Work) -> Price | None:
        prices = self.prices(work)
        return min(prices) if prices else None

    def prices(self, work: Work, every: bool = False) -> list[Price]:
        if work.transposes:  # Triton before 3.7.1 miscompiles that on Hopper.
            return []
        if work.step_tile:
            return sorted(self._scan_prices(work, work.step_tile))
        copies = self.may_use_tma(work)
        prices = self._prices_for(work, self._warp_counts(work), copies)
        if copies and every:
            prices += self._prices_for(work, self._warp_counts(work), False)
        return sorted(prices)

    def specialised_prices(self, work: Work) -> list[Price]:
        return sorted(specialised_prices(self, work))

    def accepts(self, kernel: Kernel) -> bool:
        protocol = Protocol(kernel)
        return not any(protocol.obstacles()) and protocol.shared_bytes <= self.shared_bytes

    def launched_warps(self, setting: Price | Kernel) -> int:
        return LAUNCHED_WARPS if setting.specialises_warps else setting.threads // self.warp

    def _scan_prices(self, work: Work, tile: StepTile) -> Iterator[Price]:
        """Each stage after the first holds one more iteration's loads in shared memory."""
        loaded = sum([a.elements * a.element_bytes for a in work.accesses if a.in_loop and not a.is_store])
        depths = (1, 3) if loaded and work.iterations == work.serial_steps else (1,)
        for warps in (1, 2, 4, 8, 16):
            demand, threads = ScanDemand(work, tile, warps, self.warp), warps * self.warp
            most = _most_registers(threads)
            wanted = max(demand.registers, work.largest_tile / threads)
            if wanted > most * _WORST_SHORTAGE or (warps > 1 and 2 * threads > work.largest_tile):
                continue
            scale = 1 + demand.costs.spill * max(wanted / most - 1, 0)
            scale *= calibration.CONSTANTS.any_kernel.more_lanes if work.rank > 3 else 1
            for stages in depths:
                shared = min(4 * work.largest_tile, _EXCHANGED_BYTES) + loaded * (stages - 1)
                if shared <= self.shared_bytes:
                    resident = min(most_resident(threads, min(wanted, most)), self.room_for(threads, shared))
                    seconds = demand.seconds(self.processors, self.memory_rate, stages, resident)
                    yield Price(self.launch_seconds + seconds * scale, threads, stages)

    def may_use_tma(self, work: Work) -> bool:
        tma = sum([access.is_tma for access in work.accesses]) if work.products else 0
        if not (tma and any(uses_warp_groups(product, self.has_warp_groups) for product in work.products)):
            return False
        if self.tensor_columns and any(a.is_tma and a.is_store and a.in_loop for a in work.accesses):
            return False  # Triton's pipeliner can crash on that.
        seconds = work.memory_bytes / self.memory_rate + work.matrix_operations / (self.matrix_rate * self.processors)
        return seconds > tma * _DESCRIPTOR_SECONDS

    def _warp_counts(self, work: Work) -> tuple[int, ...]:
        elements = max(work.largest_tile, work.held, work.temporaries)
        if any(map(is_thin, work.products)):
            return (4, 8)
        if work.products:
            return (4, 8) if elements > 4096 else (2, 4) if elements <= 512 or len(work.products) > 1 else (4,)
        if work.serial_steps and work.lane_reductions and 1024 < elements <= 2048:
            return (1, 2, 4)
        return (1,) if elements <= 128 else (1, 2, 4) if elements <= 1024 else (4, 8) if elements <= 8192 else (8, 16)

    def settings_for(self, launch: Launch) -> list[Price]:
        """Return the planned one, and then the other depths and limits on registers that its source is right with."""
        work, planned = launch.report.work, launch.report.price
        if launch.is_alternative or planned.specialises_warps or not work.products:
            return [planned]
        prices = self.prices_with(work, planned.threads // self.warp, planned.uses_tma)
        return [planned, *sorted(price for price in prices if price._replace(seconds=planned.seconds) != planned)]

    def seconds_as_compiled(self, work: Work, price: Price, registers: int, spills: int, shared_bytes: int) -> float:
        if work.step_tile or price.specialises_warps:  # It has one setting.
            return price.seconds
        resident = max(min(self.room_for(price.threads, shared_bytes), most_resident(price.threads, registers)), 1)
        demand = Demand(Traffic(self, work if price.uses_tma else by_pointers(work)), price.threads // self.warp)
        spilling = 1 + calibration.CONSTANTS.any_kernel.spilled_word * spills
        return demand.seconds(max(price.stages, price.unroll), resident) * spilling

    def room_for(self, threads: int, shared_bytes: int) -> int:
        """Return how many such programs fit one processor, registers apart.

        Each takes a kibibyte more than it asks for.
        """
        return min((self.shared_bytes + 1024) // (shared_bytes + 1024), _THREADS_PER_PROCESSOR // threads, 32)

    def prices_with(self, work: Work, warps: int, tma: bool) -> list[Price]:
        """Price each depth of pipeline that fits: as ptxas would have it, and with few enough registers for one more
        program on each processor.
        """
        return self._prices_for(work, (warps,), tma)

    def _prices_for(self, work: Work, warp_counts: Iterable[int], tma: bool) -> list[Price]:
        """What the counts of warps have in common is worked out once, and only if one of them fits."""
        work, by_fragments = work if tma else by_pointers(work), self.loads_fragments
        prices: list[Price] = []
        traffic = None
        pipelines: dict[bool, list[tuple[int, int]]] = {}
        for warps in warp_counts:
            threads, grouped = warps * self.warp, self.has_warp_groups and warps >= 4 and bool(work.products)
            wanted = registers(work, threads, grouped, by_fragments)
            most = _most_registers(threads)
            if wanted > most * _WORST_SHORTAGE:
                continue
            widest = max([product.m * product.n for product in work.products], default=0)
            if grouped and not self.tensor_columns and widest / threads + _BESIDE_ACCUMULATORS > most:
                continue
            if grouped and self.tensor_columns and tensor_columns(work) > self.tensor_columns:
                continue
            if grouped not in pipelines:
                pipelines[grouped] = self._pipelines(work, grouped)
            if pipelines[grouped]:
                traffic = traffic or Traffic(self, work)
                prices += self._staged_prices(Demand(traffic, warps), pipelines[grouped], wanted, most, tma)
        return prices

    def _pipelines(self, work: Work, grouped: bool) -> list[tuple[int, int]]:
        """Return each depth of pipeline that fits, with the shared memory that it takes."""
        streaming = any([access.in_loop and not access.is_store for access in work.accesses])
        if not (counts := _stage_counts(work, grouped, streaming)):
            return []
        memory = SharedMemory(work, grouped, self.is_amd, self.loads_fragments)
        return [(stages, shared) for stages in counts if (shared := memory.bytes_for(stages)) <= self.shared_bytes]

    def _staged_prices(
        self, demand: Demand, pipelines: list[tuple[int, int]], wanted: float, most: int, tma: bool
    ) -> list[Price]:
        """Each thread wants `wanted` registers, and may have `most`."""
        work, threads, loads = demand.work, demand.warps * self.warp, demand.traffic.streamed_elements
        grouped = self.has_warp_groups and demand.warps >= 4
        spilling = 1 + demand.costs.spill * max(wanted / most - demand.costs.spill_onset, 0)
        may_limit = any([uses_warp_groups(product, grouped) for product in work.products])
        least = max(wanted / _WORST_SHORTAGE, (work.held + work.widest_temporary) / threads + _BESIDE_ACCUMULATORS)
        if any([product.is_rare for product in work.products]):  # The estimate leaves out what waits for a rare loop.
            least = max(least, wanted * _WORST_SHORTAGE)
        prices, doubt = [], calibration.CONSTANTS.registers.doubt
        for stages, shared in pipelines:
            # Steps that each wait for a reduction run interleaved, and keep their loads widened meanwhile.
            ahead = 0 if work.products else loads * (stages - 1) * (1 + bool(work.lane_reductions)) / threads
            if ahead and wanted + ahead > most:
                continue
            depth, unroll = (stages, 1) if work.products else (1, stages)
            room = self.room_for(threads, shared)
            resident = min(most_resident(threads, min((wanted + ahead) * doubt, most)), room)
            prices.append(Price(demand.seconds(stages, resident) * spilling, threads, depth, unroll, uses_tma=tma))
            limit = _REGISTERS_PER_PROCESSOR // (threads * (resident + 1)) // 8 * 8
            if may_limit and resident < room and least <= limit:
                squeezing = 1 + demand.matrix.squeeze * max(wanted / limit - demand.matrix.squeeze_onset, 0)
                seconds = demand.seconds(stages, resident + 1) * squeezing
                prices.append(Price(seconds, threads, depth, unroll, uses_tma=tma, most_registers=limit))
        return prices


def by_pointers(work: Work) -> Work:
    if not any([access.is_tma for access in work.accesses]):
        return work
    return work._replace(accesses=[_by_pointers(access) if access.is_tma else access for access in work.accesses])


@lru_cache(maxsize=2**10)
def _by_pointers(access: Access) -> Access:
    return access._replace(is_tma=False)


def most_resident(threads: int, registers_each: float) -> int:
    return _REGISTERS_PER_PROCESSOR // int(registers_each * threads)


def _most_registers(threads: int) -> int:
    return min(_MOST_REGISTERS, _REGISTERS_PER_PROCESSOR // threads)


def _stage_counts(work: Work, has_warp_groups: bool, streaming: bool) -> tuple[int, ...]:
    """A scan without products loads ahead by unrolling, and the count is of steps."""
    if not work.products:
        if not (streaming and work.serial_steps > 8 and work.iterations == work.serial_steps):
            return (1,)
        is_light = not work.lane_reductions and work.operations <= _LIGHT_STEP * work.largest_tile * work.serial_steps
        return tuple([steps for steps in UNROLLS if steps <= 8 or (is_light and 4 * steps <= work.serial_steps)])
    # A stage more than a loop has iterations only takes shared memory.
    is_short = len(work.products) > 1 and max([product.times for product in work.products]) == 2
    counts = (1,) if not streaming else (1, 2) if is_short else (1, 2, 3, 4)
    if sum([uses_warp_groups(product, has_warp_groups) for product in work.products]) < 2:
        return counts
    if not _may_overlay_narrow_operand(work, pipelined=False):
        return counts
    return () if _may_overlay_narrow_operand(work, pipelined=True) else counts[1:]


def _may_overlay_narrow_operand(work: Work, pipelined: bool) -> bool:
    """Where an operand with short rows takes over another's shared memory, ptxas 12.8 can lose its address.

    Only TMA tiles are sure to keep their place, since Triton pipelines pointers only if they turn out to be aligned.
    """
    one_loop = len({product.loops for product in work.products}) == 1 and bool(work.products[0].loops)
    loaded = [access for access in work.accesses if access.feeds_product]
    placed = [one_loop if a.is_hoisted else (pipelined and a.in_loop and a.is_tma) for a in loaded]
    rows = [a.vector * a.element_bytes for a, is_placed in zip(loaded, placed, strict=True) if not is_placed]
    for p in work.products:
        if not (p.loaded[0] or p.from_products[0]):  # Otherwise it is in registers.
            rows.append(p.k * p.dtype.bits // 8)
        if not p.loaded[1]:
            rows.append(min(p.k, p.n) * p.dtype.bits // 8)
    return len(rows) > 1 and min(rows) < _WIDE_ROW_BYTES


class _InterpreterCard(Card):
    """An H100's kernels in few tiles, since each takes Triton's CPU interpreter about a millisecond."""

    def prices(self, work: Work, every: bool = False) -> list[Price]:
        excess = max(work.programs * (1 + work.iterations) - 12, 0)
        return [price._replace(seconds=price.seconds + 1e-5 * excess) for price in super().prices(work, every)]


H100 = Card(
    "sm_90", processors=132, shared_bytes=227 * 1024, has_warp_groups=True,
    memory_rate=3.0e12, cache_rate=80e9, matrix_rate=6.0e12, scalar_rate=220e9,
)  # fmt: skip
INTERPRETER = _InterpreterCard(**asdict(H100))
TARGETS = {
    card.name: card
    for card in (
        H100,
        Card(
            "sm_80", processors=108, shared_bytes=163 * 1024,
            memory_rate=1.7e12, cache_rate=50e9, matrix_rate=2.6e12, scalar_rate=90e9,
        ),
        Card(
            "sm_89", processors=128, shared_bytes=99 * 1024,
            memory_rate=0.9e12, cache_rate=45e9, matrix_rate=1.3e12, scalar_rate=300e9,
        ),
        Card(
            "sm_100", processors=148, shared_bytes=227 * 1024, has_warp_groups=True, tensor_columns=512,
            memory_rate=7.0e12, cache_rate=120e9, matrix_rate=9.0e12, scalar_rate=240e9,
        ),
        Card(
            "sm_120", processors=170, shared_bytes=99 * 1024,
            memory_rate=1.6e12, cache_rate=50e9, matrix_rate=1.3e12, scalar_rate=300e9,
        ),
        Card(
            "gfx942", processors=304, shared_bytes=64 * 1024, warp=64,
            memory_rate=4.0e12, cache_rate=50e9, matrix_rate=2.2e12, scalar_rate=130e9,
        ),
    )
}  # fmt: skip


def with_gluon(card: Card) -> Card:
    """Return the card as a call sees it. Gluon's kernels run on Hopper alone, so a stand-alone module has none."""
    return replace(card, specialises_warps=card.name == H100.name)


def nearest_card(name: str, capability: tuple[int, int]) -> Card:
    """Return the card whose instructions an NVIDIA GPU has. An unknown later one gets the plainest plans."""
    major, minor = capability
    if capability < LEAST_CAPABILITY:
        raise TargetError(
            f"{name} has compute capability {major}.{minor}, but Triton needs {'.'.join(map(str, LEAST_CAPABILITY))} "
            "or more; use the target 'wgsl' or 'interp'"
        )
    by_major = {8: "sm_89" if minor else "sm_80", 9: "sm_90", 10: "sm_100", 11: "sm_100"}
    return TARGETS[by_major.get(major, "sm_120")]
