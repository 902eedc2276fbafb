"""Splits a sum that is centred on a maximum or a mean, so that both take one pass over their values.

before: top = max[v](x[v]);  total = sum[v](exp(x[v] - top))
after:  pivot[p] = max[v in p](x[v]);  part[p] = sum[v in p](exp(x[v] - pivot[p]))
        top = max[p](pivot[p]);  total = sum[p](exp(pivot[p] - top) * part[p])

before: centre = mean[v](x[v]);  total = sum[v]((x[v] - centre) ** 2)
after:  pivot[p] = mean[v in p](x[v]);  gap[p] = pivot[p] - centre
        part[p] = sum[v in p]((x[v] - pivot[p]) ** 2);  residue[p] = sum[v in p](x[v] - pivot[p])
        total = sum[p](part[p] + gap[p] * (2 * residue[p] + length * gap[p]))

Numerical condition: a weight of at most 1 times the rest of its term must be in range when summed over a part. The
squares have none. No term of theirs exceeds the total, and the residue keeps the rounding of a pivot out of it.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from dragonc.ir.analysis.zeros import support
from dragonc.ir.dims import power_of_two_above
from dragonc.ir.nodes import Apply, Axis, Expr, Read, Reduce, Tensor
from dragonc.ir.scalars import TRUE, apply, promote, where
from dragonc.ir.tensors import in_bounds, is_inlinable, shape_of, unfold
from dragonc.ir.traverse import all_tensors, subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.schedule.fusion.splitting import Parts, ends_at_length
from dragonc.schedule.nest.online import is_maximum_of, is_proportional
from dragonc.schedule.prepare.storage import StorageFormats

# A weight, a deviation or a mean is followed through this many tensors.
_DEEPEST = 3


class CentredSum(NamedTuple):
    """`body` is that of `tensor`, and holds `value - centre`. `leader` reduces the same values, and is read `at`."""

    tensor: Reduce
    body: Expr
    value: Expr
    centre: Expr
    leader: Reduce
    at: tuple[Expr, ...]


def centred_sum(tensor: Reduce) -> CentredSum | None:
    if tensor.op != "sum" or tensor.kind is not Kind.FLOAT or tensor.loops or ends_at_length(tensor):
        return None
    over = frozenset(tensor.over)

    def deviations(expr: Expr) -> list[Apply]:
        differences = (part for part in subexpressions(expr) if isinstance(part, Apply) and part.op == "sub")
        return [each for each in differences if over <= each.args[0].free and over.isdisjoint(each.args[1].free)]

    body = _opened(tensor.body, lambda inner: bool(deviations(inner)))
    for deviation in deviations(body):
        value, centre = deviation.args
        for read in subexpressions(_opened(centre, lambda inner: True)):
            if isinstance(read, Read) and isinstance(read.tensor, Reduce) and (terms := _terms(read, tensor.over)):
                found = CentredSum(tensor, body, value, centre, read.tensor, read.indices)
                if read.tensor.op == "sum" and terms is value and body is deviation * deviation:
                    return found
                if read.tensor.op == "max" and read is centre and _is_weighted(found, terms):
                    return found
    return None


def _opened(expr: Expr, is_wanted: Callable[[Expr], bool], depth: int = _DEEPEST) -> Expr:
    """Return the expression with the bodies of the element-wise tensors that hold something wanted."""
    reads = filter(is_inlinable, subexpressions(expr) if depth else ())
    bodies = {read: _opened(unfold(read), is_wanted, depth - 1) for read in reads}
    return substitute(expr, {read: body for read, body in bodies.items() if is_wanted(body)})


def _terms(read: Read, over: Sequence[Axis]) -> Expr | None:
    """Return what a read of a reduction reduces, if it runs over axes like `over`."""
    leader = read.tensor
    assert isinstance(leader, Reduce)
    if shape_of(leader.over) != shape_of(over) or in_bounds(read.indices, leader.shape) is not TRUE:
        return None
    return substitute(leader.body, dict(zip((*leader.axes, *leader.over), (*read.indices, *over), strict=True)))


def _is_weighted(found: CentredSum, ranked: Expr) -> bool:
    """A term that needs the whole maximum in another way could not share its pass."""
    weight = apply("exp", found.value - found.centre)
    if not (
        is_maximum_of(ranked, found.value, support(found.body)) and is_proportional(found.body, weight, found.centre)
    ):
        return False
    others = [part for part in subexpressions(found.body) if isinstance(part, Read) and part is not found.centre]
    return found.leader not in all_tensors(others)


def about_pivots(
    sums: Sequence[CentredSum], length: int, storage: StorageFormats
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """Return the results of parts of at most about `length` terms, and each sum and leader in terms of those."""
    partials: list[Tensor] = []
    definitions: dict[Tensor, Tensor] = {}
    for found in sums:
        terms = storage.sizes.elements(shape_of(found.tensor.over))
        if terms <= length:
            continue
        count = power_of_two_above(-(-terms // length))
        leading, definitions[found.leader] = Parts(found.leader, count, storage.sizes, length).split()
        storage.adopt(leading, found.leader)
        parts = Parts(found.tensor, count, storage.sizes, length)
        join = _weights_in_parts if found.leader.op == "max" else _squares_in_parts
        own, term = join(found, parts, Read(leading, (*parts.spread, *found.at)))
        for partial in own:
            storage.adopt(partial, found.tensor)
        partials += [leading, *own]
        definitions[found.tensor] = parts.total(term)
    return partials, definitions


def _weights_in_parts(found: CentredSum, parts: Parts, pivot: Expr) -> tuple[list[Reduce], Expr]:
    partial = parts.partial(substitute(found.body, {found.centre: pivot}))
    own = Read(partial, partial.axes)
    # A part of nothing but -inf adds nothing, unless the whole row is such. Then it adds what it does as written.
    rescaled = where(apply("eq", pivot, -inf), 0.0, apply("exp", pivot - found.centre) * own)
    return [partial], where(apply("eq", pivot, found.centre), own, rescaled)


def _squares_in_parts(found: CentredSum, parts: Parts, subtotal: Expr) -> tuple[list[Reduce], Expr]:
    length = promote(parts.length, Kind.FLOAT)
    # Two kernels form the pivot, and only an exact quotient is sure to have the same bits in both.
    pivot = apply("div_exact", subtotal, apply("maximum", length, 1.0))
    # A size that is known only at run time may leave a part empty, and that adds 0 even to a total of nothing.
    deviation, gap = found.value - pivot, where(apply("lt", 0, parts.length), pivot - found.centre, 0.0)
    squares, residue = parts.partial(deviation * deviation), parts.partial(deviation, "residue")
    return [squares, residue], Read(squares, squares.axes) + gap * (2.0 * Read(residue, residue.axes) + length * gap)
