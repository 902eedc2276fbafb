"""Lowers a kernel's tile program to the program of one thread.

before: Store(y, lane, Load(x, lane) * 2), over 256 lanes
after:  each of 64 threads reads four elements of x, doubles them and writes them to y
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from dragonc.backends.wgsl.lower.address import are_adjacent, contiguous_lane
from dragonc.backends.wgsl.lower.builder import ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.evaluate import Evaluator, flat_address, values_in
from dragonc.backends.wgsl.lower.infinities import with_safe_infinities
from dragonc.backends.wgsl.lower.layout import VECTOR, Layout, coalesced_layout
from dragonc.backends.wgsl.lower.layout_assignment import LayoutAssignment, lanes_of, loads_in
from dragonc.backends.wgsl.lower.prefetch import Prefetcher, is_worth_prefetching
from dragonc.backends.wgsl.lower.product import lower_product
from dragonc.backends.wgsl.lower.reduce import lower_reduction
from dragonc.backends.wgsl.lower.scan import lower_scan
from dragonc.backends.wgsl.lower.thread_ir import (
    BufferWrite,
    Declare,
    Fence,
    Instruction,
    LibraryCall,
    Pack,
    Put,
    ThreadProgram,
)
from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Const, Expr
from dragonc.ir.scalars import TRUE, all_of, as_expr, promote
from dragonc.ir.types import I32_MAX, Kind
from dragonc.kernel_ir.kernel import (
    Barrier,
    Buffer,
    Carried,
    For,
    Kernel,
    LaneReduce,
    LaneScan,
    MatMul,
    Relabel,
    Statement,
    Store,
    SwapPairs,
    TileValue,
    all_statements,
    expressions_of,
)

_SCALAR = Layout(())


def lower(kernel: Kernel, subgroup_size: int, scores: Collection[Buffer]) -> ThreadProgram:
    return _ThreadLowering(with_safe_infinities(kernel, scores), subgroup_size).run()


class _ThreadLowering:
    def __init__(self, kernel: Kernel, subgroup_size: int) -> None:
        self._kernel = kernel
        self._builder = ThreadBuilder(kernel.threads, subgroup_size)
        self._evaluator = Evaluator(self._builder, LayoutAssignment(kernel), kernel.labels)
        self._tiles = self._evaluator.tiles
        exprs = (expr for statement in all_statements(kernel.body) for expr in expressions_of(statement))
        self._uses = Counter(value for expr in exprs for value in values_in(expr))

    def run(self) -> ThreadProgram:
        builder = self._builder
        program = builder.index("program", I32_MAX)
        self._unravel(program, self._kernel.grid)
        self._statements(self._kernel.body, None)
        return ThreadProgram(
            thread=builder.thread,
            program=program,
            body=tuple(builder.body),
            name_hints=builder.name_hints,
            labels=self._evaluator.labels,
            slots=builder.slots,
            slot_kind=min(builder.slot_kinds, default=Kind.FLOAT),
            fetches=tuple(builder.fetches),
            writes=tuple(builder.writes),
            has_loops=builder.has_loops,
        )

    def _unravel(self, number: Expr, grid: Sequence[tuple[TileValue, Dim]]) -> None:
        def divide(op: str, count: Dim) -> Expr:
            if isinstance(count, int):
                return number // count if op == "quotient" else number % count
            return LibraryCall(op, (number, as_expr(count)), Kind.INT)

        for remaining, (coordinate, count) in reversed(list(enumerate(grid))):
            self._builder.emit(Declare(coordinate, (divide("remainder", count) if remaining else number,)))
            number = divide("quotient", count)

    def _statements(self, body: Sequence[Statement], loop: For | None) -> None:
        for statement in body:
            match statement:
                case MatMul(result=result):
                    self._tiles[result] = lower_product(self._evaluator, statement, self._spare_sums(statement, loop))
                case LaneReduce(result=result):
                    self._tiles[result] = lower_reduction(self._evaluator, statement)
                case LaneScan(result=result):
                    self._tiles[result] = lower_scan(self._evaluator, statement)
                case Barrier():
                    self._builder.emit(Fence())
                case Relabel(result=result):
                    self._tiles[result] = self._relabel(statement)
                case SwapPairs(result=result):
                    self._tiles[result] = self._swap_pairs(statement)
                case Store():
                    self._store(statement)
                case For():
                    self._loop(statement)

    def _spare_sums(self, product: MatMul, loop: For | None) -> Tile | None:
        """A product that only adds to a carried tile does so in that tile's registers."""
        for entry in loop.carried if loop else ():
            alone = self._uses[entry.inside] == 1 and entry.inside.free == product.result.free
            if alone and entry.inside is product.addend and entry.updated is product.result:
                return self._tiles[entry.inside]
        return None

    def _relabel(self, statement: Relabel) -> Tile:
        result, source = statement.result, statement.source
        forward = dict(zip(statement.lanes, result.lanes, strict=True))
        assigned = self._evaluator.layouts.of(result.free).renamed({new: old for old, new in forward.items()})
        layout = self._evaluator.held_layout([source], statement.lanes) or assigned
        tile = self._builder.hold(result.name, self._evaluator.tile(source, layout))
        return Tile(layout.renamed(forward), tile.elements)

    def _swap_pairs(self, statement: SwapPairs) -> Tile:
        lane, lanes = statement.lane, statement.result.free
        layout = self._evaluator.layout_for([statement.source], lanes)
        if layout.spread(lane).run == 1:
            order = sorted(layout.lanes, key=lambda other: other is not lane)
            layout = coalesced_layout(order, {lane: VECTOR}, self._builder.threads)
        tile = self._builder.hold(statement.result.name, self._evaluator.tile(statement.source, layout))
        return Tile.of(layout, lambda place: tile.at({**place, lane: place[lane] ^ 1}))

    def _store(self, store: Store) -> None:
        builder, buffer = self._builder, store.buffer
        exprs = [promote(store.value, buffer.dtype.kind), store.mask, *store.indices]
        layout = self._evaluator.layout_for(exprs, lanes_of(exprs))
        values, masks, *indices = self._evaluator.all(exprs, layout)
        contiguous = contiguous_lane(buffer, store.indices)
        along = contiguous if contiguous is not None and layout.spread(contiguous).width > 1 else None
        owns = builder.owns(layout)
        with builder.section("store", name=buffer.name):
            writes: list[tuple[Expr, Instruction]] = []
            for points in layout.packs(along):
                addresses = tuple(flat_address(buffer, [index.elements[p] for index in indices]) for p in points)
                whole = BufferWrite(buffer, addresses, values.pack(points), store.accumulate)
                for condition, write in self._masked(whole, masks.pack(points)):
                    builder.writes.append(write)
                    writes.append((all_of([owns, condition]), write))
            builder.emit_guarded(writes)

    def _masked(self, write: BufferWrite, masks: Pack) -> list[tuple[Expr, BufferWrite]]:
        """Return a vector's write as one or more writes, each with its condition."""
        if len(set(masks)) == 1:
            return [(masks[0], write)]
        plain_words = write.buffer.dtype.lanes == 1 and not write.accumulate
        if plain_words and len(masks) == VECTOR and are_adjacent(write.addresses):
            return [(TRUE, replace(write, masks=masks))]
        values = self._builder.declare(f"{write.buffer.name}_value", write.values)
        singles = zip(masks, write.addresses, values, strict=True)
        return [(mask, replace(write, addresses=(address,), values=(value,))) for mask, address, value in singles]

    def _loop(self, loop: For) -> None:
        builder, evaluator = self._builder, self._evaluator
        start, stop = self._uniform(loop.start), self._uniform(loop.stop)
        (stop,) = builder.declare(f"{loop.counter.name}_stop", (stop,))
        for entry in loop.carried:
            initial = evaluator.tile(promote(entry.initial, entry.inside.kind), evaluator.layouts.of(entry.inside.free))
            self._tiles[entry.inside] = self._tiles[entry.final] = builder.hold(entry.final.name, initial, mutable=True)
        prefetcher = Prefetcher(evaluator, loop, self._kernel.writes) if is_worth_prefetching(loop) else None
        with evaluator.scope(), evaluator.prefetching(prefetcher), builder.loop(loop.counter, start, stop):
            self._statements(loop.body, loop)
            self._advance(loop.carried)
            builder.body[:0] = prefetcher.head if prefetcher else []

    def _advance(self, carried: Sequence[Carried]) -> None:
        changes = []
        for entry in carried:
            variables = self._tiles[entry.inside]
            updated = self._evaluator.tile(promote(entry.updated, entry.inside.kind), variables.layout)
            if updated.elements != variables.elements:
                # With several, one assignment could spoil the next one's operand.
                safe = updated if len(carried) == 1 else self._builder.hold(f"next_{entry.final.name}", updated)
                changes.append((variables, safe))
        for variables, updated in changes:
            self._builder.assign(variables, updated)

    def _uniform(self, bound: Expr) -> Expr:
        """A loop that holds barriers needs bounds that WGSL's own analysis sees to be the same for all threads."""
        builder = self._builder
        scalar = self._evaluator.tile(bound, _SCALAR).elements[()]
        from_registers = any(value in self._tiles for value in values_in(bound))
        if not from_registers and not any(load.buffer in self._kernel.writes for load in loads_in(bound)):
            return scalar
        builder.reserve(1, Kind.INT)
        builder.exchange([(builder.owns(_SCALAR), Put(Const(0), (scalar,)))])
        return builder.declare("bound", (LibraryCall("agreed", (Const(builder.serial()),), Kind.INT),))[0]
