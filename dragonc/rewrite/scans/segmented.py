"""Cuts the segments of a scan into chunks, or joins them into one scan.

With chunks of 4, the offsets 0, 5, 7 put the steps 0..6 in these slots:

    before the first segment   segment 0            segment 1   after the last
    . . . .                    0 1 2 3   4 . . .    5 6 . .     . . . .

Segment n starts at chunk `offsets[n] // length + n + 1`. That wastes half a chunk more than the least that would do,
but needs no running sum, and the number of chunks follows from the sizes alone.

Numerical condition: none. No chunk holds steps of two segments, and a restart selects.
"""

from collections.abc import Sequence

from dragonc.ir.dims import floor_div
from dragonc.ir.nodes import Axis, Expr, Final, Loop, Note, Scan, Segments, Stack, Tensor
from dragonc.ir.scalars import apply, in_range, where, zero
from dragonc.ir.segments import restarted, segments_at
from dragonc.ir.tensors import axes_of, compute, filled, note_of, read, row_in, slot_of
from dragonc.rewrite.scans.body import Result


class SegmentChunks:
    """`of_chunks` are the same segments, counted in chunks."""

    def __init__(self, segments: Segments, loop: Loop, length: int, note: Note) -> None:
        self.segments, self.length, offsets = segments, length, segments.offsets
        self.count = floor_div(loop.length, length) + segments.count + 2
        n = Axis("n", offsets.shape[0], 0)
        firsts = compute((n,), read(offsets, (n,)) // length + n + 1, note.renamed("first_chunk"), keep=True)
        self.of_chunks = segments_at(firsts, Loop("chunk", self.count, loop.serial), note)

        step = Axis(loop.name, loop.length, 0)
        n_of_step = read(segments.numbers, (step,))
        place = read(firsts, (n_of_step,)) * length + step - read(offsets, (n_of_step,))
        self._slots = compute((step,), place, note.renamed("slot"))

        slot = Axis("slot", self.count * length, 0)
        chunk, within = slot // length, slot % length
        n_of_chunk = read(self.of_chunks.numbers, (chunk,))
        start = read(offsets, (n_of_chunk,)) + (chunk - read(firsts, (n_of_chunk,))) * length
        start = apply("clamp", start, 0, loop.length)  # It changes no step, but shows that none is negative.
        end = where(apply("lt", n_of_chunk, segments.count), read(offsets, (n_of_chunk + 1,)), loop.length)
        self._steps = compute(
            (slot,), where(apply("lt", within, end - start), start + within, -1), note.renamed("step")
        )

    def step(self, chunk: Expr, within: Expr) -> Expr:
        """Return the step that runs at this place, or -1."""
        runs = in_range(read(self.of_chunks.numbers, (chunk,)), self.segments.count)
        return where(runs, row_in(chunk * self.length + within, self._slots, self._steps), -1)

    def slot(self, step: Expr) -> Expr:
        return slot_of(step, self._slots, self._steps)


def joined(scan: Scan, results: Sequence[Result]) -> tuple[Scan, list[Stack]]:
    """Return one scan over all the steps, and for each result what `result_of` takes from it."""
    values = [r.value if isinstance(r, Stack) else scan.updates[r.position] for r in results]
    body = restarted(scan, [*scan.updates, *values])
    zeros = tuple(filled(carry.shape, zero(carry.kind), note_of(carry)) for carry in scan.carries)
    whole = Scan(scan.loop, scan.reverse, scan.carries, zeros, tuple(body[: len(zeros)]), scan.note, scan.form, None)
    return whole, [Stack(whole, value) for value in body[len(zeros) :]]


def result_of(result: Result, stack: Tensor) -> Tensor:
    """Return a result of a scan by segments, given its values at every step."""
    if isinstance(result, Stack):
        return stack
    scan, (n, *axes) = result.scan, axes_of(result)
    assert scan.segments is not None and isinstance(result, Final)
    first, end = (read(scan.segments.offsets, (at,)) for at in (n, n + 1))
    last, start = (
        read(stack, (first if scan.reverse else end - 1, *axes)),
        read(scan.inits[result.position], (n, *axes)),
    )
    return compute((n, *axes), where(apply("lt", first, end), last, start), note_of(result))
