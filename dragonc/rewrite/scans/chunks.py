"""Time cut into chunks, and the short scans that run within and across them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dragonc.ir.dims import Dim, ceil_div
from dragonc.ir.nodes import Axis, Carry, Const, Expr, Final, Loop, Note, Read, Scan, Stack, Step, Tensor
from dragonc.ir.scalars import TRUE, all_of, apply, as_expr, promote, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import compute, fresh_axes, note_of, read, reduction, shape_of
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType, Kind
from dragonc.rewrite.scans.body import nodes_in
from dragonc.rewrite.scans.segmented import SegmentChunks


@dataclass(frozen=True)
class State:
    """A carry over `axes`. `update` takes the step and the state's entry."""

    name: str
    axes: tuple[Axis, ...]
    init: Expr
    update: Callable[[Step, Expr], Expr]


@dataclass(frozen=True)
class Sweep:
    """A scan over `along`, with its results as expressions."""

    scan: Scan
    along: Axis
    states: Sequence[State]
    segment: tuple[Axis, ...]

    def at_step(self, position: int, after: bool = False) -> Expr:
        value: Tensor = (self.scan.updates if after else self.scan.carries)[position]
        return read(Stack(self.scan, value), (self.along, *self.states[position].axes))

    def at_end(self, position: int) -> Expr:
        return read(Final(self.scan, position), (*self.segment, *self.states[position].axes))


@dataclass(frozen=True)
class Unbroken:
    """Whether no reset falls in a whole chunk, before step `i`, up to and at step `i`, and after step `j`."""

    whole: Expr
    before_step: Expr
    through_step: Expr
    to_end: Expr
    between: tuple[Expr, Expr]
    """From step `j` to step `i`: without and with step `i`'s own reset."""


@dataclass(frozen=True)
class Steps:
    """`axis` runs through a chunk. With a `slot`, it takes that many positions for each step."""

    axis: Axis
    slot: Axis | None = None

    @property
    def step(self) -> Expr:
        return self.axis // as_expr(self.slot.size) if self.slot else self.axis


class Chunks:
    """Step `t` is step `i`, or `j`, of chunk `c`. With no `length` there is one chunk, and no axis for it.

    `derivatives` is how many times the result will be differentiated.
    """

    def __init__(
        self, scan: Scan, t: Axis, length: int | None, taken: Sequence[Axis], precision: DType, derivatives: int
    ) -> None:
        self.scan, self.t, self.length, self.precision, self.derivatives = scan, t, length, precision, derivatives
        self.has_levels = length is not None and length > 1 and length & (length - 1) == 0
        steps: Dim = length or t.size
        self.segmented = scan.segments and SegmentChunks(scan.segments, scan.loop, length or 1, scan.note)
        count = self.segmented.count if self.segmented else ceil_div(t.size, length or 1)
        wishes = [Axis("chunk", count, 0), Axis("i", steps, 0), Axis("j", steps, 0)]
        levels = Axis("level", (length or 1).bit_length(), 0)
        self.c, self.i, self.j, self.level = fresh_axes([*wishes, levels], [t, *taken])
        # The leading axis of the first and the last state, if the scan has segments.
        self.segment = fresh_axes([Axis("segment", scan.segments.count, 0)] if scan.segments else [], [t, *taken])
        self.taken = (t, *taken, self.c, self.i, self.j, self.level, *self.segment)
        self.last_step = as_expr(0 if scan.reverse else steps - 1)
        self.outer = (self.c,) if length else ()
        self.form = ScanForm(ScanKind.ACROSS_CHUNKS, f"chunked, {length} steps a chunk" if length else "quadratic")
        steps_of_updates = [node for node in nodes_in(scan.loop, scan.updates) if isinstance(node, Tensor)]
        self._note = Note.joined(scan.note.name, [scan.note, *map(note_of, steps_of_updates)])
        self._decay_sweeps: dict[Expr, tuple[Sweep, Sweep]] = {}

    def note(self, name: str) -> Note:
        return self._note.renamed(name)

    def detached(self, expr: Expr) -> Expr:
        return apply("stop_grad", expr) if self.derivatives else expr

    def slotted(self, slot: Axis | None) -> tuple[Steps, Steps]:
        """Return rows and columns with a position for each value of `slot` in each step."""
        if slot is None:
            return Steps(self.i), Steps(self.j)
        rows, columns = fresh_axes([Axis(a.name, a.size * slot.size, 0) for a in (self.i, self.j)], self.taken)
        return Steps(rows, slot), Steps(columns, slot)

    def at_steps(self, expr: Expr, steps: Steps, scope: Sequence[Axis], name: str) -> Expr:
        """Return an expression over `t` and the slot at each of `steps`, and 0 past the last `t`."""
        if steps.slot is None:
            return self.at_step(expr, steps.axis, scope, name)
        if self.segmented:
            stepped = self.at_step(expr, steps.step, (*scope[:-1], steps.slot, *scope[-1:]), name)
            return substitute(stepped, {steps.slot: steps.axis % as_expr(steps.slot.size)})
        count = as_expr(steps.slot.size)
        (place,) = fresh_axes([Axis(self.t.name, self.t.size * steps.slot.size, 0)], [*self.taken, *expr.free])
        spread = substitute(promote(expr, Kind.FLOAT), {self.t: place // count, steps.slot: place % count})
        others = [axis for axis in scope if axis in spread.free]
        axes = (*others[:-1], place, *others[-1:])
        position = self.c * as_expr(steps.axis.size) + steps.axis
        return read(compute(axes, spread, self.note(name)), [position if axis is place else axis for axis in axes])

    def time(self, step: Expr) -> Expr:
        if self.segmented:
            return self.segmented.step(self.c, step)
        return self.c * self.length + step if self.length else step

    def is_real(self, step: Expr) -> Expr:
        """Return whether it is a step of the scan, and no padding."""
        return apply("le", 0, self.time(step)) if self.segmented else apply("lt", self.time(step), self.t.size)

    def at_time(self, expr: Expr) -> Expr:
        """Return an expression over `c` and `i` as one over `t`."""
        t, place = self.t, self.segmented.slot(self.t) if self.segmented else self.t
        return substitute(
            expr, {self.c: place // self.length, self.i: place % self.length} if self.length else {self.i: t}
        )

    def ends_chunk(self, step: Expr) -> Expr:
        """Return whether only padding, if anything, runs after the step in its chunk."""
        is_last = apply("eq", step, self.last_step)
        if self.segmented and not self.scan.reverse:
            return apply("or", is_last, apply("not", self.is_real(apply("minimum", step + 1, self.last_step))))
        is_whole = isinstance(self.t.size, int) and self.t.size % (self.length or 1) == 0
        if self.scan.reverse or is_whole or not self.length:
            return is_last
        return apply("or", is_last, apply("eq", self.time(step), as_expr(self.t.size) - 1))

    def precedes(self, inclusive: bool) -> Expr:
        """Return whether step `j` runs before step `i`."""
        first, second = (self.i, self.j) if self.scan.reverse else (self.j, self.i)
        return apply("le" if inclusive else "lt", first, second)

    def at_step(self, expr: Expr, step: Expr, scope: Sequence[Axis], name: str) -> Expr:
        """Return an expression over `t` at a step of chunk `c`, and 0 past the last `t`."""
        t = self.t
        if not (isinstance(expr, Read) and (t, t.size) in zip(expr.indices, expr.tensor.shape, strict=True)):
            others = [axis for axis in scope if axis in expr.free and axis is not t]
            axes = (*others[:-1], t, *others[-1:])
            tensor = compute(axes, promote(expr, Kind.FLOAT), self.note(name))
            return read(tensor, [self.time(step) if axis is t else axis for axis in axes])
        return substitute(expr, {t: self.time(step)})

    def decay_at(self, decay: Expr, step: Expr, scope: Sequence[Axis], name: str) -> Expr:
        """Return the decay at a step of chunk `c`, and 1 past the last `t`."""
        value = self.at_step(decay, step, scope, name) if self.t in decay.free else decay
        return where(self.is_real(step), value, 1.0)

    def unbroken(self, continues: Expr, scope: Sequence[Axis], name: str) -> Unbroken:
        """Return which stretches of chunk `c` hold no reset, given the condition on `t` under which a step has none."""
        if continues is TRUE:
            return Unbroken(TRUE, TRUE, TRUE, TRUE, (TRUE, TRUE))
        time, note = self.time(self.j), self.note(f"{name}_reset")
        resets = all_of([self.is_real(self.j), apply("not", substitute(continues, {self.t: time}))])
        # Steps are counted in the order in which they run.
        i, j = (as_expr(step.size) - 1 - step if self.scan.reverse else step for step in (self.i, self.j))
        first, last = (
            reduction(op, [self.j], where(resets, j, nothing), (*scope, self.c), note)
            for op, nothing in (("min", self.j.size), ("max", -1))
        )
        counted = (all_of([self.precedes(through), resets]) for through in (False, True))
        before, through = (reduction("sum", [self.j], each, (*scope, self.c, self.i), note) for each in counted)
        at_j = substitute(through, {self.i: self.j})
        between = apply("eq", before, at_j), apply("eq", through, at_j)
        return Unbroken(
            apply("lt", last, 0), apply("le", i, first), apply("lt", i, first), apply("le", last, j), between
        )

    def sweep(self, name: str, along: Axis, states: Sequence[State], form: ScanForm, backwards: bool = False) -> Sweep:
        # Reusing the serial number gives the same nodes each time the same scan is rewritten.
        loop = Loop(name, along.size, self.scan.loop.serial)
        segments = self.segmented.of_chunks if self.segmented and along is self.c else None
        leading = self.segment if segments else ()
        inits = tuple(compute((*leading, *state.axes), state.init, self.note(state.name)) for state in states)
        carries = tuple(Carry(loop, n, shape_of(s.axes), s.init.kind, s.name) for n, s in enumerate(states))
        updates = tuple(
            compute(state.axes, state.update(Step(loop), read(carry, state.axes)), self.note(state.name))
            for state, carry in zip(states, carries, strict=True)
        )
        reverse = self.scan.reverse != backwards
        return Sweep(
            Scan(loop, reverse, carries, inits, updates, self.scan.note, form, segments), along, states, leading
        )

    def decay_products(self, decay: Expr, scope: Sequence[Axis], name: str, form: ScanForm) -> tuple[Sweep, Sweep]:
        """Return running products of `decay`, an expression over `i`: since the chunk began, and since step `j`."""
        if decay not in self._decay_sweeps:
            axes = tuple(axis for axis in (*scope, self.c) if axis in decay.free)

            def decayed(step: Expr, entry: Expr) -> Expr:
                return entry * substitute(decay, {self.i: step})

            def restarted(step: Expr, entry: Expr) -> Expr:
                return where(apply("eq", step, self.j), 1.0, decayed(step, entry))

            states = [
                State(f"{name}_kept", axes, Const(1.0), decayed),
                State(f"{name}_decay", (*axes, self.j), Const(0.0), restarted),
            ]
            kept, since = (self.sweep(f"{s.name}_step", self.i, [s], form) for s in states)
            self._decay_sweeps[decay] = kept, since
        return self._decay_sweeps[decay]
