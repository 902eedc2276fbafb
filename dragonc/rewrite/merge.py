"""Merges tensors that differ only in names and in the order of commuting operands.

    before: p[i] = a[i] * b[i];  q[j] = b[j] * a[j];  y[i] = p[i] + q[i]
    after:  p[i] = a[i] * b[i];  y[i] = p[i] + p[i]

Numerical condition: none. Two operands may swap, which changes no bits, but nothing is reassociated.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Note, Read, Reduce, Scatter, Tensor
from dragonc.ir.tensors import note_of
from dragonc.ir.traverse import all_tensors, subexpressions
from dragonc.rewrite.redirect import redirect

_COMMUTING = ("add", "mul", "maximum", "minimum", "and", "or", "eq", "ne")


class Numbering:
    """Gives equal numbers to equal values. Number a tensor before those that read it."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._tensors: dict[Tensor, int] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_expressions(self, roots: Sequence[Expr], bound: Sequence[Axis]) -> tuple[int, ...]:
        """An axis counts by its position in `bound`."""
        numbers: dict[Expr, int] = {axis: self._number((place, axis.size)) for place, axis in enumerate(bound)}
        for node in subexpressions(*roots):
            operands = [numbers[operand] for operand in node.operands]
            if isinstance(node, Apply):
                numbers[node] = self._number((node.op, *(sorted(operands) if node.op in _COMMUTING else operands)))
            elif isinstance(node, Read):
                numbers[node] = self._number(("read", self._tensors.get(node.tensor, node.tensor), *operands))
            elif node not in numbers:
                numbers[node] = self._number(node)
        return tuple(numbers[root] for root in roots)

    def of_tensor(self, tensor: Tensor) -> int:
        key: Hashable = tensor
        match tensor:
            case Compute(axes, body, _, keep):
                key = (keep, tensor.shape, self.of_expressions([body, *axes], axes))
            case Reduce(op, axes, over, body):
                key = (op, tensor.shape, self.of_expressions([body, *over], axes + over))
            case Scatter(dims, over, indices, body):
                key = ("scatter", dims, self.of_expressions([body, *indices, *over], over))
        self._tensors[tensor] = self._number(key)
        return self._tensors[tensor]


def merge_equal_tensors(roots: Sequence[Tensor], join_notes: bool = False) -> list[Tensor]:
    """With `join_notes`, the one that stays gets the statements of all: they decide how far a guard protects it."""
    numbering = Numbering()
    classes: dict[int, list[Tensor]] = {}
    for tensor in all_tensors(roots):
        classes.setdefault(numbering.of_tensor(tensor), []).append(tensor)
    chosen: dict[Tensor, Tensor] = {}
    for members in classes.values():
        # The shortest name wins, not the first, so that a forward tensor stays itself in the backward program.
        best = min(members, key=lambda member: (len(member.label), member.label))
        if join_notes and len(members) > 1 and isinstance(best, Compute | Reduce | Scatter):
            best = _with_note(best, Note.joined(best.label, [note_of(member) for member in members]))
        chosen |= {member: best for member in members if member is not best}
    return redirect(roots, chosen) if chosen else list(roots)


def _with_note(tensor: Compute | Reduce | Scatter, note: Note) -> Tensor:
    fields: dict[str, Any] = vars(tensor) | {"note": note}
    return type(tensor)(*(fields[name] for name in tensor.__match_args__))
