"""The tile program says what one program of a kernel does.

A tile is an expression whose free axes are *lanes*: `Axis` nodes with a constant power-of-two size of at least 2.
One without free axes is a scalar, the same for the whole program. Expressions are pure DAGs of `Const`, `Size`,
`Apply`, lanes, `Load` and `TileValue`, so a back end may compute them wherever and as often as it likes. Statements
define each `TileValue` once. The scheduler has already masked padding: a back end adds no mask and no mathematics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, TypeAlias

from dragonc.ir.analysis.affine import AffineStep
from dragonc.ir.analysis.zeros import ZeroRule, zero_rule
from dragonc.ir.bounds import Bounds, hull
from dragonc.ir.dims import Dim, Shape
from dragonc.ir.nodes import Axis, Expr, Node
from dragonc.ir.scalars import all_of, conjuncts
from dragonc.ir.types import DType, Kind


class Role(Enum):
    ARGUMENT = "argument"
    NUMBER = "number"  # A scalar argument that is passed by value.
    RESULT = "result"
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Buffer:
    """Memory, with strides in elements. Results and scratch are row-major, and only rows of scratch may be padded.

    A packed tensor is a buffer of i32 words or, with `in_words`, a view of those words as bytes.
    """

    name: str
    role: Role
    dtype: DType
    shape: Shape
    strides: Shape
    in_words: bool = False


class Load(Expr):
    """An element, widened to its kind. Where `mask` is false it is 0 and the indices may be anything."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype = self.buffer.dtype
        self.kind = dtype.kind
        if dtype.kind is Kind.INT and dtype is not DType.I32:
            self.bounds = hull(Bounds(*dtype.limits), Bounds(0, 0))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.indices, self.mask)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Load(self.buffer, tuple(children[:-1]), children[-1])

    def with_mask(self, condition: Expr) -> Expr:
        return Load(self.buffer, self.indices, all_of([self.mask, condition]))


@zero_rule.register
def _rule_of_load(expr: Load) -> ZeroRule:
    return ZeroRule(checks=conjuncts(expr.mask))


class TileValue(Expr):
    """A tile that a statement defines. `lanes` follow the order of `Kernel.lanes`; `name` is only a hint."""

    name: str
    serial: int
    element: Kind
    lanes: tuple[Axis, ...]
    limits: Bounds

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.element
        self.bounds = self.limits
        self.free = frozenset(self.lanes)


@dataclass(frozen=True)
class MatMul:
    """result[m, n] = addend[m, n] + the sum over the lane `over` of left[m, over] * right[over, n].

    Each operand has exactly its two lanes, and is first rounded to `operand_type`: f32, tf32, f16, bf16 or i8.
    `addend` may lack lanes.
    """

    result: TileValue
    left: Expr
    right: Expr
    over: Axis
    addend: Expr
    operand_type: DType


@dataclass(frozen=True)
class LaneReduce:
    """The sum, max or min of `operand` over the lanes that `result` lacks. Max and min pass NaN on."""

    result: TileValue
    op: str
    operand: Expr


@dataclass(frozen=True)
class LaneScan:
    """The states that `step` makes from `initial` along `lane`: after each position, or before it if `exclusive`.

    With `reverse` the last position comes first. The operands may lack lanes of `result`, and `initial` lacks `lane`.
    """

    result: TileValue
    step: AffineStep
    initial: Expr
    lane: Axis
    exclusive: bool
    reverse: bool = False


@dataclass(frozen=True)
class Barrier:
    """The program's stores before it are complete, and its loads done, before any load or store after it."""


@dataclass(frozen=True)
class Relabel:
    """`source` under other lanes of the same sizes: `result.lanes[k]` stands for `lanes[k]`."""

    result: TileValue
    source: Expr
    lanes: tuple[Axis, ...]


@dataclass(frozen=True)
class SwapPairs:
    """`source` with positions 2j and 2j + 1 of `lane` exchanged. Only for targets with `swaps_pairs`."""

    result: TileValue
    source: Expr
    lane: Axis


@dataclass(frozen=True)
class Store:
    """Writes `value` where `mask` holds, rounding a float to the buffer's type; an integer is known to fit.

    Every lane of `value` and `mask` appears in `indices`, unless `accumulate` asks for an atomic add.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    mask: Expr
    accumulate: bool = False


@dataclass(frozen=True)
class Carried:
    """`inside` is `initial` in the first iteration, and then the previous `updated`; `final` is it after the loop.

    All of a loop's carried values change at once. `initial` and `updated` may lack lanes of `inside`.
    """

    inside: TileValue
    initial: Expr
    updated: Expr
    final: TileValue


@dataclass(frozen=True)
class For:
    """Runs `body` for `counter` from `start` up to, not including, `stop`. Both are scalars."""

    counter: TileValue
    start: Expr
    stop: Expr
    carried: tuple[Carried, ...]
    body: tuple[Statement, ...]
    is_rare: bool = field(default=False, kw_only=True)  # It seldom runs, so it is not worth a pipeline's memory.
    is_edge: bool = field(default=False, kw_only=True)  # It covers only the few tiles that a mask cuts through.
    loads_first: bool = False  # Asks that an iteration start all the loads that it can before anything else.


Statement: TypeAlias = MatMul | LaneReduce | LaneScan | Relabel | SwapPairs | Store | Barrier | For


@dataclass(frozen=True)
class Kernel:
    """One program runs `body` for each point of `grid`: (coordinate, count) pairs, of which the last varies fastest.

    `sizes` are the run-time integers that it needs. A buffer may be in both `reads` and `writes`, at different places.
    """

    name: str
    grid: tuple[tuple[TileValue, Dim], ...]
    lanes: tuple[Axis, ...]
    body: tuple[Statement, ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    sizes: tuple[str, ...]
    threads: int
    stages: int
    uses_tma: bool = False  # Asks that a copy engine move the tiles that it can.
    most_registers: int = 0  # For each thread, if there is a limit.
    specialises_warps: bool = False  # Asks that one warp load for the others, which share out the rows.
    holds_operands: bool = False  # Asks that those keep in registers the left operands that no loop changes.
    defers_products: bool = False  # Asks that those start a loop's last product in the next iteration.
    labels: Mapping[Expr, str] = field(default_factory=dict, compare=False)  # The user's names for some tiles.


def all_statements(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from all_statements(statement.body)


def expressions_of(statement: Statement) -> tuple[Expr, ...]:
    """Return the expressions that a statement uses, without those in a loop's body."""
    match statement:
        case MatMul(left=left, right=right, addend=addend):
            return left, right, addend
        case LaneReduce(operand=source) | Relabel(source=source) | SwapPairs(source=source):
            return (source,)
        case LaneScan(step=step, initial=initial):
            return (*step.parts, initial)
        case Barrier():
            return ()
        case Store(indices=indices, value=value, mask=mask):
            return (*indices, value, mask)
        case For(start=start, stop=stop, carried=carried):
            return (start, stop, *(expr for entry in carried for expr in (entry.initial, entry.updated)))


def with_tiles(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    """Return the statement with `change` applied to each of `expressions_of` it."""
    match statement:
        case MatMul(left=left, right=right, addend=addend):
            return replace(statement, left=change(left), right=change(right), addend=change(addend))
        case LaneReduce(operand=operand):
            return replace(statement, operand=change(operand))
        case LaneScan(step=step, initial=initial):
            return replace(statement, step=step.map(change), initial=change(initial))
        case Barrier():
            return statement
        case Relabel(source=source) | SwapPairs(source=source):
            return replace(statement, source=change(source))
        case Store(indices=indices, value=value, mask=mask):
            return replace(statement, indices=tuple(map(change, indices)), value=change(value), mask=change(mask))
        case For(start=start, stop=stop):
            carried = (replace(e, initial=change(e.initial), updated=change(e.updated)) for e in statement.carried)
            return replace(statement, carried=tuple(carried), start=change(start), stop=change(stop))
