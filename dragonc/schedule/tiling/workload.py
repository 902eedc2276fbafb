"""Counts the work of a kernel, for the target to price."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

from dragonc.ir.analysis.zeros import selected
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Tensor
from dragonc.ir.recursion import any_depth
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Role
from dragonc.kernel_ir.repeats import SHORTEST_RUN, Repeats
from dragonc.kernel_ir.target import Access, Loops, Product, StepTile, Work
from dragonc.kernel_ir.tma import suits_tma
from dragonc.schedule.nest.loops import SharedLoop
from dragonc.schedule.nest.masks import length_limits
from dragonc.schedule.nest.nodes import Fetch, Fold, RunningMax, ScanState, Swapped
from dragonc.schedule.nest.products import Contraction
from dragonc.schedule.nest.steps import is_scanned
from dragonc.schedule.tiling.addressing import Addressing, addressing, repeated_addressing
from dragonc.schedule.tiling.pattern import RARE_ITERATIONS, Pattern

# In additions.
_OPERATION_COST = {
    **dict.fromkeys(("where", "lt", "le", "eq", "ne", "maximum", "minimum", "relu", "to_float"), 2),
    **dict.fromkeys(("bit_and", "bit_xor", "shift_left", "shift_right"), 2),
    **dict.fromkeys(("exp", "rsqrt", "div", "floordiv", "mod", "round", "round_away", "sign"), 6),
    **dict.fromkeys(("sqrt", "div_exact", "sigmoid", "mix"), 10),
    "tanh": 14,
    **dict.fromkeys(("expm1", "log", "log1p", "erf"), 25),
    **dict.fromkeys(("softplus", "logsigmoid"), 40),
    **dict.fromkeys(("sin", "cos"), 120),
    "pow": 300,
}
# The longest functions branch and need many registers, which a kernel with products does not have to spare.
_BESIDE_PRODUCTS = 30
# These take no work.
_LEAVES = (Axis, Const)

_PER_TILE = Axis("", 1, 0)
# The longest segment is taken to be this many times the mean, and to hold at most half of the steps.
_LONGEST_OVER_MEAN = 8

# The loops around an expression, outermost first: each with the share of its iterations that run.
Chain = tuple[tuple[Axis, float], ...]


class Sweep(NamedTuple):
    """Each program loops over `length` tiles of this variable of the grid."""

    variable: Axis
    length: int


@dataclass(eq=False, slots=True)
class _LoopContext:
    """Work on the variables `free`, of which `lanes` are tiled, inside the loops `chain`. Each is made once."""

    chain: Chain
    free: frozenset[Axis]
    lanes: frozenset[Axis]


@dataclass(slots=True)
class _Transfer:
    place: _LoopContext
    addressing: Addressing
    is_store: bool
    feeds_product: bool
    crosswise: bool
    region: int  # Equal for loads that differ only in what they call their variables.
    loops: tuple[tuple[Axis, ...], ...]  # The variables of each loop that loads it.
    repeats: Repeats | None
    gathers_in_loop: bool


class _Multiplication(NamedTuple):
    place: _LoopContext
    term: Contraction
    dtype: DType
    k_major: bool
    from_products: tuple[bool, bool]
    loaded: tuple[bool, bool]
    operands: tuple[_LoopContext, _LoopContext]


class Workload:
    """Walks the nest once for a pattern. `work` then prices any sizes of its tiles quickly."""

    def __init__(self, pattern: Pattern, swept: Axis | None) -> None:
        self.pattern, self.summary = pattern, pattern.summary
        self.operations: dict[_LoopContext, float] = defaultdict(float)
        self.transfers: list[_Transfer] = []
        self.multiplications: list[_Multiplication] = []
        self.lane_reductions: list[tuple[tuple[Axis, ...], _LoopContext]] = []
        self.column_reductions: list[_LoopContext] = []
        self.swaps: list[_LoopContext] = []
        # For each loop: where it starts, and its body.
        self.loops: dict[tuple[SharedLoop, Chain], tuple[_LoopContext, _LoopContext]] = {}
        self.accumulators: list[tuple[_LoopContext, tuple[Axis, ...], bool]] = []
        self._places: dict[tuple[Chain, frozenset[Axis]], _LoopContext] = {}
        self._regions: dict[Hashable, int] = {}
        self._mirrored: set[Tensor] = set()
        self._distinct: dict[frozenset[Axis], list[_Transfer]] = {}
        self._kept: dict[Hashable, Work] = {}
        self._seen: set[tuple[Expr, Chain, bool]] = set()
        nest = self.summary.nest
        top: Chain = tuple([(variable, 1.0) for variable in (swept, nest.serial) if variable])
        for write in nest.writes:
            free = write.value.free.union(*[index.free for index in write.indices])
            place = self._place(top, free.difference(write.summed))
            self._transfer(write.tensor, write.indices, self._per_tile(place) if write.period else place, is_store=True)
            if not pattern.tiled.isdisjoint(write.summed):
                self.operations[self._place(top, free)] += 1
                self.lane_reductions.append((write.summed, self._place(top, free - set(write.summed))))
        self.checkpoints = {entry.initial for entry in nest.recurrences if entry.period}
        self.sweeps = 1  # Of the loops over steps. A replay that goes a step at a time has its own.
        self.scans: list[tuple[_LoopContext, int]] = []
        for entry in nest.recurrences:
            place = self._place(top, entry.state.free)
            if entry.step and nest.serial is not None and nest.serial in pattern.tiled:
                self.operations[place] += 2
                values = sum([not isinstance(part, Const) for part in entry.step.parts])
                self.scans.append((place, max(values, 1) * (1 + entry.exclusive) * is_scanned(entry, nest)))
            elif entry.period:
                self.sweeps = 2
                slot = [Const(0)] * (1 + len(entry.copies))
                for is_store in (True, False):
                    self._transfer(entry.scratch, (*slot, *entry.state.variables), place, is_store)
        for goal in nest.goals:
            self._visit(goal, top)
        self._seen.clear()
        # The fewest lanes that matrix instructions allow each of their variables.
        self.shortest_sides: dict[Axis, int] = {}
        for _, term, dtype, *_ in self.multiplications:
            side, depth = self.summary.setting.target.least_product[dtype]
            # The steps of a scan wait for each other, so more programs gain even where they half fill an instruction.
            is_step = nest.serial and len(self.multiplications) == 1 and term.m in nest.grid
            rows = min(side, 8) if is_step and dtype.bits == 16 else side
            for variable, least in ((term.m, rows), (term.n, side), (term.k, depth)):
                self.shortest_sides[variable] = max(least, self.shortest_sides.get(variable, 1))
        self.states = [self._place((), frozenset(entry.state.variables)) for entry in nest.recurrences]
        along = {t.addressing.contiguous[0][0] for t in self.transfers if t.addressing.contiguous}
        plain = () if pattern.products else self.lane_reductions
        self.crosswise_reductions = [place for over, place in plain if along.isdisjoint(over)]
        self.rank = max([len(place.lanes) for place in self.operations], default=0)
        row_axes = {each.term.m for each in self.multiplications}
        self.on_rows = [p for p in self.operations if row_axes and len(p.lanes) == 1 and row_axes.isdisjoint(p.lanes)]

    def _place(self, chain: Chain, free: frozenset[Axis]) -> _LoopContext:
        place = self._places.get((chain, free))
        if place is None:
            place = self._places[chain, free] = _LoopContext(chain, free, free & self.pattern.tiled)
        return place

    def _per_tile(self, place: _LoopContext) -> _LoopContext:
        """Return the place of a checkpoint, which has no lanes of steps. One step at a time, it is seldom moved."""
        serial = self.summary.nest.serial
        if serial not in place.lanes:
            return self._place(place.chain, place.free - {serial})
        key = (place.chain, place.free | {_PER_TILE})
        return self._places.setdefault(key, _LoopContext(place.chain, place.free, place.lanes - {serial}))

    def _every_iteration(self, chain: Chain) -> _LoopContext:
        return self._place(chain, frozenset([variable for variable, _ in chain]))

    def _visit(self, root: Expr, chain: Chain, feeds_product: bool = False) -> None:
        pending = [(root, chain, feeds_product)]
        while pending:
            node, chain, feeds_product = pending.pop()
            if isinstance(node, _LEAVES):
                continue
            while chain and chain[-1][0] not in node.free:
                chain = chain[:-1]
            if (visit := (node, chain, feeds_product)) in self._seen:
                continue
            self._seen.add(visit)
            if isinstance(node, Fold):
                self._visit_fold(node, chain)
            else:
                self._count(node, self._place(chain, node.free), feeds_product)
                chain = chain[:-1] if isinstance(node, RunningMax) else chain
                for operand in reversed(node.operands):
                    pending.append((operand, chain, False))

    def _count(self, node: Expr, place: _LoopContext, feeds_product: bool) -> None:
        if isinstance(node, Fetch):
            if node in self.checkpoints:  # One serves a whole tile of steps.
                place = self._per_tile(place)
            if node in self.summary.block_masks:
                place = self._place(place.chain, place.free - self.summary.block_masks[node])
            self._transfer(node.tensor, node.indices, place, feeds_product=feeds_product, loops=self._loops_of(node))
        elif isinstance(node, Apply):
            by_constant = node.op in ("floordiv", "mod", "div") and not node.args[1].free
            cost = 1 if by_constant else _OPERATION_COST.get(node.op, 1)
            self.operations[place] += cost * (_BESIDE_PRODUCTS if cost > 100 and self.pattern.products else 1)
        elif isinstance(node, Swapped):
            self.operations[place] += 1
            self.swaps.append(place)

    @any_depth
    def _visit_fold(self, fold: Fold, chain: Chain) -> None:
        loop = self.summary.loop_of[fold]
        inside = chain + self.summary.shares[loop]
        if self.scans:  # A sum along the state is no loop, and shares its tiles with the scan.
            inside = tuple([entry for entry in inside if entry[0] not in self.summary.nest.whole])
        self.loops[loop, chain] = self._every_iteration(chain), self._every_iteration(inside)
        place = self._place(inside, fold.body.free)
        terms = self.pattern.products.get(fold)
        for term in terms or ():
            term = replace(term, left=_within_length(term.left), right=_within_length(term.right))
            k_major = all(self._is_k_major(side, term.k) for side in (term.left, term.right))
            dtype, chained = self.summary.operand_type(fold, term), (_is_result(term.left), _is_result(term.right))
            loaded = isinstance(term.left, Fetch), isinstance(term.right, Fetch)
            operands = self._place(inside, term.left.free), self._place(inside, term.right.free)
            self.multiplications.append(_Multiplication(place, term, dtype, k_major, chained, loaded, operands))
            for side in (term.left, term.right):
                self._mirrored |= _mirrored_in(side)
                self._visit(side, inside, feeds_product=isinstance(side, Fetch))
            self._visit(term.scale, inside)
        if fold.running_max:
            self.operations[self._place(inside, fold.free | set(fold.over[-1:]) - self.pattern.tiled)] += 1
        if not terms:
            self.operations[place] += 1
            self._visit(fold.body, inside)
            if not self.pattern.tiled.isdisjoint(fold.over):
                reduced = place if self.pattern.products else self._place(chain, fold.free)
                self.lane_reductions.append((fold.over, reduced))
                lanes = [variable for variable in self.pattern.lanes if variable in fold.body.free]
                if self.pattern.products and len(lanes) > 1 and lanes[0] in fold.over:
                    self.column_reductions.append(place)
        spread = fold.free if terms or self.pattern.products else fold.body.free
        # A product that is added to the state needs no registers of its own.
        updates = [entry.updated for entry in self.summary.nest.recurrences]
        in_place = any(isinstance(u, Apply) and u.op == "add" and fold in u.args for u in updates)
        self.accumulators.append((self._place((), spread), fold.over, bool(terms) and not in_place))

    def _is_k_major(self, side: Expr, k: Axis) -> bool:
        if not isinstance(side, Fetch):
            return True
        buffer = self.summary.setting.buffer(side.tensor)
        return k in dict(addressing(buffer, side.indices, side.free & self.pattern.tiled).contiguous)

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
            # A sum without products does better with the variable split, which takes scales out of its terms.
            may_repeat = self.summary.setting.target.loads_repeats_once and not (is_store or feeds_product)
            may_repeat &= bool(self.pattern.products) or not self.summary.folds
            repeated = repeated_addressing(buffer, indices, place.lanes) if may_repeat else None
            at, repeats = repeated or (addressing(buffer, indices, place.lanes), None)
            crosswise = bool(at.contiguous) and at.contiguous[0][0] is not max(
                place.lanes, key=self.pattern.lanes.index
            )
            # Beside products, one copy of a tile serves both orientations, unless it meets its own transpose.
            is_apart = crosswise and not feeds_product and (tensor in self._mirrored or not self.pattern.products)
            region = (tensor, is_store, feeds_product, is_apart, at.anonymous)
            number = self._regions.setdefault(region, len(self._regions))
            tables = [part for part in subexpressions(*indices) if isinstance(part, Fetch)] if feeds_product else []
            gathers = any(v in place.lanes & table.free for table in tables for v, _ in place.chain[-1:])
            transfer = _Transfer(place, at, is_store, feeds_product, crosswise, number, loops, repeats, gathers)
            self.transfers.append(transfer)

    def _loops_of(self, fetch: Fetch) -> tuple[tuple[Axis, ...], ...]:
        loops = () if self.pattern.products else self.summary.shares
        return tuple([loop.over for loop in loops if fetch in loop.operands])

    def _active(self, programs: int, trip_counts: Mapping[Any, int]) -> int:
        """A mask between two grid variables leaves a triangle of tiles with any work to do."""
        masked = self.summary.masked_grid
        if len(masked) < 2:
            return programs
        return ceil(programs * (0.5 + 0.5 / min(trip_counts[variable] for variable in masked)))

    def _distinct_transfers(self, stepping: frozenset[Axis]) -> list[_Transfer]:
        """Loads of one region are one load, unless they differ in variables that take several steps."""
        if len(self._regions) == len(self.transfers):
            return self.transfers
        if stepping not in self._distinct:
            # Each index counts, since some rows of a square matrix are another tile than some of its columns.
            distinct = {
                (t.region, t.place.free & stepping, *map(stepping.intersection, t.addressing.spans)): t
                for t in self.transfers
            }
            self._distinct[stepping] = list(distinct.values())
        return self._distinct[stepping]

    def _step_tile(self, blocks: Mapping[Axis, int]) -> StepTile:
        spanned = max([place.lanes for place, _ in self.scans], key=len)
        lanes = [lane for lane in self.pattern.lanes if lane in spanned]
        whole = [t.addressing for t in self.transfers if t.place.lanes == spanned and t.addressing.contiguous]
        smaller = [t.place for t in self.transfers if t.place.chain and not t.is_store and t.place.lanes < spanned]

        def sides_of(variables: Iterable[Axis]) -> tuple[int, ...]:
            return tuple(sorted([lanes.index(variable) for variable in variables if variable in spanned]))

        return StepTile(
            sides=tuple([blocks[lane] for lane in lanes]),
            along=lanes.index(whole[0].contiguous[0][0]) if whole else None,
            element_bytes=whole[0].element_bytes if whole else 4,
            scans=tuple([values for _, values in self.scans if values]),
            sums=tuple([sides_of(over) for over, _ in self.lane_reductions]),
            broadcasts=tuple([sides_of(place.lanes) for place in smaller]),
            replays=sum([bool(entry.period) for entry in self.summary.nest.recurrences]),
        )

    def kept_work(self, blocks: Mapping[Axis, int], sweep: Sweep | None) -> Work:
        """Return the same object whenever the arguments are equal."""
        key = frozenset(blocks.items()), sweep
        if key not in self._kept:
            self._kept[key] = self.work(blocks, sweep)
        return self._kept[key]

    def work(self, blocks: Mapping[Axis, int], sweep: Sweep | None = None) -> Work:
        """This is the innermost loop of planning, so whatever `blocks` do not change belongs in the walk."""
        nest, extent, rank = self.summary.nest, self.summary.extent, self.summary.rank
        trip_counts = extent.copy()
        for variable, block in blocks.items():
            trip_counts[variable] = -(-extent[variable] // block)
        programs = self._active(prod(map(trip_counts.__getitem__, nest.grid)), trip_counts)
        if sweep:
            programs = programs // trip_counts[sweep.variable] * -(-trip_counts[sweep.variable] // sweep.length)
            trip_counts[sweep.variable] = sweep.length
        segments = extent[nest.segment] if nest.segment else 1
        if nest.serial and nest.segment:
            trip_counts[nest.serial] = max(-(-trip_counts[nest.serial] // segments), 2)
        stepping = frozenset([variable for variable, trips in trip_counts.items() if trips > 1])

        # For each place: the elements of its tile, how often it runs, and the loops around it.
        elements: dict[_LoopContext, int] = {}
        times: dict[_LoopContext, float] = {}
        around: dict[_LoopContext, Loops] = {}
        unhoisted, rare = set(), set()
        for place in self._places.values():
            size, total, needed = 1, 1.0, 1.0
            loops: Loops = ()
            for variable in place.lanes:
                size *= blocks[variable]
            for variable, share in place.chain:
                if variable in stepping:
                    loops += (rank[variable],)
                    total *= max(trip_counts[variable] * share, 1) if share else RARE_ITERATIONS
                    if not share:
                        rare.add(place)
                    if variable in place.free:  # Work is hoisted out of the inner loops that it does not depend on.
                        needed = total
                        unhoisted.add(place)
            elements[place], times[place], around[place] = size, needed, loops

        products = [
            Product(
                m=blocks[term.m],
                n=blocks[term.n],
                k=blocks[term.k],
                dtype=dtype,
                times=times[place],
                loaded=loaded,
                streams=(times[left] > 1, times[right] > 1),
                k_major=k_major,
                from_products=chained,
                loops=around[place],
                is_rare=place in rare,
            )
            for place, term, dtype, k_major, chained, loaded, (left, right) in self.multiplications
        ]
        accesses, sweeps, largest_tile = [], [], 1
        for transfer in self._distinct_transfers(stepping):
            place, (element_bytes, contiguous, sides, is_aligned, _, _) = transfer.place, transfer.addressing
            passes = _passes(transfer.loops, stepping) if len(transfer.loops) > 1 else 1
            count, run, vector = times[place] * passes, 1, 0
            in_loop = count > 1 and place not in rare  # A rare loop has no pipeline.
            along, copies = transfer.repeats or (None, 1)
            copies = min(copies, blocks[along]) if along and blocks[along] >= SHORTEST_RUN else 1
            for variable, step in contiguous:
                if step == run:
                    run *= max(min(blocks[variable], extent[variable]) // (copies if variable is along else 1), 1)
                vector = vector or run
            access = Access(
                elements=elements[place] // copies,
                element_bytes=element_bytes,
                run=run,
                times=count,
                is_store=transfer.is_store,
                in_loop=in_loop,
                feeds_product=transfer.feeds_product,
                vector=vector or 1,
                is_tma=sides is not None and suits_tma(blocks[sides[0]], blocks[sides[1]], element_bytes),
                crosswise=transfer.crosswise,
                loops=around[place] if in_loop or place in rare else (),
                step=contiguous[0][1] if contiguous else 1,
                is_aligned=is_aligned,
                is_hoisted=place not in unhoisted,
                is_rare=place in rare,
                gathers_in_loop=in_loop and transfer.gathers_in_loop,
            )
            accesses.append(access)
            sweeps.append((transfer.region, passes, access))
            if not transfer.feeds_product and elements[place] > largest_tile:
                largest_tile = elements[place]
        may_repeat = not products and (len(self._regions) < len(sweeps) or any([passes > 1 for _, passes, _ in sweeps]))
        revisited, reloaded = _repeated_bytes(sweeps) if may_repeat else (0, 0)

        held, temporaries = sum(map(elements.__getitem__, self.states)), []
        for place, over, is_product in self.accumulators:
            if not stepping.isdisjoint(over):
                held += elements[place]
            elif is_product:
                temporaries.append(elements[place])
        iterations = nested_loops = operations = late_operations = 0.0
        for start, body in self.loops.values():
            if times[body] != times[start]:
                iterations += times[body]
                nested_loops += times[start] if times[start] > 1 else 0
        for place, cost in self.operations.items():
            size = elements[place]
            operations += size * cost * times[place]
            if times[place] == 1:
                late_operations += size * cost
            if size > largest_tile:
                largest_tile = size
        steps = trip_counts[nest.serial] if nest.serial else 0
        return Work(
            programs=programs,
            memory_bytes=self.summary.memory_bytes,
            products=products,
            accesses=accesses,
            operations=operations,
            lane_reductions=sum([times[place] for _, place in self.lane_reductions]),
            iterations=steps * self.sweeps + iterations,
            serial_steps=steps,
            held=held,
            largest_tile=largest_tile,
            temporaries=sum(temporaries),
            widest_temporary=max(temporaries) if temporaries else 0,
            column_reductions=sum(map(times.__getitem__, self.column_reductions)),
            transposes=self.pattern.transposes,
            nested_loops=nested_loops,
            rank=self.rank,
            late_operations=late_operations,
            swapped=sum(map(elements.__getitem__, self.swaps)),
            crosswise_reductions=tuple([(elements[place], times[place]) for place in self.crosswise_reductions]),
            revisited=revisited,
            reloaded=reloaded,
            longest_over_mean=min(max(segments / 2, 1), _LONGEST_OVER_MEAN),
            step_tile=self._step_tile(blocks) if self.scans else None,
            buffers=self.summary.buffers,
            row_operations=sum([elements[place] * self.operations[place] * times[place] for place in self.on_rows]),
        )


@lru_cache(maxsize=2**12)
def _within_length(operand: Expr) -> Expr:
    """Only the last tile before a length has its mask, so the others go straight from memory to their product."""
    picked = selected(operand)
    if picked and isinstance(picked.value, Fetch) and len(length_limits(picked.conditions)) == len(picked.conditions):
        return picked.value
    return operand


def _passes(loops: Iterable[tuple[Axis, ...]], stepping: frozenset[Axis]) -> int:
    repeated = [over for over in loops if not stepping.isdisjoint(over)]
    return max(map(repeated.count, repeated), default=1)


def _repeated_bytes(sweeps: Iterable[tuple[object, int, Access]]) -> tuple[float, float]:
    """Given each access with its region and passes, return the bytes loaded more than once, and the repeats."""
    once, in_all = defaultdict[object, float](float), defaultdict[object, float](float)
    for region, passes, access in sweeps:
        loaded = access.elements * access.element_bytes * access.times
        once[region], in_all[region] = max(once[region], loaded / passes), in_all[region] + loaded
    again = [region for region in once if in_all[region] > once[region]]
    return sum([once[region] for region in again]), sum([in_all[region] - once[region] for region in again])


@lru_cache(maxsize=2**12)
def _mirrored_in(operand: Expr) -> frozenset[Tensor]:
    """Return the tensors that a matrix operand combines with their own transposes."""
    parts = postorder([operand], lambda part: () if isinstance(part, Fold) else part.operands)
    counts = Counter((part.tensor, frozenset(part.indices)) for part in parts if isinstance(part, Fetch))
    return frozenset(tensor for (tensor, _), count in counts.items() if count > 1)


@lru_cache(maxsize=2**12)
def _is_result(operand: Expr) -> bool:
    return any(isinstance(part, Fold | ScanState) and operand.free <= part.free for part in subexpressions(operand))
