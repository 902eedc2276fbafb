"""Keeps a scan's state at every `period`-th step, and runs the steps in between again from there.

before: scan t: s = f(s)
after:  kept[c] = s before step c * period
        scan t: r = f(where(t % period == 0, kept[t // period], r))

Both are ordinary tensors. The scheduler recognises them, so that the kernel of the scan stores the checkpoints as it
goes, and a kernel that runs the other way replays one period at a time.
"""

from collections.abc import Sequence

from dragonc.ir.dims import Dim, ceil_div
from dragonc.ir.nodes import Apply, Axis, Carry, Compute, Expr, Loop, Node, Read, Scan, Stack, Step, Tensor
from dragonc.ir.scalars import apply, as_expr, fresh_axis, where
from dragonc.ir.scan_forms import ScanForm
from dragonc.ir.tensors import axes_of, carry_like, read
from dragonc.ir.traverse import replace_in_body

PERIODS = (16, 32, 64, 128, 256)


def starts_period(step: Expr, steps: Dim, period: int, reverse: bool) -> Expr:
    """Periods lie between multiples of their length, so a reverse scan begins with a short one."""
    if reverse:
        return apply("or", apply("eq", step % period, period - 1), apply("le", as_expr(steps - 1), step))
    return apply("eq", step % period, 0)


def _first_step(number: Axis, scan: Scan, period: int) -> Expr:
    if scan.reverse:
        return apply("minimum", number * period + (period - 1), as_expr(scan.loop.length - 1))
    return number * period


def replayed(scan: Scan, form: ScanForm) -> list[Stack]:
    """Return each carry before every step, as computed from checkpoints."""
    loop = Loop.fresh(scan.loop.name, scan.loop.length)
    step, period = Step(loop), form.period
    carries = tuple(carry_like(carry, loop, carry.slot, carry.name) for carry in scan.carries)
    starts: list[Tensor] = []
    for old, new, update in zip(scan.carries, carries, scan.updates, strict=True):
        axes, note = axes_of(update), scan.note.renamed(old.name)
        number = fresh_axis("period", ceil_div(loop.length, period), axes)
        sample = Read(Stack(scan, old), (_first_step(number, scan, period), *axes))
        kept = Compute((number, *axes), sample, note.renamed(f"{old.name}_checkpoint"), True)
        restarts = starts_period(step, loop.length, period, scan.reverse)
        starts.append(Compute(axes, where(restarts, read(kept, (step // period, *axes)), read(new, axes)), note, True))
    moved: dict[Node, Node] = {Step(scan.loop): step, **dict(zip(scan.carries, starts, strict=True))}
    updates = tuple(replace_in_body(scan.updates, scan.loop, moved))
    replay = Scan(loop, scan.reverse, carries, scan.inits, updates, scan.note, form, scan.segments)
    return [Stack(replay, start) for start in starts]


def as_checkpoints(tensor: Tensor) -> tuple[Stack, int] | None:
    """Return the states of which the tensor keeps one for each period, and that period."""
    match tensor:
        case Compute(axes, Read(Stack(scan, Carry()) as states, (step, *rest)), keep=True) if axes[1:] == tuple(rest):
            periods: Sequence[int] = [p for p in PERIODS if axes and axes[0].size == ceil_div(scan.loop.length, p)]
            return next(((states, p) for p in periods if step is _first_step(axes[0], scan, p)), None)
    return None


def as_restart(tensor: Tensor) -> tuple[Carry, Expr] | None:
    """Of the tensor from which each step of a replay starts, return the carry and the read of its checkpoint."""
    match tensor:
        case Compute(axes, Apply("where", (_, kept, Read(Carry() as carry, at))), keep=True) if at == axes:
            return carry, kept
    return None
