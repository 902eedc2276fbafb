"""Splits a long reduction with few results into partial ones that run side by side.

before: y = sum[i < 65536](x[i])
after:  part[p < 8] = sum[i < 8192](x[8192 * p + i]);  y = sum[p](part[p])

Under a mask on a length the parts are short, however many that makes, so that a short length is shared out too.
"""

from collections.abc import Iterator

from dragonc.ir.analysis.zeros import selection
from dragonc.ir.dims import ceil_div
from dragonc.ir.nodes import Axis, Read, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import as_expr, fresh_axis, identity, in_range, where
from dragonc.ir.traverse import substitute
from dragonc.schedule.nest.masks import length_limits, limits_on

# A part is a whole number of the longest tile that a loop is likely to use.
_GRAIN = 128
# With this many results for each processor, there is enough to share out already.
_AMPLE_RESULTS = 4 * 128 * 128
_LONGEST_MASKED_PART = 1024


def split_reduction(tensor: Reduce, sizes: SizeFacts, processors: int) -> Iterator[tuple[Reduce, Reduce]]:
    """Yield pairs of (partial results, their total), with ever more parts."""
    results, length = sizes.elements(tensor.shape), sizes.elements(tuple(axis.size for axis in tensor.over))
    parts = 2 if results > processors * _GRAIN else 8
    if ends_at_length(tensor):
        parts = max(parts, -(-length // _LONGEST_MASKED_PART))
    while parts * _GRAIN * 2 <= length and results * parts <= processors * _AMPLE_RESULTS:
        partial = _partial(tensor, parts, sizes)
        spread = partial.axes[: len(partial.axes) - len(tensor.axes)]
        yield partial, Reduce(tensor.op, tensor.axes, spread, Read(partial, partial.axes), tensor.note)
        parts *= 2 if parts < 8 else 4


def ends_at_length(tensor: Reduce) -> bool:
    masks = length_limits(selection(tensor.body, identity(tensor.op, tensor.kind).value))
    return len(tensor.over) == 1 and bool(limits_on(tensor.over[0], masks))


def _partial(tensor: Reduce, parts: int, sizes: SizeFacts) -> Reduce:
    """Leading reduced axes are shared out whole, and the next one in pieces."""
    spread: list[Axis] = []
    over, body = list(tensor.over), tensor.body
    while len(over) > 1 and sizes.estimate(over[0].size) <= parts:
        parts //= max(sizes.estimate(over[0].size), 1)
        spread.append(over.pop(0))
    if parts > 1:
        axis, taken = over[0], {*tensor.axes, *tensor.over}
        grain = _GRAIN if len(over) == 1 else 1
        length = ceil_div(axis.size, parts * grain) * grain
        part = fresh_axis("part", ceil_div(axis.size, length) if isinstance(length, int) else parts, taken)
        over[0] = fresh_axis(axis.name, length, {*taken, part})
        position = part * as_expr(length) + over[0]
        body = where(in_range(position, axis.size), substitute(body, {axis: position}), identity(tensor.op, body.kind))
        spread.append(part)
    return Reduce(tensor.op, (*spread, *tensor.axes), tuple(over), body, tensor.note.renamed(f"{tensor.label}_part"))
