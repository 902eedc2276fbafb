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
from dragonc.ir.scalars import FALSE, all_of, apply, as_expr, guarded, in_range, where
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Barrier, Carried, For, LaneReduce, LaneScan, Load, Statement, Store, TileValue
from dragonc.schedule.lower.expressions import LoopScope
from dragonc.schedule.lower.reductions import ReductionLowering
from dragonc.schedule.nest.nodes import NestScan, ScanState, TensorWrite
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
        at = [self.lower(index, scope) for index in write.indices]
        if write.summed:
            value = self.reduced("sum", guarded(self.real_lanes(write.summed, scope), value), write.summed, scope)
            at[: len(write.summed)] = [self.position(v) if v in self.coordinates else Const(0) for v in write.summed]
        conditions = [in_range(index, size) for index, size in zip(at, write.tensor.shape, strict=True)]
        if write.accumulate or write.period:
            conditions.append(self.lower(write.condition, scope))
        # Padding of a split variable's inner part would land on the next group.
        unspanned = (*write.summed, self.nest.serial) if write.period else write.summed
        conditions.append(self.real_lanes([variable for variable in write.spans if variable not in unspanned], scope))
        conditions += [apply("eq", own, 0) for variable, own in self.coordinates.items() if variable not in write.spans]
        scope.statements.append(Store(place.buffer, (*place.prefix, *at), value, all_of(conditions), write.accumulate))

    def reduced(self, op: str, tile: Expr, variables: Sequence[Axis], scope: LoopScope) -> Expr:
        tile = self.spread(tile, variables)
        if self.lanes.keys().isdisjoint(variables):
            return tile
        result = self.value("total", tile.kind, self.variables_of(tile) - set(variables))
        scope.statements.append(LaneReduce(result, op, tile))
        return result

    def run_scan(self, serial: Axis) -> None:
        entries = [entry for entry in self.nest.recurrences if not entry.period]
        states = [self.lower(entry.initial, self.top) for entry in entries]
        if serial in self.lanes:
            states = self.loop(serial.name, self.trip_count(serial), entries, states, partial(self.run_tile, serial))
        elif period := max([entry.period for entry in self.nest.recurrences], default=0):
            periods = ceil_div(serial.size, period)
            states = self.loop("period", periods, entries, states, partial(self.run_period, serial, period))
        else:
            unroll = self.tiling.price.unroll
            trip_count = serial.size // unroll
            states = self.run_steps(serial, states, 0, trip_count, unroll)
            if trip_count * unroll != serial.size:
                states = self.run_steps(serial, states, trip_count * unroll, serial.size - trip_count * unroll, 1)
        ends = (ScanState(entry.state.carry, entry.state.variables, None) for entry in entries)
        self.top.done.update(zip(ends, states, strict=True))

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
        self.labels.setdefault(step, serial.name)
        return scope

    def in_order(self, position: Expr, count: Expr | Dim, reverse: bool) -> Expr:
        return as_expr(count) - 1 - position if reverse else position

    # --- One step at a time

    def run_steps(self, serial: Axis, initial: States, done: Dim, trip_count: Dim, unroll: int) -> States:
        """Emit a loop of `unroll` steps an iteration, after `done` steps, and return the states that it leaves."""
        entries = self.nest.recurrences

        def iteration(counter: Expr, states: States, statements: list[Statement]) -> States:
            for offset in range(unroll):
                step = self.in_order(counter * unroll + as_expr(done + offset), serial.size, self.nest.reverse)
                scope = self.at_step(serial, step, entries, states, statements)
                for write in self.nest.writes:
                    # In a forward scan only the first step of an iteration can start a period.
                    idle = write.period and offset and write.period % unroll == 0 and not self.nest.reverse
                    if serial in write.spans and not idle:
                        self.store(write, scope)
                states = [self.lower(entry.updated, scope) for entry in entries]
            return states

        # A negative length is an empty scan, though it leaves a remainder.
        stop = None if done == 0 or never_negative(serial.size) else apply("minimum", trip_count, serial.size)
        return self.loop(serial.name, trip_count, entries, initial, iteration, stop, loads_first=unroll > 1)

    def run_period(self, serial: Axis, period: int, counter: Expr, states: States, outer: list[Statement]) -> States:
        """Replay one period into scratch, and then run the other scans through it the other way."""
        nest = self.nest
        replays, others = ([e for e in nest.recurrences if bool(e.period) is wanted] for wanted in (True, False))
        start = self.in_order(counter, ceil_div(serial.size, period), nest.reverse) * period
        count = apply("minimum", as_expr(serial.size) - start, period)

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

        first = self.at_step(serial, start, [], [], outer)
        self.loop(serial.name, period, replays, [self.lower(e.initial, first) for e in replays], replay, count, outer)
        outer.append(Barrier())
        states = self.loop(serial.name, period, others, states, step, count, outer)
        outer.append(Barrier())
        return states

    # --- A tile of steps at a time

    def run_tile(self, serial: Axis, counter: Expr, states: States, statements: list[Statement]) -> States:
        """The lanes of the serial variable follow the order in which the kernel's scans run."""
        nest, lane, block = self.nest, self.lanes[serial], self.block(serial)
        start = self.in_order(counter, self.trip_count(serial), nest.reverse) * block
        entries = [entry for entry in nest.recurrences if not entry.period]
        first = self.at_step(serial, start + (block - 1) * nest.reverse, entries, states, statements)
        scope = self.at_step(serial, start + self.in_order(lane, block, nest.reverse), [], [], statements)
        scope.starts[serial] = start
        ends = []
        for entry in nest.recurrences:
            initial = self.lower(entry.initial, first) if entry.period else first.done[entry.state]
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
