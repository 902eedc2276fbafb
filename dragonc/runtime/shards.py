"""Chooses how one call is cut over a mesh of devices, and prepares what this device runs. It knows nothing of torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import ArgumentError
from dragonc.ir.dims import evaluate_dim, extent
from dragonc.ir.signature import Definition
from dragonc.ir.types import DType
from dragonc.runtime.binding import Binding
from dragonc.runtime.stages import Runtime
from dragonc.sharding import LocalOp, Placement, Rule, Whole, find_rules, local_op, size_of, stages_along_time


class MeshAxis(NamedTuple):
    """`given` says how each tensor argument lies along this axis of the mesh."""

    devices: int
    rank: int
    given: Mapping[str, Placement]


class AxisLayout(NamedTuple):
    """How the arguments must lie along one axis of the mesh, and how the results then do. Any others are copies.

    Unless `is_cut`, every device does all the work.
    """

    arguments: Mapping[str, Placement]
    results: Sequence[Placement]
    is_cut: bool


@dataclass(frozen=True)
class Layout:
    """`stages` run in order, and the results of all but the last are gathered along the mesh's `time_axis`.

    They also take `numbers`, and empty boolean tensors of the shapes `empty`. `uncut` lists the arguments' dimensions
    along which the op has no rule.
    """

    axes: Sequence[AxisLayout]
    stages: Sequence[Runtime]
    time_axis: int | None
    numbers: Mapping[str, int]
    empty: Mapping[str, tuple[int, ...]]
    uncut: Sequence[tuple[str, int]]


class _Shardable:
    """An op for one device under the rules of some axes of the mesh. It keeps what is derived from it."""

    def __init__(self, runtime: Runtime, definition: Definition, along_time: tuple[LocalOp, int] | None) -> None:
        self.runtime, self.definition, self.along_time = runtime, definition, along_time
        self.under = cache(self._under)

    @cached_property
    def rules(self) -> list[Rule]:
        """A `vjp` op has no place for an exchange in its middle."""
        may_exchange = not (self.along_time or self.runtime.source.derivatives or self.runtime.inout)
        return [rule for rule in find_rules(self.definition.program) if may_exchange or not rule.scans]

    def _under(self, rule: Rule, devices: int) -> tuple[LocalOp, _Shardable]:
        local = local_op(self.definition, rule, devices)
        return local, _Shardable(self.runtime, local.definition, (local, devices) if rule.scans else self.along_time)

    @cached_property
    def stages(self) -> list[Runtime]:
        definitions = [self.definition]
        if self.along_time:
            local, devices = self.along_time
            definitions = stages_along_time(self.definition, local.loops, local.rank, devices)
        sources = list(map(Source.of, definitions))
        # The cotangents must get the names that they have in the whole op, whose consts are gone from this one.
        declared = [parameter.name for parameter in self.runtime.source.definition.signature.parameters]
        for derivative in self.runtime.source.derivatives:
            sources[-1] = sources[-1].vjp([name for _, name in derivative.wrt], avoid=declared)
        return [Runtime(source, self.runtime.tunes, self.runtime.options) for source in sources]


def _specialised(runtime: Runtime, variant: Variant) -> _Shardable:
    """Consts, absent arguments and `H|1` axes are settled first, since what they remove could stand in a rule's way."""
    source = Source.of(runtime.source.definition)
    return _Shardable(runtime, Definition(variant.signature(source.signature), pipeline.marked(source, variant)), None)


def lay_out(runtime: Runtime, binding: Binding, elements: Mapping[str, int], mesh: Sequence[MeshAxis]) -> Layout:
    """`binding` and `elements` describe the whole arguments."""
    wanted = {name for derivative in runtime.source.derivatives for _, name in derivative.wrt}
    variant = Variant(DType.FLOAT, binding.consts, binding.full, binding.absent - wanted)
    op: _Shardable = runtime.shardable(_specialised, variant)
    sizes, numbers, empty = dict(binding.sizes), {}, {}
    axes, uncut, time_axis = [], [], None
    for position, axis in enumerate(mesh):
        held = {name: at for name, at in axis.given.items() if isinstance(at, int)}
        options = [(rule, _with_gradients(op, rule)) for rule in op.rules if _lines_up(rule, sizes, axis.devices)]
        options = [(rule, layout) for rule, layout in options if held.items() & layout.arguments.items()]
        uncut += [item for item in held.items() if all(item not in layout.arguments.items() for _, layout in options)]
        whole = AxisLayout({}, [Whole.COPY] * len(runtime.signature.results), False)
        rule, layout = _cheapest(runtime, [*options, (None, whole)], axis, elements)
        axes.append(layout)
        if rule is None:
            continue
        time_axis = position if rule.scans else time_axis
        local, op = op.under(rule, axis.devices)
        for member, size, first in zip(rule.cut, local.sizes, local.firsts, strict=True):
            # These are the shares of torch.chunk, so the last ones may be short or empty.
            length = extent(size_of(member), sizes)
            share = -(-length // axis.devices)
            numbers[first] = min(axis.rank * share, length)
            sizes[size] = min(share, length - numbers[first])
        numbers[local.rank.name] = axis.rank
        empty[local.shape.name] = tuple(extent(dim, sizes) for dim in local.shape.shape)
    return Layout(axes, op.stages if numbers else [runtime], time_axis, numbers, empty, uncut)


def _lines_up(rule: Rule, sizes: Mapping[str, int], devices: int) -> bool:
    """Return whether each device holds whole groups, and all the members of those."""
    for fine, coarse, divisor in rule.groupings:
        members, groups, each = (evaluate_dim(dim, sizes) for dim in (size_of(fine), size_of(coarse), divisor))
        if members != groups * each or (each != 1 and groups % devices):
            return False
    return True


def _with_gradients(op: _Shardable, rule: Rule) -> AxisLayout:
    """A partial sum's cotangent is a copy, and a copy's gradient is a partial sum."""
    arguments, results = dict(rule.inputs), list(rule.results)
    names = [result.name for result in op.definition.signature.results]
    for derivative in op.runtime.source.derivatives:
        placements = dict(zip(names, results, strict=True))
        for name, cotangent in derivative.cotangents:
            arguments[cotangent.name] = placements[name] if isinstance(placements[name], int) else Whole.COPY
        names = [gradient for gradient, _ in derivative.wrt]
        results = [at if isinstance(at := arguments[name], int) else Whole.PARTIAL_SUM for _, name in derivative.wrt]
    return AxisLayout(arguments, results, True)


def _cheapest(
    runtime: Runtime, options: Sequence[tuple[Rule | None, AxisLayout]], axis: MeshAxis, elements: Mapping[str, int]
) -> tuple[Rule | None, AxisLayout]:
    """Return the first option that sends the fewest elements. An `inout` argument cannot be moved at all."""

    def moved(layout: AxisLayout) -> list[str]:
        changed = (name for name, at in axis.given.items() if at != layout.arguments.get(name, Whole.COPY))
        return [name for name in changed if axis.given[name] is not Whole.COPY or name in runtime.inout]

    possible = [option for option in options if not set(moved(option[1])) & set(runtime.inout)]
    if not possible:
        name = next(name for name in moved(options[-1][1]) if name in runtime.inout)
        raise ArgumentError(
            f"{runtime.name}: argument '{name}' is `inout`, but the op cannot run on it as it lies across the devices; "
            "replicate it, or shard it along an axis whose entries are independent"
        )
    return min(possible, key=lambda option: sum(elements[name] for name in moved(option[1])))
