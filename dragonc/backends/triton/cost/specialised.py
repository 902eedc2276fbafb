"""Prices a kernel with specialised warps: one loads, and two warp groups take turns at products and arithmetic.

Such a program has a processor to itself.
"""

from collections.abc import Iterator
from itertools import product
from math import ceil

from dragonc.backends.triton.cost import calibration
from dragonc.backends.triton.cost.timing import Hardware, soft_maximum
from dragonc.kernel_ir.target import Access, Price, Product, Work

# Those of the launch. Triton adds a second consumer's and the producer's.
LAUNCHED_WARPS = 4
_THREADS, _CONSUMER_THREADS = 384, 256
# Each thread starts with this many, and a consumer's then takes over most of the producer's.
_REGISTERS, _CONSUMER_REGISTERS = 168, 240
# A barrier takes a few bytes, but the buffers after it are aligned.
_BARRIER_BYTES = 1024
_DEPTHS = (2, 3, 4)
# Four threads share a row of a product, so a vector along it is computed so many more times.
_ROW_COPIES = _CONSUMER_THREADS // 4 - 1
# This share of the wait for a tile always shows, since loads take uneven times.
_SHALLOW = 0.03
# Other tiles than those of the copy engine must be vectors.
_LONGEST_VECTOR = 256


def specialised_prices(card: Hardware, work: Work) -> Iterator[Price]:
    if not all(p.loaded[1] and p.dtype.bits == 16 and not p.is_rare for p in work.products):
        return
    if any(access.elements > _LONGEST_VECTOR and not access.is_tma for access in work.accesses):
        return
    costs, is_chain = calibration.CONSTANTS.specialised, any(p.from_products[0] for p in work.products)
    # Between products, more arithmetic than they can hide wants the many warps that several programs bring.
    if is_chain and work.operations / card.scalar_rate > work.matrix_operations / work.programs / card.matrix_rate:
        return
    lasting = [p for p in work.products if p.loaded[0] and p.times > 1 and not p.streams[0]]
    for held, defers in product(([], lasting) if lasting else ([],), {False, _can_defer(work)}):
        excess = _registers(work, held, defers) / _CONSUMER_REGISTERS - 1
        if excess > (0 if defers else costs.worst_excess):
            continue
        for depth in _DEPTHS[defers:]:  # A deferred product keeps its tile for one more iteration.
            if _shared_bytes(work, depth) - sum([2 * p.m * p.k for p in held]) <= card.shared_bytes:
                seconds = _seconds(card, work, held, depth, defers) * (1 + max(excess, 0))
                seconds *= costs.chain if is_chain else 1
                yield Price(seconds, _THREADS, depth, 1, True, _REGISTERS, True, bool(held), defers)


def _can_defer(work: Work) -> bool:
    """Return whether just one product has a computed operand, with its own tile, in an inner loop without stores."""
    computed = [p for p in work.products if not p.loaded[0]]
    operands = [access for access in work.accesses if access.feeds_product]
    if len(computed) != 1 or len(operands) < sum([sum(p.loaded) for p in work.products]):
        return False
    (last,) = computed
    inside = [access for access in work.accesses if access.loops[: len(last.loops)] == last.loops]
    return all(last.streams) and all(access.loops == last.loops and not access.is_store for access in inside)


def _registers(work: Work, held: list[Product], defers: bool) -> float:
    """A loaded tile is soon widened, and tiles that are stored together are all made first."""
    operands = sum([p.m * p.k / 2 for p in work.products if p in held or not p.loaded[0]])
    operands += sum([p.m * p.k / 2 for p in work.products if defers and not p.loaded[0]])
    loads = [access for access in work.accesses if not (access.is_store or access.feeds_product)]
    stored = sorted([a.elements * a.element_bytes / 4 for a in work.accesses if a.is_store and a.is_tma])
    loaded = sum([a.elements * a.element_bytes / 2 for a in loads if a.is_tma])
    tiles = work.held + work.temporaries + operands + loaded + sum(stored[:-1])
    # Each thread has a quarter of a row, for about half of an iteration.
    vectors = sum([a.elements / 8 for a in loads if a.in_loop and not a.is_tma])
    return calibration.CONSTANTS.specialised.base_registers + vectors + tiles / _CONSUMER_THREADS


def _streamed(work: Work) -> list[Access]:
    """Return the tiles that an innermost loop loads."""
    outer = {access.loops[:depth] for access in work.accesses for depth in range(len(access.loops))}
    return [a for a in work.accesses if a.is_tma and a.in_loop and not a.is_store and a.loops not in outer]


def _shared_bytes(work: Work, depth: int) -> int:
    """A store outside all loops goes straight from registers."""
    tiles = [a for a in work.accesses if a.is_tma and (a.in_loop or not a.is_store)] + _streamed(work) * (depth - 1)
    return _BARRIER_BYTES + sum([access.elements * access.element_bytes for access in tiles])


def _seconds(card: Hardware, work: Work, held: list[Product], depth: int, defers: bool) -> float:
    costs = calibration.CONSTANTS.specialised
    arithmetic, products = (work.operations + _ROW_COPIES * work.row_operations) / card.scalar_rate, 0.0
    waiting = costs.store_wait * max([a.times for a in work.accesses if a.is_store and a.in_loop], default=0)
    waiting += costs.load_wait * sum(
        [a.times for a in work.accesses if a.in_loop and not (a.is_store or a.feeds_product)]
    )
    passing = sum([1 + a.crosswise for a in _streamed(work) if not a.feeds_product])
    for p in work.products:
        # A left operand in shared memory competes with the right one for its bandwidth.
        columns = p.n + costs.columns_loaded * (p.loaded[0] and p not in held)
        # So does a tile that passes through registers on its way, and more so if it is turned.
        columns += costs.columns_passing * passing * (not p.loaded[0] and not p.from_products[0])
        products += 2 * p.m * columns * p.k * p.times / (card.matrix_rate * costs.peak_rate)
        waiting += costs.product_wait * p.times
    # The consumers share the matrix unit, and each does one thing at a time.
    in_turn = products * (costs.deferred_in_turn if defers else costs.in_turn)
    busy = soft_maximum(products, in_turn + costs.arithmetic * arithmetic + waiting, costs.sharpness)
    rate = card.cache_rate * calibration.CONSTANTS.with_products.sustained_cache
    moved = sum([a.elements * a.element_bytes * a.times for a in work.accesses])
    refills = [(costs.latency + a.elements * a.element_bytes / rate) * a.times / (depth - 1) for a in _streamed(work)]
    # Nothing overlaps what a program loads before its loops and stores after them.
    late = [a for a in work.accesses if not a.in_loop]
    exposed = sum([a.elements * a.element_bytes * (costs.store if a.is_store else costs.load) for a in late]) / rate
    program = costs.start + exposed + soft_maximum(busy, max([moved / rate, *refills]), costs.sharpness)
    program += _SHALLOW * max(refills, default=0)
    memory = costs.memory * work.memory_bytes / card.memory_rate
    on_chip = max(ceil(work.programs / card.processors), work.longest_over_mean) * program
    return card.launch_seconds + soft_maximum(on_chip, memory, costs.memory_sharpness)
