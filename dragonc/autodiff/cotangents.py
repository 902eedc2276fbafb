"""Gathers the flows that reach a tensor's reads into that tensor's cotangent.

before: f[i] at x[i], and g[i, j] at x[j]
after:  d_x[p] = f[p] + sum[i](g[i, p])
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dragonc.autodiff.flows import Flow, axes_in, gradient_note, summed
from dragonc.autodiff.guards import is_mask, same_statement, somewhere, travels
from dragonc.autodiff.inversion import Inverse, invert
from dragonc.ir.analysis.products import matrix_operands
from dragonc.ir.analysis.zeros import masked
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Note, Read, Reduce, Scatter, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, all_of, any_of, conjuncts, is_const
from dragonc.ir.tensors import axes_of, compute, fresh_axes, note_of, read
from dragonc.ir.traverse import subexpressions, substitute

# How many conditions travel beyond their own statement. The earliest are kept: a scan's padding is among them.
_MOST_INHERITED = 6


@dataclass(frozen=True)
class Cotangent:
    """`tensor` is zero at the points of `axes` where `guard` fails, and nothing may be passed on from there.

    `inherited` is the part of the guard that came from other statements.
    """

    tensor: Tensor
    axes: tuple[Axis, ...]
    guard: Expr
    inherited: Expr


def collect(tensor: Tensor, flows: Sequence[Flow], sizes: SizeFacts) -> Cotangent:
    axes, own = _named_axes(tensor, flows), note_of(tensor)
    total: Expr = Const(0.0)
    guards, own_guards = [], []
    for flow in flows:
        note = gradient_note(flow.note.renamed(own.name))
        inverse = invert(flow.read.indices, flow.axes, axes, sizes)
        lean = _without_idle_conditions(flow)
        total = total + (_inverted(lean, inverse, axes, note) if inverse else read(_scattered(lean, note), axes))
        if isinstance(tensor, Compute | Reduce | Scatter):
            guards.append(_onward_guard(flow, inverse, axes))
            own_guards.append(_onward_guard(flow.without(conjuncts(flow.inherited)), inverse, axes))
    is_local = any(same_statement(flow.note, own) for flow in flows)
    local = conjuncts(any_of(own_guards)) if is_local and own_guards else []
    everything = conjuncts(any_of(guards or [TRUE]))
    inherited = [part for part in everything if part not in local and _protects(part, tensor)][:_MOST_INHERITED]
    guard = all_of([*(part for part in everything if part in local or part in inherited), *local])
    note = gradient_note(Note.joined(own.name, [own, *(flow.note for flow in flows)]))
    return Cotangent(compute(axes, total, note, keep=_is_shifted(tensor)), axes, guard, all_of(inherited))


def _is_shifted(tensor: Tensor) -> bool:
    """Return whether it is a stored tensor less its own maximum. Its cotangent then meets its own negative sum.

    The two cancel only if they have the same bits, which a second computation need not give.
    """
    match tensor:
        case Compute(body=Apply("sub", (Read(Compute(keep=True) as scores), Read(Reduce("max", body=body))))):
            return any(isinstance(part, Read) and part.tensor is scores for part in subexpressions(body))
    return False


def _without_idle_conditions(flow: Flow) -> Flow:
    """A cotangent that is only selected from is still 0 outside the inherited guard. Masks stay, to bound loops."""
    value = flow.value
    while isinstance(value, Apply) and (value.op == "neg" or (value.op == "where" and is_const(value.args[2], 0))):
        value = value.args[value.op == "where"]
    idle = conjuncts(flow.inherited) if isinstance(value, Read) else []
    return flow.without([part for part in idle if not is_mask(part)])


def _protects(condition: Expr, tensor: Tensor) -> bool:
    """Return whether a condition from another statement is worth applying in the tensor's adjoint.

    A matrix instruction can only mask its operands, so there a costly condition on both rows and columns is no use.
    """
    if is_mask(condition):
        return True
    operands = matrix_operands(tensor.body, tensor.over) if isinstance(tensor, Reduce) else []
    return travels(condition) and (not operands or any(condition.free <= node.free for node in operands))


def _named_axes(tensor: Tensor, flows: Sequence[Flow]) -> tuple[Axis, ...]:
    """Return the tensor's own axes. An input or a carry has none, and takes the names by which it is read."""
    axes = axes_of(tensor)
    if isinstance(tensor, Compute | Reduce) or not flows:
        return axes
    named = []
    for axis, *indices in zip(axes, *(flow.read.indices for flow in flows), strict=True):
        names = (index.name for index in indices if isinstance(index, Axis) and index is not axis)
        named.append(Axis(next(names, axis.name), axis.size, 0))
    return fresh_axes(named, ())


def _split(condition: Expr, over: Sequence[Axis]) -> tuple[Expr, Expr]:
    """Return the conditions that depend on `over`, and the others."""
    parts = conjuncts(condition)
    outer = [part for part in parts if part.free.isdisjoint(over)]
    return all_of(part for part in parts if part not in outer), all_of(outer)


def _only_reshapes(flow: Flow, inverse: Inverse) -> bool:
    """Return whether the indices merge or swap axes, as `c * C + i` does, and read each position just once."""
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
    # A condition on data that is the same for every term selects the total, and leaves the product plain.
    selecting = [part for part in conjuncts(guard) if part.free.isdisjoint(inverse.over) and not is_mask(part)]
    within = [part for part in conjuncts(guard) if part not in selecting]
    return masked(all_of([outer, *selecting]), summed(inverse.over, all_of([*within, inner]), value, axes, note))


def at_index_axes(flow: Flow, note: Note) -> tuple[tuple[Axis, ...], Expr]:
    """Return the axes that the read's indices use, in that order, and the flow summed over the others."""
    kept = axes_in(flow.read)
    return kept, summed([axis for axis in flow.axes if axis not in kept], flow.guard, flow.value, kept, note)


def _scattered(flow: Flow, note: Note) -> Tensor:
    over, value = at_index_axes(flow, note)
    return Scatter(flow.read.tensor.shape, over, flow.read.indices, value, note)


def _onward_guard(flow: Flow, inverse: Inverse | None, axes: tuple[Axis, ...]) -> Expr:
    """Return a condition on the tensor's own axes, outside which this flow gives it nothing."""
    tensor = flow.read.tensor
    if inverse is None:
        plain = {index: axis for index, axis in zip(flow.read.indices, axes, strict=True) if isinstance(index, Axis)}
        guard = substitute(_split(flow.guard, [axis for axis in flow.axes if axis not in plain])[1], plain)
    else:
        inner, outer = _split(substitute(flow.guard, inverse.values), inverse.over)
        guard = all_of([outer, _split(inverse.condition, inverse.over)[1]])
        # Beside a matrix product, a sweep over its mask would cost as much as the product does.
        is_cheap = not matrix_operands(substitute(flow.value, inverse.values), inverse.over)
        if is_cheap or (isinstance(tensor, Reduce) and same_statement(flow.note, tensor.note)):
            guard = all_of([guard, somewhere(inner, inverse.over, axes, flow.note)])
    if same_statement(flow.note, note_of(tensor)):
        return guard
    return all_of(filter(travels, conjuncts(guard)))
