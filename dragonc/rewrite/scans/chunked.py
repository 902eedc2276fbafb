"""Builds the chunked and quadratic forms of a recurrence.

Within a chunk, with `kept[i]` the decay since its start and `decay[i, j]` the decay since step j:

    state[i] = kept[i] * state at the start + sum[j < i](decay[i, j] * write[j])

A read-out's sum is moved inside, where it meets the write's key and becomes a matrix of scores.

Numerical condition: this is the one rewrite that multiplies out. The update is taken apart into its decay and its
writes, so `s + a * (x - s)` rounds as `(1 - a) * s + a * x` does. A product of a chunk's decays, and a query times a
key, must be in range; in f16 the scores must fit f16. A NaN or an infinity may spread to the other steps of its chunk.
It passes a reset only there, since all that enters or leaves a chunk is selected, and not multiplied by 0.
"""

from dataclasses import dataclass

from dragonc.ir.nodes import Axis, Const, Expr, Note, Reduce, Tensor
from dragonc.ir.scalars import TRUE, guarded, product_of, promote, sum_of
from dragonc.ir.tensors import compute, fresh_axes, outline, read, reduction
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain, free_in
from dragonc.rewrite.scans.chunks import Chunks, State, Sweep
from dragonc.rewrite.scans.recurrence import Query, Readout, Recurrence, Write

_ONE = Const(1.0)


@dataclass(frozen=True)
class Solution:
    final: Tensor
    replacements: dict[Tensor, Tensor]
    """For the read-outs, or for the history."""


def solve_by_contractions(recurrence: Recurrence, chunks: Chunks) -> Solution:
    builder = _Builder(recurrence, chunks)
    replacements: dict[Tensor, Tensor] = {r.tensor: builder.readout(r) for r in recurrence.readouts}
    return Solution(compute(recurrence.axes, builder.end, chunks.note(builder.name)), replacements)


def _across_chunks(recurrence: Recurrence, chunks: Chunks, kept: Expr, written: Expr) -> Sweep:
    def update(step: Expr, entry: Expr) -> Expr:
        at = {chunks.c: step}
        return guarded(substitute(whole, at), substitute(kept, at) * entry) + substitute(written, at)

    name = recurrence.history.name
    whole = chunks.unbroken(recurrence.continues, recurrence.axes, name).whole
    state = State(name, recurrence.axes, read(recurrence.init, recurrence.axes), update)
    return chunks.sweep(f"{name}_chunk", chunks.c, [state], chunks.form)


class _Builder:
    def __init__(self, recurrence: Recurrence, chunks: Chunks) -> None:
        self.recurrence, self.chunks = recurrence, chunks
        self.name = recurrence.history.name
        self.unbroken = chunks.unbroken(recurrence.continues, recurrence.axes, self.name)
        kept, since = self._decays_to_end()
        written = promote(sum_of(self._written(write, since) for write in recurrence.writes), Kind.FLOAT)
        if chunks.length:
            across = _across_chunks(recurrence, chunks, kept, written)
            self.start, self.end = across.at_step(0), across.at_end(0)
        else:
            self.start = read(recurrence.init, recurrence.axes)
            self.end = guarded(self.unbroken.whole, kept * self.start) + written

    def _decay_products(self, padding_matters: bool) -> tuple[Sweep, Sweep]:
        """A constant decay is the same in every chunk, unless the last one must be padded with identity steps."""
        decay, axes = self.recurrence.decay, self.recurrence.axes
        if padding_matters or self.chunks.t in decay.free:
            decay = self.chunks.decay_at(decay, self.chunks.i, axes, f"{self.name}_rate")
        return self.chunks.decay_products(decay, axes, f"{self.name}_padded" if padding_matters else self.name)

    @property
    def _padding_decays_init(self) -> bool:
        return self.chunks.scan.reverse and not self.recurrence.starts_from_zero

    def _decays_to_end(self) -> tuple[Expr, Expr]:
        """From the start of a chunk, and from step `j`."""
        if not self.recurrence.decays:
            return _ONE, _ONE
        decays_final = self.recurrence.wants_final and not self.chunks.scan.reverse
        self._decay_products(False)  # Gives the plain name to a scan that serves both purposes.
        kept, since = self._decay_products(decays_final or self._padding_decays_init)
        return kept.at_end(0), since.at_end(0)

    def _decays_to_step(self, after: bool) -> tuple[Expr, Expr]:
        """To step `i` from the start of its chunk, and from step `j`."""
        if not self.recurrence.decays:
            return _ONE, _ONE
        kept, _ = self._decay_products(self._padding_decays_init)
        _, since = self._decay_products(False)
        return kept.at_step(0, after), since.at_step(0, after)

    def _sides(self, write: Write) -> list[Expr]:
        """At step `j`. At least one of them is read by time, and so is 0 in the padding."""
        chunks, scope = self.chunks, (*write.over, *self.recurrence.axes)
        timed = [side for side in write.sides if chunks.t in side.free] or write.sides[:1]
        return [chunks.at_step(s, chunks.j, scope, f"{self.name}_write") if s in timed else s for s in write.sides]

    def _written(self, write: Write, since: Expr) -> Expr:
        chunks = self.chunks
        scope = (*chunks.outer, *self.recurrence.axes)
        term = product_of(self._with_decay(self._sides(write), since, (*scope, chunks.j)))
        body = guarded(self.unbroken.to_end, term)
        return reduction("sum", (chunks.j, *write.over), body, scope, chunks.note(f"{self.name}_written"))

    def _with_decay(self, sides: list[Expr], decay: Expr, scope: tuple[Axis, ...]) -> list[Expr]:
        """A gate that is no larger than the decay joins it, and so costs nothing for each entry of the state."""
        gates = [side for side in sides if side.free <= decay.free]
        others = [side for side in sides if not side.free <= decay.free]
        if gates:
            decay = outline(product_of([decay, *gates]), scope, self.chunks.note(f"{self.name}_gate"))
        return [*others[:1], decay, *others[1:]]

    def readout(self, readout: Readout) -> Tensor:
        total = readout.tensor
        terms = [self._answer(query, total) for query in readout.queries]
        if readout.rest is not Const(0):
            terms.append(reduction("sum", total.over, readout.rest, total.axes, total.note))
        return compute(total.axes, sum_of(terms), total.note)

    def _answer(self, query: Query, total: Reduce) -> Expr:
        chunks, note = self.chunks, total.note
        inside, outside = query.weight.partition(lambda part: not part.free.isdisjoint(total.over))
        weight = (inside * ProductChain(guards=outside.guards)).value
        asked = chunks.at_step(weight, chunks.i, (*total.axes, *total.over), f"{note.name}_query")
        batch = [axis for axis in total.axes[1:] if axis in asked.free]
        scope = (*batch, *chunks.outer, chunks.i, *(axis for axis in total.axes[1:] if axis not in batch))
        kept, since = (substitute(decay, query.at) for decay in self._decays_to_step(query.after))
        start = substitute(self.start, {axis: query.at.get(axis, Const(0)) for axis in self.recurrence.axes})
        inner, outer = _by_dependence([asked, start, kept], total.over)
        reaches = substitute(self.unbroken.through_step if query.after else self.unbroken.before_step, query.at)
        varying, fixed = (reaches, TRUE) if reaches.free.intersection(total.over) else (TRUE, reaches)
        carried = reduction("sum", total.over, guarded(varying, product_of(inner)), scope, _suffixed(note, "carried"))
        terms = [guarded(fixed, carried * product_of(outer))]
        terms += [self._within_chunk(write, query, total, asked, since, scope) for write in self.recurrence.writes]
        return (ProductChain((chunks.at_time(outline(sum_of(terms), scope, note)),)) * outside).value

    def _within_chunk(
        self, write: Write, query: Query, total: Reduce, asked: Expr, since: Expr, scope: tuple[Axis, ...]
    ) -> Expr:
        chunks, note = self.chunks, total.note
        repeats = fresh_axes(write.over, [*scope, *total.axes, *total.over, chunks.j])
        at = {**query.at, **dict(zip(write.over, repeats, strict=True))}
        pairs = (*scope, *repeats, chunks.j)
        sides = self._with_decay([substitute(side, at) for side in self._sides(write)], since, (*pairs, *total.over))
        keys, others = _by_dependence(sides, total.over)
        scores = reduction("sum", total.over, product_of([asked, *keys]), pairs, _suffixed(note, "scores"))
        spanned = free_in([scores, since])
        gates = [factor for factor in others if factor.free <= spanned]
        weights = guarded(chunks.precedes(query.after), product_of([scores, *gates]))
        values = [factor for factor in others if not factor.free <= spanned]
        body = product_of([outline(weights, pairs, _suffixed(note, "weights")), *values])
        return reduction("sum", (*repeats, chunks.j), body, scope, _suffixed(note, "within"))


def _by_dependence(factors: list[Expr], axes: tuple[Axis, ...]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    varying, fixed = ProductChain(tuple(factors)).partition(lambda factor: not factor.free.isdisjoint(axes))
    return varying.factors or (_ONE,), fixed.factors


def _suffixed(note: Note, role: str) -> Note:
    return note.renamed(f"{note.name}_{role}")
