"""Finds what crosses the ends of a chunk: what its queries get from its first state, and its writes give to its last.

carried[i] = sum[n](q[i, n] * decay(start -> i) * state[n, d])
written[n, d] = sum[j](k[j, n] * decay(j -> end) * v[j, d])
"""

from collections.abc import Sequence
from dataclasses import replace

from dragonc.ir.nodes import Axis, Expr, Note, Step
from dragonc.ir.scalars import TRUE, apply, guarded, product_of, where
from dragonc.ir.traverse import substitute
from dragonc.rewrite.products import free_in
from dragonc.rewrite.scans.chunks import Chunks, Steps
from dragonc.rewrite.scans.decays import decay_of
from dragonc.rewrite.scans.operands import (
    ONE,
    ChunkQuery,
    ChunkWrite,
    by_dependence,
    named,
    plain_sum,
    suffixed,
    with_decay,
)
from dragonc.rewrite.scans.recurrence import Recurrence


class Boundaries:
    """`step` is that of the walk over the chunks, once it has begun."""

    def __init__(self, recurrence: Recurrence, chunks: Chunks) -> None:
        self.recurrence, self.chunks, self.axes, self.keys = recurrence, chunks, recurrence.axes, recurrence.keys
        self.name = name = recurrence.history.name
        self.step: Step | None = None
        self.unbroken = chunks.unbroken(recurrence.continues, self.axes, name)
        reverse = chunks.scan.reverse
        pads = reverse and not recurrence.starts_from_zero, not reverse and recurrence.wants_final
        self.decays = [
            decay_of(rate, chunks, self.axes, name + "_" * n, pads) for n, rate in enumerate(recurrence.rates)
        ]
        self.of_keys = [decay for decay in self.decays if set(decay.along) <= set(self.keys)]
        self.of_values = [decay for decay in self.decays if decay not in self.of_keys]
        gains = recurrence.correction or any(decay.changes for decay in self.decays)
        self.has_live_operands = bool(chunks.derivatives == 1 and gains and self.keys) and all(
            decay.slopes(True) for decay in self.of_keys
        )

    # --- Operands

    def enlivened(self, query: ChunkQuery) -> ChunkQuery:
        """Return the query with its live spelling, if it sums over the key axes."""
        summed = {axis for axis in self.axes if not query.at[axis].free.isdisjoint(query.over)}
        if not (self.has_live_operands and summed == set(self.keys) and query.scale.free <= query.asked.free):
            return query
        at = {**query.at, self.chunks.i: query.rows.step}
        slopes = (substitute(pair[0], at) for decay in self.of_keys if (pair := decay.slopes(query.decayed)))
        return replace(
            query, live=named(query.asked * product_of([query.scale, *slopes]), suffixed(query.note, "query"))
        )

    def write(self, columns: Steps, sides: Sequence[Expr], over: tuple[Axis, ...] = ()) -> ChunkWrite:
        key = product_of(by_dependence(sides, self.keys)[0])
        if not self.has_live_operands or not key.free.issuperset(self.keys):
            return ChunkWrite(columns, tuple(sides), over)
        at = {self.chunks.j: columns.step}
        slopes = (substitute(pair[1], at) for decay in self.of_keys if (pair := decay.slopes(True)))
        live = named(key * product_of([ONE, *slopes]), self.chunks.note(f"{self.name}_key"))
        return ChunkWrite(columns, tuple(sides), over, live)

    # --- Sums

    def here(self, expr: Expr) -> Expr:
        """What reads the carried state belongs to the walk's body, so it is for the current chunk alone."""
        return substitute(expr, {self.chunks.c: self.step}) if self.step and self.step.loop in expr.loops else expr

    def sum(self, over: Sequence[Axis], body: Expr, scope: Sequence[Axis], note: Note) -> Expr:
        return plain_sum(over, self.here(body), scope, note)

    def carried(self, query: ChunkQuery, state: Expr) -> Expr:
        """Return what the query gets from `state`, which is the one at the start of its chunk."""
        at, note = {**query.at, self.chunks.i: query.rows.step}, suffixed(query.note, "carried")
        kept, beside = (
            [substitute(d.from_start(query.decayed), at) for d in ds] for ds in (self.of_keys, self.of_values)
        )
        reaches = substitute(self.unbroken.through_step if query.decayed else self.unbroken.before_step, at)
        varying, fixed = (reaches, TRUE) if reaches.free.intersection(query.over) else (TRUE, reaches)
        start, detached = substitute(state, query.at), self.chunks.detached

        def total(factors: Sequence[Expr], start: Expr) -> Expr:
            inner, outer = by_dependence(factors, query.over)
            data = named(product_of(inner), suffixed(query.note, "decayed")) if inner[1:] else inner[0]
            return self.sum(query.over, guarded(varying, data * start), query.scope, note) * product_of(outer)

        value = total([query.asked, *kept, *beside, query.scale], start)
        if query.live:
            through_data = named(product_of([query.live, *map(detached, kept)]), suffixed(query.note, "decayed"))
            proxy = total([*map(detached, [query.asked, *kept, query.scale]), *beside], start)
            value = apply("ste", value, proxy + total([through_data, *map(detached, beside)], detached(start)))
        return guarded(fixed, value)

    def written(self, write: ChunkWrite) -> Expr:
        """Return what a chunk's steps of the write have added to the state at its end."""
        chunks, columns, note = self.chunks, write.columns, self.chunks.note(f"{self.name}_written")
        at, scope, detached = {chunks.j: columns.step}, (*chunks.outer, *self.axes), chunks.detached
        since, beside = ([substitute(decay.to_end(), at) for decay in ds] for ds in (self.of_keys, self.of_values))

        def summed(term: Expr) -> Expr:
            return self.sum(
                (columns.axis, *write.over), guarded(substitute(self.unbroken.to_end, at), term), scope, note
            )

        def total(factors: Sequence[Expr]) -> Expr:
            inner, outer = by_dependence(factors, self.keys)
            return summed(
                (named(product_of(inner), suffixed(note, "key")) if inner[1:] else inner[0]) * product_of(outer)
            )

        if not any(decay.along for decay in self.decays) and not self.recurrence.correction:
            gate = suffixed(note, "gate")
            value = summed(product_of(with_decay(write.sides, product_of([ONE, *since]), (*scope, chunks.j), gate)))
        else:
            value = total([*write.sides, *since, *beside])
        if not write.live or not free_in(since) <= write.live.free:
            return value
        keys, others = by_dependence(write.sides, self.keys)
        to_end = product_of([write.live, *map(detached, since), *(decay.slope_at_end() for decay in self.of_keys)])
        # The last step's write has not decayed, so its gate gets no gradient.
        key = where(chunks.ends_chunk(columns.step), product_of(keys), to_end) if since else to_end
        through_data = total([named(key, suffixed(note, "key")), *map(detached, [*others, *beside])])
        return apply("ste", value, total([*map(detached, [*keys, *since]), *others, *beside]) + through_data)
