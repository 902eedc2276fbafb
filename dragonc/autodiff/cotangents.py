"""Gathers the flows that reach a tensor's reads into that tensor's cotangent."""

from collections.abc import Sequence
from dataclasses import dataclass

from dragonc.autodiff.flows import Flow, axes_in, gradient_note, summed
from dragonc.autodiff.guards import any_of, is_mask, masked, same_statement, somewhere
from dragonc.autodiff.inversion import Inverse, invert
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Note, Reduce, Scatter, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, all_of, conjuncts
from dragonc.ir.tensors import axes_of, compute, fresh_axes, note_of, read
from dragonc.ir.traverse import subexpressions, substitute

# How many masks travel beyond their own statement. The earliest are kept: a scan's padding is among them.
_MOST_MASKS = 6


@dataclass(frozen=True)
class Cotangent:
    """`tensor` is zero at the points of `axes` where `guard` fails, and nothing may be passed on from there."""

    tensor: Tensor
    axes: tuple[Axis, ...]
    guard: Expr


def collect(tensor: Tensor, flows: Sequence[Flow], sizes: SizeFacts) -> Cotangent:
    axes, own = _named_axes(tensor, flows), note_of(tensor)
    total: Expr = Const(0.0)
    guards = []
    for flow in flows:
        note = gradient_note(flow.note.renamed(own.name))
        inverse = invert(flow.read.indices, flow.axes, axes, sizes)
        total = total + (_inverted(flow, inverse, axes, note) if inverse else read(_scattered(flow, note), axes))
        if isinstance(tensor, Compute | Reduce | Scatter):
            guards.append(_onward_guard(flow, inverse, axes))
    guard = any_of(guards or [TRUE])
    if not any(same_statement(flow.note, own) for flow in flows):
        guard = all_of([part for part in conjuncts(guard) if is_mask(part)][:_MOST_MASKS])
    lines = dict.fromkeys(line for note in (own, *(flow.note for flow in flows)) for line in note.lines)
    return Cotangent(compute(axes, total, gradient_note(Note(own.name, tuple(lines)))), axes, guard)


def _named_axes(tensor: Tensor, flows: Sequence[Flow]) -> tuple[Axis, ...]:
    """The tensor's own axes. An input or a carry has none, and takes the names by which it is read."""
    axes = axes_of(tensor)
    if isinstance(tensor, Compute | Reduce) or not flows:
        return axes
    named = []
    for axis, *indices in zip(axes, *(flow.read.indices for flow in flows), strict=True):
        names = (index.name for index in indices if isinstance(index, Axis) and index is not axis)
        named.append(Axis(next(names, axis.name), axis.size, 0))
    return fresh_axes(named, ())


def _split(condition: Expr, over: Sequence[Axis]) -> tuple[Expr, Expr]:
    """The conditions that depend on `over`, and the others."""
    parts = conjuncts(condition)
    outer = [part for part in parts if part.free.isdisjoint(over)]
    return all_of(part for part in parts if part not in outer), all_of(outer)


def _only_reshapes(flow: Flow, inverse: Inverse) -> bool:
    """Whether the indices merge or swap axes, as `c * C + i` does, and each position is read from one point of them."""
    values = [inverse.values[axis] for axis in flow.axes if axis in flow.target.free]
    divides = any(isinstance(node, Apply) and node.op in ("floordiv", "mod") for node in subexpressions(*values))
    return divides and all(expr.free.isdisjoint(inverse.over) for expr in [*values, inverse.condition])


def _inverted(flow: Flow, inverse: Inverse, axes: tuple[Axis, ...], note: Note) -> Expr:
    guard, value = substitute(flow.guard, inverse.values), substitute(flow.value, inverse.values)
    if not inverse.over:
        return masked(all_of([guard, inverse.condition]), value)
    if _only_reshapes(flow, inverse):  # The contraction keeps the reader's axes, along which its factors are tiles.
        return masked(inverse.condition, substitute(at_index_axes(flow, note)[1], inverse.values))
    inner, outer = _split(inverse.condition, inverse.over)
    return masked(outer, summed(inverse.over, all_of([guard, inner]), value, axes, note))


def at_index_axes(flow: Flow, note: Note) -> tuple[tuple[Axis, ...], Expr]:
    """The axes that the read's indices use, in that order, and the flow summed over the others."""
    kept = axes_in(flow.read)
    return kept, summed([axis for axis in flow.axes if axis not in kept], flow.guard, flow.value, kept, note)


def _scattered(flow: Flow, note: Note) -> Tensor:
    over, value = at_index_axes(flow, note)
    return Scatter(flow.read.tensor.shape, over, flow.read.indices, value, note)


def _onward_guard(flow: Flow, inverse: Inverse | None, axes: tuple[Axis, ...]) -> Expr:
    """A condition on the tensor's own axes, outside which this flow gives it nothing."""
    tensor = flow.read.tensor
    if inverse is None:
        plain = {index: axis for index, axis in zip(flow.read.indices, axes, strict=True) if isinstance(index, Axis)}
        guard = substitute(_split(flow.guard, [axis for axis in flow.axes if axis not in plain])[1], plain)
    else:
        inner, outer = _split(substitute(flow.guard, inverse.values), inverse.over)
        guard = all_of([outer, _split(inverse.condition, inverse.over)[1]])
        if isinstance(tensor, Reduce) and same_statement(flow.note, tensor.note):
            guard = all_of([guard, somewhere(inner, inverse.over, axes, flow.note)])
    if same_statement(flow.note, note_of(tensor)):
        return guard
    return all_of(part for part in conjuncts(guard) if is_mask(part))
