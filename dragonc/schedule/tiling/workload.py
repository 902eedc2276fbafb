"""Counts the work of a kernel, for the target to price."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import ceil, prod
from typing import Any, NamedTuple

from dragonc.ir.analysis.zeros import selection
from dragonc.ir.nodes import Apply, Axis, Expr, Tensor
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import is_const, linear_form
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Role
from dragonc.kernel_ir.target import Access, Loops, Product, Work
from dragonc.kernel_ir.tma import runs_are_aligned, suits_tma, tma_axes
from dragonc.schedule.nest.loops import SharedLoop
from dragonc.schedule.nest.masks import inequalities, limits_on, unmasked_share
from dragonc.schedule.nest.nodes import Fetch, Fold, RunningMax, ScanState, Swapped
from dragonc.schedule.nest.products import Contraction
from dragonc.schedule.tiling.pattern import Pattern

# In additions.
_OPERATION_COST = {
    **dict.fromkeys(("where", "lt", "le", "eq", "ne", "maximum", "minimum", "relu", "to_float"), 2),
    **dict.fromkeys(("bit_and", "bit_xor", "shift_left", "shift_right"), 2),
    **dict.fromkeys(("exp", "rsqrt", "div", "floordiv", "mod", "round", "round_away", "sign"), 6),
    **dict.fromkeys(("sqrt", "div_exact", "sigmoid", "mix"), 10),
    **dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf"), 25),
    **dict.fromkeys(("softplus", "logsigmoid"), 40),
    **dict.fromkeys(("sin", "cos"), 120),
    "pow": 300,
}
# The longest functions branch and need many registers, which a kernel with products does not have to spare.
_BESIDE_PRODUCTS = 30

# The loops around an expression, outermost first: each with the share of its iterations that run.
Chain = tuple[tuple[Axis, float], ...]


class _LoopContext(NamedTuple):
    chain: Chain
    free: frozenset[Axis]


class _Transfer(NamedTuple):
    place: _LoopContext
    element_bytes: int
    contiguous: tuple[tuple[Axis, int], ...]  # Variables of the unit-stride index, by rising step.
    is_store: bool
    feeds_product: bool
    region: object  # Equal for loads that differ only in what they call their variables.
    tma_sides: tuple[Axis, Axis] | None
    crosswise: bool
    is_aligned: bool
    loops: tuple[tuple[Axis, ...], ...]  # The variables of each loop that loads it.
    spans: tuple[frozenset[Axis], ...]  # The variables of each index.


class _Multiplication(NamedTuple):
    place: _LoopContext
    term: Contraction
    dtype: DType
    k_major: bool
    from_products: tuple[bool, bool]


class Workload:
    """Walks the nest once for a pattern. `work` then prices any sizes of its tiles quickly."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.summary = pattern, pattern.summary
        self.operations: dict[_LoopContext, float] = defaultdict(float)
        self.transfers: list[_Transfer] = []
        self.multiplications: list[_Multiplication] = []
        self.lane_reductions: list[tuple[Fold, _LoopContext]] = []
        self.column_reductions: list[_LoopContext] = []
        self.swaps: list[frozenset[Axis]] = []
        self.loops: dict[tuple[SharedLoop, Chain], Chain] = {}
        self.accumulators: list[tuple[frozenset[Axis], tuple[Axis, ...], bool]] = []
        self._seen: set[tuple[Expr, Chain, bool]] = set()
        nest = self.summary.nest
        top: Chain = ((nest.serial, 1.0),) if nest.serial else ()
        masks = [inequalities(selection(write.value, 0), lambda term: False) for write in nest.writes]
        self.masked = [term for term in masks[0][0].terms if term in nest.grid] if all(masks) else []
        for write in nest.writes:
            free = write.value.free.union(*(index.free for index in write.indices))
            self._transfer(write.tensor, write.indices, _LoopContext(top, free), is_store=True)
        for goal in nest.goals:
            self._visit(goal, top)
        self.memory_bytes = self._memory_bytes()
        along = {t.contiguous[0][0] for t in self.transfers if t.contiguous}
        plain = () if pattern.products else self.lane_reductions
        self.crosswise_reductions = [place for fold, place in plain if along.isdisjoint(fold.over)]
        self.rank = max((len(place.free & pattern.tiled) for place in self.operations), default=0)

    def _memory_bytes(self) -> float:
        """Each tensor once, or as much of it as the kernel's variables can reach."""
        summary, reached = self.summary, defaultdict[Tensor, float](float)
        for fetch in summary.fetches:
            reached[fetch.tensor] += prod(summary.extent[variable] for variable in fetch.free)
        written = {write.tensor: float("inf") for write in summary.nest.writes}
        return sum(
            min(count, summary.setting.sizes.elements(tensor.shape)) * summary.setting.buffer(tensor).dtype.bits / 8
            for tensor, count in (*reached.items(), *written.items())
        )

    def _visit(self, root: Expr, chain: Chain, feeds_product: bool = False) -> None:
        pending = [(root, chain, feeds_product)]
        while pending:
            node, chain, feeds_product = pending.pop()
            while chain and chain[-1][0] not in node.free:
                chain = chain[:-1]
            if (node, chain, feeds_product) in self._seen:
                continue
            self._seen.add((node, chain, feeds_product))
            if isinstance(node, Fold):
                self._visit_fold(node, chain)
            else:
                self._count(node, _LoopContext(chain, node.free), feeds_product)
                chain = chain[:-1] if isinstance(node, RunningMax) else chain
                pending += [(operand, chain, False) for operand in reversed(node.operands)]

    def _count(self, node: Expr, place: _LoopContext, feeds_product: bool) -> None:
        if isinstance(node, Fetch):
            self._transfer(node.tensor, node.indices, place, feeds_product=feeds_product, loops=self._loops_of(node))
        elif isinstance(node, Apply):
            by_constant = node.op in ("floordiv", "mod", "div") and not node.args[1].free
            cost = 1 if by_constant else _OPERATION_COST.get(node.op, 1)
            self.operations[place] += cost * (_BESIDE_PRODUCTS if cost > 100 and self.pattern.products else 1)
        elif isinstance(node, Swapped):
            self.operations[place] += 1
            self.swaps.append(node.free)

    @any_depth
    def _visit_fold(self, fold: Fold, chain: Chain) -> None:
        loop = self.summary.loop_of[fold]
        limits = inequalities(loop.conditions, lambda term: False)
        inside = chain + tuple((v, unmasked_share(limits_on(v, limits), self.summary.extent)) for v in fold.over)
        self.loops[loop, chain] = inside
        place = _LoopContext(inside, fold.body.free)
        terms = self.pattern.products.get(fold)
        for term in terms or ():
            k_major = all(self._is_k_major(side, term.k) for side in (term.left, term.right))
            dtype, chained = self.summary.operand_type(fold, term), (_is_result(term.left), _is_result(term.right))
            self.multiplications.append(_Multiplication(place, term, dtype, k_major, chained))
            for side in (term.left, term.right):
                self._visit(side, inside, feeds_product=isinstance(side, Fetch))
            self._visit(term.scale, inside)
        if fold.running_max:
            self.operations[_LoopContext(inside, fold.free | set(fold.over[-1:]) - self.pattern.tiled)] += 1
        if not terms:
            self.operations[place] += 1
            self._visit(fold.body, inside)
            if not self.pattern.tiled.isdisjoint(fold.over):
                self.lane_reductions.append((fold, place if self.pattern.products else _LoopContext(chain, fold.free)))
                lanes = [variable for variable in self.pattern.lanes if variable in fold.body.free]
                if self.pattern.products and len(lanes) > 1 and lanes[0] in fold.over:
                    self.column_reductions.append(place)
        spread = fold.free if terms or self.pattern.products else fold.body.free
        # A product that is added to the state needs no registers of its own.
        updates = [entry.updated for entry in self.summary.nest.recurrences]
        in_place = any(isinstance(u, Apply) and u.op == "add" and fold in u.args for u in updates)
        self.accumulators.append((spread, fold.over, bool(terms) and not in_place))

    def _is_k_major(self, side: Expr, k: Axis) -> bool:
        return not isinstance(side, Fetch) or k in dict(self._contiguous(side.tensor, side.indices))

    def _contiguous(self, tensor: Tensor, indices: tuple[Expr, ...]) -> tuple[tuple[Axis, int], ...]:
        strides = self.summary.setting.buffer(tensor).strides
        steps: list[tuple[Axis, int]] = []
        for index, stride in zip(indices, strides[len(strides) - len(indices) :], strict=True):
            if isinstance(stride, int) and stride:
                terms = [(_halved(term) or term, step) for term, step in linear_form(index)[0].items()]
                steps += [(term, abs(step) * stride) for term, step in terms if isinstance(term, Axis)]
        ordered = sorted(steps, key=lambda entry: entry[1])
        return tuple(entry for entry in ordered if entry[0] in self.pattern.tiled and entry[1] <= 256)

    def _transfer(
        self,
        tensor: Tensor,
        indices: tuple[Expr, ...],
        place: _LoopContext,
        is_store: bool = False,
        feeds_product: bool = False,
        loops: tuple[tuple[Axis, ...], ...] = (),
    ) -> None:
        buffer = self.summary.setting.buffer(tensor)
        if buffer.role is not Role.NUMBER:
            contiguous = self._contiguous(tensor, indices)
            tma_sides, size = tma_axes(buffer, indices, self.pattern.tiled), buffer.dtype.bits // 8
            lanes = [lane for lane in self.pattern.lanes if lane in place.free]
            crosswise = bool(contiguous) and contiguous[0][0] is not lanes[-1]
            # One copy of an operand serves both orientations.
            region = (tensor, is_store, feeds_product, crosswise and not feeds_product, *map(_anonymous, indices))
            aligned = not contiguous or runs_are_aligned(buffer, indices, contiguous[0][0])
            kind = (
                is_store,
                feeds_product,
                region,
                tma_sides,
                crosswise,
                aligned,
                loops,
                tuple(i.free for i in indices),
            )
            self.transfers.append(_Transfer(place, size, contiguous, *kind))

    def _loops_of(self, fetch: Fetch) -> tuple[tuple[Axis, ...], ...]:
        loops = () if self.pattern.products else dict.fromkeys(self.summary.loop_of.values())
        return tuple(loop.over for loop in loops if fetch in loop.operands)

    def _active(self, programs: int, trip_counts: Mapping[Any, int]) -> int:
        """A mask between two grid variables leaves a triangle of tiles with any work to do."""
        if len(self.masked) < 2:
            return programs
        return ceil(programs * (0.5 + 0.5 / min(trip_counts[variable] for variable in self.masked)))

    def work(self, blocks: Mapping[Axis, int]) -> Work:
        nest, extent, rank = self.summary.nest, self.summary.extent, self.summary.rank
        trip_counts = {variable: -(-size // blocks.get(variable, 1)) for variable, size in extent.items()}

        def lanes(free: frozenset[Axis]) -> int:
            return prod([blocks.get(variable, 1) for variable in free])

        def count(chain: Chain, free: frozenset[Axis] | None = None) -> float:
            """Work is hoisted out of the inner loops that it does not depend on."""
            total = needed = 1.0
            for variable, share in chain:
                if trip_counts[variable] > 1:
                    total *= max(trip_counts[variable] * share, 1)
                    if free is None or variable in free:
                        needed = total
            return needed

        def around(chain: Chain) -> Loops:
            return tuple([rank[variable] for variable, _ in chain if trip_counts[variable] > 1])

        def passes(transfer: _Transfer) -> int:
            if len(transfer.loops) < 2:
                return 1
            repeated = [over for over in transfer.loops if any(trip_counts[variable] > 1 for variable in over)]
            return max(map(repeated.count, repeated), default=1)

        def run(transfer: _Transfer, most_lanes: int | None = None) -> int:
            length = 1
            for variable, step in transfer.contiguous[:most_lanes]:
                if step == length:
                    length *= min(blocks[variable], extent[variable])
            return length

        products = [
            Product(
                blocks[term.m], blocks[term.n], blocks[term.k], dtype, count(*place),
                (isinstance(term.left, Fetch), isinstance(term.right, Fetch)),
                (count(place.chain, term.left.free) > 1, count(place.chain, term.right.free) > 1), k_major, chained,
                around(place.chain),
            )
            for place, term, dtype, k_major, chained in self.multiplications
        ]  # fmt: skip
        # Each index counts, since some rows of a square matrix are another tile than some of its columns.
        stepping = frozenset([variable for variable, number in trip_counts.items() if number > 1])
        distinct = {
            (t.region, t.place.free & stepping, *[span & stepping for span in t.spans]): t for t in self.transfers
        }
        accesses = [
            Access(
                lanes(t.place.free), t.element_bytes, run(t), times, t.is_store, times > 1, t.feeds_product, run(t, 1),
                t.tma_sides is not None and suits_tma(blocks[t.tma_sides[0]], blocks[t.tma_sides[1]], t.element_bytes),
                t.crosswise, around(t.place.chain) if times > 1 else (),
                t.contiguous[0][1] if t.contiguous else 1, t.is_aligned,
                all(trip_counts[variable] == 1 or variable not in t.place.free for variable, _ in t.place.chain),
            )
            for t in distinct.values()
            for times in [count(*t.place) * passes(t)]
        ]  # fmt: skip
        sweeps = ((t.region, passes(t), access) for t, access in zip(distinct.values(), accesses, strict=True))
        revisited, reloaded = (0, 0) if products else _repeated_bytes(sweeps)
        held = sum(lanes(frozenset(entry.state.variables)) for entry in nest.recurrences)
        temporaries = []
        for spread, over, is_product in self.accumulators:
            if any(trip_counts[variable] > 1 for variable in over):
                held += lanes(spread)
            elif is_product:
                temporaries.append(lanes(spread))
        loops = [(count(chain), count(inside)) for (_, chain), inside in self.loops.items()]
        looping = [(outer, inner) for outer, inner in loops if inner > outer]
        steps = extent[nest.serial] if nest.serial else 0
        sizes = [(lanes(place.free), cost, count(*place)) for place, cost in self.operations.items()]
        moved = [access.elements for access in accesses if not access.feeds_product]
        return Work(
            programs=self._active(prod([trip_counts[variable] for variable in nest.grid]), trip_counts),
            memory_bytes=self.memory_bytes,
            products=products,
            accesses=accesses,
            operations=sum([elements * cost * times for elements, cost, times in sizes]),
            lane_reductions=sum(count(*place) for _, place in self.lane_reductions),
            iterations=steps + sum(inner for _, inner in looping),
            serial_steps=steps,
            held=held,
            largest_tile=max([1, *moved, *(elements for elements, *_ in sizes)]),
            temporaries=sum(temporaries),
            widest_temporary=max(temporaries, default=0),
            column_reductions=sum(count(*place) for place in self.column_reductions),
            transposes=self.pattern.transposes,
            nested_loops=sum(outer for outer, _ in looping if outer > 1),
            rank=self.rank,
            late_operations=sum([elements * cost for elements, cost, times in sizes if times == 1]),
            swapped=sum(map(lanes, self.swaps)),
            crosswise_reductions=tuple([(lanes(place.free), count(*place)) for place in self.crosswise_reductions]),
            revisited=revisited,
            reloaded=reloaded,
        )


def _repeated_bytes(sweeps: Iterable[tuple[object, int, Access]]) -> tuple[float, float]:
    """Given each access with its region and passes: the bytes that are loaded more than once, and the repeats."""
    once, in_all = defaultdict[object, float](float), defaultdict[object, float](float)
    for region, passes, access in sweeps:
        loaded = access.elements * access.element_bytes * access.times
        once[region], in_all[region] = max(once[region], loaded / passes), in_all[region] + loaded
    again = [region for region in once if in_all[region] > once[region]]
    return sum([once[region] for region in again]), sum([in_all[region] - once[region] for region in again])


def _halved(term: Expr) -> Expr | None:
    """Neighbours then share an element. A variable with a greater divisor is split in two."""
    return term.args[0] if isinstance(term, Apply) and term.op == "floordiv" and is_const(term.args[1], 2) else None


def _anonymous(index: Expr) -> object:
    terms, constant = linear_form(index)
    return constant, frozenset((term.size if isinstance(term, Axis) else term, step) for term, step in terms.items())


def _is_result(operand: Expr) -> bool:
    return any(isinstance(part, Fold | ScanState) and operand.free <= part.free for part in subexpressions(operand))
