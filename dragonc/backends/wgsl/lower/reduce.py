"""Lowers reductions across lanes: first within each thread, then between threads."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import reduce

from dragonc.backends.wgsl.lower.builder import ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.evaluate import Evaluator
from dragonc.backends.wgsl.lower.exchange import convert
from dragonc.backends.wgsl.lower.layout import Layout, Point, Spread, coalesced_layout, size_of
from dragonc.backends.wgsl.lower.layout_assignment import elements
from dragonc.backends.wgsl.lower.thread_ir import LibraryCall
from dragonc.ir.nodes import Apply, Axis, Const, Expr
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import LaneReduce

COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}
# How many partial results one thread adds up in a round, and how many vectors it may read to skip further rounds.
_FAN_IN = 8
_MOST_LAST_READS = 16


def lower_reduction(evaluator: Evaluator, statement: LaneReduce) -> Tile:
    builder, result, op = evaluator.builder, statement.result, COMBINERS[statement.op]
    layout = evaluator.layout_for([statement.operand], statement.operand.free | result.free)
    tile = evaluator.tile(statement.operand, layout)
    over = ", ".join(lane.name for lane in layout.lanes if lane not in result.free)
    with builder.section("reduction", name=result.name, op=statement.op, over=over):
        tile = _fold_registers(builder, result.name, op, tile, result.free)
        tile = _fold_subgroups(builder, result.name, op, tile, result.free)
        while parts := [lane for lane in tile.lanes if lane not in result.free]:
            gathering = _gathering_layout(builder.threads, evaluator.layouts.of(result.free), parts)
            gathered = convert(builder, f"{result.name}_part", tile, gathering)
            tile = _fold_registers(builder, result.name, op, gathered, result.free)
    return tile


def _fold_registers(builder: ThreadBuilder, name: str, op: str, tile: Tile, kept: Collection[Axis]) -> Tile:
    """Each reduced lane that is spread over threads leaves a shorter one, with a partial result per thread."""
    vector = tile.layout.vector
    if vector is not None and vector.lane not in kept and tile.layout.registers > vector.width:
        # Whole vectors are combined before their components are.
        tile = _fold(builder, name, op, tile, {s.lane: s.width if s is vector else 1 for s in _reduced(tile, kept)})
    return _fold(builder, name, op, tile, {spread.lane: 1 for spread in _reduced(tile, kept)})


def _fold_subgroups(builder: ThreadBuilder, name: str, op: str, tile: Tile, kept: Collection[Axis]) -> Tile:
    """Threads of one subgroup pass their partial results to each other without a barrier, and all get the total.

    In a loop that gains little, and it made a scan's step 70% slower on an H100.
    """
    if tile.kind is Kind.BOOL or builder.loop_depth:
        return tile
    spreads = []
    for spread in tile.layout.spreads:
        lane, run, threads, stride = spread
        while lane not in kept and threads > 1 and stride < builder.subgroup_size:
            folded = {
                point: Apply(op, (own, LibraryCall("shuffle_xor", (own, Const(stride)), own.kind)))
                for point, own in tile.elements.items()
            }
            tile = builder.hold(name, Tile(tile.layout, folded))
            threads, stride = threads // 2, stride * 2
        if threads == spread.threads:
            spreads.append(spread)
        elif threads > 1:
            spreads.append(Spread(Axis(lane.name, threads, -1 - builder.serial()), run, threads, stride))
    return Tile.of(Layout(tuple(spreads)), lambda place: tile.at(dict.fromkeys(tile.lanes, 0) | dict(place)))


def _reduced(tile: Tile, kept: Collection[Axis]) -> list[Spread]:
    return [spread for spread in tile.layout.spreads if spread.lane not in kept]


def _fold(builder: ThreadBuilder, name: str, op: str, tile: Tile, left: Mapping[Axis, int]) -> Tile:
    """Combine elements until each thread has `left[lane]` of them along each of those lanes."""
    spreads = {}
    for spread in tile.layout.spreads:
        if spread.lane not in left:
            spreads[spread.lane] = spread
        elif (size := left[spread.lane] * spread.threads) > 1:
            shorter = Axis(spread.lane.name, size, -1 - builder.serial())
            spreads[spread.lane] = Spread.of(shorter, left[spread.lane], spread.threads, spread.stride)
    groups: dict[Point, list[Expr]] = {}
    for point, element in tile.elements.items():
        place = tile.place(point)
        groups.setdefault(tuple(place[lane] % left.get(lane, size_of(lane)) for lane in spreads), []).append(element)
    if op == "add" and tile.kind is Kind.FLOAT:
        groups = {point: _unfactorable(terms) for point, terms in groups.items()}
    folded = {point: reduce(lambda a, b: Apply(op, (a, b)), group) for point, group in groups.items()}
    return builder.hold(name, Tile(Layout(tuple(spreads.values())), folded))


def _unfactorable(terms: list[Expr]) -> list[Expr]:
    """Drivers turn `a * r + b * r` into `(a + b) * r`, though `r` may be all that keeps the sum in range."""
    factors = [term.args if isinstance(term, Apply) and term.op in ("mul", "div") else () for term in terms]
    uses = Counter(factor for own in factors for factor in set(own) if not isinstance(factor, Const))
    return [
        LibraryCall("opaque", (term,), term.kind) if any(uses[factor] > 1 for factor in own) else term
        for term, own in zip(terms, factors, strict=True)
    ]


def _gathering_layout(threads: int, assigned: Layout, parts: list[Axis]) -> Layout:
    """Return a layout in which each thread has more of the partial results: all of them, if they are few."""
    whole = tuple(Spread.of(lane, 1, 1, 0) for lane in parts)
    if elements(parts) * len(assigned.packs()) <= _MOST_LAST_READS:
        return Layout(assigned.spreads + whole)
    vector = assigned.vector
    kept = coalesced_layout(assigned.lanes, {} if vector is None else {vector.lane: vector.width}, threads)
    busy = kept.used_bits + 1
    longest = max(parts, key=size_of)
    sharers = max(min(threads // busy, size_of(longest) // 2, elements(parts) // _FAN_IN), 1)
    if elements(parts) <= _MOST_LAST_READS:
        sharers = 1
    shared = Spread.of(longest, 1, sharers, busy)
    return Layout(kept.spreads + tuple(shared if spread.lane is longest else spread for spread in whole))
