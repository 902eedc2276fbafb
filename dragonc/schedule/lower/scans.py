"""Turns the scans of a nest into loops, and its writes into stores.

before: store y[t, i] = state[i], where state[i] steps to state[i] + x[t, i]
after:  For t, carrying state: Store(y, state), and state becomes state + Load(x)
or:     For each tile of t, carrying state: Store(y, LaneScan of Load(x) from state), and state becomes its last
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from dragonc.ir.analysis.affine import COMBINE, AffineStep
from dragonc.ir.bounds import Bounds
from dragonc.ir.dims import Dim, ceil_div, never_negative
from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import FALSE, TRUE, all_of, apply, as_expr, guarded, where
from dragonc.ir.tensors import in_bounds
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Barrier, Carried, For, LaneScan, Load, Statement, Store, TileValue
from dragonc.schedule.lower.expressions import LoopScope, within
from dragonc.schedule.lower.reductions import ReductionLowering
from dragonc.schedule.nest.nodes import Fetch, NestScan, ScanState, TensorWrite
from dragonc.schedule.nest.steps import is_scanned

States = list[Expr]
# Given a loop's counter and its states, it adds one iteration to the statements and returns the next states.
Iteration = Callable[[Expr, States, list[Statement]], States]


class ScanLowering(ReductionLowering):
    def store(self, write: TensorWrite, scope: LoopScope) -> None:
        place = self.place(write.tensor)
        if write.period and self.lower(write.condition, scope) is FALSE:
            return
        value = self.lower(write.value, scope)
        at, inside = self.address(write.tensor, write.indices, scope)
        if write.summed:
            value = self.reduced("sum", guarded(self.real_lanes(write.summed, scope), value), write.summed, scope)
            at[: len(write.summed)] = [self.position(v) if v in self.coordinates else Const(0) for v in write.summed]
            inside = in_bounds(at, write.tensor.shape)
        conditions = [inside]
        if write.point is not None or write.period:
            conditions.append(self.lower(write.condition, scope))
        if write.period and self.nest.serial in self.lanes and self.steps:
            conditions.append(self.runs(self.lower(self.nest.serial, scope)))
        # Padding of a split variable's inner part would land on the next group.
        unspanned = (*write.summed, self.nest.serial) if write.period else write.summed
        conditions.append(self.real_lanes([variable for variable in write.spans if variable not in unspanned], scope))
        conditions += [apply("eq", own, 0) for variable, own in self.coordinates.items() if variable not in write.spans]
        scope.statements.append(Store(place.buffer, (*place.prefix, *at), value, all_of(conditions), write.accumulate))

    def run_scan(self, serial: Axis) -> None:
        entries = [entry for entry in self.nest.recurrences if not entry.period]
        states = [self.lower(entry.initial, self.top) for entry in entries]
        self.steps, unroll = self.steps_of_segment(serial), self.tiling.price.unroll
        if serial in self.lanes:
            states = self.by_blocks(serial.name, self.block(serial), entries, states, partial(self.run_tile, serial))
        elif period := max([entry.period for entry in self.nest.recurrences], default=0):
            states = self.by_blocks("period", period, entries, states, partial(self.run_period, serial, period))
        elif self.steps:
            count = self.steps[1] - self.steps[0]
            states = self.run_steps(serial, states, 0, count // unroll, unroll)
            if unroll > 1:
                states = self.run_steps(serial, states, count - count % unroll, count % unroll, 1)
        else:
            trip_count = serial.size // unroll
            states = self.run_steps(serial, states, 0, trip_count, unroll)
            if trip_count * unroll != serial.size:
                states = self.run_steps(serial, states, trip_count * unroll, serial.size - trip_count * unroll, 1)
        ends = (ScanState(entry.state.carry, entry.state.variables, None) for entry in entries)
        self.top.done.update(zip(ends, states, strict=True))

    def steps_of_segment(self, serial: Axis) -> tuple[Expr, Expr] | None:
        segments, segment = self.nest.segments, self.nest.segment
        if segments is None or segment is None:
            return None
        first, end = (Fetch(segments.offsets, (number,), TRUE) for number in (segment - 1, segment))
        end_or_last = where(apply("le", segment, segments.count), end, serial.size)
        return self.lower(first, self.top), self.lower(end_or_last, self.top)

    def runs(self, step: Expr) -> Expr:
        """Return whether the program runs this step. One past the end stands for the last."""
        assert self.nest.serial is not None
        return self.is_real(self.nest.serial, apply("minimum", step, self.nest.serial.size - 1))

    def by_blocks(
        self, name: str, block: int, entries: Sequence[NestScan], initial: States, iteration: Iteration
    ) -> States:
        """Add a loop over the blocks of steps that the program runs, which gives `iteration` the start of each.

        Blocks start at multiples of their length, so a segment may share its first and its last with others.
        """
        assert self.nest.serial is not None
        blocks = self.trip_count(self.nest.serial) if self.nest.serial in self.lanes else None
        blocks = ceil_div(self.nest.serial.size, block) if blocks is None else blocks
        first = self.steps[0] // block if self.steps else None
        count = (self.steps[1] + (block - 1)) // block - self.steps[0] // block if self.steps else None

        def at_block(counter: Expr, states: States, statements: list[Statement]) -> States:
            number = self.in_order(counter, count or blocks, self.nest.reverse)
            return iteration((within(first + number, blocks) if first else number) * block, states, statements)

        return self.loop(name, blocks, entries, initial, at_block, count)

    def restart(self, entry: NestScan, start: Expr, scope: LoopScope) -> Expr:
        """Return the state from which a replay runs the period at `start`."""
        checkpoint = self.lower(entry.initial, scope)
        if entry.segment_start is None:
            return checkpoint
        edge = start if self.nest.reverse else start + (entry.period - 1)
        return where(self.runs(edge), checkpoint, self.lower(entry.segment_start, scope))

    def loop(
        self,
        name: str,
        trip_count: Dim,
        entries: Sequence[NestScan],
        initial: States,
        iteration: Iteration,
        stop: Expr | None = None,
        outer: list[Statement] | None = None,
        loads_first: bool = False,
    ) -> States:
        """Add a loop that carries these states to `outer`, or to the top level, and return what it leaves."""
        counter = TileValue(name, next(self.serials), Kind.INT, (), Bounds(0, trip_count - 1))
        inside, final = (
            [self.value(e.state.carry.name, e.state.kind, frozenset(e.state.variables)) for e in entries]
            for _ in range(2)
        )
        statements: list[Statement] = []
        carried = tuple(map(Carried, inside, initial, iteration(counter, list(inside), statements), final))
        loop = For(counter, as_expr(0), stop or as_expr(trip_count), carried, tuple(statements), loads_first)
        (self.top.statements if outer is None else outer).append(loop)
        return list(final)

    def at_step(
        self, serial: Axis, step: Expr, entries: Sequence[NestScan], states: States, statements: list[Statement]
    ) -> LoopScope:
        """Return the scope of one step, in which `entries` have these states."""
        scope = LoopScope(self.top, serial, self.top.starts | {serial: step}, statements, {serial: step})
        scope.done.update({entry.state: state for entry, state in zip(entries, states, strict=True)})
        if self.nest.segments and self.nest.segment:
            scope.done[Fetch(self.nest.segments.numbers, (serial,), TRUE)] = self.lower(self.nest.segment - 1, self.top)
        self.labels.setdefault(step, serial.name)
        return scope

    def in_order(self, position: Expr, count: Expr | Dim, reverse: bool) -> Expr:
        return as_expr(count) - 1 - position if reverse else position

    # --- One step at a time

    def run_steps(self, serial: Axis, initial: States, done: Dim | Expr, trip_count: Dim | Expr, unroll: int) -> States:
        """Emit a loop of `unroll` steps an iteration, after `done` steps, and return the states that it leaves."""
        entries = self.nest.recurrences

        def iteration(counter: Expr, states: States, statements: list[Statement]) -> States:
            for offset in range(unroll):
                step = self.step_at(serial, counter * unroll + as_expr(done + offset))
                scope = self.at_step(serial, step, entries, states, statements)
                for write in self.nest.writes:
                    # In a forward scan only the first step of an iteration can start a period.
                    idle = write.period and offset and write.period % unroll == 0 and not self.nest.reverse
                    if serial in write.spans and (self.steps or not idle):
                        self.store(write, scope)
                states = [self.lower(entry.updated, scope) for entry in entries]
            return states

        if isinstance(trip_count, Expr):
            return self.loop(serial.name, serial.size, entries, initial, iteration, trip_count, loads_first=unroll > 1)
        # A negative length is an empty scan, though it leaves a remainder.
        stop = None if done == 0 or never_negative(serial.size) else apply("minimum", trip_count, serial.size)
        return self.loop(serial.name, trip_count, entries, initial, iteration, stop, loads_first=unroll > 1)

    def step_at(self, serial: Axis, position: Expr) -> Expr:
        """Return the step that the program runs after so many others."""
        if self.steps is None:
            return self.in_order(position, serial.size, self.nest.reverse)
        return within(self.steps[1] - 1 - position if self.nest.reverse else self.steps[0] + position, serial.size)

    def run_period(self, serial: Axis, period: int, edge: Expr, states: States, outer: list[Statement]) -> States:
        """Replay one period into scratch, and then run the other scans through it the other way."""
        nest = self.nest
        replays, others = ([e for e in nest.recurrences if bool(e.period) is wanted] for wanted in (True, False))
        start, count = edge, apply("minimum", as_expr(serial.size) - edge, period)
        if self.steps:
            start = apply("maximum", edge, self.steps[0])
            count = apply("minimum", edge + period, self.steps[1]) - start

        def scratch(entry: NestScan, slot: Expr) -> Load:
            at: list[Expr] = [self.coordinates.get(variable, Const(0)) for variable in entry.copies]
            at += [self.lower(variable, self.top) for variable in entry.state.variables]
            real = self.real_lanes(entry.state.variables, self.top)
            return Load(self.place(entry.scratch).buffer, (slot, *at), real)

        def replay(position: Expr, states: States, statements: list[Statement]) -> States:
            slot = self.in_order(position, count, not nest.reverse)
            scope = self.at_step(serial, start + slot, replays, states, statements)
            for entry, state in zip(replays, states, strict=True):
                place = scratch(entry, slot)
                statements.append(Store(place.buffer, place.indices, state, place.mask))
            return [self.lower(entry.updated, scope) for entry in replays]

        def step(position: Expr, states: States, statements: list[Statement]) -> States:
            slot = self.in_order(position, count, nest.reverse)
            known = [*states, *(scratch(entry, slot) for entry in replays)]
            scope = self.at_step(serial, start + slot, [*others, *replays], known, statements)
            for write in nest.writes:
                if serial in write.spans:
                    self.store(write, scope)
            return [self.lower(entry.updated, scope) for entry in others]

        first = self.at_step(serial, edge, [], [], outer)
        self.loop(serial.name, period, replays, [self.restart(e, edge, first) for e in replays], replay, count, outer)
        outer.append(Barrier())
        states = self.loop(serial.name, period, others, states, step, count, outer)
        outer.append(Barrier())
        return states

    # --- A tile of steps at a time

    def run_tile(self, serial: Axis, start: Expr, states: States, statements: list[Statement]) -> States:
        """The lanes of the serial variable follow the order in which the kernel's scans run."""
        nest, lane, block = self.nest, self.lanes[serial], self.block(serial)
        entries = [entry for entry in nest.recurrences if not entry.period]
        first = self.at_step(serial, start + (block - 1) * nest.reverse, entries, states, statements)
        scope = self.at_step(serial, start + self.in_order(lane, block, nest.reverse), [], [], statements)
        scope.starts[serial] = start
        ends = []
        for entry in nest.recurrences:
            initial = self.restart(entry, start, first) if entry.period else first.done[entry.state]
            ends += self.scan_tile(entry, initial, serial, scope)
        for write in nest.writes:
            if serial in write.spans:
                self.store(write, first if write.period else scope)
        return ends

    def scan_tile(self, entry: NestScan, initial: Expr, serial: Axis, scope: LoopScope) -> States:
        """Define the tiles of one recurrence, and return the state that it carries on, if any."""
        assert entry.step is not None
        state, lane, real = entry.state, self.lanes[serial], self.real_lanes([serial], scope)
        step = entry.step.map(lambda part: self.lower(part, scope)).where(
            real, AffineStep.idle(entry.step.op, state.kind)
        )
        if not is_scanned(entry, self.nest):
            return [apply(COMBINE[step.op], initial, self.reduced(step.op, step.offset, [serial], scope))]
        exclusive = entry.exclusive
        result = self.value(state.carry.name, state.kind, state.free)
        scope.statements.append(LaneScan(result, step, initial, lane, exclusive, reverse=bool(entry.period)))
        scope.done[state if exclusive else entry.updated] = result
        if entry.period:
            return []
        after = where(real, self.lower(entry.updated, scope), result) if exclusive else result
        # Adding -0.0 changes no float, so a compiler drops the terms that it knows are not the last.
        nothing = Const(-0.0) if state.kind is Kind.FLOAT else Const(0)
        return [self.reduced("sum", where(apply("eq", lane, self.block(serial) - 1), after, nothing), [serial], scope)]
