"""Finds the values of the writes that read the state, for all the steps of a chunk at once.

before: u[i] = probe[i] . state[i] + rest[i], where state[i] holds key[j] * u[j] of every earlier step j
after:  U = (I - A)^-1 R, with A[i, j] = probe[i] . key[j] * decay[i, j] for j < i

`R` holds the rests, and what the probes get from the chunk's first state and from its plain writes.

Numerical condition: that of `chunked`. Where the state is reset, the steps before a chunk's resets, between them and
after them are solved apart, so that no NaN reaches another chunk through a product with 0.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from dragonc.ir.nodes import Expr, Read
from dragonc.ir.scalars import TRUE, all_of, apply, guarded, product_of, promote, sum_of
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain
from dragonc.rewrite.scans.boundaries import Boundaries
from dragonc.rewrite.scans.chunks import Steps
from dragonc.rewrite.scans.operands import ChunkQuery, ChunkWrite, suffixed
from dragonc.rewrite.scans.pairs import Meeting, Pairs
from dragonc.rewrite.scans.recurrence import Correction
from dragonc.rewrite.scans.triangular import inverse


class ChunkCorrections:
    def __init__(self, correction: Correction, boundaries: Boundaries) -> None:
        self.correction, self.boundaries, self.chunks = correction, boundaries, boundaries.chunks
        self.note = self.chunks.note(f"{boundaries.name}_correction")
        self.rows, self.columns = self.chunks.slotted(correction.slot)
        self.key = self._at(self.columns, correction.key, "key")
        self.probe = boundaries.enlivened(self._probe())
        self.connected = boundaries.unbroken.between[correction.decayed]

    def write_of(self, values: Expr) -> ChunkWrite:
        return self.boundaries.write(self.columns, (self.key, values))

    def values(self, state: Expr, plain_writes: Sequence[ChunkWrite]) -> Read:
        """Return them at each column, as a tensor of the walk's body. `state` is the one at the start of the chunk."""
        boundaries, chunks, probe = self.boundaries, self.chunks, self.probe
        meetings = (Meeting(chunks, probe, write, boundaries.decays) for write in plain_writes)
        within = (self._mixed(meeting.pairs(self.connected), "within") for meeting in meetings)
        terms = [self._at(self.rows, self.correction.rest, "target"), boundaries.carried(probe, state), *within]
        known = self._tensor(sum_of(terms), "known")
        # A decay along the values factors out of the system only if each probe comes after its step's decay.
        own = Meeting(chunks, probe, boundaries.write(self.columns, [self.key]), boundaries.decays, probe.decayed)
        pairs = own.pairs(self.connected)
        matrix = product_of([pairs.weights, *pairs.values])
        inverted = self._inverse(matrix)
        solved = self._tensor(self._applied(pairs, inverted, known, "values"), "values")
        if chunks.derivatives == 1:
            # U has the slope of T (R + A U) with T and U held still, which never forms the gradient of T.
            detached = chunks.detached
            residual = self._tensor(known + self._applied(pairs, matrix, detached(solved), "coupling"), "residual")
            splits = tuple(replace(s, row=detached(s.row), column=detached(s.column)) for s in pairs.splits)
            proxy = self._applied(replace(pairs, splits=splits), detached(inverted), residual, "proxy")
            solved = self._tensor(apply("ste", solved, proxy), "values")
        at_columns = substitute(solved, {self.rows.axis: self.columns.axis})
        assert isinstance(at_columns, Read)
        return at_columns

    def _at(self, steps: Steps, expr: Expr, role: str) -> Expr:
        return self.chunks.at_steps(expr, steps, self.boundaries.axes, f"{self.boundaries.name}_{role}")

    def _tensor(self, body: Expr, role: str) -> Expr:
        return self.boundaries.sum((), body, self.probe.scope, suffixed(self.note, role))

    def _probe(self) -> ChunkQuery:
        axes, keys, rows = self.boundaries.axes, self.boundaries.keys, self.rows
        inside, outside = self.correction.probe.partition(lambda part: not part.free.isdisjoint(keys))
        asked = self._at(rows, (inside * ProductChain(guards=outside.guards)).value, "probe")
        scale = promote(outside.value, Kind.FLOAT)
        scale = self._at(rows, scale, "strength") if self.chunks.t in scale.free else scale
        batch = [axis for axis in axes if axis not in keys and axis in asked.free | scale.free]
        scope = (*batch, self.chunks.c, rows.axis, *(axis for axis in axes if axis not in (*keys, *batch)))
        at: dict = {axis: axis for axis in axes}
        return ChunkQuery(rows, asked, scale, keys, at, self.correction.decayed, False, scope, self.note)

    def _inverse(self, matrix: Expr) -> Expr:
        """An entry that is not finite would spoil all the others. The write that it comes from spoils its own steps."""
        if self.boundaries.recurrence.resets:
            matrix = guarded(apply("lt", apply("abs", matrix), math.inf), matrix)
        batch = [axis for axis in self.probe.scope if axis in matrix.free and axis is not self.rows.axis]
        note, serial = suffixed(self.note, "inverse"), self.chunks.scan.loop.serial
        return inverse(matrix, batch, self.rows.axis, self.columns.axis, note, serial)

    def _applied(self, pairs: Pairs, weights: Expr, values: Expr, role: str) -> Expr:
        at_columns = substitute(values, {self.rows.axis: self.columns.axis})
        return self._mixed(replace(pairs, weights=weights, values=(at_columns,)), role)

    def _mixed(self, pairs: Pairs, role: str) -> Expr:
        """Return the weighted sum, taken apart for each stretch of steps that resets keep from the others."""
        column = self.columns if pairs.over[-1] is self.columns.axis else Steps(pairs.over[-1])
        parts = []
        for stretch in self._stretches():
            in_rows, in_columns = (substitute(stretch, {self.chunks.i: steps.step}) for steps in (self.rows, column))
            values = (guarded(in_columns, product_of(pairs.values)),) if stretch is not TRUE else pairs.values
            own = replace(pairs, weights=guarded(in_columns, pairs.weights), values=values)
            parts.append(guarded(in_rows, own.mixed(self.probe.scope, suffixed(self.note, role), self.boundaries.sum)))
        return sum_of(parts)

    def _stretches(self) -> list[Expr]:
        """Return conditions on step `i`. A probe that reads before the reset does pass a NaN on, as it is written."""
        unbroken = self.boundaries.unbroken
        if not (self.boundaries.recurrence.resets and self.correction.decayed):
            return [TRUE]
        last = substitute(unbroken.to_end, {self.chunks.j: self.chunks.i})
        earlier = (unbroken.through_step, apply("not", unbroken.through_step))
        return [*(all_of([stretch, apply("not", last)]) for stretch in earlier), last]
