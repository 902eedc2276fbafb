"""Prepares an op so that every tensor, forward or backward, can be traced to one statement."""

from dataclasses import replace
from typing import NamedTuple

from dragonc.ir.nodes import Axis, Compute, Expr, Final, Node, Note, Read, Reduce, Scan, Stack, Step, Tensor
from dragonc.ir.signature import Definition, Quotation
from dragonc.ir.tensors import axes_of, fresh_axes, note_of
from dragonc.ir.traverse import all_nodes, reads, rebuild, subexpressions, transform, with_notes
from dragonc.ir.types import Kind
from dragonc.rewrite import stabilise_logarithms

# The names of the forward pass start with one of these, so only a gradient's starts with `d_`, whatever a user's does.
_ASSIGNED, _COPIED = ".", ":"


class Place(NamedTuple):
    """A statement, and the (file, line) of each call that leads to it, from the innermost."""

    statement: Quotation
    calls: tuple[tuple[str, int], ...]


class Statements:
    """Numbers the statements in the order in which they run. A note's only line is then that number.

    Autodiff joins and sorts the lines of notes, which would mix up a statement with the calls that lead to it.
    """

    def __init__(self, exposed: Definition, is_differentiated: bool) -> None:
        signature, program = exposed.signature, exposed.program
        results = program.outputs[: len(signature.results)]
        program = replace(program, outputs=(*results, *(output for output in program.outputs if output.in_place)))
        chains = {node.note.lines for node in all_nodes(program.roots) if hasattr(node, "note")}
        self._chains = sorted(chains, key=lambda lines: lines[::-1])
        self._texts = {(quotation.file, quotation.line): quotation for quotation in signature.quotations}
        numbers = {lines: number for number, lines in enumerate(self._chains)}
        roots = with_notes(
            stabilise_logarithms(program.roots),
            lambda note: replace(note, name=_ASSIGNED + note.name, lines=(("", numbers[note.lines]),)),
        )
        roots = transform(roots, _for_autodiff) if is_differentiated else roots
        self.definition = Definition(signature, program.with_roots(roots))

    def place(self, tensor: Tensor) -> Place | None:
        """The sum of a tensor's gradients belongs to the first statement that has a part in it."""
        if isinstance(tensor, Final) and (place := self.place(tensor.scan.updates[tensor.position])):
            return place
        if not (lines := note_of(tensor).lines):
            return None
        own, *calls = self._chains[min(lines)[1]]
        return Place(self._texts[own], tuple(calls))


def turn(tensor: Tensor) -> tuple[bool, int]:
    """Return a key that sorts the forward statements in their order, and then their gradients in reverse."""
    number = min((number for _, number in _note(tensor).lines), default=-1)
    return (True, -number) if is_gradient(tensor) else (False, number)


def is_gradient(tensor: Tensor) -> bool:
    note = _note(tensor)
    return bool(note.lines) and note.name.startswith("d_")


def name_of(tensor: Tensor) -> str:
    """Autodiff names the gradient of any part of a statement after the statement, so that gets `_part`."""
    is_part = is_gradient(tensor) and _ASSIGNED in tensor.label and len(_note(tensor).lines) == 1
    return tensor.label.replace(_ASSIGNED, "").replace(_COPIED, "") + "_part" * is_part


def index_name(index: Expr) -> str | None:
    return index.name if isinstance(index, Axis) else index.loop.name if isinstance(index, Step) else None


def _note(tensor: Tensor) -> Note:
    return tensor.scan.note if isinstance(tensor, Final | Stack) else note_of(tensor)


def _for_autodiff(node: Node) -> Node | None:
    if isinstance(node, Scan):  # Checkpoints would count its steps by periods.
        form = replace(node.form, keeps_states=True)
        return Scan(node.loop, node.reverse, node.carries, node.inits, node.updates, node.note, form, node.segments)
    return _reading_copies(node) if isinstance(node, Compute | Reduce) else None


def _reading_copies(reader: Compute | Reduce) -> Node:
    """Let a statement read its own copies of other tensors, so that its part of their gradients has its line alone.

    before: y[t] = sqrt(s[t]);  z[t] = log(s[t]);  d_s[t] = d_y[t] * (0.5 / y[t]) + d_z[t] / s[t]
    after:  d_s1[t] = d_y[t] * (0.5 / y[t]);  d_s2[t] = d_z[t] / s[t];  d_s[t] = d_s1[t] + d_s2[t]
    """
    done: dict[Node, Node] = {}
    for source in reads(reader):
        tensor = source.tensor
        if tensor.kind is Kind.FLOAT and tensor not in done and note_of(tensor).lines != reader.note.lines:
            done[tensor] = _copy(source, reader.note)
    for node in subexpressions(reader.body):
        done[node] = rebuild(node, done)
    return rebuild(reader, done)


def _copy(source: Read, note: Note) -> Tensor:
    """Its axes are named as the statement reads it."""
    tensor = source.tensor
    pairs = zip(source.indices, axes_of(tensor), strict=True)
    axes = fresh_axes([Axis(index_name(index) or own.name, own.size, 0) for index, own in pairs], ())
    return Compute(axes, Read(tensor, axes), note.renamed(_COPIED + name_of(tensor)), True)
