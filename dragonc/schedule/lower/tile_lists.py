"""Lists the tiles of a loop that a mask on integer data leaves, so that the loop visits no others.

before: for s in all tiles: total += where(doc[s] == doc[t], ...)
after:  for s in start[t's tile]..stop[t's tile]: total += ...
        for s in tiles[t's tile]: total += where(doc[s] == doc[t], ...)

The first loop is a run of tiles in which the mask always holds, and the list has every other tile in which it may.
Intervals decide that: each side of a comparison has a least and a greatest value in a tile. They say too little of an
equality whose sides are not sorted, so the mask itself finds the first and the last position at which it holds. The
listed tiles load nothing outside those two, which keeps a NaN at the end of one document out of the whole next one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dragonc.ir.dims import ceil_div
from dragonc.ir.nodes import Apply, Axis, Expr, Loop, Note, Scan, Scatter, Stack, Step, Tensor
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import FALSE, TRUE, all_of, apply, identity, promote, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import carry_like, compute, filled, fresh_axes, outline, read, reduction, shape_of
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind
from dragonc.schedule.lower.sources import Sources
from dragonc.schedule.nest.loops import SharedLoop
from dragonc.schedule.nest.masks import (
    LONGEST_UNLISTED,
    constant_run,
    inequalities,
    is_on_data,
    is_on_integers,
    limits_on,
)
from dragonc.schedule.nest.nodes import Fetch, Fold
from dragonc.schedule.tiling.pattern import Pattern
from dragonc.schedule.tiling.search import Tiling

_COUNTING = ScanForm(ScanKind.ELEMENTWISE, "element-wise: a count of the tiles that a mask leaves")


@dataclass(frozen=True)
class TileList:
    """For each tile of `rows`: the tiles of `variable` from `start` to `stop`, and the first `count` of `tiles`.

    The conditions hold at no position before `first` or after `last`.
    """

    variable: Axis
    rows: tuple[Axis, ...]
    conditions: tuple[Expr, ...]
    start: Tensor
    stop: Tensor
    count: Tensor
    tiles: Tensor
    first: Tensor
    last: Tensor

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.start, self.stop, self.count, self.tiles, self.first, self.last


def tile_lists(tiling: Tiling, sources: Sources) -> dict[SharedLoop, TileList]:
    summary, lists = tiling.pattern.summary, {}
    for loop in dict.fromkeys(summary.loop_of.values()):
        tiled = [variable for variable in loop.over if variable in tiling.blocks]
        if len(tiled) != 1 or summary.extent[variable := tiled[0]] <= max(LONGEST_UNLISTED, tiling.blocks[variable]):
            continue
        inner = loop.over[loop.over.index(variable) + 1 :]
        conditions = tuple(c for c in loop.conditions if is_on_integers(c) and c.free.isdisjoint(inner))
        if _is_worth_listing(loop, variable, conditions, tiling.pattern):
            rows = tuple(v for v in summary.rank if v is not variable and any(v in c.free for c in conditions))
            tiles = _Tiles((*rows, variable), tiling.blocks, sources.expression(all_of(conditions)))
            lists[loop] = TileList(variable, rows, conditions, *tiles.tables())
    return lists


def _is_worth_listing(loop: SharedLoop, variable: Axis, conditions: Sequence[Expr], pattern: Pattern) -> bool:
    """A mask on the loop's variable alone is worth it only where each tile takes several products."""
    uniform = inequalities(conditions, lambda term: isinstance(term, Fetch) and term.free.isdisjoint(pattern.tiled))
    bounds = [limit.condition for limit in limits_on(variable, uniform)]
    masks = [c for c in conditions if variable in c.free and is_on_data(c) and c not in bounds]
    inner = [fold for fold in loop.operands if isinstance(fold, Fold) and fold in pattern.products]
    has_products = bool(inner) or any(fold in pattern.products for fold in loop.folds)
    return has_products and any(inner or len(mask.free & pattern.tiled) > 1 for mask in masks)


class _Verdict(NamedTuple):
    """Whether a condition may hold somewhere in a tile, and whether it is sure to hold everywhere."""

    maybe: Expr
    always: Expr


class _Tiles:
    """The tiles of `variables`, of which the loop's own is the last."""

    def __init__(self, variables: tuple[Axis, ...], blocks: Mapping[Axis, int], mask: Expr) -> None:
        self.mask, self.blocks = mask, {variable: blocks.get(variable, 1) for variable in variables}
        tiles = [Axis(f"{v.name}_tile", ceil_div(v.size, block), 0) for v, block in self.blocks.items()]
        self.scope = fresh_axes(tiles, variables)
        self.tile = dict(zip(variables, self.scope, strict=True))
        self.in_doubt: Expr = FALSE  # Where some comparison may hold nowhere, although its intervals say that it may.

    def tables(self) -> tuple[Tensor, ...]:
        (*rows, tile), (*_, block) = self.scope, self.blocks.values()
        maybe, always = self.verdict(self.mask)
        first, last = (compute(rows, end, Note(name)) for name, end in self.ends(maybe).items())
        is_between = [apply("le", read(first, rows) // block, tile), apply("le", tile, read(last, rows) // block)]
        maybe = all_of([maybe, *is_between])

        def over_tiles(op: str, body: Expr, name: str) -> Tensor:
            return compute(rows, reduction(op, [tile], body, rows, Note(name)), Note(name))

        start = over_tiles("min", where(always, tile, tile.size), "run_start")
        begun = apply("le", read(start, rows), tile)
        stop = over_tiles("min", where(all_of([begun, apply("not", always)]), tile, tile.size), "run_stop")
        in_run = all_of([begun, apply("lt", tile, read(stop, rows))])
        listed = promote(all_of([maybe, apply("not", in_run)]), Kind.INT)
        loop, note = Loop.fresh(tile.name, tile.size), Note("tiles")
        nothing = filled(shape_of(rows), 0, note)
        so_far = carry_like(nothing, loop, 0, "place")
        counted = compute(rows, read(so_far, rows) + substitute(listed, {tile: Step(loop)}), note)
        place = read(
            Stack(Scan(loop, False, (so_far,), (nothing,), (counted,), note, _COUNTING, None), so_far), (tile, *rows)
        )
        tiles = Scatter(shape_of(self.scope), self.scope, (*rows, where(listed, place, -1)), tile, note)
        return start, stop, over_tiles("sum", listed, "tile_count"), tiles, first, last

    def ends(self, maybe: Expr) -> dict[str, Expr]:
        """Return bounds on the positions at which the mask holds.

        It is evaluated from each end of the tiles in which it may hold, up to the first that is not in doubt.
        """
        (*rows, tile), (*others, variable) = self.scope, self.blocks
        block, lanes = self.blocks[variable], dict(zip(self.blocks, self.lanes({}), strict=True))
        likely = all_of([maybe, apply("not", self.in_doubt)])

        def extreme(op: str, among: Expr) -> Expr:
            return reduction(op, [tile], where(among, tile, tile.size if op == "min" else -1), rows, Note("end_tile"))

        def stored(tile: Expr) -> Expr:
            return outline(tile * block, rows, Note("reach"), keep=True)

        low, high = extreme("min", maybe), extreme("max", maybe)
        front = stored(low), stored(apply("minimum", extreme("min", likely), high) + 1)
        back = stored(apply("maximum", extreme("max", likely), low)), stored(high + 1)
        over = {v: lanes[v] for v in others if self.blocks[v] > 1}
        at = {v: self.tile[v] * self.blocks[v] + over.get(v, 0) for v in others}
        holds = all_of([*(apply("lt", at[v], v.size) for v in over), substitute(self.mask, at)])

        def found(op: str, start: Expr, stop: Expr) -> Expr:
            inside = all_of([apply("le", start, variable), apply("lt", variable, stop), holds])
            position = where(inside, variable, identity(op, Kind.INT))
            return reduction(op, [*over.values(), variable], position, rows, Note("end"))

        return {
            "first_seen": apply("minimum", found("min", *front), front[1]),
            "last_seen": apply("maximum", found("max", *back), back[0] - 1),
        }

    def lanes(self, strides: Mapping[Axis, int]) -> tuple[Axis, ...]:
        """Return an axis for each variable that runs through its tile in these strides."""
        lanes = [Axis(f"{v.name}_lane", max(block // strides.get(v, 1), 1), 0) for v, block in self.blocks.items()]
        return fresh_axes(lanes, self.scope)

    @any_depth
    def verdict(self, condition: Expr) -> _Verdict:
        match condition:
            case Apply("and" | "or" as op, (left, right)):
                a, b = self.verdict(left), self.verdict(right)
                return _Verdict(apply(op, a.maybe, b.maybe), apply(op, a.always, b.always))
            case Apply("not", (operand,)):
                return _negated(self.verdict(operand))
            case Apply("ne", args) if args[0].kind is Kind.INT:
                return _negated(self.verdict(apply("eq", *args)))
            case Apply("lt" | "le" | "eq" as op, (left, right)) if left.kind is Kind.INT:
                if (x := self.interval(left)) and (y := self.interval(right)):
                    if op != "eq":
                        return _Verdict(apply(op, x[0], y[1]), apply(op, x[1], y[0]))
                    overlap = all_of([apply("le", x[0], y[1]), apply("le", y[0], x[1])])
                    # Sorted sides that overlap share an end, and so are equal somewhere.
                    apart = (apply("ne", a, b) for a in x for b in y)
                    self.in_doubt = apply("or", self.in_doubt, all_of([overlap, *apart]))
                    return _Verdict(overlap, all_of([apply("le", x[1], y[0]), apply("le", y[1], x[0])]))
        ends = self.extremes(promote(condition, Kind.INT))
        self.in_doubt = self.in_doubt if ends else TRUE
        return _Verdict(apply("lt", 0, ends[1]), apply("lt", 0, ends[0])) if ends else _Verdict(TRUE, FALSE)

    @any_depth
    def interval(self, value: Expr) -> tuple[Expr, Expr] | None:
        match value:
            case Axis():
                first = self.tile[value] * self.blocks[value]
                return first, first + (self.blocks[value] - 1)
            case Apply("add" | "sub" as op, (left, right)) if None not in value.bounds:  # It cannot wrap.
                if (x := self.interval(left)) and (y := self.interval(right)):
                    return (x[0] + y[0], x[1] + y[1]) if op == "add" else (x[0] - y[1], x[1] - y[0])
        return self.extremes(value)

    def extremes(self, value: Expr) -> tuple[Expr, Expr] | None:
        """Return its least and greatest value in a tile, unless that takes a pass along two sides of the tile."""
        strides = {variable: constant_run(value, variable) for variable in self.blocks}
        if (
            sum(
                variable in value.free and block > 1 and strides[variable] == 1
                for variable, block in self.blocks.items()
            )
            > 1
        ):
            return None
        lanes = dict(zip(self.blocks, self.lanes(strides), strict=True))
        over = {v: lane for v, lane in lanes.items() if v in value.free and lane.size != 1}
        at = {
            v: self.tile[v] * self.blocks[v] + (over[v] * strides[v] if v in over else 0)
            for v in lanes
            if v in value.free
        }
        real, entry = all_of(apply("lt", at[v], v.size) for v in over), substitute(value, at)
        low, high = (
            reduction(
                op, list(over.values()), where(real, entry, identity(op, Kind.INT)), self.scope, Note(f"tile_{op}")
            )
            for op in ("min", "max")
        )
        # Each is stored, or every pair of tiles would go through its elements again.
        return (
            (outline(low, self.scope, Note("least"), True), outline(high, self.scope, Note("greatest"), True))
            if over
            else (low, high)
        )


def _negated(verdict: _Verdict) -> _Verdict:
    return _Verdict(apply("not", verdict.always), apply("not", verdict.maybe))
