"""Lets a kernel that works row by row also sum its columns, as the gradient of a bias or a norm's gain needs.

    before: one kernel for d_x[t, e], and another for d_gain[e] = sum[t](d_y[t, e] * x[t, e])
    after:  one kernel for d_x[t, e] and part[chunk, e], and a small one for d_gain[e] = sum[chunk](part[chunk, e])

Each program steps through a chunk of rows and leaves one row of partial results, which a small kernel then adds up.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from dragonc.ir.analysis.affine import COMBINE
from dragonc.ir.analysis.products import operand_factors
from dragonc.ir.dims import ceil_div
from dragonc.ir.nodes import Axis, Carry, Compute, Final, Loop, Read, Reduce, Scan, Step, Tensor
from dragonc.ir.scalars import apply, fresh_axis, identity, in_range, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import filled, shape_of
from dragonc.ir.traverse import substitute
from dragonc.schedule.fusion.group import Group, lone_root, merged_roots
from dragonc.schedule.fusion.partition import Partition
from dragonc.schedule.fusion.splitting import ends_at_length
from dragonc.schedule.nest.roots import ChunkedAxis, Root

_CHUNK_LENGTHS = (16, 32, 64, 128)
# Fewer terms take less time to read again than the second kernel takes to launch.
_FEWEST_TERMS = 2**22

MayMerge = Callable[[Group, Group], bool]


def reduce_alongside(partition: Partition, may_merge: MayMerge) -> None:
    """This comes last in the search, since a kernel that steps through chunks merges with no other."""
    if partition.has_updates:
        return
    guests: dict[Tensor, dict[Reduce, None]] = defaultdict(dict)  # By the host's first root.
    for tensor in partition.tensors():
        # A loop through a chunk's steps would not stop at a length.
        if isinstance(tensor, Reduce) and not ends_at_length(tensor):
            for host in _hosts(partition, tensor):
                if _variables_in(partition, tensor, host, may_merge):
                    guests[host.roots[0].tensor][tensor] = None
    for root, tensors in guests.items():
        # Sums that share a kernel gain only if all of them leave it.
        if not _try(partition, root, list(tensors), may_merge) and len(tensors) > 1:
            for tensor in tensors:
                _try(partition, root, [tensor], may_merge)


def _terms(tensor: Reduce) -> Compute:
    return Compute((*tensor.over, *tensor.axes), tensor.body, tensor.note, False)


def _hosts(partition: Partition, tensor: Reduce) -> list[Group]:
    """Return the kernels without products or scans that read or write one of the reduction's large operands."""
    sizes, terms = partition.setting.sizes, _terms(tensor)
    if not (tensor.axes and sizes.knows(*terms.shape)) or operand_factors(tensor):
        return []
    large = [load for load in partition.reach((terms,))[0] if sizes.elements(load.shape) >= _FEWEST_TERMS]
    near = dict.fromkeys(group for load in large for group in (partition.group_of.get(load), *partition.users(load)))
    return [group for group in near if group and group.tiling and not (group.tiling.work.products or group.nest.serial)]


def _variables_in(partition: Partition, tensor: Reduce, host: Group, may_merge: MayMerge) -> dict[Axis, Axis] | None:
    """Return the host's variable for each axis of the terms, if its results span them all and none needs the total."""
    terms, sizes = _terms(tensor), partition.setting.sizes
    own = [root for root in host.roots if not root.chunks]
    if max(sizes.elements(root.tensor.shape) for root in own) < sizes.elements(terms.shape):
        return None
    makers, alone = partition.computing(tensor), partition.evaluate(lone_root(terms))
    # The host will also wait for all that the terms read, and the makers for the host.
    if not makers or not {host, *partition.upstream([host, alone])}.isdisjoint(makers):
        return None
    if alone.tiling is None or alone.nest.serial or not may_merge(host, alone):
        return None
    variables = merged_roots(partition.evaluate(tuple(own)), alone, sizes)[-1].variables
    is_spanned = {variable for root in own for variable in root.variables}.issuperset(variables)
    return dict(zip(terms.axes, variables, strict=True)) if is_spanned else None


def _try(partition: Partition, root: Tensor, tensors: Sequence[Reduce], may_merge: MayMerge) -> bool:
    before = best = partition.snapshot()
    for length in _CHUNK_LENGTHS:
        for tensor in tensors:
            if (host := partition.group_of.get(root)) and (own := _variables_in(partition, tensor, host, may_merge)):
                _attach(partition, tensor, host, own, length)
        if partition.cost(partition.groups()) < 0.99 * partition.cost(best.groups):
            best = partition.snapshot()
        partition.restore(before)
    partition.restore(best)
    return best is not before


def _attach(partition: Partition, tensor: Reduce, host: Group, variables: dict[Axis, Axis], length: int) -> None:
    along = max(reversed(tensor.over), key=lambda axis: partition.setting.sizes.estimate(axis.size))
    rows, taken = variables[along], {variable for root in host.roots for variable in root.variables}
    fresh = ChunkedAxis(rows, fresh_axis("chunk", ceil_div(rows.size, length), taken), length)
    chunks = next((root.chunks for root in host.roots if root.chunks), fresh)
    if chunks.rows is rows:
        partial, total = _in_chunks(tensor, along, chunks.length)
        kept = tuple(chunks.chunk if axis is along else variable for axis, variable in variables.items())
        partition.redefine(tensor, total, host, Root(partial, kept, chunks))


def _in_chunks(tensor: Reduce, along: Axis, length: int) -> tuple[Final, Reduce]:
    chunk = fresh_axis("chunk", ceil_div(along.size, length), {*tensor.axes, *tensor.over})
    spread = tuple(chunk if axis is along else axis for axis in tensor.over)
    axes, note = (*spread, *tensor.axes), tensor.note.renamed(f"{tensor.label}_part")
    loop, nothing = Loop.fresh(f"{along.name}_step", length), identity(tensor.op, tensor.kind)
    row = chunk * length + Step(loop)
    term = where(in_range(row, along.size), substitute(tensor.body, {along: row}), nothing)
    so_far = Carry(loop, 0, shape_of(axes), tensor.kind, note.name)
    updated = Compute(axes, apply(COMBINE[tensor.op], Read(so_far, axes), term), note, False)
    start = filled(so_far.shape, nothing, note)
    form = ScanForm(ScanKind.WITHIN_CHUNK, f"reduced in chunks of {length}")
    partial = Final(Scan(loop, False, (so_far,), (start,), (updated,), note, form, None), 0)
    return partial, Reduce(tensor.op, tensor.axes, spread, Read(partial, axes), tensor.note)
