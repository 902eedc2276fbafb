"""A kernel before tiling: its stores as expressions over the kernel's variables, with reductions still symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dragonc.ir.analysis.affine import AffineStep
from dragonc.ir.analysis.zeros import ZeroRule, zero_rule
from dragonc.ir.bounds import Bounds, hull
from dragonc.ir.dims import at_least_one, ceil_div
from dragonc.ir.nodes import Axis, Carry, Expr, Node, Note, Scan, Segments, Tensor
from dragonc.ir.scalars import TRUE, conjuncts
from dragonc.ir.tensors import in_bounds
from dragonc.ir.types import DType, Kind


class DoesNotFuse(Exception):
    """These tensors cannot be computed by one kernel."""


class TileSum(Tensor):
    """The sums of `body` over each tile of `over`, whose sides are `widths`. The tiles' numbers come before `axes`.

    It is always stored, by a kernel in which one program holds each such tile.
    """

    over: tuple[Axis, ...]
    widths: tuple[int, ...]
    axes: tuple[Axis, ...]
    body: Expr
    note: Note

    def __post_init__(self) -> None:
        super().__post_init__()
        tiles = (ceil_div(axis.size, width) for axis, width in zip(self.over, self.widths, strict=True))
        self._describe((*tiles, *(axis.size for axis in self.axes)), self.body.kind, self.note.name)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.over, *self.axes)


class Fetch(Expr):
    """An element of a tensor in memory, 0 outside it. It is also known to be 0 where `support` is false."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    support: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.tensor.kind
        if self.kind is Kind.INT:
            self.bounds = hull(self.tensor.bounds, Bounds(0, 0))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: Sequence[Any]) -> Node:
        return Fetch(self.tensor, tuple(children), self.support)


class Fold(Expr):
    """A reduction. Its matrix operands may be rounded to `rounding`.

    With a `running_max`, the body is proportional to exp(-RunningMax), and the total is rescaled as that grows.
    """

    op: str
    over: tuple[Axis, ...]
    body: Expr
    rounding: DType
    running_max: Fold | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.body.kind
        self.free = self.body.free - set(self.over)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Fold(self.op, self.over, children[0], self.rounding, self.running_max)


@zero_rule.register
def _rule_of_fetch(expr: Fetch) -> ZeroRule:
    return ZeroRule(conditions=conjuncts(expr.support), checks=conjuncts(in_bounds(expr.indices, expr.tensor.shape)))


@zero_rule.register
def _rule_of_fold(expr: Fold) -> ZeroRule:
    return ZeroRule(operands=[expr.body] if expr.op == "sum" else [])


class RunningMax(Expr):
    """The maximum so far, inside the loop of the Fold `running_max`."""

    running_max: Fold

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.running_max.kind
        self.free = self.running_max.free | set(self.running_max.over)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.running_max,)


class ScanState(Expr):
    """Carried state over `variables`, at the start of the step `serial`, or after the last step if that is None."""

    carry: Carry
    variables: tuple[Axis, ...]
    serial: Axis | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.carry.kind
        self.free = frozenset(self.variables if self.serial is None else (*self.variables, self.serial))


class Renamed(Expr):
    """`source` with each of `old` called as in `new`. One tile spans each variable that changes."""

    source: Expr
    old: tuple[Axis, ...]
    new: tuple[Axis, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.source.kind
        self.free = (self.source.free - set(self.old)) | set(self.new)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.source,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Renamed(children[0], self.old, self.new)


class Swapped(Expr):
    """`source` at `variable ^ 1`."""

    source: Expr
    variable: Axis

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.source.kind

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.source,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Swapped(children[0], self.variable)


class Slots(NamedTuple):
    """The two tables of an `InvertibleRead`: the slot of each row, and the row in each slot."""

    of_row: Tensor
    rows: Tensor


class CutAxis(NamedTuple):
    """The variable `whole` is `group * within.size + within`, or with `slots` the row in that slot.

    Other roots may span those two variables.
    """

    whole: Axis
    group: Axis
    within: Axis
    slots: Slots | None = None

    @property
    def pieces(self) -> tuple[Axis, Axis]:
        return self.group, self.within


class SharedTargets(NamedTuple):
    """Those values of `row` at which `keys` are equal read and write the same elements, in the write at `position`."""

    row: Axis
    keys: tuple[Expr, ...]
    position: int


@dataclass(frozen=True)
class TensorWrite:
    """`value` goes to `tensor` at `indices` where `condition` holds. `spans` are the grid variables that it covers."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    value: Expr
    condition: Expr
    spans: tuple[Axis, ...]
    accumulate: bool
    summed: tuple[Axis, ...] = ()  # The value is first summed over the lanes of these.
    period: int = 0  # Of checkpoints, which only the first step of each period writes.
    point: tuple[Expr, ...] | None = None  # The values of the root's variables, where `indices` are computed from them.


@dataclass(frozen=True)
class NestScan:
    """With a `period` it is a replay: it runs against the kernel's direction, from `initial` in each period."""

    state: ScanState
    initial: Expr
    updated: Expr
    period: int = 0
    step: AffineStep | None = None  # Where the kernel may run a tile of steps at once.
    exclusive: bool = False  # Whether that takes the state before each step, which costs more than the one after it.
    copies: tuple[Axis, ...] = ()  # The grid's variables that the state lacks, along which programs repeat it.
    segment_start: Expr | None = None  # What a replay starts from in place of `initial`, where its segment starts.

    @property
    def scratch(self) -> Tensor:
        """Holds the states of one period, where it is replayed a step at a time."""
        carry = self.state.carry
        shape = (self.period, *(at_least_one(variable.size) for variable in self.copies), *carry.shape)
        return Carry(carry.loop, carry.slot, shape, carry.kind, f"{carry.name}_replayed")


@dataclass
class Nest:
    """Programs share out `grid`. Each runs through `serial`, if there is a scan. One tile must span each of `whole`."""

    grid: list[Axis] = field(default_factory=list)
    writes: list[TensorWrite] = field(default_factory=list)
    serial: Axis | None = None
    reverse: bool = False
    scans: list[Scan] = field(default_factory=list)
    recurrences: list[NestScan] = field(default_factory=list)
    whole: dict[Axis, None] = field(default_factory=dict)
    limits: dict[Axis, tuple[int, int]] = field(default_factory=dict)  # The fewest and the most lanes of some.
    # With `segments`, each value of the grid's variable `segment` runs one, after the steps that precede the first.
    segments: Segments | None = None
    segment: Axis | None = None
    slot_cuts: list[CutAxis] = field(default_factory=list)
    has_row: Expr = TRUE  # It is false at empty slots, where nothing is stored.
    shared_targets: SharedTargets | None = None
    # Every element that was asked for, stored or inlined, and what it became.
    elements: dict[tuple[Tensor, tuple[Expr, ...]], Expr] = field(default_factory=dict)

    @property
    def goals(self) -> list[Expr]:
        written = [expr for write in self.writes for expr in (write.value, *write.indices)]
        written += [write.condition for write in self.writes if write.point is not None]
        steps = [expr for entry in self.recurrences for expr in (entry.initial, entry.updated, entry.segment_start)]
        return [*written, *filter(None, steps)]
