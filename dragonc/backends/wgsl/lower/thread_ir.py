"""The level below tiles: what one thread does.

Expressions are scalar, and have no lanes. A *pack* of up to four of them is printed as one vector. Barriers stand only
in statements that all threads of a workgroup reach.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dragonc.backends.wgsl.lower.address import Address
from dragonc.ir.nodes import Expr, Node
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Buffer

Pack: TypeAlias = tuple[Expr, ...]


class _Location(Expr):
    element: Kind

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.element


class Variable(_Location):
    """A scalar or a vector in registers. `name` is only a hint."""

    name: str
    serial: int
    width: int
    mutable: bool


class _ArrayEntry(_Location):
    index: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.index,)


class Slot(_ArrayEntry):
    """A vector of workgroup memory. `epoch` tells apart the tiles that lie there at different times."""

    epoch: tuple[int, int]


class Words(_ArrayEntry):
    """An entry of the storage array with this number: one word, or a vector of them."""

    array: int
    width: int


class Component(Expr):
    vector: Expr
    index: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.vector.kind

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.vector, self.index


class BufferRead(Expr):
    """An element of a buffer, or with `whole_word` the word that starts there. Outside the buffer it is any value."""

    buffer: Buffer
    address: Address
    whole_word: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.buffer.dtype.kind


class LibraryCall(Expr):
    """A function of the shader library or of WGSL that the tensor IR has no primitive for."""

    op: str
    args: tuple[Expr, ...]
    result: Kind

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.result

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: Sequence[Any]) -> Node:
        return LibraryCall(self.op, tuple(children), self.result)


@dataclass(frozen=True)
class Declare:
    """Evaluates `values` here and now. A scalar Value of the tile IR can stand for the variable."""

    variable: Expr
    values: Pack


@dataclass(frozen=True)
class Assign:
    variable: Variable
    values: Pack


@dataclass(frozen=True)
class Put:
    """Fills a slot of workgroup memory."""

    index: Expr
    values: Pack


@dataclass(frozen=True)
class BufferWrite:
    """Only a vector of adjacent words may have `masks`, one for each."""

    buffer: Buffer
    addresses: tuple[Address, ...]
    values: Pack
    accumulate: bool
    masks: Pack = ()


@dataclass(frozen=True)
class SetWords:
    """What a Write becomes once arrays are chosen. `mode` names a macro in arrays.wgsl.j2."""

    target: Words
    mode: str
    arguments: tuple[Pack, ...]


@dataclass(frozen=True)
class Branch:
    condition: Expr
    body: tuple[Instruction, ...]


@dataclass(frozen=True)
class ThreadLoop:
    counter: Expr
    start: Expr
    stop: Expr
    body: tuple[Instruction, ...]


@dataclass(frozen=True)
class Fence:
    """Waits until all threads are done with their reads and writes of buffers."""


@dataclass(frozen=True)
class Exchange:
    """Runs `body`, which fills workgroup memory, between barriers. The first is needed only if it was `in_use`."""

    in_use: bool
    body: tuple[Instruction, ...]


@dataclass(frozen=True)
class Section:
    """The instructions that a tile construct became. `construct` names its template macro."""

    construct: str
    facts: tuple[tuple[str, str | int], ...]
    body: tuple[Instruction, ...]


Instruction: TypeAlias = (
    Declare | Assign | Put | BufferWrite | SetWords | Fence | Branch | ThreadLoop | Exchange | Section
)


@dataclass(frozen=True)
class ThreadProgram:
    """`name_hints` names the thread's coordinates, and `labels` the elements of the user's tensors.

    `slots` is how many vectors of workgroup memory it needs.
    """

    thread: Expr
    program: Expr
    body: tuple[Instruction, ...]
    name_hints: dict[Expr, str]
    labels: dict[Expr, str]
    slots: int
    slot_kind: Kind
    fetches: tuple[BufferRead, ...]
    writes: tuple[BufferWrite, ...]
    has_loops: bool
