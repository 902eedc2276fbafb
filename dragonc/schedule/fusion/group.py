"""The tensors that one kernel stores."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import inf

from dragonc.ir.nodes import Axis, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import fresh_axis
from dragonc.schedule.nest.inline import Root, root_axes
from dragonc.schedule.nest.nodes import Nest
from dragonc.schedule.tiling.search import TileSearch, Tiling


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

    @property
    def seconds(self) -> float:
        return self.tiling.price.seconds if self.tiling else inf

    @property
    def nest(self) -> Nest:
        assert self.tiling is not None
        return self.tiling.workloads.summary.nest

    def reads_from(self, other: "Group") -> bool:
        return any(root.tensor in self.loads for root in other.roots)


def lone_root(tensor: Tensor) -> tuple[Root, ...]:
    return (Root(tensor, root_axes(tensor)),)


def merged_roots(a: Group, b: Group, sizes: SizeFacts) -> tuple[Root, ...]:
    """Return the roots of both, over one grid. A kernel's scan is over a variable of its first root."""
    if _has_steps(b) and not _has_steps(a):
        a, b = b, a
    matched = _matching_variables(a, b, sizes)
    taken = {variable for root in a.roots for variable in root.variables}
    for variable in dict.fromkeys(variable for root in b.roots for variable in root.variables):
        if variable not in matched:
            matched[variable] = fresh_axis(variable.name, variable.size, taken)
            taken.add(matched[variable])
    return a.roots + tuple(Root(root.tensor, tuple(matched[v] for v in root.variables)) for root in b.roots)


def _has_steps(group: Group) -> bool:
    return any(group.nest.serial in write.spans for write in group.nest.writes)


def _matching_variables(a: Group, b: Group, sizes: SizeFacts) -> dict[Axis, Axis]:
    """Pair up root variables so that both kernels ask for the same elements, those of large tensors above all."""

    def positions(group: Group) -> dict[tuple[Tensor, int], list[Axis]]:
        owner = {
            piece: variable
            for root, write in zip(group.roots, group.nest.writes, strict=True)
            for variable, index in zip(root.variables, write.indices, strict=True)
            for piece in index.free
        }
        found: dict[tuple[Tensor, int], list[Axis]] = defaultdict(list)
        for tensor, indices in group.nest.elements:
            for position, index in enumerate(indices):
                owners = {owner.get(piece) for piece in index.free}
                if len(owners) == 1 and (variable := owners.pop()) is not None:
                    found[tensor, position].append(variable)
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
    if a.roots[0].tensor.shape == b.roots[0].tensor.shape:
        for other, own in zip(a.roots[0].variables, b.roots[0].variables, strict=True):
            if own not in matched and other not in matched.values():
                matched[own] = other
    return matched
