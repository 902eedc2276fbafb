"""The registers and shared memory that Triton is likely to give one tiling."""

from collections import defaultdict
from math import ceil, sqrt

from dragonc.backends.triton.cost import calibration
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Loops, Product, Work

# Triton changes a tile's layout in pieces of at most this many bytes.
_LAYOUT_BYTES = 32768
# Beyond this many operations on each element, arithmetic needs no more registers.
_DEEPEST = 12
_WORDS_IN_A_COLUMN = 128
# ptxas loads no more of the summed axis of an operand ahead of its use.
_FRAGMENT_DEPTH = 64


def uses_warp_groups(product: Product, has_warp_groups: bool) -> bool:
    return has_warp_groups and product.dtype is not DType.F32 and product.m >= 64


def registers(work: Work, threads: int, has_warp_groups: bool, by_fragments: bool = False) -> float:
    """Estimate the registers of one thread.

    `has_warp_groups` says that the card has them, and the program enough threads for one. `by_fragments` is for cards
    on which each warp loads its operands piece by piece, for one product at a time.
    """
    if not work.products:
        return 20 + (work.held + 1.7 * work.largest_tile) / threads
    plain = [a for a in work.accesses if not a.feeds_product and not a.is_store]
    late_stores = [a.elements for a in work.accesses if a.is_store and not a.in_loop]
    computed = sum([p.m * p.k * (not p.loaded[0]) + p.k * p.n * (not p.loaded[1]) for p in work.products])
    stepped = [a.elements * a.element_bytes for a in work.accesses if a.in_loop and not a.is_tma]
    deepest, each = _DEEPEST * work.largest_tile, calibration.CONSTANTS.registers
    tiles = (
        each.held * work.held
        + each.temporaries * (work.temporaries if work.iterations else work.widest_temporary)
        + each.widest_temporary * work.widest_temporary
        + each.largest_tile * work.largest_tile
        + each.computed_operands * computed
        + each.pointer_bytes * sum(stepped)
        + each.loaded_in_loops * sum([a.elements for a in plain if a.in_loop])
        + each.loaded_outside_loops * sum([a.elements for a in plain if not a.in_loop])
        + each.loaded_by_pointers * sum([a.elements for a in plain if not a.is_tma])
        + each.stored * (sum(late_stores) - max(late_stores, default=0))
        + each.swapped * work.swapped
        + each.operations_outside_loops * min(work.late_operations, deepest)
        + each.operations_in_loops * min((work.operations - work.late_operations) / max(work.iterations, 1), deepest)
    )
    # Other products than those of warp groups hold their operands in registers too.
    fragments = 0.0
    for p in work.products:
        if by_fragments and p.dtype is not DType.F32:
            fragments = max(fragments, min(p.k, _FRAGMENT_DEPTH) * sqrt(p.m * p.n * threads) * 0.15)
        elif not uses_warp_groups(p, has_warp_groups):
            tiles += p.k * sqrt(p.m * p.n * threads) * (1 if p.dtype is DType.F32 else 0.15)
    tiles += fragments
    return (each.base_with_pointers if stepped else each.base) + tiles / threads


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
        # By loops: what lasts throughout them, what each stage adds, and what one use needs for a moment.
        lasting, staged, passing = (defaultdict[Loops, int](int) for _ in range(3))
        places = {(), *(a.loops for a in work.accesses), *(p.loops for p in work.products)}
        outer = {loops[:depth] for loops in places for depth in range(len(loops))} | {()}
        for a in work.accesses:
            size, is_piped = a.elements * a.element_bytes, bool(work.products) and a.loops not in outer
            if is_piped and not a.is_store:
                staged[a.loops] += size
                # A tile that goes on to registers by pointers has one stage less, unless it must be turned.
                lasting[a.loops] -= size * (not (by_fragments or a.is_tma or a.feeds_product or a.crosswise))
            elif a.feeds_product or (is_piped and a.is_tma):
                lasting[a.loops] += size
            elif is_amd and work.products and not a.is_store:  # A whole f32 result may change to this tile's layout.
                passing[a.loops] = max(passing[a.loops], 4 * a.elements)
            elif a.is_tma or work.products or a.in_loop:
                passing[a.loops] = max(passing[a.loops], size if a.is_tma else min(size, _LAYOUT_BYTES))
        for p in work.products:
            # Only another product leaves its result in the layout of a left operand.
            stays_in_registers = uses_warp_groups(p, has_warp_groups) and p.from_products[0]
            sizes = (0 if stays_in_registers else p.m * p.k, p.k * p.n)
            computed = sum([size for size, loaded in zip(sizes, p.loaded, strict=True) if not loaded])
            passing[p.loops] = max(passing[p.loops], computed * p.dtype.bits // 8)
        self._needs = [
            (passing[loops] + sum([lasting[loops[:depth]] for depth in range(len(loops) + 1)]), staged[loops])
            for loops in places
        ]

    def bytes_for(self, stages: int) -> int:
        buffers = max(stages - self._spared_stages, 1)
        return max([fixed + per_stage * buffers for fixed, per_stage in self._needs])
