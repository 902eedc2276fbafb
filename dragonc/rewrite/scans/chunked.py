"""Builds the chunked and quadratic forms of a recurrence.

Within a chunk, with `kept[i]` the decay since its start and `decay[i, j]` the decay since step j:

    state[i] = kept[i] * state at the start + sum[j < i](decay[i, j] * write[j])

A read-out's sum is moved inside, where it meets the write's key and becomes a matrix of scores.

Numerical condition: this is the one rewrite that multiplies out. The update is taken apart into its decay and its
writes, so `s + a * (x - s)` rounds as `(1 - a) * s + a * x` does. A product of a chunk's decays, and a query times a
key, must be in range; in f16 the scores must fit f16. A NaN or an infinity may spread to the other steps of its chunk.
It passes a reset only there, since all that enters or leaves a chunk is selected, and not multiplied by 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonc.ir.nodes import Const, Expr, Read, Reduce, Stack, Step, Tensor
from dragonc.ir.scalars import TRUE, guarded, product_of, sum_of
from dragonc.ir.scan_forms import ScanForm
from dragonc.ir.tensors import compute, outline, read, reduction
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Digits
from dragonc.rewrite.products import ProductChain
from dragonc.rewrite.scans.boundaries import Boundaries
from dragonc.rewrite.scans.chunks import Chunks, State, Steps
from dragonc.rewrite.scans.corrections import ChunkCorrections
from dragonc.rewrite.scans.operands import ONE, ChunkQuery, ChunkWrite, suffixed
from dragonc.rewrite.scans.pairs import Meeting
from dragonc.rewrite.scans.recurrence import Query, Readout, Recurrence, Write


@dataclass(frozen=True)
class Solution:
    final: Tensor
    replacements: dict[Tensor, Tensor]
    """For the read-outs."""


def solve_by_contractions(recurrence: Recurrence, chunks: Chunks) -> Solution:
    builder = _ChunkedForm(recurrence, chunks)
    replacements: dict[Tensor, Tensor] = {r.tensor: builder.readout(r) for r in recurrence.readouts}
    return Solution(compute((*chunks.segment, *recurrence.axes), builder.end, chunks.note(builder.name)), replacements)


class _ChunkedForm:
    def __init__(self, recurrence: Recurrence, chunks: Chunks) -> None:
        self.recurrence, self.chunks, self.name = recurrence, chunks, recurrence.history.name
        self.boundaries = boundaries = Boundaries(recurrence, chunks)
        self.writes = [self._placed(write) for write in recurrence.writes]
        self.kept = product_of([ONE, *(decay.whole() for decay in boundaries.decays)])
        if chunks.length:
            self.start, self.end = self._walk()
        else:
            self.start = read(recurrence.init, recurrence.axes)
            self.end = self._advanced(self.start, self.writes)

    def _placed(self, write: Write) -> ChunkWrite:
        """At least one side is read by time, and so is 0 in the padding."""
        chunks, scope = self.chunks, (*write.over, *self.recurrence.axes)
        timed = [side for side in write.sides if chunks.t in side.free] or write.sides[:1]
        sides = [chunks.at_step(s, chunks.j, scope, f"{self.name}_write") if s in timed else s for s in write.sides]
        return self.boundaries.write(Steps(chunks.j), sides, write.over)

    def _advanced(self, state: Expr, writes: Sequence[ChunkWrite]) -> Expr:
        """Return the state at the end of chunk `c`, given the one at its start."""
        return sum_of(
            [guarded(self.boundaries.unbroken.whole, self.kept * state), *map(self.boundaries.written, writes)]
        )

    def _walk(self) -> tuple[Expr, Expr]:
        """Return the state at the start of chunk `c`, and after the last. The corrections become one more write."""
        recurrence, chunks = self.recurrence, self.chunks
        corrections = recurrence.correction and ChunkCorrections(recurrence.correction, self.boundaries)
        solved: list[Read] = []

        def update(step: Step, entry: Expr) -> Expr:
            self.boundaries.step, writes = step, list(self.writes)
            if corrections:
                solved.append(corrections.values(entry, self.writes))
                writes.append(corrections.write_of(solved[0]))
            return substitute(self._advanced(entry, writes), {chunks.c: step})

        state = State(self.name, recurrence.axes, read(recurrence.init, (*chunks.segment, *recurrence.axes)), update)
        walk = chunks.sweep(f"{self.name}_chunk", chunks.c, [state], form_of(recurrence, chunks))
        if corrections:
            stacked = read(Stack(walk.scan, solved[0].tensor), (chunks.c, *solved[0].indices))
            self.writes.append(corrections.write_of(stacked))
        return walk.at_step(0), walk.at_end(0)

    def readout(self, readout: Readout) -> Tensor:
        total = readout.tensor
        terms = [self._answer(query, total) for query in readout.queries]
        if readout.rest is not Const(0):
            terms.append(reduction("sum", total.over, readout.rest, total.axes, total.note))
        return compute(total.axes, sum_of(terms), total.note)

    def _digits(self, write: ChunkWrite) -> Digits:
        """Return which operands of a read-out's scores need more digits, if a decay along the keys splits them.

        A gate's gradient is a running sum of terms that mostly cancel, but the roundings of decayed operands do not.
        Beside the roundings of a triangular solve only that matters, and only for the write that brings the values.
        """
        if not self.chunks.derivatives:
            return Digits.USUAL
        if not self.recurrence.correction:
            return Digits.BOTH
        only_corrects = write is self.writes[-1] and self.recurrence.writes
        return Digits.USUAL if only_corrects else Digits.DECAYED

    def _answer(self, query: Query, total: Reduce) -> Expr:
        chunks, boundaries, note = self.chunks, self.boundaries, total.note
        inside, outside = query.weight.partition(lambda part: not part.free.isdisjoint(total.over))
        weight = (inside * ProductChain(guards=outside.guards)).value
        asked = chunks.at_step(weight, chunks.i, (*total.axes, *total.over), f"{note.name}_query")
        batch = [axis for axis in total.axes[1:] if axis in asked.free]
        scope = (*batch, *chunks.outer, chunks.i, *(axis for axis in total.axes[1:] if axis not in batch))
        at = {axis: query.at.get(axis, Const(0)) for axis in self.recurrence.axes}
        placed = ChunkQuery(Steps(chunks.i), asked, ONE, total.over, at, query.after, query.after, scope, note)
        placed = boundaries.enlivened(placed)
        # Corrections pass their cotangents on within a chunk, so a NaN must not reach those of another document.
        connected = boundaries.unbroken.between[query.after] if self.recurrence.correction else TRUE
        pairs = (Meeting(chunks, placed, w, boundaries.decays).pairs(connected, self._digits(w)) for w in self.writes)
        terms = [
            boundaries.carried(placed, self.start),
            *(each.mixed(scope, suffixed(note, "within")) for each in pairs),
        ]
        return (ProductChain((chunks.at_time(outline(sum_of(terms), scope, note)),)) * outside).value


def form_of(recurrence: Recurrence, chunks: Chunks) -> ScanForm:
    """Name the form, with what makes it more than plain products."""
    traits = [f"decay along {', '.join(axis.name for axis in rate.along)}" for rate in recurrence.rates if rate.along]
    if correction := recurrence.correction:
        traits.insert(0, "a triangular solve" + f" of rank {correction.rank}" * (correction.rank > 1))
    return replace(chunks.form, text=chunks.form.text + f", with {' and '.join(traits)}" * bool(traits))
