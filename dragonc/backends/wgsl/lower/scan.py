"""Scans across lanes. Each thread joins the steps of its own run into one, the threads scan those, and each goes on.

before: LaneScan over 1024 lanes, by 64 threads
after:  16 steps joined in each thread, a LaneScan over 64 lanes, and 16 steps from each of its results
"""

from collections.abc import Sequence

from dragonc.backends.wgsl.lower.builder import ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.evaluate import Evaluator
from dragonc.backends.wgsl.lower.exchange import convert
from dragonc.backends.wgsl.lower.infinities import with_any_infinity
from dragonc.backends.wgsl.lower.layout import Layout, Spread, size_of
from dragonc.ir.analysis.affine import AffineStep
from dragonc.ir.nodes import Axis, Const
from dragonc.kernel_ir.kernel import LaneScan

# How many of the other threads' joined steps one thread takes in a round.
_FAN_IN = 8


def lower_scan(evaluator: Evaluator, statement: LaneScan) -> Tile:
    result, lane = statement.result, statement.lane
    exprs = [*statement.step.parts, statement.initial]
    layout = evaluator.layout_for(exprs, result.free)
    layout = _in_runs(layout, lane, lane, layout.spread(lane).threads)
    *parts, initial = evaluator.all(exprs, layout)
    others = layout.restricted(result.free - {lane})
    initial = Tile.of(others, lambda place: initial.at({**place, lane: 0}))
    scan = _Scan(evaluator.builder, result.name, statement.step.op, statement.reverse)
    with evaluator.builder.section("scan", name=result.name, over=lane.name):
        return scan.states([scan.hold(part) for part in parts], initial, lane, statement.exclusive)


def _in_runs(layout: Layout, old: Axis, new: Axis, threads: int) -> Layout:
    """Return the layout with `new` in place of `old`, of which each of so many threads holds one run."""
    runs = Spread.of(new, size_of(new) // threads, threads, layout.spread(old).stride)
    return Layout(tuple(runs if spread.lane is old else spread for spread in layout.spreads))


class _Scan:
    def __init__(self, builder: ThreadBuilder, name: str, op: str, reverse: bool) -> None:
        self.builder, self.name, self.op, self.reverse = builder, name, op, reverse

    def hold(self, tile: Tile) -> Tile:
        if self.op != "sum":
            tile = Tile(tile.layout, {point: with_any_infinity(element) for point, element in tile.elements.items()})
        return self.builder.hold(self.name, tile)

    def states(self, parts: Sequence[Tile], initial: Tile, lane: Axis, exclusive: bool) -> Tile:
        layout, spread = parts[0].layout, parts[0].layout.spread(lane)
        offsets = spread.offsets[::-1] if self.reverse else spread.offsets

        def step(place: dict[Axis, int], offset: int) -> AffineStep:
            return AffineStep(self.op, *(part.at({**place, lane: offset}) for part in parts))

        state, others = initial, initial.layout
        if spread.threads > 1:
            joined = {}
            for point in others.points:
                joined[point], *later = (step(dict(initial.place(point)), offset) for offset in offsets)
                for each in later:
                    joined[point] = joined[point].then(each)
            totals = [Tile(others, {point: joined[point].parts[n] for point in joined}) for n in range(len(parts))]
            state = self.starts(totals, initial, layout, lane)
        found = {}
        for offset in offsets:
            after = {
                point: step(dict(state.place(point)), offset).after(state.elements[point]) for point in others.points
            }
            found[offset], state = state, self.hold(Tile(others, after))
            if not exclusive:
                found[offset] = state
        return Tile.of(layout, lambda place: found[place[lane]].at(place))

    def starts(self, totals: Sequence[Tile], initial: Tile, layout: Layout, lane: Axis) -> Tile:
        """Return the state before each thread's run, given the parts of the step that each run makes."""
        threads, name = layout.spread(lane).threads, f"{self.name}_run"
        runs = Axis(lane.name, threads, -1 - self.builder.serial())
        own, gathered = (_in_runs(layout, lane, runs, count) for count in (threads, max(threads // _FAN_IN, 1)))
        parts = [
            total.broadcast(gathered)
            if all(isinstance(element, Const) for element in total.elements.values())
            else convert(self.builder, name, self.hold(total.broadcast(own)), gathered)
            for total in totals
        ]
        before = convert(self.builder, name, self.states(parts, initial, runs, exclusive=True), own)
        return Tile.of(initial.layout, lambda place: before.at({**place, runs: 0}))
