"""Recognises the language's spelling of a scatter."""

from dragonc.ir.nodes import Apply, Reduce, Scatter
from dragonc.ir.scalars import conjuncts, is_const
from dragonc.ir.traverse import substitute


def as_scatter(tensor: Reduce) -> Scatter | None:
    """`y[i] = sum[e](where(dst[e] == i, x[e], 0))` adds each `x[e]` at `dst[e]`."""
    match tensor.body:
        case Apply("where", (condition, _, otherwise)) if tensor.op == "sum" and is_const(otherwise, 0):
            pairs = [part.args for part in conjuncts(condition) if isinstance(part, Apply) and part.op == "eq"]
            for axis, index in (*pairs, *(pair[::-1] for pair in pairs)):
                if axis in tensor.axes and axis not in index.free:
                    over = tuple(other for other in tensor.axes + tensor.over if other is not axis)
                    indices = tuple(index if other is axis else other for other in tensor.axes)
                    return Scatter(tensor.shape, over, indices, substitute(tensor.body, {axis: index}), tensor.note)
    return None
