"""A kernel before tiling: its stores as expressions over the kernel's variables, with reductions still symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dragonc.ir.analysis.zeros import ZeroRule, zero_rule
from dragonc.ir.bounds import Bounds, hull
from dragonc.ir.nodes import Axis, Carry, Expr, Node, Scan, Tensor
from dragonc.ir.scalars import conjuncts
from dragonc.ir.tensors import in_bounds
from dragonc.ir.types import Kind


class DoesNotFuse(Exception):
    """These tensors cannot be computed by one kernel."""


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
    """A reduction. `allows_16bit` allows 16-bit matrix operands.

    With a `running_max`, the body is proportional to exp(-RunningMax), and the total is rescaled as that grows.
    """

    op: str
    over: tuple[Axis, ...]
    body: Expr
    allows_16bit: bool
    running_max: Fold | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.body.kind
        self.free = self.body.free - set(self.over)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Fold(self.op, self.over, children[0], self.allows_16bit, self.running_max)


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


@dataclass(frozen=True)
class TensorWrite:
    """`value` goes to `tensor` at `indices` where `condition` holds. `spans` are the grid variables that it covers."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    value: Expr
    condition: Expr
    spans: tuple[Axis, ...]
    accumulate: bool


@dataclass(frozen=True)
class NestScan:
    state: ScanState
    initial: Expr
    updated: Expr


@dataclass
class Nest:
    """Programs share out `grid`. Each runs through `serial`, if there is a scan. One tile must span each of `whole`."""

    grid: list[Axis] = field(default_factory=list)
    writes: list[TensorWrite] = field(default_factory=list)
    serial: Axis | None = None
    scans: list[Scan] = field(default_factory=list)
    recurrences: list[NestScan] = field(default_factory=list)
    whole: dict[Axis, None] = field(default_factory=dict)
    # Every element that was asked for, stored or inlined, and what it became.
    elements: dict[tuple[Tensor, tuple[Expr, ...]], Expr] = field(default_factory=dict)

    @property
    def goals(self) -> list[Expr]:
        written = [expr for write in self.writes for expr in (write.value, *write.indices)]
        return written + [expr for entry in self.recurrences for expr in (entry.initial, entry.updated)]
