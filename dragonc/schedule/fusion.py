"""Decides which tensors go to memory, and which of those one kernel stores together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

from dragonc.ir.nodes import Compute, Final, Read, Reduce, Scatter, Stack, Tensor
from dragonc.ir.traverse import postorder, reads
from dragonc.schedule.graph import Graph
from dragonc.schedule.group import Group, lone_root, merged_roots
from dragonc.schedule.inline import Inlining, Root, build_nests
from dragonc.schedule.outline import operand_factors
from dragonc.schedule.pattern import Outline, Setting
from dragonc.schedule.splitting import split_reduction
from dragonc.schedule.storage import Storage
from dragonc.schedule.tiling import TileSearch

# What a byte of scratch costs beyond its traffic, in seconds. It settles near ties in favour of less memory.
_RENT = 0.1e-12
# At the start, a chain of element-wise tensors is cut after this many.
_LONGEST_FIRST_CHAIN = 24
# A tensor that more kernels than this have in common, such as a shared weight, suggests no merge.
_MOST_SHARERS = 8
# Kernels that take this share of the time of a result's kernel are left as they are.
_NEGLIGIBLE = 0.002
# A tensor is weighty if writing and reading it, at these seconds for each element, is this share of a program that is
# not brief. The wider search offers it to so many kernels, and goes on unless they become this much slower.
_ROUND_TRIP, _WEIGHTY, _BRIEF, _MOST_MAKERS, _WORST_DETOUR = 1.3e-12, 0.03, 500e-6, 4, 1.25
# Larger merges gain little and take long to price.
_MOST_ROOTS, _MOST_MERGED_INLINES = 6, 40


class _Snapshot(NamedTuple):
    groups: list[Group]
    stored: set[Tensor]
    definitions: dict[Tensor, Tensor]


class Fusion:
    """A greedy search. It starts with every reduction in memory, then takes each change that lowers the cost.

    `required` are stored whatever it costs. `external` are in memory, but no kernel here computes them.
    Kernels merge only within one `phase`.
    """

    def __init__(
        self,
        graph: Graph,
        setting: Setting,
        storage: Storage,
        required: Sequence[Tensor],
        external: Sequence[Tensor] = (),
        phase: Callable[[Tensor], object] = lambda tensor: None,
    ) -> None:
        self.graph, self.setting, self.storage, self.phase = graph, setting, storage, phase
        self.external = {*graph.given, *external}
        self._on_host = [tensor for tensor in external if isinstance(tensor, Final | Stack)]
        self.required = dict.fromkeys(tensor for tensor in required if tensor not in self.external)
        self.group_of: dict[Tensor, Group] = {}
        self.stored: set[Tensor] = set()
        self._fixed: set[Tensor] = set()
        self.negligible = 0.0
        self._users: dict[Tensor, dict[Group, None]] = defaultdict(dict)
        self._evaluated: dict[tuple[tuple[Root, ...], tuple[Tensor, ...]], Group] = {}

    def tensors(self) -> list[Tensor]:
        reached = postorder(self.required, lambda t: () if t in self.external else self.graph.operands(t))
        return [tensor for tensor in reached if tensor not in self.external]

    def start(self) -> list[Tensor]:
        """Makes the first choice, and returns the tensors that no kernel can compute."""
        tensors = self.tensors()
        readers: dict[Tensor, int] = defaultdict(int)
        for tensor in tensors:
            for operand in self.graph.operands(tensor):
                readers[operand] += 1
        chain: dict[Tensor, int] = defaultdict(int)
        for tensor in tensors:
            definition = self.graph.definition(tensor)
            if isinstance(definition, Scatter) or (isinstance(definition, Compute) and definition.keep):
                self.required[tensor] = None
            length = 1 + sum(chain[read.tensor] for read in reads(definition))
            shared = readers[tensor] > 1 and any(
                operand not in self.external for operand in self.graph.operands(tensor)
            )
            if (
                tensor in self.required
                or shared
                or length > _LONGEST_FIRST_CHAIN
                or not isinstance(definition, Compute)
            ):
                self.stored.add(tensor)
            else:
                chain[tensor] = length
        self._commit([], [self.evaluate(lone_root(tensor)) for tensor in tensors if tensor in self.stored])
        return [tensor for tensor in tensors if tensor in self.stored and not self._make_feasible(tensor)]

    def _make_feasible(self, tensor: Tensor) -> bool:
        group = self.group_of[tensor]
        if group.tiling is None and group.inlines:
            self.stored.update(group.inlines)
            self._commit([group], [self.evaluate(lone_root(other)) for other in (*group.inlines, tensor)])
        return self.group_of[tensor].tiling is not None

    def improve(self) -> None:
        start = self._snapshot()
        # A reduction is no yardstick, since splitting may yet make it thousands of times faster.
        settled = [self.group_of[tensor].seconds for tensor in self.required if not isinstance(tensor, Reduce)]
        self.negligible = _NEGLIGIBLE * max(settled, default=0)
        self._settle()
        # The other classic plans: operands in memory with element-wise work after each product, and plain products.
        operands = self._weighty(self._matrix_operands())
        products = self._weighty([tensor for tensor in self.tensors() if operand_factors(tensor)])
        for stored in (operands, operands + products)[: bool(operands) + bool(operands and len(products) > 1)]:
            best = self._snapshot()
            self._restore(start)
            self._store_and_fix(stored)
            self._settle()
            self._fixed = set()
            self._drop_stores(self.tensors())
            if self._cost(self.groups()) > 0.99 * self._cost(best.groups):
                self._restore(best)
        for tensor in self._weighty(self.tensors()):
            if tensor not in self.stored:
                self._try_as_side_result(tensor)

    def _settle(self) -> None:
        self._reconsider_all()
        # Until it is split, a reduction with few results has too few programs to compute its operands itself.
        if any([self._split_reduction(tensor) for tensor in self.tensors()]):
            self._reconsider_all()
        while self._merge_once():
            self._drop_stores(self.tensors())

    def _reconsider_all(self) -> None:
        # Large tensors go first, or a cheap choice about a small one could keep them in memory.
        ordered = sorted(self.tensors(), key=lambda tensor: -self.setting.sizes.elements(tensor.shape))
        for _ in range(2):
            changed = [self._reconsider(tensor) for tensor in ordered]
            if not any(changed):
                break

    def _drop_stores(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.stored and tensor not in self.required:
                self._toggle(tensor)

    def _matrix_operands(self) -> list[Tensor]:
        groups = (group for tensor in self.tensors() for group in operand_factors(self.graph.definition(tensor)))
        operands = (factor.tensor for factor, *_ in groups if isinstance(factor, Read))
        return [tensor for tensor in dict.fromkeys(operands) if isinstance(tensor, Compute)]

    def _weighty(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those whose place matters enough for a wider search. Ahead of time the sizes are a guess, so none does."""
        sizes, total = self.setting.sizes, self._cost(self.groups())
        return [
            tensor
            for tensor in tensors
            if tensor not in self.required and all(sizes.upper_bound(dim) is not None for dim in tensor.shape)
            if _WEIGHTY * max(total, _BRIEF) < sizes.elements(tensor.shape) * _ROUND_TRIP < total
        ]

    def _store_and_fix(self, tensors: Sequence[Tensor]) -> None:
        self.stored.update(tensors)
        self._fixed = set(tensors)
        self._commit(self.groups(), [self.evaluate(lone_root(t)) for t in self.tensors() if t in self.stored])

    def _try_as_side_result(self, tensor: Tensor) -> None:
        """Stores it from a kernel that has its ingredients at hand, which may make other stores needless."""
        loads, inlines = self._reach((tensor,))
        ingredients = [t for t in (tensor, *inlines, *loads) if t not in self.external]
        makers = [g for t in ingredients if isinstance(t, Reduce) for g in self._users[t] if t in g.inlines]
        makers += [self.group_of[t] for t in loads if t in self.group_of]
        makers += [g for t in loads if t in self.group_of for g in self._users[t] if set(loads) <= set(g.loads)]
        makers.sort(key=lambda group: -len({*group.loads, *group.inlines} & {*loads, *inlines}))
        for maker in list(dict.fromkeys(makers))[:_MOST_MAKERS]:
            before, alone = self._snapshot(), self.evaluate(lone_root(tensor))
            readers = [group for group in self._users[tensor] if group is not maker]
            if (
                not readers
                or not self._may_merge(maker, alone)
                or not self._upstream([maker, alone]).isdisjoint(readers)
            ):
                continue
            self.stored.add(tensor)
            roots = [merged_roots(maker, alone, self.setting.sizes), *(group.roots for group in readers)]
            if self._replace_if_cheaper([maker, *readers], roots, _WORST_DETOUR):
                self._fixed = {tensor}
                self._drop_stores([t for g in (maker, *readers) for t in (*g.loads, *(r.tensor for r in g.roots))])
                self._fixed = set()
                if self._cost(self.groups()) < 0.99 * self._cost(before.groups):
                    return
            self._restore(before)

    def _snapshot(self) -> _Snapshot:
        return _Snapshot(self.groups(), set(self.stored), dict(self.graph.definitions))

    def _restore(self, snapshot: _Snapshot) -> None:
        self._commit(self.groups(), snapshot.groups)
        self.stored = set(snapshot.stored)
        self.graph.definitions.clear()
        self.graph.definitions.update(snapshot.definitions)

    def _upstream(self, groups: Sequence[Group]) -> set[Group]:
        """The kernels that must run before these."""
        return set(postorder([producer for group in groups for producer in self._producers(group)], self._producers))

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def _producers(self, group: Group) -> list[Group]:
        return [self.group_of[t] for t in postorder(group.loads, self._host_operands) if t in self.group_of]

    def _host_operands(self, tensor: Tensor) -> list[Tensor]:
        """If a host loop makes the tensor, all that this loop must wait for."""
        if not isinstance(tensor, Final | Stack) or tensor not in self._on_host:
            return []
        results = [other for other in self._on_host if other.scan is tensor.scan]
        return [operand for result in results for operand in self.graph.operands(result)]

    # --- Prices

    def _reach(self, own: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """What a kernel that stores `own` loads, and what it inlines."""

        def is_loaded(tensor: Tensor) -> bool:
            return tensor not in own and (tensor in self.stored or tensor in self.external)

        reached = postorder(own, lambda tensor: () if is_loaded(tensor) else self.graph.operands(tensor))
        return tuple(filter(is_loaded, reached)), tuple(t for t in reached if t not in own and not is_loaded(t))

    def evaluate(self, roots: tuple[Root, ...]) -> Group:
        loads, inlines = self._reach(tuple(root.tensor for root in roots))
        if (roots, loads) not in self._evaluated:
            inlining = Inlining(self.graph, set(loads), self.storage.is_coarse, self.setting.target.swaps_pairs)
            searches = tuple(TileSearch(Outline(nest, self.setting)) for nest in build_nests(roots, inlining))
            tilings = filter(None, (search.best(thorough=False) for search in searches))
            best = min(tilings, key=lambda tiling: tiling.price.seconds, default=None)
            self._evaluated[roots, loads] = Group(roots, loads, inlines, searches, best)
        return self._evaluated[roots, loads]

    def bytes_of(self, tensor: Tensor) -> int:
        return self.setting.sizes.elements(tensor.shape) * self.setting.buffer(tensor).dtype.bits // 8

    def _cost(self, groups: Sequence[Group]) -> float:
        return sum(group.seconds + _RENT * sum(self.bytes_of(root.tensor) for root in group.roots) for group in groups)

    def _replace_if_cheaper(
        self, old: Sequence[Group], new_roots: Sequence[tuple[Root, ...]], margin: float = 1.0
    ) -> bool:
        budget, new = self._cost(old) * margin, []
        if budget < self.negligible:
            return False
        for roots in new_roots:
            new.append(self.evaluate(roots))
            if not self._cost(new) < budget:
                return False
        self._commit(old, new)
        return True

    def _commit(self, old: Sequence[Group], new: Sequence[Group]) -> None:
        for group in old:
            for root in group.roots:
                del self.group_of[root.tensor]
            for tensor in group.loads + group.inlines:
                del self._users[tensor][group]
        for group in new:
            self.group_of.update({root.tensor: group for root in group.roots})
            for tensor in group.loads + group.inlines:
                self._users[tensor][group] = None

    # --- Changes

    def _reconsider(self, tensor: Tensor) -> bool:
        """Stores the tensor if it is inlined, or the reverse. Failing that, moves a store to or from an operand."""
        if tensor in self.required:
            return False
        if tensor in self.stored:
            return self._toggle(tensor)
        users = list(self._users[tensor])
        if self._may_pay_to_store(tensor, users) and self._toggle(tensor):
            return True
        operands = [other for other in self._reach((tensor,))[0] if other in self.stored and other not in self.required]
        worthwhile = [other for other in operands if self._may_pay_to_store(tensor, [*users, self.group_of[other]])]
        return any(self._toggle(tensor, other) for other in worthwhile)

    def _toggle(self, *tensors: Tensor) -> bool:
        added = [tensor for tensor in tensors if tensor not in self.stored]
        owners = [self.group_of[tensor] for tensor in tensors if tensor in self.stored]
        old = list(dict.fromkeys([*owners, *(group for tensor in tensors for group in self._users[tensor])]))
        if not self._fixed.isdisjoint(tensors):
            return False
        kept = (tuple(root for root in group.roots if root.tensor not in tensors) for group in old)
        self.stored ^= set(tensors)
        if self._replace_if_cheaper(old, [*map(lone_root, added), *filter(None, kept)]):
            return True
        self.stored ^= set(tensors)
        return False

    def _may_pay_to_store(self, tensor: Tensor, users: list[Group]) -> bool:
        """Storing costs a launch, and a write and a read of the whole tensor."""
        least = self.setting.target.launch_seconds
        return sum(group.seconds - least for group in users) > 2 * least + self.bytes_of(tensor) * _RENT * 6

    def _split_reduction(self, tensor: Tensor) -> bool:
        """Shares out a reduction among programs, where the results alone are too few to fill the device."""
        definition, target = self.graph.definition(tensor), self.setting.target
        old = [self.group_of[tensor]] if tensor in self.stored else list(self._users[tensor])
        if not isinstance(definition, Reduce) or sum(group.seconds for group in old) < 3 * target.launch_seconds:
            return False
        best: tuple[float, list[Group], Tensor] | None = None
        for partial, total in split_reduction(definition, self.setting.sizes, target.processors):
            self.storage.adopt(partial, tensor)
            self.graph.definitions[tensor] = total
            self.stored.add(partial)
            new = [self.evaluate(lone_root(partial)), *(self.evaluate(group.roots) for group in old)]
            self.stored.remove(partial)
            if best and self._cost(new) > best[0]:
                break
            best = (self._cost(new), new, total)
        self.graph.definitions[tensor] = definition
        if best and best[0] < 0.9 * self._cost(old):
            _, new, self.graph.definitions[tensor] = best
            self.stored.add(new[0].roots[0].tensor)
            self._commit(old, new)
            return True
        return False

    def _merge_once(self) -> bool:
        """One sweep over the pairs of kernels that have work or operands in common."""
        merged = False
        for tensor in [*self.tensors(), *self.graph.given]:
            sharers = [*([self.group_of[tensor]] if tensor in self.group_of else []), *self._users[tensor]]
            for a, b in combinations(sharers if len(sharers) <= _MOST_SHARERS else (), 2):
                if all(self.group_of[group.roots[0].tensor] is group for group in (a, b)) and self._may_merge(a, b):
                    merged |= self._replace_if_cheaper([a, b], [merged_roots(a, b, self.setting.sizes)], 0.98)
        return merged

    def _may_merge(self, a: Group, b: Group) -> bool:
        roots = [root.tensor for root in a.roots + b.roots]
        if a.tiling is None or b.tiling is None or len({self.phase(root) for root in roots}) > 1:
            return False
        if len(roots) > _MOST_ROOTS or len({*a.inlines, *b.inlines}) > _MOST_MERGED_INLINES:
            return False
        shared_exactly = [t for t in (*a.loads, *b.loads) if t in roots and isinstance(t, Compute) and t.keep]
        if shared_exactly or any(isinstance(root, Scatter) for root in roots):
            return False
        awaited = postorder([o for load in a.loads + b.loads for o in self._host_operands(load)], self._host_operands)
        if any(tensor in roots for tensor in awaited):  # A host loop runs between the two.
            return False
        between = [group for group in self._producers(a) + self._producers(b) if group not in (a, b)]
        return {a, b}.isdisjoint(postorder(between, self._producers))
