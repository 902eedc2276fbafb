"""A scan's counters, and the moves between a whole tensor and the slice of it that one step sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dragonc.frontend import syntax
from dragonc.frontend.diagnostics import SourceError
from dragonc.ir.dims import Dim, Shape
from dragonc.ir.nodes import Axis, Expr, Note, Scan, Stack, Tensor
from dragonc.ir.scalars import apply, guarded
from dragonc.ir.segments import in_segment
from dragonc.ir.tensors import axes_of, compute, fresh_axes, read


class Counter(NamedTuple):
    """An index that has one `value` in each step: the step itself, or the number of its segment."""

    name: str
    size: Dim
    value: Expr
    is_step: bool


@dataclass(frozen=True)
class Slice:
    """A name inside its scan: this step's `value`, and the axes, in order, that the scan's `counters` stand on."""

    value: Tensor
    counters: Mapping[int, Counter]

    @property
    def shape(self) -> Shape:
        shape = list(self.value.shape)
        for axis, counter in self.counters.items():
            shape.insert(axis, counter.size)
        return tuple(shape)

    def read(self, node: syntax.Subscript, indices: Sequence[Expr]) -> Expr:
        for axis, counter in self.counters.items():
            if indices[axis] is not counter.value:
                message = f"inside its scan, `{node.name}` can be read only at the current `{counter.name}`"
                earlier = "keep earlier values in a name defined before the scan"
                fix = earlier if counter.is_step else "nothing passes between segments; read it after the scan"
                raise SourceError(node.indices[axis].at, message, fix)
        return read(self.value, [index for axis, index in enumerate(indices) if axis not in self.counters])


def counters_on(target: syntax.AssignmentTarget, counters: Sequence[Counter]) -> dict[int, Counter]:
    """Return the counters that stand on a left side, by axis."""
    by_name = {counter.name: counter for counter in counters}
    for binder in target.binders:
        if binder.name in by_name and binder.limit is not None:
            raise SourceError(binder.at, f"the scan already gives `{binder.name}` its range", "drop the `< ...`")
    return {axis: by_name[binder.name] for axis, binder in enumerate(target.binders) if binder.name in by_name}


def move_axis(tensor: Tensor, source: int, destination: int, note: Note) -> Tensor:
    axes = axes_of(tensor)
    moved = list(axes)
    moved.insert(destination, moved.pop(source))
    return compute(moved, read(tensor, axes), note)


def stack(scan: Scan, stacked: Slice, note: Note) -> Tensor:
    """Return a name's values at every step. They are 0 where the step is in no segment, or not in the one named."""
    like = list(axes_of(stacked.value))
    for axis, counter in stacked.counters.items():
        like.insert(axis, Axis(counter.name, counter.size, 0))
    axes = fresh_axes(like, ())
    by_role = {counter.is_step: axes[axis] for axis, counter in stacked.counters.items()}
    step, segment = by_role[True], by_role.get(False)
    value = read(Stack(scan, stacked.value), [step, *(axis for axis in axes if axis not in (step, segment))])
    if scan.segments:
        number = read(scan.segments.numbers, (step,))
        value = guarded(apply("eq", number, segment) if segment else in_segment(scan.segments, step), value)
    return compute(axes, value, note)
