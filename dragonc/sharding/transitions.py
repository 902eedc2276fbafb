"""Derives the linear map from a scan's first state to its last, where its update is affine.

    before: s[i, j] = s[i, j] + k[t, i] * (v[t, j] - sum[m](k[t, m] * s[m, j]))
    after:  s[from, i] = s[from, i] + k[t, i] * -sum[m](k[t, m] * s[from, m])        starting from (from == i)

The terms that lack the state are dropped, and the rest runs on each unit vector of the one axis whose entries mix. An
axis that the map treats alike, as it does `j`, keeps one entry.

It holds if the map is in f32's range, as a chunk's decay must be. A reset by `where` has no such map: its product with
0 would let a NaN through.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dragonc.ir.analysis.dependence import Dependence
from dragonc.ir.batching import batch_roots
from dragonc.ir.nodes import Axis, Compute, Const, Expr, Final, Input, Loop, Node, Note, Reduce, Scan, Tensor
from dragonc.ir.scalars import apply, fresh_axis, promote, zero
from dragonc.ir.tensors import axes_for, compute, filled, read, reduction
from dragonc.ir.traverse import all_nodes, reads, replace, transform
from dragonc.ir.types import DType, Kind
from dragonc.sharding.classes import AxisClasses
from dragonc.sharding.linear import NotAffineError, with_constant_terms
from dragonc.sharding.resizing import Share, resized


class Transition(NamedTuple):
    """What the carry `source` at the start adds to the carry `target` at the end.

    `along` gives the target's dimension for each of the source's, or None for the one that mixes. `tensor` has the
    target's dimensions, after one for that.
    """

    source: int
    target: int
    along: tuple[int | None, ...]
    tensor: Tensor

    def applied(self, tensor: Tensor, before: Sequence[Expr], state: Tensor, axes: Sequence[Axis]) -> Expr:
        """Return the addition at `axes`, where `tensor` holds this map at the leading indices `before`."""
        mixing = [
            fresh_axis("source", size, axes) for size, at in zip(state.shape, self.along, strict=True) if at is None
        ]
        own = [0 if size == 1 else axis for axis, size in zip(axes, self.tensor.shape[len(mixing) :], strict=True)]
        entry = read(state, [mixing[0] if at is None else axes[at] for at in self.along])
        return reduction("sum", mixing, read(tensor, [*before, *mixing, *own]) * entry, axes, Note(state.label))


def transitions_of(scan: Scan) -> list[Transition]:
    """Raise NotAffineError unless there are such maps."""
    if any(carry.kind is not Kind.FLOAT for carry in scan.carries):
        raise NotAffineError
    starts = tuple(Input(f"start of {carry.slot}", carry.shape, DType.F32, None) for carry in scan.carries)
    loop = Loop.fresh(scan.loop.name, scan.loop.length)
    homogeneous = Scan(scan.loop, scan.reverse, scan.carries, starts, _linear_parts(scan), scan.note, scan.form, None)
    finals = replace([Final(homogeneous, position) for position in range(len(starts))], {scan.loop: loop})
    dependence = Dependence(finals)
    moving = dependence.dependents(starts)
    classes = AxisClasses([node for node in dependence.nodes if node in moving or _is_over(node, loop)])
    found = []
    for source, start in enumerate(starts):
        reached = dependence.dependents([start])
        targets = {target: final for target, final in enumerate(finals) if final in reached}
        found += _from_one_carry(source, starts, targets, classes, scan.note)
    return found


def _is_over(node: Node, loop: Loop) -> bool:
    return isinstance(node, Scan) and node.loop is loop


def _linear_parts(scan: Scan) -> tuple[Tensor, ...]:
    moving: set[Tensor] = set(scan.carries)

    def linear(node: Node) -> Node | None:
        if not isinstance(node, Tensor) or moving.isdisjoint(each.tensor for each in reads(node)):
            return None
        if not (isinstance(node, Compute) or (isinstance(node, Reduce) and node.op == "sum")):
            raise NotAffineError
        body = with_constant_terms(node.body, moving, lambda term: zero(term.kind), may_drop=False)
        moving.add(changed := node.with_children([body, *node.children[1:]]))
        return changed

    return tuple(
        update if update in moving else filled(update.shape, 0.0, scan.note)
        for update in transform(scan.updates, linear)
    )


def _from_one_carry(
    source: int, starts: Sequence[Input], targets: Mapping[int, Final], classes: AxisClasses, note: Note
) -> list[Transition]:
    members = classes.of_dimensions(starts[source])
    summed = {member for node in classes.nodes if isinstance(node, Tensor) for member in classes.summed_by(node)}
    mixing = [at for at, member in enumerate(members) if member in summed or not classes.can_cut([member])]
    if len(mixing) > 1:  # The map would be the square of a matrix.
        raise NotAffineError
    alike = [member for at, member in enumerate(members) if at not in mixing and member not in classes.valued]
    done = resized(classes, dict.fromkeys(alike, Share(1, Const(0))))
    narrow: list[Input] = [done[start] for start in starts]
    roots: list[Tensor] = [done[final] for final in targets.values()]
    start, axes = narrow[source], axes_for(narrow[source].shape)
    first = filled(start.shape, 1.0, note)
    for position in mixing:
        taken = {node for node in all_nodes(roots) if isinstance(node, Axis)}
        unit = fresh_axis("source", start.shape[position], taken)
        start, roots = batch_roots(roots, start, unit)
        first = compute((unit, *axes), promote(apply("eq", unit, axes[position]), Kind.FLOAT), note)
    roots = replace(roots, {other: filled(other.shape, 0.0, note) for other in narrow} | {start: first})

    def along(final: Final) -> tuple[int | None, ...]:
        own = classes.of_dimensions(final)
        return tuple(None if at in mixing else own.index(member) for at, member in enumerate(members))

    return [
        Transition(source, target, along(final), root)
        for (target, final), root in zip(targets.items(), roots, strict=True)
    ]
