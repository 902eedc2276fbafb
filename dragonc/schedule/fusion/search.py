"""Searches greedily for a cheap partition: which tensors go to memory, and which kernels merge.

before: a kernel stores score[t, s], and another reads it for y[t, d]
after:  one kernel stores y[t, d], and computes each tile of score on the way
"""

from collections.abc import Callable, Sequence
from itertools import combinations

from dragonc.ir.analysis.products import operand_factors
from dragonc.ir.nodes import Compute, Read, Reduce, Scatter, Stack, Tensor, Update
from dragonc.ir.tensors import shape_of
from dragonc.schedule.fusion.alongside import reduce_alongside
from dragonc.schedule.fusion.group import Group, lone_root, merged_roots
from dragonc.schedule.fusion.partition import Partition, Snapshot
from dragonc.schedule.fusion.pivots import CentredSum, about_pivots, centred_sum
from dragonc.schedule.fusion.splitting import ends_at_length, split_reduction
from dragonc.schedule.nest.roots import Root

# Seconds to write a byte and read it again.
_ROUND_TRIP = 0.65e-12
# Kernels that take less than this share of the time of a result's kernel are left as they are.
_NEGLIGIBLE = 0.002
# A tensor that more kernels than this have in common, such as a shared weight, suggests no merge.
_MOST_SHARERS = 8
# A tensor of more stored operands than this, such as a shared weight's gradient, is not tried in place of each.
_MOST_SWAPS = 4
# Larger merges gain little and take long to price.
_MOST_ROOTS, _MOST_MERGED_INLINES = 6, 40
# A kernel that loads more tensors is left as it is, since pricing it again for each takes quadratic time.
_MOST_LOADS = 128
# The search widens around a tensor whose round trip is this share of the program's time, or of a brief one's.
_WEIGHTY, _BRIEF_SECONDS = 0.03, 500e-6
# A side result is offered to this many kernels, and followed up unless it makes them this much slower.
_MOST_MAKERS, _WORST_DETOUR = 4, 1.25
# Two kernels of one replay merge unless that makes them this much slower.
_REPLAY_DETOUR = 3
# Below this many positions, splitting gains less than its further launches cost.
_LONG_CACHE = 8192
# This many results for each processor leave the device short of programs.
_FEW_RESULTS = 128
# A part with a pivot of its own is one tile of a product, or a row that fits a program's registers.
_PIVOT_PART_LENGTHS = (256, 4096)
# A second pass over this many values finds them in the cache.
_MOST_CACHED_TERMS = 2**24


def improve(
    partition: Partition, phase: Callable[[Tensor], object] = lambda tensor: None, rewrite: bool = True
) -> None:
    """Kernels merge only within one `phase`. Without `rewrite`, sums are reordered but keep their terms."""
    _FusionSearch(partition, phase).run(rewrite)


def _wait_for_each_other(groups: Sequence[Group]) -> bool:
    """That happens if a tensor is taken out from between two results of one kernel."""
    return any(a.reads_from(b) and b.reads_from(a) for a in groups if len(a.roots) > 1 for b in groups if a is not b)


class _FusionSearch:
    def __init__(self, partition: Partition, phase: Callable[[Tensor], object]) -> None:
        self.partition, self.phase = partition, phase
        self.graph, self.sizes, self.target = partition.graph, partition.setting.sizes, partition.setting.target
        # A reduction is no yardstick, since splitting may yet make it thousands of times faster.
        settled = [partition.group_of[t].seconds for t in partition.required if not isinstance(t, Reduce)]
        self.negligible = _NEGLIGIBLE * max(settled, default=0)
        self.fixed: set[Tensor] = set()
        # These stay stored, since a pivot that was computed twice might not round alike.
        self.pinned: set[Tensor] = set()

    def run(self, rewrite: bool) -> None:
        partition, start = self.partition, self.partition.snapshot()
        self.settle()
        # The other classic plans: operands in memory with element-wise work after each product, and plain products.
        products = [tensor for tensor in partition.tensors() if operand_factors(self.graph.definition(tensor))]
        operands, results = self.weighty(self.computed_operands(products)), self.weighty(products)
        if operands:
            self.restart(start, operands)
        if operands and len(results) > 1:
            self.restart(start, operands + results)
        # Reductions that share a loop gain nothing from being split one at a time.
        if sweeps := [tensor for tensor in partition.tensors() if self.sweeps_long_cache(tensor)]:
            self.restart(start, sweeps)
        if rewrite and not (self.graph.fused or partition.has_updates):
            self.try_pivots(start)
            for readers in map(self.ranking_readers, self.weighty(products)):
                if readers:
                    self.restart(start, readers, merge_first=True)
        for tensor in self.weighty(partition.tensors()):
            if tensor not in partition.stored and tensor not in self.graph.fused:
                self.try_as_side_result(tensor)
        for tensor in self.weighty(partition.tensors()):
            if tensor not in partition.stored:
                self.try_in_place_of_sibling(tensor)
        reduce_alongside(partition, self.may_merge)

    def settle(self) -> None:
        # These are so slow unsplit that moving them into a scan could pass for a gain, and it is hard to undo.
        for tensor in self.partition.tensors():
            feeds_scan = any(user.nest.serial for user in self.partition.users(tensor))
            if feeds_scan and self.sizes.elements(tensor.shape) < self.target.processors:
                self.split(tensor, margin=0.1)
        self.merge_replays()
        self.reconsider_all()
        # Until it is split, a reduction with few results has too few programs to compute its operands itself.
        self.split_all(margin=0.6)
        self.merge_all()
        # A split that gains little comes last, since it would keep its loop from being shared with another.
        if self.split_all(margin=0.9):
            self.merge_all()

    def split_all(self, margin: float) -> bool:
        if changed := any([self.split(tensor, margin) for tensor in self.partition.tensors()]):
            self.reconsider_all()
        return changed

    def merge_replays(self) -> None:
        """The kernels that run one parallel replay or its adjoint start as one, since two alone might not pay."""

        def share_one(a: Group, b: Group) -> bool:
            forms = (scan.form for scan in a.nest.scans if scan in b.nest.scans)
            return any(form.is_elementwise and (form.period or form.follows_replay) for form in forms)

        while self.graph.fused and any(
            self.replace_if_cheaper([a, b], [merged_roots(a, b, self.sizes)], _REPLAY_DETOUR)
            for a, b in combinations([group for group in self.partition.groups() if group.tiling], 2)
            if share_one(a, b) and self.may_merge(a, b)
        ):
            pass

    def merge_all(self) -> None:
        while self.merge_once():
            self.drop_stores(self.partition.tensors())

    def replace_if_cheaper(
        self, old: Sequence[Group], new_roots: Sequence[tuple[Root, ...]], margin: float = 1
    ) -> bool:
        partition = self.partition
        budget, new = partition.cost(old) * margin, []
        if budget < self.negligible:
            return False
        for roots in new_roots:
            new.append(partition.evaluate(roots))
            if not partition.least_cost(new) < budget or _wait_for_each_other(new):
                return False
        for searched in range(1, len(new) + 1):
            if not partition.cost(new[:searched]) + partition.least_cost(new[searched:]) < budget:
                return False
        partition.commit(old, new)
        if partition.has_cycle():
            partition.commit(new, old)
            return False
        return True

    # --- Storing and inlining

    def reconsider_all(self) -> None:
        # Large tensors go first, or a cheap choice about a small one could keep them in memory.
        ordered = sorted(self.partition.tensors(), key=lambda tensor: -self.sizes.elements(tensor.shape))
        for _ in range(2 if all(self.sizes.knows(*tensor.shape) for tensor in ordered) else 1):
            changed = [self.reconsider(tensor) for tensor in ordered]
            if not any(changed):
                break

    def reconsider(self, tensor: Tensor) -> bool:
        """Inline a stored tensor. Store an inlined one, if need be in place of one of its operands."""
        partition = self.partition
        if tensor in partition.stored:
            return partition.is_optional(tensor) and self.toggle(tensor)
        users = partition.users(tensor)
        if self.may_pay_to_store(tensor, users) and self.toggle(tensor):
            return True
        loads = filter(partition.is_optional, partition.reach((tensor,))[0])
        operands = [other for other in loads if set(partition.users(other)) <= set(users)]
        operands = [other for other in operands if partition.bytes_of(tensor) <= partition.bytes_of(other)]
        worthwhile = [other for other in operands if self.may_pay_to_store(tensor, [*users, partition.group_of[other]])]
        return len(worthwhile) <= _MOST_SWAPS and any(self.toggle(tensor, other) for other in worthwhile)

    def may_pay_to_store(self, tensor: Tensor, users: list[Group]) -> bool:
        launch = self.target.launch_seconds
        return sum(user.seconds - launch for user in users) > 2 * launch + self.partition.bytes_of(tensor) * _ROUND_TRIP

    def drop_stores(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self.partition.is_optional(tensor):
                self.toggle(tensor)

    def toggle(self, *tensors: Tensor, margin: float = 1) -> bool:
        partition = self.partition
        if not (self.fixed.isdisjoint(tensors) and self.pinned.isdisjoint(tensors)):
            return False
        added = [tensor for tensor in tensors if tensor not in partition.stored]
        if not self.graph.fused.isdisjoint(added) or not partition.formulas.isdisjoint(added):
            return False
        owners = [partition.group_of[tensor] for tensor in tensors if tensor in partition.stored]
        old = list(dict.fromkeys([*owners, *(group for tensor in tensors for group in partition.users(tensor))]))
        if any(len(group.loads) > _MOST_LOADS for group in old):
            return False
        kept = (tuple(root for root in group.roots if root.tensor not in tensors) for group in old)
        partition.stored ^= set(tensors)
        if self.replace_if_cheaper(old, [*map(lone_root, added), *filter(None, kept)], margin):
            return True
        partition.stored ^= set(tensors)
        return False

    def split(self, tensor: Tensor, margin: float) -> bool:
        """Share out a reduction among programs, where the results alone are too few to fill the device."""
        partition, definitions, definition = self.partition, self.graph.definitions, self.graph.definition(tensor)
        old = partition.computing(tensor)
        if not isinstance(definition, Reduce) or sum(group.seconds for group in old) < 3 * self.target.launch_seconds:
            return False
        best: tuple[float, list[Group], Tensor] | None = None
        for partial, total in split_reduction(definition, self.sizes, self.target.processors):
            partition.storage.adopt(partial, tensor)
            definitions[tensor] = total
            partition.stored.add(partial)
            new = [partition.evaluate(lone_root(partial)), *(partition.evaluate(group.roots) for group in old)]
            partition.stored.remove(partial)
            # More parts only add traffic, so none of them can pay if these cannot.
            if partition.least_cost(new) >= margin * partition.cost(old) or _wait_for_each_other(new):
                break
            if best and partition.cost(new) > best[0]:
                break
            best = (partition.cost(new), new, total)
        definitions[tensor] = definition
        if not best or best[0] >= margin * partition.cost(old):
            return False
        _, new, definitions[tensor] = best
        partition.stored.add(new[0].roots[0].tensor)
        partition.commit(old, new)
        return True

    # --- Merging

    def merge_once(self) -> bool:
        """Make one sweep over the pairs of kernels that have work or operands in common."""
        partition, merged = self.partition, False
        for tensor in [*partition.tensors(), *self.graph.given]:
            sharers = [*filter(None, [partition.group_of.get(tensor)]), *partition.users(tensor)]
            for a, b in combinations(sharers if len(sharers) <= _MOST_SHARERS else (), 2):
                if all(partition.group_of[group.roots[0].tensor] is group for group in (a, b)) and self.may_merge(a, b):
                    merged |= self.replace_if_cheaper([a, b], [merged_roots(a, b, self.sizes)], 0.98)
        return merged

    def may_merge(self, a: Group, b: Group) -> bool:
        roots = [root.tensor for root in a.roots + b.roots]
        if len(set(map(self.phase, roots))) > 1:
            return False
        most_roots = _MOST_ROOTS * (1 if self.graph.fused.isdisjoint(a.inlines + b.inlines) else 2)
        if len(roots) > most_roots or len({*a.inlines, *b.inlines}) > _MOST_MERGED_INLINES:
            return False
        # These are always read from memory, so no kernel both makes and reads one.
        passed = (tensor for tensor in (*a.loads, *b.loads) if tensor in roots)
        if any(isinstance(t, Update) or (isinstance(t, Compute) and t.keep) for t in passed):
            return False
        if any(isinstance(root, Scatter) for root in roots):
            return False
        return not self.partition.is_anything_between(a, b) and a.tiling is not None and b.tiling is not None

    # --- The wider search

    def weighty(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Ahead of time the sizes are a guess, so none is."""
        partition, total = self.partition, self.partition.cost(self.partition.groups())
        return [
            tensor
            for tensor in tensors
            if tensor not in partition.required and self.sizes.knows(*tensor.shape)
            if _WEIGHTY * max(total, _BRIEF_SECONDS) < 2 * self.sizes.elements(tensor.shape) * _ROUND_TRIP < total
        ]

    def sweeps_long_cache(self, tensor: Tensor) -> bool:
        """Return whether it is a reduction up to a length, with too few results to fill the device."""
        if not isinstance(tensor, Reduce) or self.sizes.elements(shape_of(tensor.over)) < _LONG_CACHE:
            return False
        return ends_at_length(tensor) and self.sizes.elements(tensor.shape) <= self.target.processors * _FEW_RESULTS

    def computed_operands(self, products: Sequence[Tensor]) -> list[Tensor]:
        factors = (group[0] for tensor in products for group in operand_factors(self.graph.definition(tensor)))
        operands = dict.fromkeys(factor.tensor for factor in factors if isinstance(factor, Read))
        return [tensor for tensor in operands if isinstance(tensor, Compute)]

    def restart(self, start: Snapshot, stored: Sequence[Tensor], merge_first: bool = False) -> None:
        """Settle again with these tensors held in memory. With `merge_first`, their kernels merge before any other."""
        partition, best = self.partition, self.partition.snapshot()
        partition.restore(start)
        live = partition.tensors()
        held = set(stored).intersection(live)
        partition.stored = partition.stored.intersection(live) | held
        partition.separate()
        for pair in combinations([t for t in live if t in held], 2) if merge_first else ():
            a, b = (partition.group_of[tensor] for tensor in pair)
            if a is not b and not {*a.loads}.isdisjoint(b.loads) and self.may_merge(a, b):
                self.replace_if_cheaper([a, b], [merged_roots(a, b, self.sizes)])
        self.fixed = held
        self.settle()
        self.fixed = set()
        self.drop_stores(partition.tensors())
        self.keep_if_better_than(best)

    def try_pivots(self, start: Snapshot) -> None:
        """Split sums together with the maxima and means that they wait for, where that would save a pass."""
        partition = self.partition
        sums = [t for t in partition.tensors() if isinstance(t, Reduce) and self.terms_of(t) > _MOST_CACHED_TERMS]
        centred = [found for tensor in sums if (found := centred_sum(tensor)) and self.takes_two_passes(found)]
        for length in _PIVOT_PART_LENGTHS if centred else ():
            partials, definitions = about_pivots(centred, length, partition.storage)
            self.pinned.update(partials)
            if definitions:
                self.restart(start._replace(definitions=start.definitions | definitions), partials, merge_first=True)

    def ranking_readers(self, scores: Tensor) -> list[Tensor]:
        """If these are stored for a maximum over each part of a row, return all that reads every one of them.

        One kernel for all of those would need no stored scores, but no single step towards it gains.
        """
        count = self.sizes.elements(scores.shape)
        readers = [t for t in self.partition.tensors() if scores in self.graph.operands(t)]
        readers = [
            t for t in readers if (self.terms_of(t) if isinstance(t, Reduce) else self.sizes.elements(t.shape)) >= count
        ]
        by_parts = any(isinstance(t, Reduce) and t.op == "max" and len(t.shape) == len(scores.shape) for t in readers)
        return readers if by_parts and scores in self.partition.stored else []

    def terms_of(self, tensor: Reduce) -> int:
        shape = shape_of((*tensor.axes, *tensor.over))
        return self.sizes.elements(shape) if self.sizes.knows(*shape) else 0

    def takes_two_passes(self, found: CentredSum) -> bool:
        """Return whether the values are read from memory again for the sum, or stored only to be read."""
        partition, leader = self.partition, found.leader
        kernels, terms = partition.computing(found.tensor), self.terms_of(leader)
        is_split = self.graph.definition(leader) is not leader
        if is_split or not set(kernels) <= set(partition.computing(leader)):
            return True
        stored = (load for group in kernels for load in group.loads if partition.is_optional(load))
        reloads = any(group.tiling and group.tiling.work.reloaded for group in kernels)
        return reloads or any(self.sizes.elements(load.shape) >= terms for load in stored)

    def keep_if_better_than(self, before: Snapshot) -> bool:
        if self.partition.cost(self.partition.groups()) < 0.99 * self.partition.cost(before.groups):
            return True
        self.partition.restore(before)
        return False

    def try_as_side_result(self, tensor: Tensor) -> None:
        """Store it from a kernel that has its ingredients at hand, which may make other stores needless."""
        partition = self.partition
        for maker in self.makers(tensor)[:_MOST_MAKERS]:
            before, alone = partition.snapshot(), partition.evaluate(lone_root(tensor))
            readers = [group for group in partition.users(tensor) if group is not maker]
            if not (
                readers and partition.upstream([maker, alone]).isdisjoint(readers) and self.may_merge(maker, alone)
            ):
                continue
            partition.stored.add(tensor)
            roots = [merged_roots(maker, alone, self.sizes), *(group.roots for group in readers)]
            if not self.replace_if_cheaper([maker, *readers], roots, _WORST_DETOUR):
                partition.stored.remove(tensor)
                continue
            nearby = [t for g in (maker, *readers) for t in (*g.loads, *(root.tensor for root in g.roots))]
            self.drop_stores([t for t in nearby if t is not tensor])
            if isinstance(tensor, Stack):  # Its readers no longer run its scan, and so may join one the other way.
                self.merge_all()
            if self.keep_if_better_than(before):
                return

    def try_in_place_of_sibling(self, tensor: Tensor) -> None:
        """A kernel that computes one product and loads another may do better the other way round."""
        partition = self.partition
        loads = dict.fromkeys(load for user in partition.users(tensor) for load in user.loads)
        for other in self.weighty([load for load in loads if isinstance(load, Reduce) and load in partition.stored]):
            before = partition.snapshot()
            if self.toggle(tensor, other, margin=_WORST_DETOUR):
                nearby = [root.tensor for user in partition.users(tensor) for root in user.roots]
                self.drop_stores([t for t in nearby if t is not tensor])
                if self.keep_if_better_than(before):
                    return

    def makers(self, tensor: Tensor) -> list[Group]:
        """Return the kernels that compute or load what the tensor is made of, those with most of it first."""
        partition = self.partition
        loads, inlines = partition.reach((tensor,))
        reductions = [other for other in (tensor, *inlines, *loads) if isinstance(other, Reduce)]
        stored = [other for other in loads if other in partition.group_of]
        found = [group for other in reductions for group in partition.users(other) if other in group.inlines]
        found += [partition.group_of[other] for other in stored]
        if isinstance(tensor, Stack) and tensor.scan.form.is_elementwise:
            found += [group for group in partition.groups() if group.tiling and tensor.scan in group.nest.scans]
        shared = stored if found or reductions else loads
        found += [group for other in shared for group in partition.users(other) if set(loads) <= set(group.loads)]
        return sorted(dict.fromkeys(found), key=lambda group: -len({*group.loads, *group.inlines} & {*loads, *inlines}))
