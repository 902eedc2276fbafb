"""The tables of a scan by segments, and what reads them."""

from collections.abc import Callable, Sequence

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Axis, Expr, Final, Loop, Note, Scan, Segments, Stack, Step, Tensor
from dragonc.ir.scalars import all_of, apply, as_expr, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import axes_of, carry_like, compute, filled, note_of, read
from dragonc.ir.traverse import replace_in_body

_CLAMP = ScanForm(ScanKind.ELEMENTWISE, "element-wise: the running maximum of the offsets")
_SEARCH = ScanForm(ScanKind.SEQUENTIAL, "sequential: a binary search of the offsets")
_INDEX_BITS = 31


def clamped_segments(offset: Callable[[Expr], Expr], count: Dim, loop: Loop, note: Note) -> Segments:
    """Return the `count` segments of `loop`, given `offset(n)` up to `n = count`, whatever those values are."""
    own, note = Loop(f"{loop.name}_offset", count + 1, loop.serial), note.renamed("offsets")
    start = filled((), 0, note)
    so_far = carry_like(start, own, 0, note.name)
    largest = compute((), apply("maximum", read(so_far, ()), apply("minimum", offset(Step(own)), loop.length)), note)
    scan = Scan(own, False, (so_far,), (start,), (largest,), note, _CLAMP, None)
    return segments_at(Stack(scan, largest), loop, note)


def segments_at(offsets: Tensor, loop: Loop, note: Note) -> Segments:
    """Return the segments of `loop`, given offsets that never fall or leave its range."""
    (count,), note = offsets.shape, note.renamed(f"{loop.name}_segment")
    bits = max(count, 1).bit_length() if isinstance(count, int) else _INDEX_BITS
    own, step = Loop(f"{loop.name}_bit", bits, loop.serial), Axis(loop.name, loop.length, 0)
    start = filled((step.size,), -1, note)
    found = carry_like(start, own, 0, note.name)
    probe = read(found, (step,)) + apply("shift_left", 1, Step(own))
    is_reached = all_of([apply("lt", probe, count), apply("le", read(offsets, (probe,)), step)])
    update = compute((step,), where(is_reached, probe, read(found, (step,))), note)
    return Segments(offsets, Final(Scan(own, True, (found,), (start,), (update,), note, _SEARCH, None), 0))


def in_segment(segments: Segments, step: Expr) -> Expr:
    """Return whether the step runs at all."""
    first, end = (read(segments.offsets, (as_expr(n),)) for n in (0, segments.count))
    return all_of([apply("le", first, step), apply("lt", step, end)])


def _starts_segment(segments: Segments, step: Expr, reverse: bool) -> Expr:
    """Return whether it is the first step that its segment runs."""
    number = read(segments.numbers, (step,))
    return apply("eq", step + reverse, read(segments.offsets, (number + reverse,)))


def starting_state(scan: Scan, init: Tensor) -> Tensor:
    """Return the state from which the current step's segment starts, as a tensor of the scan's body."""
    if scan.segments is None:
        return init
    _, *axes = axes_of(init)
    return compute(axes, read(init, (read(scan.segments.numbers, (Step(scan.loop),)), *axes)), note_of(init))


def restarted(scan: Scan, body: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors of the body as they are in one scan over all the steps, which starts again with each segment."""
    assert scan.segments is not None
    starts, before = _starts_segment(scan.segments, Step(scan.loop), scan.reverse), {}
    for carry, init, update in zip(scan.carries, scan.inits, scan.updates, strict=True):
        axes = axes_of(update)
        state = where(starts, read(starting_state(scan, init), axes), read(carry, axes))
        before[carry] = compute(axes, state, note_of(update))
    return replace_in_body(body, scan.loop, before)
