"""Folds zeros, and drops axes that have one entry or that nothing depends on.

    before: y[i] = sum[k < 4](x[i]) + 0 * start[i]
    after:  y[i] = x[i] * 4

Numerical condition: a product with the constant 0 is 0 even if the other factor is not finite, which is what makes
an absent optional argument free. A sum of equal terms becomes one multiplication, which rounds less.
"""

from collections.abc import Sequence
from functools import lru_cache

from dragonc.ir.dims import Poly
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Read, Reduce, Scatter, Stack, Tensor
from dragonc.ir.scalars import TRUE, all_of, apply, identity, is_const, product_of, promote, where, zero
from dragonc.ir.tensors import compute, filled, fresh_axes, is_inlinable, outline, read, reduction, shape_of, unfold
from dragonc.ir.traverse import subexpressions, substitute, transform
from dragonc.ir.types import Kind

_LARGEST_INLINED_POSITION = 24


def simplify(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(roots, _simplified)


def _simplified(node: Node) -> Node | None:
    match node:
        case Apply("mul", (a, b)) if is_const(a, 0) or is_const(b, 0):
            return zero(node.kind)
        case Apply("add", (Apply("mul", (Apply("floordiv", (whole, Const(size))), Const(scale))), rest)) if (
            node.kind is Kind.INT and scale == size > 0 and rest is whole % int(size)
        ):
            return whole
        case Apply("stop_grad", (Apply("stop_grad") as inner,)):
            return inner
        case Read() if _is_short_position(node):
            return unfold(node)
        case Compute(axes, body, note, False):
            return compute(axes, outline(_within(body, axes), axes, note), note)
        case Reduce():
            return compute(node.axes, _reduced(node), node.note)
        case Stack(scan, Compute(axes, Read(value, to), note, False)) if _adds_single_entries(axes, value, to):
            # The adjoint then finds that the value is stacked already.
            axes = fresh_axes([Axis(scan.loop.name, scan.loop.length, 0), *axes], ())
            return compute(axes, read(Stack(scan, value), [axes[0], *(a for a in axes[1:] if a.size != 1)]), note)
        case Scatter(dims, over, _, body, note) if is_const(body, 0) or _is_empty(over):
            return filled(dims, zero(node.kind), note)
        case Scatter(_, over, indices, body) if any(axis.size == 1 for axis in over):
            body, *at = (_within(expr, over) for expr in (body, *indices))
            kept = tuple(axis for axis in over if axis.size != 1) or over[:1]
            return Scatter(node.dims, kept, tuple(at), body, node.note)
    return None


def _adds_single_entries(axes: Sequence[Axis], value: Tensor, indices: Sequence[Expr]) -> bool:
    kept = tuple(axis for axis in axes if axis.size != 1)
    return len(kept) < len(axes) and kept == indices and shape_of(kept) == value.shape and bool(value.loops)


def _is_short_position(node: Read) -> bool:
    """Return whether it is a named mask or index. Written out, it can bound a loop or be solved for an axis."""
    tensor = node.tensor
    if node.kind is Kind.FLOAT or not isinstance(tensor, Compute) or not is_inlinable(node):
        return False
    parts = subexpressions(tensor.body)
    return len(parts) <= _LARGEST_INLINED_POSITION and not any(isinstance(part, Read) for part in parts)


def _is_empty(axes: Sequence[Axis]) -> bool:
    return any(isinstance(axis.size, int) and axis.size <= 0 for axis in axes)


def _within(body: Expr, axes: Sequence[Axis]) -> Expr:
    """Return the body as it is at a point of `axes`: none of them is empty, and a single entry is at 0."""
    known: dict[Expr, Expr] = {axis: Const(0) for axis in axes if axis.size == 1 and axis in body.free}
    known |= {_is_not_empty(axis.size): TRUE for axis in axes if isinstance(axis.size, Poly) and axis in body.free}
    return substitute(body, known) if known else body


@lru_cache(maxsize=256)
def _is_not_empty(size: Poly) -> Expr:
    return apply("le", 0, size - 1)


def _reduced(node: Reduce) -> Expr:
    nothing = identity(node.op, node.kind)
    body = _within(node.body, node.axes + node.over)
    if _is_empty(node.over) or body is nothing:
        return nothing
    used = [axis for axis in node.over if axis in body.free]
    repeats = [axis.size for axis in node.over if axis not in body.free]
    value = reduction(node.op, used, body, node.axes, node.note)
    if node.op == "sum":
        value = value * product_of(promote(apply("maximum", size, 0), node.kind) for size in repeats)
    value = where(all_of(apply("lt", 0, size) for size in repeats), value, nothing)
    return outline(value, node.axes, node.note)
