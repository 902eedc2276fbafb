"""The tensor IR: immutable, interned nodes, so `is` compares structure.

A tensor binds its own axes and is closed over them. An expression binds nothing: a reduction is a tensor of its own,
which the expression reads. Make nodes with the constructors in `scalars` and `tensors`, which fold and promote.
Nodes hash by address, so never let the order of a set of them reach the output.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform
from weakref import WeakValueDictionary

from dragonc.ir.bounds import UNBOUNDED, Bounds, hull, primitive_bounds
from dragonc.ir.dims import Dim, Shape
from dragonc.ir.primitives import PRIMITIVES
from dragonc.ir.scan_forms import ScanForm
from dragonc.ir.types import Digits, DType, Kind


@dataclass(frozen=True)
class Note:
    """Where a tensor came from. Its `name` and its (file, line) pairs are only for people.

    `statements` are (op, number) pairs, where 0 stands for the op's parameters. They decide how far the condition of a
    `where` protects a gradient. A tensor with none is taken to belong to every statement.

    `digits` is for a matrix product, and passes on to the products that form its gradients.
    """

    name: str = "value"
    lines: tuple[tuple[str, int], ...] = ()
    statements: tuple[tuple[str, int], ...] = ()
    digits: Digits = Digits.USUAL

    @staticmethod
    def joined(name: str, notes: Sequence[Note]) -> Note:
        """Return the note of a tensor that stands for parts of all of these."""
        lines = {line for note in notes for line in note.lines}
        statements = {statement for note in notes for statement in note.statements}
        return Note(name, tuple(sorted(lines)), tuple(sorted(statements)))

    def renamed(self, name: str) -> Note:
        return Note(name, self.lines, self.statements, self.digits)


@dataclass_transform(eq_default=False)
class _Interned(type):
    """Makes each class a dataclass whose equal instances are one object. Pass every field, by position."""

    _table: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclass(eq=False, repr=False)(cls)  # type: ignore[arg-type]

    def __call__(cls, *fields: Any) -> Any:
        # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0, and NaN is not equal to itself.
        key = (cls, repr(fields[0])) if cls is Const else (cls, *fields)
        node = _Interned._table.get(key)
        if node is None:
            node = super().__call__(*fields)
            with _Interned._lock:  # Another thread may have made the same node meanwhile.
                node = _Interned._table.setdefault(key, node)
        return node


class Node(metaclass=_Interned):
    def __post_init__(self) -> None:
        # Derived facts are computed here, from the children's, so that nothing needs to recurse.
        self.loops: frozenset[Loop] = _union([child.loops for child in self.children])
        """The scans whose step or carried state this node depends on: it lives inside their bodies."""

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def with_children(self, children: Sequence[Any]) -> Node:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in vars(type(self))["__match_args__"])

    def __repr__(self) -> str:
        from dragonc.ir.printer import describe

        return describe(self)


def _union(sets: list[frozenset[Any]]) -> frozenset[Any]:
    result: frozenset[Any] = frozenset()
    for other in sets:
        if not other <= result:
            result = result | other if result else other
    return result


class Loop(Node):
    """The identity of one scan's counter."""

    name: str
    length: Dim
    serial: int

    @staticmethod
    def fresh(name: str, length: Dim) -> Loop:
        return Loop(name, length, next(_loop_serials))


_loop_serials = itertools.count()


# --- Expressions


class Expr(Node):
    """A scalar, as a function of the axes in `free`. Arithmetic operators build new expressions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind: Kind = Kind.INT
        self.bounds: Bounds = UNBOUNDED
        self.free: frozenset[Axis] = _union([operand.free for operand in self.operands])

    @property
    def operands(self) -> tuple[Expr, ...]:
        """Return the children that are expressions over the same axes."""
        return ()

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands

    def __add__(self, other: Expr | float) -> Expr:
        return _apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return _apply("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return _apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return _apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return _apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return _apply("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return _apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return _apply("div", other, self)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _apply("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return _apply("mod", self, other)

    def __neg__(self) -> Expr:
        return _apply("neg", self)


def _apply(op: str, *operands: Expr | float) -> Expr:
    from dragonc.ir.scalars import apply  # The constructors depend on this module.

    return apply(op, *operands)


class Const(Expr):
    value: bool | int | float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}[type(self.value)]
        if type(self.value) is int:
            self.bounds = Bounds(self.value, self.value)


class Size(Expr):
    """A size that is not known yet, as an integer value."""

    dim: Dim

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = Bounds(self.dim, self.dim)


class Axis(Expr):
    """A variable that runs from 0 to `size - 1`. `tag` tells apart axes with one name and size."""

    name: str
    size: Dim
    tag: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = Bounds(0, self.size - 1)
        self.free = frozenset([self])


class Step(Expr):
    """The position `t` of a scan, which counts down in a reverse scan."""

    loop: Loop

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = Bounds(0, self.loop.length - 1)
        self.loops = frozenset([self.loop])

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.loop,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return Step(*children)


class Apply(Expr):
    op: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        result = PRIMITIVES[self.op].result
        self.kind = self.args[-1].kind if result is None else result
        if self.kind is Kind.INT:
            self.bounds = primitive_bounds(self.op, [arg.bounds for arg in self.args])

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: Sequence[Any]) -> Node:
        return _apply(self.op, *children)


class Position(Apply):
    """Arithmetic that is known to give a position along an axis of this `size`, and so not to wrap."""

    size: Dim

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = Bounds(0, self.size - 1)


def position_along(index: Expr, size: Dim) -> Expr:
    """Return the index, with the bounds that the caller knows it to have if its own arithmetic shows none."""
    return Position(index.op, index.args, size) if isinstance(index, Apply) and None in index.bounds else index


class Unlikely(Apply):
    """A comparison that everyday data makes false. Only prices and the placement of loads may rely on that."""

    def with_children(self, children: Sequence[Any]) -> Node:
        return unlikely(_apply(self.op, *children))


def unlikely(comparison: Expr) -> Expr:
    return Unlikely(comparison.op, comparison.args) if isinstance(comparison, Apply) else comparison


class Read(Expr):
    """One element of a tensor, or 0 where an index is out of range."""

    tensor: Tensor
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.tensor.kind
        if self.kind is Kind.INT:
            self.bounds = hull(self.tensor.bounds, Bounds(0, 0))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.tensor, *self.indices)

    def with_children(self, children: Sequence[Any]) -> Node:
        from dragonc.ir.tensors import read  # The constructors depend on this module.

        return read(children[0], children[1:])


class InvertibleRead(Read):
    """A read of a table that moves rows to slots, or slots to rows, where `inverse` moves them back.

    Every row has a slot of its own, and a slot that holds no row gives -1. So the table of rows' slots is the one with
    `is_total`. The adjoint of a gather through either is a gather through the other, and a kernel may go through the
    slots to store every row. The index is never out of range.
    """

    inverse: Tensor
    is_total: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = Bounds(0 if self.is_total else -1, self.inverse.shape[0] - 1)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.tensor, *self.indices, self.inverse)

    def with_children(self, children: Sequence[Any]) -> Node:
        table, index, inverse = children
        return InvertibleRead(table, (position_along(index, table.shape[0]),), inverse, self.is_total)


# --- Tensors


class Tensor(Node):
    def _describe(self, shape: Shape, kind: Kind, name: str, bounds: Bounds = UNBOUNDED) -> None:
        self.shape = shape
        self.kind = kind
        self.label = name
        self.bounds = bounds


class Input(Tensor):
    """An argument. `dims` counts values, not words, on a packed axis."""

    name: str
    dims: Shape
    dtype: DType
    packed_axis: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        narrow = self.dtype.kind is Kind.INT and self.dtype is not DType.I32
        self._describe(self.dims, self.dtype.kind, self.name, Bounds(*self.dtype.limits) if narrow else UNBOUNDED)


class Compute(Tensor):
    """`body` at every point of `axes`.

    With `keep`, it is never inlined, recomputed or rounded, so every reader sees the same bits. Comparing values with
    their own maximum needs that.
    """

    axes: tuple[Axis, ...]
    body: Expr
    note: Note
    keep: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._describe(tuple(axis.size for axis in self.axes), self.body.kind, self.note.name, self.body.bounds)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.axes)

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(tuple(children[1:]), children[0], self.note, self.keep)


class Reduce(Tensor):
    """The sum, max or min of `body` over `over`, at every point of `axes`. Max and min pass NaN on.

    Over nothing they give 0, -inf and inf, or the ends of i32.
    """

    op: str
    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    body: Expr
    note: Note

    def __post_init__(self) -> None:
        super().__post_init__()
        self._describe(tuple(axis.size for axis in self.axes), self.body.kind, self.note.name)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.axes, *self.over)

    def with_children(self, children: Sequence[Any]) -> Self:
        split = 1 + len(self.axes)
        return type(self)(self.op, tuple(children[1:split]), tuple(children[split:]), children[0], self.note)


class Scatter(Tensor):
    """Zeros, with `body` added at `indices` for every point of `over`. Positions out of range are dropped."""

    dims: Shape
    over: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    body: Expr
    note: Note

    def __post_init__(self) -> None:
        super().__post_init__()
        self._describe(self.dims, self.body.kind, self.note.name)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.over, *self.indices)

    def with_children(self, children: Sequence[Any]) -> Self:
        split = 1 + len(self.over)
        return type(self)(self.dims, tuple(children[1:split]), tuple(children[split:]), children[0], self.note)


class Update(Tensor):
    """`base`, with `body` written at `indices` for every point of `over`. Positions out of range are dropped.

    Of several writes to one element, one is kept. `base` is an argument or another update, and no other update has
    it for its base, so a plan writes them all in the argument's own memory. `body` is already rounded to its type.
    """

    base: Tensor
    over: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    body: Expr
    note: Note

    def __post_init__(self) -> None:
        super().__post_init__()
        self._describe(self.base.shape, self.base.kind, self.note.name, self.base.bounds)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.base, self.body, *self.over, *self.indices)

    def with_children(self, children: Sequence[Any]) -> Self:
        split = 2 + len(self.over)
        return type(self)(children[0], tuple(children[2:split]), tuple(children[split:]), children[1], self.note)


class Ranking(Tensor):
    """At every point of `axes`, the positions of `along` from the largest `body` to the smallest, as the last axis.

    Ties go by position, and NaN is largest. The rewrites replace it, so only the interpreter runs it.
    """

    axes: tuple[Axis, ...]
    along: Axis
    body: Expr
    note: Note

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = tuple(axis.size for axis in (*self.axes, self.along))
        self._describe(shape, Kind.INT, self.note.name, self.along.bounds)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.axes, self.along)

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(tuple(children[1:-1]), children[-1], children[0], self.note)


class Carry(Tensor):
    """Carried state as a step of `loop` finds it."""

    loop: Loop
    slot: int
    dims: Shape
    element: Kind
    name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._describe(self.dims, self.element, self.name)
        self.loops = frozenset([self.loop])

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.loop,)

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(children[0], self.slot, self.dims, self.element, self.name)


class Segments(Node):
    """Segment `n` of a scan holds the steps from `offsets[n]` up to `offsets[n + 1]`, which never fall or leave 0..T.

    `numbers` gives the segment of each step: -1 before the first, and the number of segments after the last.
    """

    offsets: Tensor
    numbers: Tensor

    @property
    def count(self) -> Dim:
        return self.offsets.shape[0] - 1

    @property
    def children(self) -> tuple[Node, ...]:
        return self.offsets, self.numbers

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(*children)


class Scan(Node):
    """Each of `carries` starts as its entry of `inits` and becomes its entry of `updates` after every step.

    Its results are the tensors `Final` and `Stack`. Scans nest in the IR, though not in the language.

    With `segments` it is one scan for each: `inits` and `Final` have a first axis for the segment, which the carries
    lack. The steps before the first segment and after the last are two more scans, from 0. What these stack has no
    meaning, so its readers leave it out, and it has no gradient.
    """

    loop: Loop
    reverse: bool
    carries: tuple[Carry, ...]
    inits: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    note: Note
    form: ScanForm
    segments: Segments | None = None  # Only the pickles of version 0.1.0 leave it out.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.loops = _union([(self.loops - {self.loop}), *(init.loops for init in self.inits)])

    @property
    def children(self) -> tuple[Node, ...]:
        own = (self.loop, *self.carries, *self.inits, *self.updates)
        return (*own, self.segments) if self.segments else own

    def with_children(self, children: Sequence[Any]) -> Self:
        n = len(self.carries)
        carries, inits, updates = (tuple(children[1 + part * n : 1 + (part + 1) * n]) for part in range(3))
        segments = self.segments and children[-1]
        return type(self)(children[0], self.reverse, carries, inits, updates, self.note, self.form, segments)


class Final(Tensor):
    """`scan.carries[position]` after the last step."""

    scan: Scan
    position: int

    def __post_init__(self) -> None:
        super().__post_init__()
        carry = self.scan.carries[self.position]
        self._describe(self.scan.inits[self.position].shape, carry.kind, carry.name)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.scan,)

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(children[0], self.position)


class Stack(Tensor):
    """`value`, a tensor of the scan's body, at every step. The step is the first axis."""

    scan: Scan
    value: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        value = self.value
        self._describe((self.scan.loop.length, *value.shape), value.kind, value.label, value.bounds)
        self.loops = self.scan.loops | (value.loops - {self.scan.loop})

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.scan, self.value)

    def with_children(self, children: Sequence[Any]) -> Self:
        return type(self)(*children)
