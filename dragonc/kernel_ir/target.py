"""What the scheduler asks of a target: its limits, and the price of one way to tile a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Kernel

# The loops around some work, outermost first, each under a number of its own.
Loops = tuple[int, ...]


class Product(NamedTuple):
    """An [m, k] by [k, n] matrix instruction that one program runs so many `times`.

    An operand is `loaded` if it comes straight from memory, and `streams` if it changes inside a loop. `k_major` says
    that every loaded operand lies with k innermost. `from_products` marks operands that another product made.
    """

    m: int
    n: int
    k: int
    dtype: DType
    times: float
    loaded: tuple[bool, bool]
    streams: tuple[bool, bool]
    k_major: bool
    from_products: tuple[bool, bool] = (False, False)
    loops: Loops = ()
    is_rare: bool = False  # Whether it is in a loop that seldom runs.


class Access(NamedTuple):
    """A tile that one program loads or stores so many `times`. `run` of its elements lie side by side in memory,
    `vector` of them along one lane. It is `crosswise` if that lane runs down the kernel's tiles, not along them.
    """

    elements: int
    element_bytes: int
    run: int
    times: float
    is_store: bool
    in_loop: bool
    feeds_product: bool
    vector: int = 1
    is_tma: bool = False
    crosswise: bool = False
    loops: Loops = ()
    step: int = 1  # Elements from one to the next along its densest lane.
    is_aligned: bool = True  # Whether its runs start and end at multiples of 16 bytes.
    is_hoisted: bool = (
        True  # Whether it is outside all loops. A loop that masks trim may count as one iteration, or less.
    )
    is_rare: bool = False
    gathers_in_loop: bool = False  # Whether it is an operand whose rows each iteration looks up in a table.


class StepTile(NamedTuple):
    """The largest tile of a kernel that runs many steps at once. The first of its `sides` counts the steps.

    `along` is the side that runs along memory, if whole tiles of this shape are loaded or stored.
    """

    sides: tuple[int, ...]
    along: int | None
    element_bytes: int
    scans: tuple[int, ...]  # For each, the values that it passes from step to step.
    sums: tuple[tuple[int, ...], ...]  # For each, the sides that it runs along.
    replays: int
    broadcasts: tuple[tuple[int, ...], ...]  # For each load in the loop that lacks some sides, those that it has.


class Work(NamedTuple):
    """One tiling of a kernel. All but `programs` and `memory_bytes` is for one program."""

    programs: int
    memory_bytes: float  # What must cross the memory bus at least once.
    products: list[Product]
    accesses: list[Access]
    operations: float  # Element-wise work, in units of one addition.
    lane_reductions: float  # How often a tile is reduced across lanes.
    iterations: float  # Iterations of all its loops.
    serial_steps: float  # Those iterations that are steps of a scan.
    held: int  # Elements of the accumulators and carried state that are live together.
    largest_tile: int  # Elements of the largest tile that is computed, not just loaded for a matrix instruction.
    temporaries: int  # Elements of the results of matrix instructions that are live together, beside `held`.
    widest_temporary: int = 0
    column_reductions: float = 0  # Those lane reductions that run down the rows of a product's result.
    transposes: bool = False  # Whether some product's result must be transposed to feed another.
    nested_loops: float = 0  # How often a loop starts inside another.
    rank: int = 2  # The most lanes that an element-wise tile has.
    late_operations: float = 0  # Those operations that are outside all loops.
    swapped: int = 0  # Elements of the tiles whose pairs are exchanged.
    # For each reduction across lanes that do not run along memory: the elements that it leaves, and how often it runs.
    crosswise_reductions: tuple[tuple[int, float], ...] = ()
    revisited: float = 0  # Bytes that it goes through more than once,
    reloaded: float = 0  # and those that it loads after the first time.
    longest_over_mean: float = 1  # Where data or a mask gives its programs different lengths.
    step_tile: StepTile | None = None
    buffers: int = 0  # How many the whole kernel reads or writes.
    row_operations: float = 0  # Those operations that are on a vector which all rows of the products share.

    @property
    def matrix_operations(self) -> float:
        """Return the operations of all programs together."""
        return self.programs * sum([2 * p.m * p.n * p.k * p.times for p in self.products])


class Price(NamedTuple):
    seconds: float
    threads: int
    stages: int
    unroll: int = 1  # Steps of a scan in each iteration of its loop, whose loads then go first.
    uses_tma: bool = False
    most_registers: int = 0
    specialises_warps: bool = False
    holds_operands: bool = False
    defers_products: bool = False


class Target(ABC):
    """Targets are hashable values: they are part of a plan's key."""

    name: str
    processors: int
    launch_seconds: float
    # The least size of each side of a matrix instruction, by operand type, as (m or n, k).
    least_product: Mapping[DType, tuple[int, int]]
    # Whether kernels may hold SwapPairs.
    swaps_pairs: bool = False
    # Whether a matrix that repeats its elements along one side loads each only once.
    loads_repeats_once: bool = False
    # Whether scratch may be narrower than 32 bits.
    narrow_scratch: bool = True
    # Long rows of scratch start at multiples of this many bytes.
    row_alignment: int = 1
    # Whether it has `specialised_prices`.
    specialises_warps: bool = False

    @property
    def bulk_rent(self) -> float:
        """Return the seconds that it is worth to spare a byte of scratch that dwarfs the op's arguments and results."""
        return 0.0

    @property
    @abstractmethod
    def scan_rates(self) -> ScanRates:
        """The rates by which the rewrites choose the form of a scan."""

    @abstractmethod
    def price(self, work: Work) -> Price | None:
        """Return the time of the launch, or None if it does not fit. Tiles of one element must always fit."""

    def prices(self, work: Work, every: bool = False) -> list[Price]:
        """Return the ways to run this tiling, cheapest first. `every` adds those that are seldom the cheapest."""
        return [price] if (price := self.price(work)) else []

    def specialised_prices(self, work: Work) -> list[Price]:
        """Return the ways to run it with warps in separate roles, given that all its products have the same rows."""
        return []

    def accepts(self, kernel: Kernel) -> bool:
        """Return whether a kernel with such a price, now that it is lowered, can really run that way."""
        return True


@dataclass(frozen=True)
class ArgumentLayouts:
    """How the arguments of a call lie in memory. Those not named are dense, row-major and on the device.

    `strides` holds, for each axis, 0, 1, or None for a run-time value that is called `stride_symbol(name, axis)`.
    `far` says that some offset into a strided argument may not fit i32.
    """

    numbers: frozenset[str] = frozenset()
    strides: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    far: bool = False


def stride_symbol(name: str, axis: int) -> str:
    return f"{name}.stride{axis}"
