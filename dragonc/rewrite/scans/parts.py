"""Cuts a long walk over chunks into parts that run side by side, where its heads alone are too few to fill the device.

before: for c in 0..C: s = step(c, s)
after:  in each part p:  end[p] = its steps from 0,  transition[p] = the linear part of its steps, from the identity
        for p in 0..P:   start[p + 1] = transition[p] start[p] + end[p]
        in each part p:  its steps from start[p]

It runs after the last derivative, so it serves the walks of the backward pass too.

Numerical condition: a part's transition must be in range, as the product of a chunk's decays must. A walk with resets
is left whole, since a transition of 0 would carry a NaN across them.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt

from dragonc.ir.dims import Dim, ceil_div, power_of_two_above
from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import Axis, Carry, Final, Loop, Node, Scan, Stack, Step, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import apply, as_expr, promote, where
from dragonc.ir.scan_forms import ScanForm, ScanKind, ScanRates
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import axes_of, carry_like, compute, filled, fresh_axes, note_of, read, reduction
from dragonc.ir.traverse import replace_in_body
from dragonc.ir.types import Kind
from dragonc.rewrite.scans.body import Result, rewrite_scans, stacked_values
from dragonc.rewrite.scans.transitions import Transition, transition_of

# The entries of state that keep one processor busy.
_ENTRIES_PER_PROCESSOR = 128 * 128
# The parts do up to three times the work, so they pay only on a device that is at least this many times too large.
_FEWEST_PARTS = 4
_FEWEST_CHUNKS, _SHORTEST_PART = 64, 8


def split_long_walks(roots: Sequence[Tensor], sizes: SizeFacts, rates: ScanRates) -> list[Tensor]:
    def rule(scan: Scan, results: list[Result]) -> Sequence[Tensor]:
        length = _part_length(scan, sizes, rates)
        transition = transition_of(scan) if length else None
        return _Parts(scan, length).results(results, transition) if length and transition else results

    return rewrite_scans(roots, rule, lambda scan: scan.form.kind is ScanKind.ACROSS_CHUNKS)


def _part_length(scan: Scan, sizes: SizeFacts, rates: ScanRates) -> int | None:
    """Return how many chunks each part should have, which is a power of two, or None to leave the walk whole."""
    if (
        len(scan.carries) != 1
        or scan.loops
        or scan.segments
        or not sizes.knows(scan.loop.length, *scan.carries[0].shape)
    ):
        return None
    chunks, entries = sizes.estimate(scan.loop.length), sizes.elements(scan.carries[0].shape)
    wanted = rates.processors * _ENTRIES_PER_PROCESSOR // max(entries, 1)
    if wanted < _FEWEST_PARTS or chunks < _FEWEST_CHUNKS:
        return None
    return power_of_two_above(max(-(-chunks // wanted), isqrt(chunks) // 2, _SHORTEST_PART))


class _Parts:
    def __init__(self, scan: Scan, length: int) -> None:
        self.scan, self.length = scan, length
        self.count: Dim = ceil_div(scan.loop.length, length)

    def results(self, results: list[Result], transition: Transition) -> list[Tensor]:
        scan, (carry,) = self.scan, self.scan.carries
        from_zero = filled((self.count, *carry.shape), 0.0, note_of(scan.inits[0]))
        ends, _ = self._walk("end", carry, from_zero, scan.updates[0], [], "each part from 0")
        identity = self._identity(transition)
        linear, _ = self._walk(
            "transition", transition.carry, identity, transition.update, [], "each part's transition"
        )
        starts = self._starts(Final(ends, 0), Final(linear, 0), transition)
        text = f"{scan.form}, in parts of {self.length} chunks"
        walk, stacked = self._walk("part", carry, starts, scan.updates[0], stacked_values(results), text)
        by_part = dict(zip(stacked_values(results), stacked, strict=True))

        def replacement(result: Result) -> Tensor:
            axes = axes_of(result)
            if isinstance(result, Final):
                return compute(
                    axes, read(Final(walk, 0), (0 if scan.reverse else self.count - 1, *axes)), note_of(result)
                )
            at = (axes[0] % self.length, axes[0] // self.length, *axes[1:])
            return compute(axes, read(Stack(walk, by_part[result.value]), at), note_of(result))

        return list(map(replacement, results))

    def _loop(self, role: str, length: Dim) -> Loop:
        """Reusing the serial number gives the same nodes each time the same walk is split."""
        return Loop(f"{self.scan.loop.name}_{role}", length, self.scan.loop.serial)

    def _walk(
        self, role: str, carry: Carry, init: Tensor, update: Tensor, stacked: Sequence[Tensor], text: str
    ) -> tuple[Scan, list[Tensor]]:
        """Return a scan over the chunks of all parts at once, and `stacked` as tensors of its body."""
        scan, outer, inner = self.scan, self._loop("parts", self.count), self._loop(role, self.length)
        each, chunk = Carry(outer, 0, carry.dims, carry.element, carry.name), Step(outer) * self.length + Step(inner)
        values: dict[Node, Node] = {Step(scan.loop): chunk, carry: each}
        update, *moved = replace_in_body([update, *stacked], scan.loop, values)
        axes = axes_of(update)
        padded = where(apply("lt", chunk, scan.loop.length), read(update, axes), read(each, axes))
        over_parts = Scan(outer, scan.reverse, (), (), (), scan.note, scan.form, None)
        lifting, batched = Lifting(over_parts, Scopes()), carry_like(init, inner, 0, carry.name)
        lifting.lifted[each] = batched
        update, *moved = map(lifting.lift, [compute(axes, padded, note_of(update)), *moved])
        return Scan(
            inner, scan.reverse, (batched,), (init,), (update,), scan.note, replace(scan.form, text=text), None
        ), moved

    def _identity(self, transition: Transition) -> Tensor:
        axes = fresh_axes([Axis("part", self.count, 0), *axes_of(transition.update)], ())
        pair = transition.mixes and (axes[1 + transition.mixes[0]], axes[1 + transition.mixes[1]])
        entry = promote(apply("eq", *pair), Kind.FLOAT) if pair else as_expr(1.0)
        return compute(axes, entry, self.scan.note.renamed(f"{transition.carry.name}_identity"))

    def _starts(self, ends: Tensor, linear: Tensor, transition: Transition) -> Tensor:
        """Return the state at the start of each part."""
        scan, loop = self.scan, self._loop("start", self.count)
        carry, axes = carry_like(scan.inits[0], loop, 0, scan.carries[0].name), axes_of(scan.updates[0])
        at = [
            axis if size == axis.size else as_expr(0) for axis, size in zip(axes, transition.carry.shape, strict=True)
        ]
        note, source, over = scan.note.renamed(f"{carry.name}_start"), list(axes), []
        if transition.mixes:
            key, spare = transition.mixes
            over = list(fresh_axes([axes[key]], axes))
            at[spare] = source[key] = over[0]
        kept = reduction("sum", over, read(linear, (Step(loop), *at)) * read(carry, source), axes, note)
        update = compute(axes, kept + read(ends, (Step(loop), *axes)), note)
        form = ScanForm(ScanKind.ACROSS_PARTS, "the state from part to part")
        return Stack(Scan(loop, scan.reverse, (carry,), scan.inits, (update,), scan.note, form, None), carry)
