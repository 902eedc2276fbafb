"""A plan: the buffers and launches that compute a program on one target."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TypeAlias

from dragonc.ir.dims import Dim, Shape, extent
from dragonc.kernel_ir.kernel import Buffer, Kernel, Role
from dragonc.kernel_ir.target import Price, Work


@dataclass(frozen=True)
class LaunchReport:
    """What the cost model expects of one launch at the typical sizes. `scans` gives the form of each that it runs."""

    lines: tuple[tuple[str, int], ...]
    bytes: int
    operations: int
    matrix_operations: int
    scans: tuple[str, ...]
    work: Work = field(compare=False)
    price: Price

    @property
    def seconds(self) -> float:
        return self.price.seconds


@dataclass(frozen=True)
class Launch:
    """A grid with no programs launches nothing. `alternatives` compute the same, for tuning to time."""

    kernel: Kernel
    report: LaunchReport
    alternatives: tuple[Launch, ...] = ()
    is_alternative: bool = False


@dataclass(frozen=True)
class Allocate:
    """A scratch buffer comes to life, with any contents."""

    buffer: Buffer


@dataclass(frozen=True)
class Release:
    buffer: Buffer


@dataclass(frozen=True)
class Repeat:
    """The host runs `steps` `count` times, with the size symbol `counter` going up from 0."""

    counter: str
    count: Dim
    steps: tuple[PlanStep, ...]


PlanStep: TypeAlias = Launch | Allocate | Release | Repeat


def all_steps(steps: Sequence[PlanStep]) -> Iterator[PlanStep]:
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from all_steps(step.steps)


def launches_in(steps: Sequence[PlanStep]) -> list[Launch]:
    return [step for step in all_steps(steps) if isinstance(step, Launch)]


def buffers_of(steps: Sequence[PlanStep]) -> tuple[Buffer, ...]:
    kernels = [launch.kernel for launch in launches_in(steps)]
    return tuple(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.reads + kernel.writes))


def allocated_shape(buffer: Buffer) -> Shape:
    """Return the shape with the padding that ends each row of some scratch."""
    is_matrix = buffer.role is Role.SCRATCH and len(buffer.shape) > 1
    return (*buffer.shape[:-1], buffer.strides[-2]) if is_matrix else buffer.shape


def buffer_bytes(buffer: Buffer, sizes: Mapping[str, int]) -> int:
    return prod(extent(dim, sizes) for dim in allocated_shape(buffer)) * buffer.dtype.bits // 8


@dataclass(frozen=True)
class Plan:
    """`arguments` and `results` follow the program's inputs and outputs, under the same names.

    An offset into a buffer in `wide` may not fit i32. The sizes in `varying` change from call to call.
    """

    name: str
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    steps: tuple[PlanStep, ...]
    wide: frozenset[Buffer] = frozenset()
    varying: tuple[str, ...] = ()

    @property
    def written_arguments(self) -> list[Buffer]:
        written = {buffer for launch in self.launches for buffer in launch.kernel.writes}
        return [buffer for buffer in self.arguments if buffer in written]

    @property
    def launches(self) -> list[Launch]:
        return launches_in(self.steps)

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        """Return peak memory beyond the arguments and results."""
        live = peak = 0
        for step in all_steps(self.steps):
            if isinstance(step, Allocate | Release):
                live += buffer_bytes(step.buffer, sizes) * (1 if isinstance(step, Allocate) else -1)
                peak = max(peak, live)
        return peak
