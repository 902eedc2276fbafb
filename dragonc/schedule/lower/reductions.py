"""Turns reductions into loops, matrix instructions and reductions across lanes.

before: Fold(sum over k, a[m, k] * b[k, n])
after:  For each tile of k, carrying total: total = MatMul(Load(a), Load(b), addend=total)
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from dragonc.ir.analysis.affine import COMBINE
from dragonc.ir.analysis.zeros import support, vanishes
from dragonc.ir.bounds import Bounds
from dragonc.ir.dims import product
from dragonc.ir.nodes import Apply, Axis, Expr, Tensor
from dragonc.ir.scalars import (
    TRUE,
    all_of,
    apply,
    as_expr,
    conjuncts,
    guarded,
    identity,
    is_const,
    promote,
    where,
    zero,
)
from dragonc.ir.tensors import in_bounds
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import I32_MAX, Kind
from dragonc.kernel_ir.kernel import Carried, For, LaneReduce, Load, MatMul, Statement, TileValue
from dragonc.schedule.lower.expressions import ExpressionLowering, LoopScope, within
from dragonc.schedule.lower.tile_lists import TileList
from dragonc.schedule.nest.loops import SharedLoop
from dragonc.schedule.nest.masks import (
    Inequality,
    inequalities,
    is_on_data,
    is_on_integers,
    limits_on,
    rare_condition,
)
from dragonc.schedule.nest.nodes import Fetch, Fold, RunningMax
from dragonc.schedule.nest.products import Contraction
from dragonc.schedule.tiling.pattern import SHORT_LOOP

# A loop with fewer iterations than this is not worth a second copy without masks.
_FEWEST_ITERATIONS_TO_PEEL = 8

Totals = dict[Fold, Expr]


class Stretch(NamedTuple):
    """Iterations of a loop, throughout which `known` hold. With a `listed`, they count the entries of its list."""

    start: Expr
    stop: Expr
    known: Sequence[Expr] = ()
    listed: TileList | None = None
    is_edge: bool = False


class ReductionLowering(ExpressionLowering):
    def run_folds(self, wanted: Fold, scope: LoopScope) -> Expr:
        loop = self.summary.loop_of[wanted]
        looped = stepping = [variable for variable in loop.over if self.trip_count(variable) != 1]
        # A program that lies beyond a length skips even a single tile, as a loop of no iterations.
        is_optional = not self.coordinates.keys().isdisjoint(self.summary.grid_under_lengths.get(loop, ()))
        if is_optional and not stepping and scope is self.top:
            looped = [variable for variable in loop.over if variable not in self.nest.whole][-1:]
        outer = {v for v in self.summary.rank if v not in self.top.starts}
        folds = [f for f in loop.folds if f.free & outer == wanted.free & outer and f not in scope.done]
        # Without a loop to share, a maximum that belongs further out is computed there, for its other readers.
        running_maxima = [
            f.running_max
            for f in folds
            if f.running_max and (looped or f.running_max.free & outer == wanted.free & outer)
        ]
        folds = list(dict.fromkeys([*running_maxima, *folds]))
        # Without matrix instructions to leave room for, lanes are added up once, after the loop.
        deferred = bool(stepping) and not self.tiling.pattern.products and not any(fold.running_max for fold in folds)
        totals: Totals = {fold: identity(fold.op, fold.kind) for fold in folds}
        if looped:
            totals = self.iterate(loop, looped, totals, scope, deferred)
        else:
            totals = self.accumulate(totals, scope, deferred)
        for fold, total in totals.items():
            scope.done.setdefault(fold, self.across_lanes(fold, total, scope) if deferred else total)
        return scope.done[wanted]

    def iterate(self, loop: SharedLoop, looped: list[Axis], totals: Totals, scope: LoopScope, deferred: bool) -> Totals:
        joined = looped if self.joins(loop, looped) else looped[:1]
        inner = looped[len(joined) :]
        counter_size = product(tuple(map(self.trip_count, joined)))
        ranges = (
            self.ranges(loop, joined[0], inner, scope)
            if len(joined) == 1
            else [Stretch(as_expr(0), as_expr(counter_size))]
        )
        for start, stop, known, listed, is_edge in ranges:
            counter, body = self.iteration_of(joined, scope)
            if listed:
                tile = within(self.entry(listed.tiles, listed, scope, counter), self.trip_count(joined[0]))
                body.starts[joined[0]] = tile * self.block(joined[0])
                body.seen = self.seen(listed, body)
            body.is_rare = scope.is_rare or rare_condition(joined[0], loop.conditions) is not None
            body.done.update(dict.fromkeys(known, TRUE))
            inside, final = (
                {f: self.value(self.names.get(f, "total"), f.kind, f.body.free if deferred else f.free) for f in totals}
                for _ in range(2)
            )
            before: Totals = dict(inside)
            updated = (
                self.iterate(loop, inner, before, body, deferred) if inner else self.accumulate(before, body, deferred)
            )
            carried = tuple(Carried(inside[fold], totals[fold], updated[fold], final[fold]) for fold in totals)
            statements = tuple(body.statements)
            scope.statements.append(
                For(counter, start, stop, carried, statements, is_rare=body.is_rare, is_edge=is_edge)
            )
            totals = dict(final)
        return totals

    def joins(self, loop: SharedLoop, looped: list[Axis]) -> bool:
        """Return whether nested loops run as one, since a pipeline of products fills again at each start of a loop."""
        trip_count = [self.trip_count(variable) for variable in looped]
        counts = [count for count in trip_count if isinstance(count, int)]
        if (
            len(looped) < 2
            or len(counts) < len(trip_count)
            or not 0 < counts[-1] <= SHORT_LOOP
            or prod(counts) > I32_MAX
        ):
            return False
        limits = inequalities(loop.conditions, lambda term: not _has_fold(term))
        skips = any(
            limits_on(variable, limits) for variable, count in zip(looped, counts, strict=True) if count > SHORT_LOOP
        )
        flat = all(isinstance(operand, Fetch) and looped[-1] in operand.free for operand in loop.operands)
        skips |= loop in self.guides.tile_lists
        return flat and not skips and all(counts) and all(fold in self.tiling.pattern.products for fold in loop.folds)

    def iteration_of(self, joined: list[Axis], scope: LoopScope) -> tuple[TileValue, LoopScope]:
        """Return the counter of one loop over all these variables, and the scope of its body."""
        if len(joined) == 1:
            counter = self.counter(joined[0])
        else:
            bounds = Bounds(0, product(tuple(map(self.trip_count, joined))) - 1)
            counter = TileValue(
                "_".join(variable.name for variable in joined), next(self.serials), Kind.INT, (), bounds
            )
        statements: list[Statement] = []
        for place, variable in enumerate(joined):
            position = counter // as_expr(product(tuple(map(self.trip_count, joined[place + 1 :]))))
            position = position % as_expr(self.trip_count(variable)) if place else position
            scope = LoopScope(scope, variable, scope.starts | {variable: position * self.block(variable)}, statements)
        return counter, scope

    def entry(self, table: Tensor, listed: TileList, scope: LoopScope, *position: Expr) -> Expr:
        """Return what one of the list's tables holds for the current tile of its other variables."""
        at = (*(scope.starts[variable] // self.block(variable) for variable in listed.rows), *position)
        return Load(self.place(table).buffer, at, in_bounds(at, table.shape))

    def seen(self, listed: TileList, scope: LoopScope) -> Expr:
        if listed.variable not in self.lanes or self.lanes.keys().isdisjoint(listed.rows):
            return TRUE
        position = self.lower(listed.variable, scope)
        first, last = (self.entry(table, listed, scope) for table in (listed.first, listed.last))
        return all_of([apply("le", first, position), apply("le", position, last)])

    def ranges(self, loop: SharedLoop, variable: Axis, inner: list[Axis], scope: LoopScope) -> list[Stretch]:
        """Return the stretches of tiles that a mask leaves."""
        listed = self.guides.tile_lists.get(loop)
        if listed and listed.variable is variable and all(row in scope.starts for row in listed.rows):
            start, stop, count = (self.entry(t, listed, scope) for t in (listed.start, listed.stop, listed.count))
            return [Stretch(start, stop, listed.conditions), Stretch(as_expr(0), count, listed=listed)]
        block = self.block(variable)
        first = start = as_expr(0)
        last = stop = as_expr(self.trip_count(variable))
        # An enclosing loop may run over a variable that `inner` binds anew.
        conditions = [condition for condition in loop.conditions if condition.free.isdisjoint(inner)]
        limits = limits_on(variable, self.inequalities(conditions, variable, scope))
        for limit in limits:
            low, high = limit.extremes(lambda term: self.span(term, scope), skip=variable)
            if limit.terms[variable] > 0:
                start, first = (
                    apply("maximum", start, -high // block),
                    apply("maximum", first, (block - 1 - low) // block),
                )
            else:
                stop, last = apply("minimum", stop, high // block + 1), apply("minimum", last, (low + 1) // block)
        if scope.variable in (None, self.nest.serial):
            stop = where(self.stores_anything(scope), stop, 0)
        idle = [c for c in conditions if c.free <= scope.starts.keys() - set(loop.over) and is_on_data(c)]
        stop = where(self.anywhere(all_of(idle), scope), stop, 0)
        long = self.summary.extent[variable] >= _FEWEST_ITERATIONS_TO_PEEL * block
        if not (limits and long and self.tiling.pattern.products) or inner:
            return [Stretch(start, stop)]
        signs = {limit.terms[variable] for limit in limits}
        first = apply("minimum", first, stop) if 1 in signs else start
        last = apply("maximum", apply("minimum", last, stop), first) if -1 in signs else stop
        stretches = [
            Stretch(start, first, is_edge=True),
            Stretch(first, last, [limit.condition for limit in limits]),
            Stretch(last, stop, is_edge=True),
        ]
        return [stretch for stretch in stretches if stretch.start is not stretch.stop]

    def inequalities(self, conditions: Sequence[Expr], unbound: Axis | None, scope: LoopScope) -> list[Inequality]:
        known = [c for c in conditions if all(variable in scope.starts or variable is unbound for variable in c.free)]
        return inequalities(
            known, lambda term: _has_span(term) if term.free & self.lanes.keys() else not _has_fold(term)
        )

    def span(self, term: Expr, scope: LoopScope) -> tuple[Expr, Expr]:
        if isinstance(term, Axis):
            return scope.starts[term], scope.starts[term] + (self.block(term) - 1)
        tile, lanes = self.lower(term, scope), [variable for variable in self.lanes if variable in term.free]
        real = self.real_lanes(lanes, scope)
        low, high = (self.reduced(op, where(real, tile, identity(op, Kind.INT)), lanes, scope) for op in ("min", "max"))
        return low, high

    def anywhere(self, condition: Expr, scope: LoopScope) -> Expr:
        tile = self.lower(condition, scope)
        lanes = [variable for variable in self.lanes if variable in self.variables_of(tile)]
        return apply("lt", 0, self.reduced("max", promote(tile, Kind.INT), lanes, scope)) if lanes else tile

    def reduced(self, op: str, tile: Expr, variables: Sequence[Axis], scope: LoopScope) -> Expr:
        tile = self.spread(tile, variables)
        if self.lanes.keys().isdisjoint(variables):
            return tile
        result = self.value("total", tile.kind, self.variables_of(tile) - set(variables))
        scope.statements.append(LaneReduce(result, op, tile))
        return result

    def stores_anything(self, scope: LoopScope) -> Expr:
        """Return a condition that is false for a program whose whole tile of results is masked to 0."""
        if self.nest.serial:
            return TRUE
        shared = self.inequalities(self.summary.shared_masks, None, scope)
        reached = [apply("le", 0, mask.extremes(lambda term: self.span(term, scope))[1]) for mask in shared]
        return all_of([*reached, self.anywhere(self.nest.has_row, scope)])

    def accumulate(self, totals: Totals, scope: LoopScope, deferred: bool) -> Totals:
        """Emit one iteration, which adds a tile of each body to its total."""
        updated: Totals = {}
        for fold, total in totals.items():
            if fold.running_max:
                # Until a value counts, the maximum is -inf, and subtracting that would give NaN.
                now = updated.get(fold.running_max) or self.lower(fold.running_max, scope)
                if not is_const(total, 0):
                    now = where(apply("eq", now, -inf), 0.0, now)
                    total = total * apply("exp", totals[fold.running_max] - now)
                scope.scope_for(RunningMax(fold.running_max)).done[RunningMax(fold.running_max)] = now
            real = self.real_lanes(fold.over, scope)
            if terms := self.tiling.pattern.products.get(fold):
                for term in terms:
                    total = self.multiply(fold, term, total, real, scope)
            else:
                tile = _masked(self.lower(fold.body, scope), real, identity(fold.op, fold.kind))
                tile = tile if deferred else self.across_lanes(fold, tile, scope)
                total = tile if total is identity(fold.op, fold.kind) else apply(COMBINE[fold.op], total, tile)
            updated[fold] = total
        return updated

    def spread(self, tile: Expr, variables: Sequence[Axis]) -> Expr:
        """Return the tile with a lane for each of `variables`, even where folding has shown that it does not vary."""
        for variable in variables:
            if variable in self.lanes and self.lanes[variable] not in tile.free:
                # Built as it stands, since folding would drop the lane again.
                tile = Apply("where", (Apply("le", (as_expr(0), self.lanes[variable])), tile, zero(tile.kind)))
        return tile

    def across_lanes(self, fold: Fold, tile: Expr, scope: LoopScope) -> Expr:
        if self.lanes.keys().isdisjoint(fold.over):
            return tile
        tile = self.spread(tile, fold.over)
        result = self.value(self.names.get(fold, "total"), fold.kind, self.variables_of(tile) - set(fold.over))
        scope.statements.append(LaneReduce(result, fold.op, tile))
        return result

    def operand(self, side: Expr, scope: LoopScope) -> Expr:
        """The operand that cannot apply a mask on two axes still leaves out what no row of the tile sees."""
        tile, loop = self.lower(side, scope), scope
        while loop.parent is not None:
            if loop.variable in side.free and loop.seen.free <= tile.free and not any(map(is_on_data, support(side))):
                tile = tile.with_mask(loop.seen) if isinstance(tile, Load) else guarded(loop.seen, tile)
            loop = loop.parent
        return tile

    def multiply(self, fold: Fold, term: Contraction, total: Expr, real: Expr, scope: LoopScope) -> Expr:
        nothing = zero(fold.kind)
        left, right = (
            self.spread(_masked_operand(self.operand(side, scope), real), (own, term.k))
            for side, own in ((term.left, term.m), (term.right, term.n))
        )
        scale = self.lower(term.scale, scope)
        # Where an operand is padding, a mask on two positions changes only a NaN, which may spread within its tile.
        masks = {part: self.lower(part, scope) for part in conjuncts(term.condition)}
        condition = all_of(
            mask
            for part, mask in masks.items()
            if not (_is_on_positions(part) and (vanishes(left, mask) or vanishes(right, mask)))
        )
        direct = is_const(scale, 1) and condition is TRUE
        result = self.value(self.names.get(fold, "product"), fold.kind, frozenset((term.m, term.n)))
        dtype = self.summary.operand_type(fold, term)
        scope.statements.append(MatMul(result, left, right, self.lanes[term.k], total if direct else nothing, dtype))
        return result if direct else total + where(condition, result * promote(scale, fold.kind), nothing)


def _masked(tile: Expr, condition: Expr, otherwise: Expr) -> Expr:
    needed = [part for part in conjuncts(condition) if not (is_const(otherwise, 0) and vanishes(tile, part))]
    return where(all_of(needed), tile, otherwise)


def _masked_operand(tile: Expr, condition: Expr) -> Expr:
    """A load takes the mask itself, so that it still goes straight from memory to the matrix instruction."""
    masked = _masked(tile, condition, zero(tile.kind))
    if isinstance(tile, Load) and isinstance(masked, Apply) and condition.free <= tile.free:
        return tile.with_mask(condition)
    return masked


def _is_on_positions(mask: Expr) -> bool:
    return len(mask.free) > 1 and not any(isinstance(part, Fetch | Fold) for part in subexpressions(mask))


def _has_span(term: Expr) -> bool:
    """Return whether it is data whose least and greatest value in a tile are worth a reduction."""
    return isinstance(term, Fetch) and is_on_integers(term) and not _has_fold(term)


def _has_fold(expr: Expr) -> bool:
    return any(isinstance(part, Fold) for part in subexpressions(expr))
