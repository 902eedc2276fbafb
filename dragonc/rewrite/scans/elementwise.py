"""Finds the scans that are element-wise, and cuts a long one with few entries into stretches that run side by side.

before: scan t < T: s = a[t] * s + b[t]
after:  in every stretch c at once, scan i < L: (A[c], B[c]) take in step c * L + i
        scan c: start = A[c] * start + B[c]
        in every stretch c at once, scan i < L from start[c]: s = a[c * L + i] * s + b[c * L + i]

The scheduler runs the steps of such scans a tile at a time. The cut comes after the last derivative, so a gradient is
one reversed scan that is cut in its turn, and ties in a maximum are shared as the source shares them.

Numerical condition: the update is multiplied out, so `s + a * (x - s)` rounds as `(1 - a) * s + a * x` does, and the
product of a stretch's scales must not overflow. A reset selects, so no NaN passes it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter

from dragonc.ir.analysis.affine import COMBINE, AffineStep, affine_step
from dragonc.ir.dims import ceil_div
from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import Axis, Carry, Compute, Const, Expr, Final, Loop, Read, Scan, Stack, Step, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, apply, fresh_axis, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import axes_of, carry_like, compute, fresh_axes, read, reduction, unfold
from dragonc.ir.traverse import all_nodes, substitute
from dragonc.rewrite.redirect import redirect
from dragonc.rewrite.scans.body import Result, carries_in, nodes_in, rewrite_scans, stacked_values
from dragonc.rewrite.scans.segmented import joined, result_of

# With this many entries of state, tiles of steps fill the device.
_ENOUGH_ENTRIES = 2048
# One program gets through this many steps sooner than two more kernels start.
_FEWEST_STEPS_TO_CUT = 8192
# A stretch has about this many entries over all its steps, within these numbers of steps.
_STRETCH_ENTRIES, _SHORTEST_STRETCH, _LONGEST_STRETCH = 2**16, 256, 4096


def elementwise_form(scan: Scan, requested: str | int) -> ScanForm | None:
    """Return the form of a scan in which every carry is element-wise, unless it is to stay sequential."""
    if requested == "sequential" or not scan.carries or _steps_of(scan) is None:
        return None
    if requested == "auto":
        return ScanForm(ScanKind.ELEMENTWISE, "element-wise: a parallel scan within tiles of steps, where that pays")
    return ScanForm(ScanKind.PARALLEL, "element-wise: a parallel scan within tiles of steps")


def _steps_of(scan: Scan) -> dict[Carry, tuple[tuple[Axis, ...], AffineStep]] | None:
    """A carry's step may read other carries in any way, unless they read it too."""
    updates = dict(zip(scan.carries, scan.updates, strict=True))
    needs = {carry: set(carries_in(scan.loop, [update])) - {carry} for carry, update in updates.items()}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        return None
    steps = {}
    for carry, update in updates.items():
        axes = axes_of(update)
        index = [Const(0) if axis.size == 1 else axis for axis in axes]
        depends = cache(partial(_depends, carry))
        if not (step := affine_step(read(update, index), read(carry, index), depends, _opened)):
            return None
        steps[carry] = axes, step
    return steps


def _depends(carry: Carry, expr: Expr) -> bool:
    return carry in nodes_in(carry.loop, [expr])


def _opened(expr: Expr) -> Expr | None:
    return unfold(expr) if isinstance(expr, Read) and isinstance(expr.tensor, Compute) else None


def cut_long_scans(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    scans = [node for node in all_nodes(roots) if isinstance(node, Scan)]
    # A scan that is replayed from checkpoints must stay in one kernel with its adjoint.
    if any(scan.form.period for scan in scans):
        return list(roots)

    def is_long(scan: Scan) -> bool:
        entries = max((sizes.elements(carry.shape) for carry in scan.carries), default=0)
        is_whole = scan.form.is_elementwise and not scan.form.is_cut and not scan.loops
        return is_whole and entries < _ENOUGH_ENTRIES and sizes.estimate(scan.loop.length) >= _FEWEST_STEPS_TO_CUT

    return rewrite_scans(roots, partial(_cut, sizes=sizes), is_long)


def _cut(scan: Scan, results: list[Result], sizes: SizeFacts) -> Sequence[Tensor]:
    if scan.segments:
        # One segment may hold nearly all the steps, so they are shared out evenly instead.
        whole, stacks = joined(scan, results)
        return list(map(result_of, results, _cut(whole, list(stacks), sizes))) if _steps_of(whole) else results
    steps = _steps_of(scan)
    if steps is None:
        return results
    entries = max(sizes.elements(carry.shape) for carry in scan.carries)
    length = min(max(_STRETCH_ENTRIES >> entries.bit_length(), _SHORTEST_STRETCH), _LONGEST_STRETCH)
    body = [*scan.updates, *stacked_values(results)]
    taken = {child for node in nodes_in(scan.loop, body) for child in node.children if isinstance(child, Axis)}
    t = fresh_axis(scan.loop.name, scan.loop.length, taken.union(*map(axes_of, body)))
    lifting = Lifting(scan, Scopes(), t)
    histories: dict[Tensor, Tensor] = {}
    finals = []
    for (carry, (axes, step)), init in zip(steps.items(), scan.inits, strict=True):
        history, final = _Stretches(scan, carry, t, axes, length).solve(step.map(partial(lifting.at, step=t)), init)
        histories[Stack(scan, carry)] = history
        finals.append(final)
    return redirect([finals[r.position] if isinstance(r, Final) else lifting.lift(r.value) for r in results], histories)


class _Stretches:
    """Step `t` of one carry is step `t % length` of stretch `t // length`."""

    def __init__(self, scan: Scan, carry: Carry, t: Axis, axes: tuple[Axis, ...], length: int) -> None:
        self.scan, self.carry, self.t, self.axes, self.length = scan, carry, t, axes, length
        stretches = [Axis("stretch", ceil_div(t.size, length), 0), Axis("step", length, 0)]
        self.stretch, self.within = fresh_axes(stretches, [t, *axes])
        self.scope = (self.stretch, *axes)

    def solve(self, step: AffineStep, init: Tensor) -> tuple[Tensor, Tensor]:
        """Return the state before each step, and after the last."""
        t, axes, stretch, note = self.t, self.axes, self.stretch, self.scan.note.renamed(self.carry.name)
        time = stretch * self.length + self.within
        idle = AffineStep.idle(step.op, self.carry.kind)
        step = step.map(lambda part: substitute(part, {t: time})).where(apply("lt", time, t.size), idle)
        across = self._sweep("start", stretch, axes, read(init, axes), self._whole(step, idle).after)
        start = read(Stack(across, across.carries[0]), self.scope)
        true = self._sweep("step", self.within, self.scope, start, step.after)
        before = read(Stack(true, true.carries[0]), (t % self.length, t // self.length, *axes))
        return compute((t, *axes), before, note), Final(across, 0)

    def _whole(self, step: AffineStep, idle: AffineStep) -> AffineStep:
        """Return the one step that does all of a stretch."""

        def total(op: str, term: Expr, role: str) -> Expr:
            return reduction(op, [self.within], term, self.scope, self.scan.note.renamed(f"{self.carry.name}_{role}"))

        def final(role: str, start: Expr, update: Callable[[Expr], Expr]) -> Expr:
            return read(Final(self._sweep(role, self.within, self.scope, start, update), 0), self.scope)

        keeps = TRUE if step.keeps is TRUE else apply("eq", total("min", where(step.keeps, 1, 0), "keeps"), 1)
        scale = idle.scale if step.scale is idle.scale else final("scale", idle.scale, step.scaled)
        if step.offset is idle.offset:
            return AffineStep(step.op, keeps, scale, idle.offset)
        if step.only_accumulates:
            return AffineStep(step.op, keeps, scale, total(step.op, step.offset, COMBINE[step.op]))
        return AffineStep(step.op, keeps, scale, final("offset", idle.offset, step.after))

    def _sweep(self, role: str, along: Axis, axes: Sequence[Axis], start: Expr, update: Callable[[Expr], Expr]) -> Scan:
        scan, name = self.scan, f"{self.carry.name}_{role}"
        # Reusing the serial number gives the same nodes each time the same scan is rewritten.
        loop, note = Loop(f"{name}{self.carry.slot or ''}", along.size, scan.loop.serial), scan.note.renamed(name)
        init = compute(axes, start, note)
        carry = carry_like(init, loop, 0, name)
        updated = compute(axes, substitute(update(read(carry, axes)), {along: Step(loop)}), note)
        where_it_runs = "across" if along is self.stretch else "side by side in"
        text = f"element-wise, {where_it_runs} stretches of {self.length} steps"
        return Scan(
            loop, scan.reverse, (carry,), (init,), (updated,), scan.note, ScanForm(scan.form.kind, text, True), None
        )
