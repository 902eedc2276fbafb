"""Gives the adjoints of Compute, Reduce and Scatter."""

from collections.abc import Callable

from dragonc.autodiff.cotangents import Cotangent
from dragonc.autodiff.flows import Flow, gradient_note, spread
from dragonc.ir.nodes import Compute, Const, Expr, Input, Read, Reduce, Scatter, Tensor
from dragonc.ir.scalars import all_of, apply, guarded, promote
from dragonc.ir.scatters import as_scatter
from dragonc.ir.tensors import in_bounds, outline, read, reduction
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind


def pull_through(tensor: Tensor, cotangent: Cotangent, is_active: Callable[[Tensor], bool]) -> list[Flow]:
    """Return the flows that the tensor's cotangent sends to the active tensors that it reads."""
    value = read(cotangent.tensor, cotangent.axes)
    match (as_scatter(tensor) if isinstance(tensor, Reduce) else None) or tensor:
        case Compute(axes, body, note):
            # An axis that the body does not use is summed out of the cotangent, so the result cannot be read by it.
            result = Read(tensor, tuple(axis if axis in body.free else Const(0) for axis in axes))
            return spread(Flow(body, axes, cotangent.guard, value, note, cotangent.inherited), is_active, result)
        case Reduce(op, axes, over, body, note) as reduce:
            value = value if op == "sum" else _shared_among_ties(reduce, value)
            return spread(Flow(body, axes + over, cotangent.guard, value, note, cotangent.inherited), is_active)
        case Scatter(dims, over, indices, body, note):
            guard = substitute(cotangent.guard, dict(zip(cotangent.axes, indices, strict=True)))
            guard = all_of([guard, in_bounds(indices, dims)])
            return spread(Flow(body, over, guard, read(cotangent.tensor, indices), note), is_active)
    raise AssertionError(type(tensor))


def _shared_among_ties(tensor: Reduce, cotangent: Expr) -> Expr:
    """Return the cotangent of each candidate of a max or min.

    A recomputed float may differ in its last bit, so candidates are compared with the extreme of those very bits.
    """
    scope, note, candidate = tensor.axes + tensor.over, tensor.note, tensor.body
    if not _has_fixed_bits(candidate):
        candidate = outline(candidate, scope, note.renamed(f"{note.name}_candidate"), keep=True)
    wins = apply("eq", candidate, reduction(tensor.op, tensor.over, candidate, tensor.axes, note))
    ties = reduction("sum", tensor.over, promote(wins, Kind.FLOAT), tensor.axes, note.renamed(f"{note.name}_ties"))
    return outline(guarded(wins, cotangent / ties), scope, gradient_note(note.renamed(f"{note.name}_candidate")))


def _has_fixed_bits(expr: Expr) -> bool:
    tensor = expr.tensor if isinstance(expr, Read) else None
    return isinstance(tensor, Input) or (isinstance(tensor, Compute) and tensor.keep)
