"""How the blame for a bad value passes from operands to results.

Each operation at each point has a number, in the order of the run. A value's tag is a pair of them, held as a complex
number so that NumPy's minimum finds the earliest: where its fault began, and another point that helps to explain it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from dragonc.interpreter.expressions import Frame
from dragonc.interpreter.primitives import Array
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Read, Tensor
from dragonc.ir.traverse import reads, subexpressions
from dragonc.ir.types import Kind

# Harmless infinities sort after all faults: an argument's -inf at MASK plus its number, and then a written `inf`.
MASK, LITERAL, NOWHERE = 2.0**51, 2.0**52, 2.0**53
CLEAN = np.asarray(complex(NOWHERE, NOWHERE))
_WRITTEN = np.asarray(complex(LITERAL, NOWHERE))
_UNREAD = MASK
_PICKING = ("maximum", "minimum", "clamp", "max", "min")

# Gives the numbers of an operation's own points, which are seldom needed.
Numbers: TypeAlias = Callable[[], Array]


class Traced(NamedTuple):
    """`tags` broadcasts against `values`. It is CLEAN itself where no element has a fault."""

    values: Array
    tags: Array = CLEAN


class Blame(Protocol):
    """One kind of fault."""

    def may_arise(self, tensor: Tensor, values: Array, inherits: bool, frame: Frame) -> bool:
        """Return whether the tensor needs tags. It `inherits` if a tensor that it reads has some."""

    def of_node(self, node: Expr, values: Array, operands: Sequence[Traced], own: Numbers) -> Array:
        """Return the tags of any expression but a read."""

    def of_read(
        self, node: Read, tags: Array, inside: Sequence[Array], indices: Sequence[Traced], own: Numbers
    ) -> Array:
        """`tags` are those of the elements read, and `inside` says for each index where it is in range."""

    def of_term(self, op: str, term: Traced, total: Array) -> list[Array]:
        """Return what one term passes on. Each entry is combined over all terms by its minimum."""

    def of_total(self, op: str, total: Array, passed: Sequence[Array], own: Numbers) -> Array:
        """Return the tags of a reduction, from what its terms have passed on."""

    def of_argument(self, values: Array, own: Numbers) -> Array: ...


class NotFinite:
    """Exactly the NaNs and infinities have tags, so a fault ends where a finite value follows from it.

    A NaN that a faulty infinity led to has the pair (the infinity, the NaN), and one from a mask (the NaN, the mask).
    Otherwise an argument's value is paired with the read that took it.
    """

    def may_arise(self, tensor: Tensor, values: Array, inherits: bool, frame: Frame) -> bool:
        return tensor.kind is Kind.FLOAT and not np.isfinite(values).all()

    def of_node(self, node: Expr, values: Array, operands: Sequence[Traced], own: Numbers) -> Array:
        if node.kind is not Kind.FLOAT or np.isfinite(values).all():
            return CLEAN
        match node:
            case Const(value) if np.isinf(value):
                return _WRITTEN
            case Apply("where"):
                return _selected(*operands)
            case Apply("ste"):
                return operands[0].tags
        op = node.op if isinstance(node, Apply) else ""
        passed = [self.of_term(op, operand, values) for operand in operands]
        return self.of_total(op, values, [earliest([part[k] for part in passed]) for k in range(2)], own)

    def of_read(
        self, node: Read, tags: Array, inside: Sequence[Array], indices: Sequence[Traced], own: Numbers
    ) -> Array:
        return tags if tags is CLEAN else np.where(tags.imag == _UNREAD, tags.real + 1j * own(), tags)

    def of_term(self, op: str, term: Traced, total: Array) -> list[Array]:
        if term.tags is CLEAN:
            return [CLEAN, CLEAN]
        infinite = term.values == total if op in _PICKING else np.isinf(term.values)
        return [np.where(np.isnan(term.values), term.tags, CLEAN), np.where(infinite, term.tags, CLEAN)]

    def of_total(self, op: str, total: Array, passed: Sequence[Array], own: Numbers) -> Array:
        (nan, infinity), here = passed, own()
        start = infinity.real
        from_mask = here + 1j * np.where(start < LITERAL, start - MASK, NOWHERE)
        as_nan = np.where(nan != CLEAN, nan, np.where(start < MASK, start + 1j * here, from_mask))
        # An extreme that no term explains is that of an empty range.
        as_infinity = np.where(infinity != CLEAN, infinity, _WRITTEN if op in _PICKING else here + 1j * NOWHERE)
        return np.where(np.isnan(total), as_nan, np.where(np.isinf(total), as_infinity, CLEAN))

    def of_argument(self, values: Array, own: Numbers) -> Array:
        return np.where(np.isfinite(values), CLEAN, own() + MASK * np.isneginf(values) + 1j * _UNREAD)


class OutOfRange:
    """A gathered read outside its tensor tags all that follows from it, unless `where`, `and` or `or` leaves it out."""

    def may_arise(self, tensor: Tensor, values: Array, inherits: bool, frame: Frame) -> bool:
        if inherits:
            return True
        for source in reads(tensor):
            for index, size in zip(source.indices, frame.extents(source.tensor.shape), strict=True):
                if is_gathered(index):
                    axes = [node for node in subexpressions(index) if isinstance(node, Axis)]
                    (at,) = frame.evaluate(frame.grid(axes), index)
                    if ((at < 0) | (at >= size)).any():
                        return True
        return False

    def of_node(self, node: Expr, values: Array, operands: Sequence[Traced], own: Numbers) -> Array:
        tags = earliest([operand.tags for operand in operands])
        match node:
            case Apply("where") if tags is not CLEAN:
                return earliest([operands[0].tags, _selected(*operands)])
            case Apply("and" | "or" as op) if tags is not CLEAN:
                a, b = ((operand.values == (op == "or")) & (operand.tags == CLEAN) for operand in operands)
                return np.where(a | b, CLEAN, tags)
        return tags

    def of_read(
        self, node: Read, tags: Array, inside: Sequence[Array], indices: Sequence[Traced], own: Numbers
    ) -> Array:
        checks = (fits for index, fits in zip(node.indices, inside, strict=True) if is_gathered(index))
        made = [np.where(fits, CLEAN, own() + 1j * NOWHERE) for fits in checks if not fits.all()]
        return earliest([tags, *(index.tags for index in indices), *made])

    def of_term(self, op: str, term: Traced, total: Array) -> list[Array]:
        return [term.tags]

    def of_total(self, op: str, total: Array, passed: Sequence[Array], own: Numbers) -> Array:
        return passed[0]

    def of_argument(self, values: Array, own: Numbers) -> Array:
        return CLEAN


def is_gathered(index: Expr) -> bool:
    """Return whether data chooses it. An index such as `t - 1` leaves its tensor by design."""
    return any(isinstance(node, Read) for node in subexpressions(index))


def earliest(tags: Sequence[Array]) -> Array:
    faulty = [part for part in tags if part is not CLEAN]
    return reduce(np.minimum, faulty) if faulty else CLEAN


def _selected(condition: Traced, picked: Traced, otherwise: Traced) -> Array:
    return np.where(condition.values, picked.tags, otherwise.tags)
