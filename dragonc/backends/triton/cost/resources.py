"""The registers and shared memory that Triton is likely to give one tiling."""

from functools import lru_cache
from math import ceil, sqrt

from dragonc.backends.triton.cost import calibration
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Access, Loops, Product, Work

# Triton changes a tile's layout in pieces of at most this many bytes.
_LAYOUT_BYTES = 32768
# Beyond this many operations on each element, arithmetic needs no more registers.
_DEEPEST = 12
# So many products in a row need only the registers of the widest.
_RESULTS_IN_TURN = 3
_WORDS_IN_A_COLUMN = 128
# ptxas loads no more of the summed axis of an operand ahead of its use.
_FRAGMENT_DEPTH = 64


def uses_warp_groups(product: Product, has_warp_groups: bool) -> bool:
    return has_warp_groups and product.dtype is not DType.F32 and product.m >= 64


def is_thin(product: Product) -> bool:
    """Return whether its rows half fill an instruction. Then reading its right operand is what takes time."""
    return product.m < 16


def registers(work: Work, threads: int, has_warp_groups: bool, by_fragments: bool = False) -> float:
    """Estimate the registers of one thread.

    `has_warp_groups` says that the card has them, and the program enough threads for one. `by_fragments` is for cards
    on which each warp loads its operands piece by piece, for one product at a time.
    """
    if not work.products:
        return 20 + (work.held + 1.7 * work.largest_tile) / threads
    if 0 < sum([p.is_rare for p in work.products]) < len(work.products):  # A rare loop runs while the rest waits.
        sides = [
            work._replace(
                products=[p for p in work.products if p.is_rare == is_rare],
                accesses=[a for a in work.accesses if a.is_rare == is_rare],
            )
            for is_rare in (False, True)
        ]
        return max([registers(side, threads, has_warp_groups, by_fragments) for side in sides])
    pointer_bytes = in_loops = outside_loops = by_pointers = computed = 0
    late_stores = [0]
    for a in work.accesses:
        if a.in_loop and not a.is_tma:
            pointer_bytes += a.elements * a.element_bytes
        if a.is_store:
            if not a.in_loop:
                late_stores.append(a.elements)
        elif not a.feeds_product:
            if a.in_loop:
                in_loops += a.elements
            else:
                outside_loops += a.elements
            if not a.is_tma:
                by_pointers += a.elements
    for p in work.products:
        computed += (0 if p.loaded[0] else p.m * p.k) + (0 if p.loaded[1] else p.k * p.n)
    deepest, each = _DEEPEST * work.largest_tile, calibration.CONSTANTS.registers
    # Outside loops, a long chain of products keeps some of the earlier results for later.
    waiting = each.waiting * max(work.temporaries - _RESULTS_IN_TURN * work.widest_temporary, 0)
    tiles = (
        each.held * work.held
        + each.temporaries * (work.temporaries if work.iterations else work.widest_temporary + waiting)
        + each.widest_temporary * work.widest_temporary
        + each.largest_tile * work.largest_tile
        + each.computed_operands * computed
        + each.pointer_bytes * pointer_bytes
        + each.loaded_in_loops * in_loops
        + each.loaded_outside_loops * outside_loops
        + each.loaded_by_pointers * by_pointers
        + each.stored * (sum(late_stores) - max(late_stores))
        + each.swapped * work.swapped
        + each.operations_outside_loops * min(work.late_operations, deepest)
        + each.operations_in_loops * min((work.operations - work.late_operations) / max(work.iterations, 1), deepest)
    )
    # Other products than those of warp groups hold their operands in registers too.
    fragments = 0.0
    for p in work.products:
        if is_thin(p):
            tiles += p.k * p.n * p.dtype.bits / 32
        elif by_fragments and p.dtype is not DType.F32:
            fragments = max(fragments, min(p.k, _FRAGMENT_DEPTH) * sqrt(p.m * p.n * threads) * 0.15)
        elif not uses_warp_groups(p, has_warp_groups):
            tiles += p.k * sqrt(p.m * p.n * threads) * (1 if p.dtype is DType.F32 else 0.15)
    tiles += fragments
    return (each.base_with_pointers if pointer_bytes else each.base) + tiles / threads


def tensor_columns(work: Work) -> int:
    """Return the most that it needs of Blackwell's tensor memory, whose columns have 128 words."""
    columns = 0
    for p in work.products:
        if uses_warp_groups(p, has_warp_groups=True):
            # A result that each iteration makes anew may get two buffers, and a computed left operand lies there too.
            copies = 1 + (bool(p.loops) and work.temporaries >= p.m * p.n)
            columns += ceil(p.m / _WORDS_IN_A_COLUMN) * (p.n * copies + p.k * p.dtype.bits // 32 * (not p.loaded[0]))
    return columns


class SharedMemory:
    """Loops that run one after another use the same memory, and only an innermost loop has a pipeline."""

    def __init__(self, work: Work, has_warp_groups: bool, is_amd: bool = False, by_fragments: bool = False) -> None:
        # An iteration that has its operands in registers can refill their buffer.
        self._spared_stages = int(by_fragments)
        if not work.products:  # Nothing is pipelined, and tiles only pass through.
            tiles = [(a.elements * a.element_bytes, a.is_tma) for a in work.accesses if a.is_tma or a.in_loop]
            self._needs = [(max([0] + [size if tma else min(size, _LAYOUT_BYTES) for size, tma in tiles]), 0)]
            return
        parts: list[Access | Product] = [*work.accesses, *work.products]
        enclosing, _ = _nesting(frozenset([part.loops for part in parts]))
        # A rare loop stands in a test, where it does not keep the loop around it from having a pipeline.
        _, outer = _nesting(frozenset([part.loops for part in parts if not part.is_rare]))
        # By loops: what lasts throughout them, what each stage adds, and what one use needs for a moment.
        lasting = dict.fromkeys(enclosing, 0)
        staged, passing = lasting.copy(), lasting.copy()
        for a in work.accesses:
            size, loops = a.elements * a.element_bytes, a.loops
            is_piped = loops not in outer and a.in_loop
            if is_piped and not a.is_store:
                staged[loops] += size
                # A tile that goes on to registers by pointers has one stage less, unless it must be turned.
                if not (by_fragments or a.is_tma or a.feeds_product or a.crosswise):
                    lasting[loops] -= size
            elif a.feeds_product or (is_piped and a.is_tma):
                lasting[loops] += size
            elif a.is_tma and a.is_store and a.element_bytes == 4 and not work.late_operations:
                lasting[loops] += size  # An accumulator is staged as it is, before its loop's buffers are freed.
            elif is_amd and not a.is_store:  # A whole f32 result may change to this tile's layout.
                passing[loops] = max(passing[loops], 4 * a.elements)
            elif size > passing[loops]:
                passing[loops] = size if a.is_tma else max(passing[loops], min(size, _LAYOUT_BYTES))
        for p in work.products:
            # Only another product leaves its result in the layout of a left operand.
            stays_in_registers = p.from_products[0] and uses_warp_groups(p, has_warp_groups)
            computed = (0 if p.loaded[0] or stays_in_registers else p.m * p.k) + (0 if p.loaded[1] else p.k * p.n)
            if computed:
                passing[p.loops] = max(passing[p.loops], computed * p.dtype.bits // 8)
        self._needs = [
            (passing[loops] + sum(map(lasting.__getitem__, around)), staged[loops])
            for loops, around in enclosing.items()
        ]

    def bytes_for(self, stages: int) -> int:
        buffers, most = stages - self._spared_stages or 1, 0
        for fixed, per_stage in self._needs:
            if (needed := fixed + per_stage * buffers) > most:
                most = needed
        return most


@lru_cache(maxsize=2**10)
def _nesting(places: frozenset[Loops]) -> tuple[dict[Loops, list[Loops]], set[Loops]]:
    """Return those places that are at or around each one, and all that have a loop inside. The top level is both."""
    places |= {()}
    enclosing = {loops: [other for other in places if loops[: len(other)] == other] for loops in places}
    return enclosing, {loops[:depth] for loops in places for depth in range(len(loops))} | {()}
