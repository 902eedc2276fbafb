"""Keeps the value of every assignment in an op as one more output, for debugging."""

from collections import Counter as Tally
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dragonc.frontend.diagnostics import Position
from dragonc.frontend.steps import Counter, Slice, stack
from dragonc.ir.nodes import Expr, Note, Scan, Tensor
from dragonc.ir.program import Output
from dragonc.ir.signature import Definition
from dragonc.ir.traverse import with_notes
from dragonc.ir.types import COMPUTE_DTYPE


class Exposed:
    """The assignments of one op, in order. A call is a name with a dot, and holds those of its callee."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Mapping[str, Tensor]]] = []
        self._seen: dict[str, object] = {}

    def pass_over(self, names: Mapping[str, object]) -> None:
        self._seen = dict(names)

    def add_new(self, names: Mapping[str, object]) -> None:
        """Add what a statement outside a scan has assigned."""
        for name, value in names.items():
            if isinstance(value, Tensor) and self._seen.get(name) is not value:
                self._entries.append((name, {"": value}))
        self.pass_over(names)

    def add_call(self, callee: Definition, tensors: Sequence[Tensor]) -> None:
        """`tensors` are the callee's outputs, as they are in the caller, without those that are written in place."""
        labels = [f".{output.name}" for output in callee.program.outputs if not output.in_place]
        further = list(zip(labels, tensors, strict=True))[len(callee.signature.results) :]
        self._entries.append((f"{callee.signature.name}.", dict(further)))

    def add_steps(self, scan: Scan, step: Counter, assigned: Sequence[tuple[Note, Expr | Tensor | Slice]]) -> None:
        """A stacked name keeps its axes. Any other gains a first axis for the step, and has none for the segment."""
        for note, value in assigned:
            assert not isinstance(value, Expr)
            if not isinstance(value, Slice) or step not in value.counters.values():
                value = Slice(value.value if isinstance(value, Slice) else value, {0: step})
            self._entries.append((note.name, {"": stack(scan, value, note)}))

    def outputs(self) -> list[Output]:
        """A name that is assigned or called several times is numbered, as in `s#2` and `attend#1.score`."""
        totals, so_far, outputs = Tally(name for name, _ in self._entries), Tally[str](), []
        for name, members in self._entries:
            so_far[name] += 1
            label = name.rstrip(".") + (f"#{so_far[name]}" if totals[name] > 1 else "")
            outputs += [Output(label + rest, tensor, COMPUTE_DTYPE[tensor.kind]) for rest, tensor in members.items()]
        return outputs


def called_from(callee: Definition, at: Position) -> Definition:
    """Return the callee with the line of this call after each of its own, which tells its calls apart."""
    roots = with_notes(callee.program.roots, lambda note: replace(note, lines=(*note.lines, (at.file, at.line))))
    return Definition(callee.signature, callee.program.with_roots(roots))
