"""One way to divide a program among kernels: which tensors are in memory, and which kernel stores each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dragonc.ir.nodes import Compute, Final, InvertibleRead, Scatter, Stack, Tensor, Update
from dragonc.ir.traverse import all_tensors, postorder, reads
from dragonc.schedule.fusion.group import Group, lone_root
from dragonc.schedule.graph import Graph
from dragonc.schedule.nest.inline import build_nests
from dragonc.schedule.nest.nodes import TileSum
from dragonc.schedule.nest.roots import Root
from dragonc.schedule.nest.variables import Inlining
from dragonc.schedule.prepare.storage import StorageFormats
from dragonc.schedule.tiling.pattern import NestSummary, Setting
from dragonc.schedule.tiling.search import TileSearch

# What a byte of scratch costs beyond its traffic, in seconds. It settles near ties in favour of less memory.
RENT = 0.1e-12
# Scratch is bulky if it is more than this many times the largest argument or result.
_BULKY = 4
# At the start, a chain of element-wise tensors is cut after this many.
_LONGEST_FIRST_CHAIN = 24


class Snapshot(NamedTuple):
    groups: list[Group]
    stored: set[Tensor]
    definitions: dict[Tensor, Tensor]


class Partition:
    """`required` are stored whatever it costs. `on_host` are in memory too, but host loops compute them."""

    def __init__(
        self,
        graph: Graph,
        setting: Setting,
        storage: StorageFormats,
        required: Sequence[Tensor],
        on_host: Sequence[Final | Stack],
    ) -> None:
        self.graph, self.setting, self.storage, self.on_host = graph, setting, storage, on_host
        self.external = {*graph.given, *on_host}
        self.required = dict.fromkeys(tensor for tensor in required if tensor not in self.external)
        own_sizes = [setting.sizes.elements(tensor.shape) for tensor in (*self.external, *self.required)]
        self._bulky_elements = _BULKY * max(own_sizes, default=0)
        self.has_updates = any(isinstance(tensor, Update) for tensor in self.required)
        # The rows in slots are never stored where a formula gives them, since that shows which of them lie in a run.
        tables = (r for tensor in all_tensors(self.required) for r in reads(tensor) if isinstance(r, InvertibleRead))
        rows = {read.inverse if read.is_total else read.tensor for read in tables}
        self.formulas = graph.formulas | {tensor for tensor in rows if isinstance(tensor, Compute) and not tensor.keep}
        self.stored: set[Tensor] = set()
        self.group_of: dict[Tensor, Group] = {}
        self._users: dict[Tensor, dict[Group, None]] = defaultdict(dict)
        self._rents: dict[Group, float] = {}
        self.evaluated: dict[tuple[tuple[Root, ...], tuple[Tensor, ...]], Group] = {}

    def start(self) -> list[Tensor]:
        """Store every reduction and shared tensor, and return the tensors that no kernel can compute."""
        tensors, graph = self.tensors(), self.graph
        readers = Counter(operand for tensor in tensors for operand in graph.operands(tensor))
        chain: dict[Tensor, int] = defaultdict(int)
        for tensor in tensors:
            definition = graph.definition(tensor)
            if isinstance(definition, Scatter | TileSum) or (isinstance(definition, Compute) and definition.keep):
                self.required[tensor] = None
            length = 1 + sum(chain[read.tensor] for read in reads(definition))
            shared = readers[tensor] > 1 and not self.external.issuperset(graph.operands(tensor))
            simple = isinstance(definition, Compute) and not shared and length <= _LONGEST_FIRST_CHAIN
            simple = (simple and tensor not in graph.snapshots) or tensor in self.formulas
            if (simple or tensor in graph.fused) and tensor not in self.required:
                chain[tensor] = length
            else:
                self.stored.add(tensor)
        self.separate()
        while True:  # What is stored to make one kernel fit gets a kernel that must fit too.
            count = len(self.stored)
            failed = [tensor for tensor in tensors if tensor in self.stored and not self._make_feasible(tensor)]
            if len(self.stored) == count:
                return failed

    def _make_feasible(self, tensor: Tensor) -> bool:
        group = self.group_of[tensor]
        if group.tiling is None and group.inlines:
            self.stored.update(group.inlines)
            users = list(dict.fromkeys(user for other in group.inlines for user in self.users(other)))
            every = [*map(lone_root, group.inlines), *(user.roots for user in users)]
            self.commit(users, list(map(self.evaluate, every)))
        return self.group_of[tensor].tiling is not None

    # --- What there is

    def tensors(self) -> list[Tensor]:
        reached = postorder(self.required, lambda t: () if t in self.external else self.graph.operands(t))
        return [tensor for tensor in reached if tensor not in self.external]

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def users(self, tensor: Tensor) -> list[Group]:
        """Return the kernels that load or inline it."""
        return list(self._users[tensor])

    def computing(self, tensor: Tensor) -> list[Group]:
        """Return the kernel that stores it, or those that inline it."""
        return [self.group_of[tensor]] if tensor in self.stored else self.users(tensor)

    def is_optional(self, tensor: Tensor) -> bool:
        return tensor in self.stored and tensor not in self.required

    def reach(self, own: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return what a kernel that stores `own` loads, and what it inlines."""

        def is_loaded(tensor: Tensor) -> bool:
            return tensor not in own and (tensor in self.stored or tensor in self.external)

        reached = postorder(own, lambda tensor: () if is_loaded(tensor) else self.graph.operands(tensor))
        return tuple(filter(is_loaded, reached)), tuple(t for t in reached if t not in own and not is_loaded(t))

    # --- Order

    def producers(self, group: Group) -> list[Group]:
        """Return the kernels that it waits for, among them those that read what it overwrites."""
        awaited = postorder(group.loads, self._host_operands) if self.on_host else group.loads
        return [self.group_of[tensor] for tensor in awaited if tensor in self.group_of] + self.earlier_readers(group)

    def earlier_readers(self, group: Group) -> list[Group]:
        bases = [root.tensor.base for root in group.roots if isinstance(root.tensor, Update)]
        return [reader for base in bases for reader in self._users[base] if reader is not group]

    def has_cycle(self) -> bool:
        """Return whether some kernel needs old contents only after they have been overwritten."""
        if not self.has_updates:
            return False
        position = {group: number for number, group in enumerate(postorder(self.groups(), self.producers))}
        return any(position[other] > position[group] for group in position for other in self.producers(group))

    def upstream(self, groups: Iterable[Group]) -> set[Group]:
        """Return the kernels that must run before these."""
        return set(postorder([producer for group in groups for producer in self.producers(group)], self.producers))

    def is_anything_between(self, a: Group, b: Group) -> bool:
        """Return whether a third kernel or a host loop must run after one of the two and before the other."""
        awaited = postorder([o for load in a.loads + b.loads for o in self._host_operands(load)], self._host_operands)
        if any(root.tensor in awaited for root in a.roots + b.roots):
            return True
        others = [group for group in self.producers(a) + self.producers(b) if group not in (a, b)]
        return not {a, b}.isdisjoint(postorder(others, self.producers))

    def _host_operands(self, tensor: Tensor) -> list[Tensor]:
        """If a host loop makes the tensor, return all that this loop must wait for."""
        if not isinstance(tensor, Final | Stack) or tensor not in self.on_host:
            return []
        results = [other for other in self.on_host if other.scan is tensor.scan]
        return [operand for result in results for operand in self.graph.operands(result)]

    # --- Prices

    def evaluate(self, roots: tuple[Root, ...]) -> Group:
        loads, inlines = self.reach(tuple(root.tensor for root in roots))
        if (roots, loads) not in self.evaluated:
            swaps_pairs, sizes = self.setting.target.swaps_pairs, self.setting.sizes
            inlining = Inlining(self.graph, set(loads), self.storage.rounding, swaps_pairs, sizes)
            searches = tuple(TileSearch(NestSummary(nest, self.setting)) for nest in build_nests(roots, inlining))
            self.evaluated[roots, loads] = Group(roots, loads, inlines, searches)
        return self.evaluated[roots, loads]

    def bytes_of(self, tensor: Tensor) -> int:
        return int(self.setting.bytes_of(tensor))

    def cost(self, groups: Iterable[Group]) -> float:
        return sum(group.seconds + self._rent(group) for group in groups)

    def least_cost(self, groups: Iterable[Group]) -> float:
        """Return a lower bound on their cost, without searching for their tilings."""
        return sum(group.least_seconds + self._rent(group) for group in groups)

    def _rent(self, group: Group) -> float:
        if group not in self._rents:
            tensors, bulk_rent = [root.tensor for root in group.roots], self.setting.target.bulk_rent
            bulky = [tensor for tensor in tensors if self.setting.elements(tensor) > self._bulky_elements]
            self._rents[group] = RENT * sum(map(self.bytes_of, tensors)) + bulk_rent * sum(map(self.bytes_of, bulky))
        return self._rents[group]

    # --- Changes

    def commit(self, old: Sequence[Group], new: Sequence[Group]) -> None:
        for group in old:
            for root in group.roots:
                del self.group_of[root.tensor]
            for tensor in group.loads + group.inlines:
                del self._users[tensor][group]
        for group in new:
            self.group_of.update({root.tensor: group for root in group.roots})
            for tensor in group.loads + group.inlines:
                self._users[tensor][group] = None

    def redefine(self, tensor: Tensor, definition: Tensor, host: Group, root: Root) -> None:
        """The definition reads `root`, which the host now stores too. What only the old one read is dropped."""
        old = self.computing(tensor)
        self.graph.definitions[tensor] = definition
        dead = self.stored.difference(self.tensors())
        self.stored = self.stored - dead | {root.tensor}
        old = list(dict.fromkeys([host, *old, *(group for t, group in self.group_of.items() if t in dead)]))
        kept = [tuple(r for r in group.roots if r.tensor not in dead) + (root,) * (group is host) for group in old]
        self.commit(old, [self.evaluate(roots) for roots in kept if roots])

    def separate(self) -> None:
        """Give each stored tensor a kernel of its own."""
        self.commit(self.groups(), [self.evaluate(lone_root(t)) for t in self.tensors() if t in self.stored])

    def snapshot(self) -> Snapshot:
        return Snapshot(self.groups(), set(self.stored), dict(self.graph.definitions))

    def restore(self, snapshot: Snapshot) -> None:
        self.commit(self.groups(), snapshot.groups)
        self.stored = set(snapshot.stored)
        self.graph.definitions.clear()
        self.graph.definitions.update(snapshot.definitions)
