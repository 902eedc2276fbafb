"""Lets the kernel that replays a scan also form the sums of its states, so that no state is stored for every step.

before: d_b[t, n] = sum[d](d_s[t, d, n] * x[t, d]);  d_a[d, n] = sum[t](d_s[t, d, n] * s[t, d, n])
after:  part[t, g, n] sums the 32 values of d that program g holds, and d_b sums that over g;  d_a is a running total
"""

from collections.abc import Iterator, Sequence
from math import prod

from dragonc.ir.dims import Shape, power_of_two_above
from dragonc.ir.nodes import Axis, Carry, Compute, Final, Loop, Read, Reduce, Scan, Stack, Step, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import zero
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import axes_of, filled, fresh_axes, shape_of
from dragonc.ir.traverse import reads, substitute
from dragonc.schedule.graph import Graph
from dragonc.schedule.nest.nodes import TileSum

# The entries of state that one program holds: of all the steps of a period together, and of one step.
_ENTRIES_IN_PARALLEL, _ENTRIES_IN_SEQUENCE = 8192, 16384
# A smaller state is shared out further, until there are this many programs or each has this few entries.
_FEWEST_PROGRAMS, _FEWEST_ENTRIES = 128, 2048

# For each axis of a tensor that is as large as a scan's states: which axis of the states it is. The step is axis 0.
_Roles = tuple[int, ...]


def offer_tile_sums(roots: Sequence[Tensor], graph: Graph, sizes: SizeFacts) -> None:
    tensors = graph.computed(roots)
    for replay in dict.fromkeys(t.scan for t in tensors if isinstance(t, Stack) and t.scan.form.period):
        shape = max((carry.shape for carry in replay.carries), key=sizes.elements)
        sums = _sums_of_states(replay, (replay.loop.length, *shape), tensors, graph)
        # Sums over the steps need no tile of their own.
        summed = {roles[axis] for total, roles in sums.items() for axis in total.over if 0 not in _over(total, roles)}
        widths = {role: power_of_two_above(sizes.estimate(shape[role - 1])) for role in sorted(summed)}
        own = [t for t in tensors if isinstance(t, Stack) and (t.scan is replay or t.scan.form.follows_replay)]
        whole = {role for stack in own for role in _joined_roles(graph.scan_body(stack.scan, ()), shape)}
        if replay.form.is_elementwise:
            most = _ENTRIES_IN_PARALLEL // replay.form.period
        else:
            most = min(max(sizes.elements(shape) // _FEWEST_PROGRAMS, _FEWEST_ENTRIES), _ENTRIES_IN_SEQUENCE)
        most //= prod(power_of_two_above(sizes.estimate(shape[role - 1])) for role in whole)
        free = [role for role in widths if role not in whole]
        while prod(widths[role] for role in free) > max(most, 1):
            widths[max(free, key=widths.__getitem__)] //= 2
        for total, roles in sums.items():
            if 0 in _over(total, roles):
                graph.definitions[total] = _by_running_total(total, roles, replay)
            elif not all(_fits(axis, widths[roles[axis]], sizes) for axis in total.over):
                graph.definitions[total] = _by_tiles(total, [widths[roles[axis]] for axis in total.over])


def _joined_roles(body: Sequence[Tensor], shape: Shape) -> Iterator[int]:
    """Yield the axes of the state along which a step joins its entries, and which one program must therefore span."""
    for tensor in body:
        own = axes_of(tensor)
        for source in (source for source in reads(tensor) if source.tensor.loops and source.tensor.shape == shape):
            for position, index in enumerate(source.indices):
                if index not in (own[position : position + 1] if tensor.shape == shape else own):
                    yield position + 1


def _over(total: Reduce, roles: dict[Axis, int]) -> list[int]:
    return [roles[axis] for axis in total.over]


def _fits(axis: Axis, width: int, sizes: SizeFacts) -> bool:
    most = sizes.upper_bound(axis.size)
    return most is not None and most <= width


def _sums_of_states(
    replay: Scan, shape: Shape, tensors: Sequence[Tensor], graph: Graph
) -> dict[Reduce, dict[Axis, int]]:
    """Mark the tensors that are as large as the states as fused, and return their sums with the role of each axis."""
    known: dict[Tensor, _Roles] = {}
    sums = {}
    for tensor in tensors:
        if isinstance(tensor, Stack) and tensor.shape == shape:
            if tensor.scan is replay or tensor.scan.form.follows_replay:
                known[tensor] = tuple(range(len(shape)))
        elif isinstance(tensor, Compute | Reduce) and tensor not in graph.definitions:
            axes = tensor.axes + (tensor.over if isinstance(tensor, Reduce) else ())
            whole = (r for r in reads(tensor) if r.tensor in known and len(r.indices) == len(axes))
            if source := next((r for r in whole if set(r.indices) == set(axes)), None):
                roles = {axis: known[source.tensor][source.indices.index(axis)] for axis in axes}
                if isinstance(tensor, Compute):
                    known[tensor] = tuple(roles.values())
                elif tensor.op == "sum":
                    sums[tensor] = roles
    graph.fused.update(known)
    return sums


def _by_tiles(total: Reduce, widths: Sequence[int]) -> Reduce:
    part = TileSum(total.over, tuple(widths), total.axes, total.body, total.note.renamed(f"{total.label}_part"))
    tiles = fresh_axes([Axis("tile", size, 0) for size in part.shape[: len(widths)]], total.axes)
    return Reduce("sum", total.axes, tiles, Read(part, (*tiles, *total.axes)), total.note)


def _by_running_total(total: Reduce, roles: dict[Axis, int], replay: Scan) -> Tensor:
    step, *axes = sorted(roles, key=roles.__getitem__)
    loop, note = Loop.fresh(step.name, step.size), total.note.renamed(f"{total.label}_part")
    so_far = Carry(loop, 0, shape_of(axes), total.kind, note.name)
    updated = Compute(tuple(axes), Read(so_far, tuple(axes)) + substitute(total.body, {step: Step(loop)}), note, False)
    segment = fresh_axes([Axis("segment", replay.segments.count, 0)] if replay.segments else [], axes)
    start = filled((*shape_of(segment), *so_far.shape), zero(total.kind), note)
    form = ScanForm(ScanKind.ELEMENTWISE, "a running total")
    running = Scan(loop, not replay.reverse, (so_far,), (start,), (updated,), note, form, replay.segments)
    part = Read(Final(running, 0), (*segment, *axes))
    if others := (*segment, *(axis for axis in total.over if axis is not step)):
        return Reduce("sum", total.axes, others, part, total.note)
    return Compute(total.axes, part, total.note, False)
