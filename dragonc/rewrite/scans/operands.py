"""The operands of a chunk's matrix products: queries and writes at each of its steps.

Before a single derivative, each also has a `live` spelling with the same value. It takes the gradient of its data and
of every decay that scales it. A gate's gradient is then the data times the data's own gradient, which is formed anyway.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dragonc.ir.nodes import Axis, Const, Expr, Note, Read
from dragonc.ir.tensors import outline, reduction
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind
from dragonc.rewrite.scans.chunks import Steps

ONE = Const(1.0)

# From the summed axes, the body, the order of the result's axes and its note, to the sum.
Summer: TypeAlias = Callable[[Sequence[Axis], Expr, Sequence[Axis], Note], Expr]


@dataclass(frozen=True)
class ChunkQuery:
    """`scale` times the sum over `over` of `asked * state[at]`, at each of the `rows` of a chunk.

    With `decayed` it reads the state after its own step's decay, and with `written` after its writes too.
    `live` stands for `asked * scale`.
    """

    rows: Steps
    asked: Expr
    scale: Expr
    over: tuple[Axis, ...]
    at: dict[Axis, Expr]
    decayed: bool
    written: bool
    scope: tuple[Axis, ...]
    note: Note
    live: Expr | None = None


@dataclass(frozen=True)
class ChunkWrite:
    """The product of `sides`, summed over `over`, at each of the `columns` of a chunk.

    `live` stands for the sides that vary along the key axes.
    """

    columns: Steps
    sides: tuple[Expr, ...]
    over: tuple[Axis, ...] = ()
    live: Expr | None = None


def plain_sum(over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    """Over no axes, it gives the body a tensor of its own."""
    return reduction("sum", over, body, scope, note) if over else outline(body, scope, note)


def named(data: Expr, note: Note, summer: Summer = plain_sum) -> Expr:
    """Give an operand a tensor of its own, which the scheduler may store, and whose gradient is then one product.

    Its axes lie as those of its data do, so that storing it transposes nothing.
    """
    reads = [node for node in subexpressions(data) if isinstance(node, Read) and node.kind is Kind.FLOAT]
    widest = max(reads, key=lambda node: len(node.free), default=data)
    own, every = ([part for part in subexpressions(expr) if isinstance(part, Axis)] for expr in (widest, data))
    return summer((), data, [*(axis for axis in every if axis not in own), *own], note)


def by_dependence(factors: Sequence[Expr], axes: Sequence[Axis]) -> tuple[list[Expr], list[Expr]]:
    """Return the factors that vary along `axes`, or just 1 if none does, and the others."""
    varying = [factor for factor in factors if not factor.free.isdisjoint(axes)]
    return varying or [ONE], [factor for factor in factors if factor not in varying]


def with_decay(sides: Sequence[Expr], decay: Expr, scope: tuple[Axis, ...], note: Note) -> list[Expr]:
    """A gate that is no larger than the decay joins it, and so costs nothing for each entry of the state."""
    gates = [side for side in sides if side.free <= decay.free]
    others = [side for side in sides if not side.free <= decay.free]
    for gate in gates:
        decay = decay * gate
    return [*others[:1], outline(decay, scope, note) if gates else decay, *others[1:]]


def suffixed(note: Note, role: str) -> Note:
    return note.renamed(f"{note.name}_{role}")
