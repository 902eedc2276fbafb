"""Gives a kernel the scans that it inlines. They share one loop, and their states stay in registers.

before: y[t, i] = stack(scan, s)[t, i]
after:  for t: store y[t, i] = ScanState(s, i), and then update the state
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from dragonc.ir.nodes import (
    Axis,
    Carry,
    Compute,
    Expr,
    Loop,
    Scan,
    Segments,
    Tensor,
)
from dragonc.ir.scalars import (
    all_of,
    apply,
    guarded,
    promote,
    truth,
)
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import DType, Kind
from dragonc.schedule.nest.nodes import (
    DoesNotFuse,
    Fold,
    NestScan,
    Renamed,
    ScanState,
)
from dragonc.schedule.nest.variables import Inlining, NestVariables, Replacements


class NestScans(NestVariables):
    def __init__(self, inlining: Inlining, replacements: Replacements, lent: Axis | None) -> None:
        super().__init__(inlining, replacements, lent)
        self.scans: dict[Loop, Scan] = {}
        self.states: dict[Carry, ScanState] = {}
        self.finished: set[Loop] = set()
        self.restarts: dict[Carry, Compute] = {}
        self.first_indices: dict[Tensor, tuple[Expr, ...]] = {}

    @abstractmethod
    def expression(self, body: Expr, values: Mapping[Axis, Expr]) -> Expr:
        """Return the body of a tensor at these values of its axes."""

    def enter(self, scan: Scan, step: Expr, final: bool = False) -> None:
        """Run the scan in this kernel. All of a kernel's scans share one loop, over a variable of its roots."""
        nest = self.nest
        first = nest.serial is None and (final or step in nest.grid)
        if not isinstance(step, Axis) or not (first or step is nest.serial) or step.size != scan.loop.length:
            raise DoesNotFuse
        if self.scans.setdefault(scan.loop, scan) is not scan or scan.loops:
            raise DoesNotFuse
        # Each program loads the ends of its segment, even if no expression reads them.
        if scan.segments and scan.segments.offsets not in self.inlining.in_memory:
            raise DoesNotFuse
        reverse = scan.reverse != bool(scan.form.period)
        if nest.scans and (reverse != nest.reverse or scan.segments is not nest.segments):
            raise DoesNotFuse
        nest.serial, nest.scans, nest.reverse = step, list(self.scans.values()), reverse
        nest.segments = scan.segments
        if final:
            self.finished.add(scan.loop)

    def check_segment(self, index: Expr, segments: Segments) -> None:
        """A program has the last state of its own segment only."""
        if self.nest.segment is None or index is not self.nest.segment - 1:
            if isinstance(index, Axis) and index in self.nest.grid and index.size == segments.count:
                self.found_segment = index
            raise DoesNotFuse

    def own_segment(self) -> tuple[Expr, ...]:
        """Return the index of the program's segment, if the scans have any."""
        nest = self.nest
        if nest.segments is None:
            return ()
        nest.segment = nest.segment or self.new_variable("segment", nest.segments.count + 2)
        return (nest.segment - 1,)

    def share_out_segments(self) -> None:
        nest = self.nest
        if not self.own_segment():
            return
        assert nest.segment is not None
        if nest.segment in nest.whole or any({nest.serial, nest.segment} <= set(w.spans) for w in nest.writes):
            raise DoesNotFuse
        nest.grid, nest.limits[nest.segment] = list(dict.fromkeys([nest.segment, *nest.grid])), (1, 1)
        # Programs that shared out the steps of a chunk would each repeat the whole walk.
        nest.whole.update({cut.within: None for cut in nest.slot_cuts if cut.group is nest.serial})
        nest.writes = [replace(w, spans=(*w.spans, nest.segment)) if nest.serial in w.spans else w for w in nest.writes]

    def state(self, carry: Carry, indices: tuple[Expr, ...], final: bool) -> Expr:
        """An axis that is always read at one grid variable is shared out. Any other lies whole in registers."""
        nest = self.nest
        at: list[Axis] = []
        picks: list[tuple[Axis, Expr]] = []
        for index, size in zip(indices, carry.shape, strict=True):
            if isinstance(index, Axis) and index.size == size and index is not nest.serial and index not in at:
                at.append(index)
            else:
                at.append(self.new_variable("slot", size))
                picks.append((at[-1], index))
        if carry not in self.states:
            self.states[carry] = ScanState(carry, self._variables_for(carry, tuple(at)), nest.serial)
        own = self.states[carry].variables
        for old, new in zip(own, at, strict=True):
            if old is not new or old not in nest.grid:
                nest.whole.update({old: None, new: None})
        value: Expr = ScanState(carry, own, None if final else nest.serial)
        if own != tuple(at):
            value = Renamed(value, own, tuple(at))
        if picks:
            picked = guarded(all_of(apply("eq", slot, index) for slot, index in picks), promote(value, Kind.INT))
            value = Fold("sum", tuple(slot for slot, _ in picks), picked, DType.F32, None)
        return truth(value) if carry.kind is Kind.BOOL else value

    def _variables_for(self, carry: Carry, read_at: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Where a root reads the update, the state takes its variables, so that one product serves both."""
        nest, scan = self.nest, self.scans[carry.loop]
        wanted = self.first_indices.get(scan.updates[scan.carries.index(carry)], read_at)
        taken = {nest.serial, *read_at}
        own = list(read_at)
        for position, (variable, index) in enumerate(zip(read_at, wanted, strict=True)):
            is_free = index in nest.grid and index not in taken and variable not in nest.grid
            if is_free and isinstance(index, Axis) and index.size == variable.size:
                own[position] = index
                taken.add(index)
        return tuple(own)

    def recurrence(self, state: ScanState) -> NestScan:
        scan = self.scans[state.carry.loop]
        position = scan.carries.index(state.carry)

        def initial() -> Expr:
            return self.element(scan.inits[position], (*self.own_segment(), *state.variables))

        if scan.form.period:
            start = self.restarts[state.carry]
            checkpoint = self.expression(start.body.operands[1], dict(zip(start.axes, state.variables, strict=True)))
            replay = NestScan(
                state, checkpoint, self.element(scan.updates[position], state.variables), scan.form.period
            )
            return replace(replay, segment_start=initial()) if scan.segments else replay
        return NestScan(state, initial(), self.element(scan.updates[position], state.variables))

    def check_order(self) -> None:
        """Nothing that the scan's loop runs may wait for the scan's end."""
        nest = self.nest
        if nest.serial in nest.whole or nest.serial in nest.limits:
            raise DoesNotFuse
        # In a loop over steps, a checkpoint is the carried state itself.
        if nest.serial and any(write.period and not isinstance(write.value, ScanState) for write in nest.writes):
            raise DoesNotFuse
        if self.finished:
            early = [expr for entry in nest.recurrences for expr in (entry.initial, entry.updated)]
            early += [write.value for write in nest.writes if nest.serial in write.spans]
            if any(isinstance(part, ScanState) and part.serial is None for part in subexpressions(*early)):
                raise DoesNotFuse
        for entry in nest.recurrences:
            if (nest.serial in entry.initial.free and not entry.period) or nest.serial in entry.state.variables:
                raise DoesNotFuse
