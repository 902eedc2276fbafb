"""Cuts a scan into a scan over periods, each of which is a scan of a constant length.

before: scan t < T: step(t)
after:  scan c < ceil(T / 64): scan i < 64: step(64 * c + i)
"""

from collections.abc import Sequence

from dragonc.ir.dims import ceil_div
from dragonc.ir.nodes import Carry, Final, Loop, Node, Scan, Stack, Step, Tensor
from dragonc.ir.scalars import apply, where, zero
from dragonc.ir.scan_forms import ScanForm
from dragonc.ir.tensors import axes_of, compute, note_of, read
from dragonc.ir.traverse import replace_in_body


def in_periods(scan: Scan, length: int, stacked: Sequence[Tensor], form: ScanForm) -> tuple[Scan, list[Stack]]:
    """Return the outer scan, which has the same Finals, and each of `stacked` by (period, step within it).

    It is valid for any number of steps: those past the end change no carry and stack zeros.
    """
    name = scan.loop.name
    outer, inner = Loop.fresh(f"{name}_period", ceil_div(scan.loop.length, length)), Loop.fresh(name, length)
    starts, carries = (
        tuple(Carry(loop, old.slot, old.dims, old.element, old.name) for old in scan.carries) for loop in (outer, inner)
    )
    step = Step(outer) * length + Step(inner)
    moved: dict[Node, Node] = {Step(scan.loop): step, **dict(zip(scan.carries, carries, strict=True))}
    body = replace_in_body([*scan.updates, *stacked], scan.loop, moved)

    def padded(value: Tensor, old: Tensor | None) -> Tensor:
        axes = axes_of(value)
        otherwise = read(old, axes) if old else zero(value.kind)
        return compute(axes, where(apply("lt", step, scan.loop.length), read(value, axes), otherwise), note_of(value))

    steps = Scan(inner, scan.reverse, carries, starts, tuple(map(padded, body, carries)), scan.note, scan.form, None)
    ends = tuple(Final(steps, position) for position in range(len(carries)))
    periods = Scan(outer, scan.reverse, starts, scan.inits, ends, scan.note, form, None)
    return periods, [Stack(periods, Stack(steps, padded(value, None))) for value in body[len(carries) :]]
