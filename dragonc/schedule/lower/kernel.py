"""Turns a tiled nest into a kernel: its stores, and the loop of its scans.

before: store y[t, i] = state[i], where state[i] steps to state[i] + x[t, i]
after:  For t, carrying state: Store(y, state), and state becomes state + Load(x)
"""

from __future__ import annotations

from collections.abc import Callable

from dragonc.ir.bounds import Bounds
from dragonc.ir.dims import Dim, never_negative, symbols
from dragonc.ir.nodes import Axis, Expr, Size, Tensor
from dragonc.ir.scalars import all_of, apply, as_expr, in_range
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import (
    Carried,
    For,
    Kernel,
    Load,
    Statement,
    Store,
    TileValue,
    all_statements,
    expressions_of,
)
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.expressions import LoopScope
from dragonc.schedule.lower.reductions import ReductionLowering
from dragonc.schedule.nest.nodes import ScanState, TensorWrite
from dragonc.schedule.tiling.search import Tiling


def lower_kernel(name: str, tiling: Tiling, place: Callable[[Tensor], Place]) -> Kernel:
    return _KernelLowering(tiling, place).kernel(name)


class _KernelLowering(ReductionLowering):
    def kernel(self, name: str) -> Kernel:
        nest, price = self.nest, self.tiling.price
        if nest.serial:
            self.run_scan(nest.serial)
        for write in nest.writes:
            if nest.serial not in write.spans:
                self.store(write, self.top)
        statements = list(all_statements(self.top.statements))
        parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
        reads = tuple(dict.fromkeys(part.buffer for part in parts if isinstance(part, Load)))
        writes = tuple(dict.fromkeys(statement.buffer for statement in statements if isinstance(statement, Store)))
        grid = tuple((at, self.trip_count(variable)) for variable, at in self.coordinates.items())
        dims = [*(size for _, size in grid), *(part.dim for part in parts if isinstance(part, Size))]
        sizes = symbols(*dims, *(stride for buffer in reads + writes for stride in buffer.strides))
        lanes, body = tuple(self.lanes.values()), tuple(self.top.statements)
        return Kernel(
            name,
            grid=grid,
            lanes=lanes,
            body=body,
            reads=reads,
            writes=writes,
            sizes=tuple(sizes),
            threads=price.threads,
            stages=price.stages,
            uses_tma=price.uses_tma,
            most_registers=price.most_registers,
            labels=self.labels,
        )

    def store(self, write: TensorWrite, scope: LoopScope) -> None:
        place = self.place(write.tensor)
        value = self.lower(write.value, scope)
        at = [self.lower(index, scope) for index in write.indices]
        conditions = [in_range(index, size) for index, size in zip(at, write.tensor.shape, strict=True)]
        if write.accumulate:
            conditions += [self.lower(write.condition, scope), self.real_lanes(write.spans, scope)]
        else:
            # Padding of a split variable's inner part would land on the next group.
            conditions.append(self.real_lanes(write.spans, scope))
        conditions += [apply("eq", own, 0) for variable, own in self.coordinates.items() if variable not in write.spans]
        scope.statements.append(Store(place.buffer, (*place.prefix, *at), value, all_of(conditions), write.accumulate))

    def run_scan(self, serial: Axis) -> None:
        entries, unroll = self.nest.recurrences, self.tiling.price.unroll
        states = [self.lower(entry.initial, self.top) for entry in entries]
        trip_count = serial.size // unroll
        states = self.run_steps(serial, states, 0, trip_count, unroll)
        if trip_count * unroll != serial.size:
            states = self.run_steps(serial, states, trip_count * unroll, serial.size - trip_count * unroll, 1)
        ends = (ScanState(entry.state.carry, entry.state.variables, None) for entry in entries)
        self.top.done.update(zip(ends, states, strict=True))

    def run_steps(self, serial: Axis, initial: list[Expr], done: Dim, trip_count: Dim, unroll: int) -> list[Expr]:
        """Emit a loop of `unroll` steps an iteration, after `done` steps, and return the states that it leaves."""
        top, entries = self.top, self.nest.recurrences
        counter = TileValue(serial.name, next(self.serials), Kind.INT, (), Bounds(0, trip_count - 1))
        inside, final = (
            [self.value(e.state.carry.name, e.state.kind, e.state.free) for e in entries] for _ in range(2)
        )
        states: list[Expr] = list(inside)
        statements: list[Statement] = []
        for offset in range(unroll):
            step = counter * unroll + as_expr(done + offset)
            step = as_expr(serial.size - 1) - step if self.nest.scans[0].reverse else step
            scope = LoopScope(top, serial, top.starts | {serial: step}, statements)
            scope.done.update({entry.state: state for entry, state in zip(entries, states, strict=True)})
            for write in self.nest.writes:
                if serial in write.spans:
                    self.store(write, scope)
            states = [self.lower(entry.updated, scope) for entry in entries]
        carried = tuple(map(Carried, inside, initial, states, final))
        # A negative length is an empty scan, though it leaves a remainder.
        stop = (
            as_expr(trip_count)
            if done == 0 or never_negative(serial.size)
            else apply("minimum", trip_count, serial.size)
        )
        top.statements.append(For(counter, as_expr(0), stop, carried, tuple(statements), unroll > 1))
        return list(final)
