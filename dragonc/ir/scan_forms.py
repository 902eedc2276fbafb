"""What a scan in the IR stands for, and the rates by which a target prices the forms that a recurrence can take."""

from dataclasses import dataclass
from enum import Enum, auto


class ScanKind(Enum):
    AS_WRITTEN = auto()  # The rewrites have not yet chosen its form.
    SEQUENTIAL = auto()
    ACROSS_CHUNKS = auto()  # Each step is a chunk of the source's steps.
    ACROSS_PARTS = auto()  # Each step is many such chunks.
    WITHIN_CHUNK = auto()  # A short scan that runs in all chunks side by side.
    CHECKPOINTED = auto()
    ELEMENTWISE = auto()  # A kernel may run a tile of its steps at once.
    PARALLEL = auto()  # A kernel must, if it can.


@dataclass(frozen=True)
class ScanForm:
    """`kind` decides how passes treat a scan. `text` is for `explain`, and says why."""

    kind: ScanKind
    text: str
    is_cut: bool = False  # Whether it is one of the scans that a long one was cut into.
    period: int = 0  # Of a replay, which starts from a checkpoint after every so many steps.
    follows_replay: bool = False  # Whether it is the adjoint of a scan that is replayed.
    keeps_states: bool = False  # Whether its gradient keeps every state, however large, and takes no checkpoints.

    @property
    def is_elementwise(self) -> bool:
        return self.kind in (ScanKind.ELEMENTWISE, ScanKind.PARALLEL)

    def __str__(self) -> str:
        return self.text


AS_WRITTEN = ScanForm(ScanKind.AS_WRITTEN, "sequential")


@dataclass(frozen=True)
class ScanRates:
    """Rates are for the whole device and per second. Products and arithmetic count multiply-adds."""

    narrow_products: float  # With 16-bit operands.
    wide_products: float
    arithmetic: float
    memory_bytes: float
    launch_seconds: float
    step_seconds: float  # The latency of one element-wise step,
    summing_step_seconds: float  # and of one that holds a sum.
    processors: int
    widest_key: int  # The longest summed axis of a state that one program holds in registers.
    sums_groups_cheaply: bool = True  # Whether a loop can sum short runs of lanes without waiting at a barrier.


# These serve where no target is named, as when the IR is printed.
TYPICAL_RATES = ScanRates(
    narrow_products=300e12,
    wide_products=20e12,
    arithmetic=5e12,
    memory_bytes=3e12,
    launch_seconds=3e-6,
    step_seconds=1e-7,
    summing_step_seconds=4e-7,
    processors=132,
    widest_key=256,
)
