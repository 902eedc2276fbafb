"""The tensors that one kernel stores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from dragonc.ir.nodes import Apply, Axis, Const, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.tensors import shape_of
from dragonc.schedule.nest.nodes import CutAxis, Nest
from dragonc.schedule.nest.roots import Root, root_axes
from dragonc.schedule.tiling.search import TileSearch, Tiling
from dragonc.schedule.tiling.specialised import specialised_tilings


@dataclass(frozen=True, eq=False)
class Group:
    """One kernel. `loads` are the tensors in memory that it reads, and `inlines` those that it computes."""

    roots: tuple[Root, ...]
    loads: tuple[Tensor, ...]
    inlines: tuple[Tensor, ...]
    searches: tuple[TileSearch, ...]

    @cached_property
    def tiling(self) -> Tiling | None:
        """It is searched for only on demand, since `least_seconds` rules many kernels out."""
        tilings = filter(None, [search.best(thorough=False) for search in self.searches])
        return min(tilings, key=lambda tiling: tiling.price.seconds, default=None)

    @cached_property
    def least_seconds(self) -> float:
        return min([search.least_seconds() for search in self.searches], default=inf)

    @cached_property
    def _specialised_seconds(self) -> float:
        tilings = (tiling for search in self.searches for tiling in specialised_tilings(search, thorough=False))
        return min([tiling.price.seconds for tiling in tilings], default=inf)

    @property
    def seconds(self) -> float:
        return min(self.tiling.price.seconds, self._specialised_seconds) if self.tiling else inf

    @property
    def nest(self) -> Nest:
        assert self.tiling is not None
        return self.tiling.workloads.summary.nest

    @cached_property
    def cut_nest(self) -> Nest:
        """The kernel with an axis of a result cut in two, if it has such a version, even a slower one."""
        nests = (search.summary.nest for search in self.searches)
        return next((nest for nest in (self.nest, *nests) if _cuts(self.roots, nest)), self.nest)

    @cached_property
    def cuts(self) -> list[CutAxis]:
        return _cuts(self.roots, self.cut_nest)

    def reads_from(self, other: "Group") -> bool:
        return any(root.tensor in self.loads for root in other.roots)


def lone_root(tensor: Tensor) -> tuple[Root, ...]:
    return (Root(tensor, root_axes(tensor)),)


def merged_roots(a: Group, b: Group, sizes: SizeFacts) -> tuple[Root, ...]:
    """Return the roots of both, over one grid. A kernel's scan is over a variable of its first root."""
    if _has_steps(b) and not _has_steps(a):
        a, b = b, a
    matched = _matching_variables(a, b, sizes)
    cuts = _cuts_to_keep(a, set(matched.values())), _cuts_to_keep(b, set(matched))
    taken = {variable for root in a.roots for variable in root.variables}.union(
        *(cut.pieces for cut in cuts[0].values())
    )
    for variable in (
        *(v for root in b.roots for v in root.variables),
        *(v for cut in cuts[1].values() for v in cut.pieces),
    ):
        if variable not in matched:
            matched[variable] = fresh_axis(variable.name, variable.size, taken)
            taken.add(matched[variable])
    moved = (CutAxis(matched[c.whole], matched[c.group], matched[c.within], c.slots) for c in cuts[1].values())
    shared = {cut.whole: cut for cut in moved} | cuts[0]
    roots = a.roots + tuple(Root(root.tensor, tuple(matched[v] for v in root.variables)) for root in b.roots)
    if not all(_stay_apart(root, shared) for root in roots):
        shared = {}
    return tuple(replace(root, cuts=tuple(shared[v] for v in root.variables if v in shared)) for root in roots)


def _cuts_to_keep(group: Group, matched: set[Axis]) -> dict[Axis, CutAxis]:
    """A result by tokens meets one by chunks and steps where its own axis is cut alike."""
    needed = [cut for cut in group.cuts if cut.whole not in matched and not matched.isdisjoint(cut.pieces)]
    return {cut.whole: cut for cut in (*needed, *(cut for root in group.roots for cut in root.cuts))}


def _stay_apart(root: Root, cuts: Mapping[Axis, CutAxis]) -> bool:
    """If two of a root's axes shared a variable, only its diagonal would be stored."""
    pieces = [
        piece for variable in root.variables for piece in (cuts[variable].pieces if variable in cuts else [variable])
    ]
    return len(set(pieces)) == len(pieces) and cuts.keys().isdisjoint(pieces)


def _has_steps(group: Group) -> bool:
    return any(group.nest.serial in write.spans for write in group.nest.writes)


def _cuts(roots: Sequence[Root], nest: Nest) -> list[CutAxis]:
    own = {variable for root in roots for variable in root.variables}
    found = [cut for cut in nest.slot_cuts if own.isdisjoint(cut.pieces)]
    for root, write in zip(roots, nest.writes, strict=True):
        for variable, index in zip(root.variables, write.indices if write.point is None else (), strict=False):
            match index:
                case Apply("add", (Apply("mul", (Axis() as outer, Const(length))), Axis() as inner)):
                    is_cut = inner.size == length and {outer, inner}.isdisjoint(root.variables) and not root.chunks
                    found += [CutAxis(variable, outer, inner)] * is_cut
    return found


def _matching_variables(a: Group, b: Group, sizes: SizeFacts) -> dict[Axis, Axis]:
    """Pair up root variables so that both kernels ask for the same elements, those of large tensors above all."""

    def positions(group: Group) -> dict[tuple[Tensor, int], list[Axis]]:
        pieces = {piece for cut in group.cuts for piece in cut.pieces}
        owner = {
            piece: variable
            for root, write in zip(group.roots, group.cut_nest.writes, strict=True)
            for variable, index in zip(
                root.variables, write.indices if write.point is None else write.point, strict=True
            )
            for piece in index.free
        }
        found: dict[tuple[Tensor, int], list[Axis]] = defaultdict(list)
        for tensor, indices in group.cut_nest.elements:
            for position, index in enumerate(indices):
                owners = {owner.get(piece) for piece in index.free}
                if len(owners) == 1 and (variable := owners.pop()) is not None:
                    found[tensor, position].append(variable)
                if isinstance(index, Axis) and index in pieces and index is not owner[index]:
                    found[tensor, position].append(index)
        return found

    votes: dict[tuple[Axis, Axis], int] = defaultdict(int)
    in_a = positions(a)
    for key, variables in positions(b).items():
        for pair in dict.fromkeys((own, other) for own in variables for other in in_a.get(key, ())):
            if pair[0].size == pair[1].size:
                votes[pair] += sizes.elements(key[0].shape) + 1
    matched: dict[Axis, Axis] = {}
    for own, other in sorted(votes, key=lambda pair: -votes[pair]):
        if own not in matched and other not in matched.values():
            matched[own] = other
    if shape_of(a.roots[0].variables) == shape_of(b.roots[0].variables):
        for other, own in zip(a.roots[0].variables, b.roots[0].variables, strict=True):
            if own not in matched and other not in matched.values():
                matched[own] = other
    return matched
