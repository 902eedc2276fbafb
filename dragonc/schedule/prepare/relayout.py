"""Offers a matrix product copies of its operands and result, where they lie badly for a matrix instruction.

    before: y[m, n] = sum[k](a[m, k] * w[k, n]), in int8
    after:  w_transposed[n, k] = w[k, n];  y[m, n] = sum[k](a[m, k] * w_transposed[n, k])

The copies are ordinary tensors, so the fusion search stores one only if that pays.
"""

from collections.abc import Sequence, Set
from typing import TypeVar

from dragonc.ir.analysis.products import MATRIX_SIDE, operand_factors
from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Read, Reduce, Tensor
from dragonc.ir.scalars import TRUE, linear_form, zero
from dragonc.ir.tensors import axes_of, note_of
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind
from dragonc.schedule.graph import Graph
from dragonc.schedule.prepare.storage import StorageFormats

T = TypeVar("T")


def offer_layouts(roots: Sequence[Tensor], graph: Graph, storage: StorageFormats) -> None:
    for tensor in graph.computed(roots):
        if isinstance(tensor, Reduce) and not tensor.loops and (groups := operand_factors(tensor)):
            definition = _MatrixProduct(tensor, groups[0][0], groups[1][0], storage).rearranged()
            if definition is not tensor:
                graph.definitions[tensor] = definition


class _MatrixProduct:
    def __init__(self, tensor: Reduce, left: Expr, right: Expr, storage: StorageFormats) -> None:
        self.tensor, self.operands, self.storage = tensor, (left, right), storage
        self.summed = left.free & right.free & set(tensor.over)
        self.own = (left.free ^ right.free) - set(tensor.over)

    def rearranged(self) -> Tensor:
        tensor, reads = self.tensor, [operand for operand in self.operands if isinstance(operand, Read)]
        copies: dict[Expr, Expr] = {read: copy for read in reads if (copy := self.copied(read))}
        body = substitute(tensor.body, copies) if copies else tensor.body
        last = self.best_position(tensor.axes, self.own)
        if last is None or not self.has_sides() or self.best_position(tensor.axes[-1:], self.own) is not None:
            return Reduce(tensor.op, tensor.axes, tensor.over, body, tensor.note)
        axes = _with_last(tensor.axes, last)
        turned = Reduce(tensor.op, axes, tensor.over, body, tensor.note.renamed(f"{tensor.label}_transposed"))
        self.storage.adopt_copy(turned, tensor, rounded=tensor in self.storage.rounded)
        return Compute(tensor.axes, Read(turned, axes), tensor.note, False)

    def has_sides(self) -> bool:
        """Return whether both operands have an axis of their own to fill a side with."""
        return all(self.best_position(list(operand.free), self.own) is not None for operand in self.operands)

    def copied(self, read: Read) -> Expr | None:
        # The instruction for bytes cannot transpose them, so their summed axis must lie last.
        is_int = self.tensor.kind is Kind.INT
        if not (is_int or self.has_sides()):
            return None
        choices = [self.summed] if is_int else [self.summed, self.own]
        if any(self.best_position(read.indices[-1:], axes) is not None for axes in choices):
            return self.copy(read, len(read.indices) - 1, "padded") if self.has_unaligned_rows(read.tensor) else None
        positions = [last for axes in choices if (last := self.best_position(read.indices, axes)) is not None]
        last = max(positions, key=lambda at: self.storage.sizes.estimate(read.tensor.shape[at]), default=None)
        return None if last is None else self.copy(read, last, "transposed")

    def copy(self, read: Read, last: int, suffix: str) -> Read:
        source, axes = read.tensor, axes_of(read.tensor)
        # Built as it stands, since the constructors would see through a plain copy.
        element = Apply("where", (TRUE, Read(source, axes), zero(source.kind)))
        copy = Compute(_with_last(axes, last), element, note_of(source).renamed(f"{source.label}_{suffix}"), False)
        self.storage.adopt_copy(copy, source, rounded=self.storage.rounding(self.tensor).bits == 16)
        return Read(copy, _with_last(read.indices, last))

    def has_unaligned_rows(self, source: Tensor) -> bool:
        """Scratch is padded, and a size left to run time is taken to be a round one."""
        length = source.shape[-1]
        if not (isinstance(source, Input) and isinstance(length, int) and len(source.shape) > 1):
            return False
        return length * source.dtype.bits % (8 * self.storage.target.row_alignment) != 0

    def best_position(self, indices: Sequence[Expr], wanted: Set[Axis]) -> int | None:
        """Return that of the longest of `wanted` along which an index steps from an aligned start.

        Ties go to the last.
        """
        found = []
        for position, index in enumerate(indices):
            terms, constant = linear_form(index)
            unaligned = [term for term, step in terms.items() if step % MATRIX_SIDE]
            match unaligned:
                case [Axis() as axis] if axis in wanted and terms[axis] == 1 and constant % MATRIX_SIDE == 0:
                    found.append((self.storage.sizes.estimate(axis.size), position))
        length, position = max(found, default=(0, 0))
        return position if length >= MATRIX_SIDE else None


def _with_last(items: Sequence[T], position: int) -> tuple[T, ...]:
    return (*items[:position], *items[position + 1 :], items[position])
