"""Splits a long reduction with few results into partial ones that run side by side.

before: y = sum[i < 65536](x[i])
after:  part[p < 8] = sum[i < 8192](x[8192 * p + i]);  y = sum[p](part[p])

Under a mask on a length the parts are short, however many that makes, so that a short length is shared out too.
"""

from collections.abc import Iterator

from dragonc.ir.analysis.zeros import selection
from dragonc.ir.dims import ceil_div, product
from dragonc.ir.nodes import Axis, Expr, Read, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import apply, as_expr, fresh_axis, identity, in_range, where
from dragonc.ir.tensors import shape_of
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
        yield Parts(tensor, parts, sizes).split()
        parts *= 2 if parts < 8 else 4


def ends_at_length(tensor: Reduce) -> bool:
    masks = length_limits(selection(tensor.body, identity(tensor.op, tensor.kind).value))
    return len(tensor.over) == 1 and bool(limits_on(tensor.over[0], masks))


class Parts:
    """A division of reduced axes. Leading ones are shared out whole, and the next one in pieces.

    `spread` numbers the parts, and `over` runs within one, which has `length` terms.
    """

    def __init__(self, tensor: Reduce, parts: int, sizes: SizeFacts, longest_grain: int = _GRAIN) -> None:
        self.tensor = tensor
        spread: list[Axis] = []
        over = list(tensor.over)
        while len(over) > 1 and sizes.estimate(over[0].size) <= parts:
            parts //= max(sizes.estimate(over[0].size), 1)
            spread.append(over.pop(0))
        self._positions: dict[Axis, Expr] = {}
        leading = as_expr(over[0].size)
        if parts > 1:
            axis, taken = over[0], {*tensor.axes, *tensor.over}
            grain = min(longest_grain, _GRAIN) if len(over) == 1 else 1
            length = ceil_div(axis.size, parts * grain) * grain
            part = fresh_axis("part", ceil_div(axis.size, length) if isinstance(length, int) else parts, taken)
            over[0] = fresh_axis(axis.name, length, {*taken, part})
            self._positions[axis] = part * as_expr(length) + over[0]
            leading = apply("maximum", apply("minimum", leading - part * as_expr(length), length), 0)
            spread.append(part)
        self.spread, self.over = tuple(spread), tuple(over)
        self.length = leading * as_expr(product(shape_of(over[1:])))

    def partial(self, body: Expr, suffix: str = "part") -> Reduce:
        """Return the tensor's reduction of `body` for each part."""
        tensor = self.tensor
        for axis, position in self._positions.items():
            body = where(
                in_range(position, axis.size), substitute(body, {axis: position}), identity(tensor.op, body.kind)
            )
        note = tensor.note.renamed(f"{tensor.label}_{suffix}")
        return Reduce(tensor.op, (*self.spread, *tensor.axes), self.over, body, note)

    def total(self, term: Expr) -> Reduce:
        return Reduce(self.tensor.op, self.tensor.axes, self.spread, term, self.tensor.note)

    def split(self) -> tuple[Reduce, Reduce]:
        """Return the partial results, and their total."""
        partial = self.partial(self.tensor.body)
        return partial, self.total(Read(partial, partial.axes))
