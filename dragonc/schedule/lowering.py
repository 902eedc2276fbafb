"""Turns a tiled nest into the tile IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf

from dragonc.ir.bounds import UNBOUNDED, Bounds
from dragonc.ir.dims import Dim, at_least_one, ceil_div, never_negative, symbols
from dragonc.ir.nodes import Apply, Axis, Expr, Size, Tensor
from dragonc.ir.scalars import (
    FALSE,
    TRUE,
    all_of,
    apply,
    as_expr,
    conjuncts,
    identity,
    in_range,
    is_const,
    promote,
    where,
    zero,
)
from dragonc.ir.traverse import rebuild, subexpressions
from dragonc.ir.types import Kind
from dragonc.schedule.graph import Place
from dragonc.schedule.loops import SharedLoop
from dragonc.schedule.masks import Inequality, inequalities, limits_on, selection, vanishes
from dragonc.schedule.nest import Fetch, Fold, Renamed, Running, State, Swapped, Write
from dragonc.schedule.products import Contraction
from dragonc.schedule.tile import (
    Carried,
    For,
    Kernel,
    LaneReduce,
    Load,
    MatMul,
    Relabel,
    Statement,
    Store,
    SwapPairs,
    Value,
    all_statements,
    expressions_of,
)
from dragonc.schedule.tiling import Tiling

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
# A loop with fewer rounds than this is not worth a second copy without masks.
_FEWEST_ROUNDS_TO_PEEL = 8
# Operands above this size do not stay in the cache while the whole grid passes.
_CACHED_BYTES = 24 * 2**20


@dataclass(eq=False)
class _Scope:
    """The kernel's top level, or one loop over `variable`. `done` holds what has been lowered for it."""

    parent: _Scope | None
    variable: Axis | None
    starts: dict[Axis, Expr]
    statements: list[Statement] = field(default_factory=list)
    done: dict[Expr, Expr] = field(default_factory=dict)


Totals = dict[Fold, Expr]


def lower_kernel(name: str, tiling: Tiling, place: Callable[[Tensor], Place]) -> Kernel:
    return _Lowering(tiling, place).kernel(name)


class _Lowering:
    def __init__(self, tiling: Tiling, place: Callable[[Tensor], Place]) -> None:
        self.tiling, self.place = tiling, place
        self.outline, self.nest = tiling.pattern.outline, tiling.pattern.outline.nest
        self.lanes = {v: Axis(v.name, tiling.blocks[v], tag) for tag, v in enumerate(tiling.pattern.lanes)}
        self.serials = count()
        self.labels: dict[Expr, str] = {}
        self.names = {value: tensor.label for (tensor, _), value in reversed(self.nest.elements.items())}
        self.uneven = self.uneven_variables()
        self.coordinates = {v: self.counter(v) for v in self.grid_order() if self.rounds(v) != 1}
        unlooped = [v for v in self.outline.variables if self.rounds(v) == 1]
        starts = {v: as_expr(0) for v in unlooped} | {v: self.position(v) * self.block(v) for v in self.coordinates}
        self.top = _Scope(None, None, starts)

    def kernel(self, name: str) -> Kernel:
        nest, price = self.nest, self.tiling.price
        if nest.serial:
            self.run_scan(nest.serial)
        for write in nest.writes:
            if nest.serial not in write.spans:
                self.store(write, self.top)
        statements = list(all_statements(self.top.statements))
        parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
        reads = tuple(dict.fromkeys(part.buffer for part in parts if isinstance(part, Load)))
        writes = tuple(dict.fromkeys(statement.buffer for statement in statements if isinstance(statement, Store)))
        grid = tuple((at, self.rounds(variable)) for variable, at in self.coordinates.items())
        dims = [*(size for _, size in grid), *(part.dim for part in parts if isinstance(part, Size))]
        sizes = symbols(*dims, *(stride for buffer in reads + writes for stride in buffer.strides))
        lanes, body = tuple(self.lanes.values()), tuple(self.top.statements)
        return Kernel(
            name,
            grid,
            lanes,
            body,
            reads,
            writes,
            tuple(sizes),
            price.threads,
            price.stages,
            self.labels,
        )

    # --- Variables

    def block(self, variable: Axis) -> int:
        return self.tiling.blocks.get(variable, 1)

    def rounds(self, variable: Axis) -> Dim:
        block, most = self.block(variable), self.outline.setting.sizes.upper_bound(variable.size)
        # Even an empty axis gets its one tile, all of it padding.
        if block > 1 and most is not None and most <= block:
            return 1
        # A result that lacks this axis must be stored even when the axis is empty.
        is_optional = variable in self.nest.grid and any(variable not in write.spans for write in self.nest.writes)
        return ceil_div(at_least_one(variable.size) if is_optional else variable.size, block)

    def counter(self, variable: Axis) -> Value:
        name = f"{variable.name}_tile" if variable in self.lanes else variable.name
        return Value(name, next(self.serials), Kind.INT, (), Bounds(0, self.rounds(variable) - 1))

    def value(self, name: str, kind: Kind, variables: frozenset[Axis]) -> Value:
        lanes = tuple(lane for variable, lane in self.lanes.items() if variable in variables)
        return Value(name, next(self.serials), kind, lanes, UNBOUNDED)

    def uneven_variables(self) -> dict[Axis, bool]:
        """The grid variables that a mask gives loops of different lengths, and whether those grow with it."""
        loops = dict.fromkeys(self.outline.loop_of.values())
        limits = [
            limit
            for loop in loops
            for limit in limits_on(loop.over[-1], inequalities(loop.conditions, lambda _: False))
        ]
        return {v: limit.terms[v] > 0 for limit in limits for v in self.nest.grid if v in limit.terms}

    def position(self, variable: Axis) -> Expr:
        """The longest programs start first, so that the last to finish is a short one."""
        coordinate = self.coordinates[variable]
        return as_expr(self.rounds(variable) - 1) - coordinate if self.uneven.get(variable) else coordinate

    def grid_order(self) -> list[Axis]:
        """Programs that share a large operand run at the same time, so that it is read from memory once."""
        setting = self.outline.setting

        def shared_bytes(variable: Axis) -> int:
            tensors = [fetch.tensor for fetch in self.outline.fetches if variable not in fetch.free]
            sizes = [setting.sizes.elements(t.shape) * setting.buffer(t).dtype.bits // 8 for t in tensors]
            return sum(size for size in sizes if size > _CACHED_BYTES) - (variable in self.uneven)

        return sorted(self.nest.grid, key=shared_bytes)

    def real_lanes(self, variables: Sequence[Axis], scope: _Scope) -> Expr:
        return all_of(apply("lt", self.lower(v, scope), v.size) for v in variables if v in self.lanes)

    # --- Expressions

    def lower(self, node: Expr, scope: _Scope) -> Expr:
        while scope.parent is not None and scope.variable not in node.free:
            scope = scope.parent
        if node not in scope.done:
            scope.done[node] = tile = self.translate(node, scope)
            if isinstance(node, Axis) or node in self.names:
                self.labels.setdefault(tile, node.name if isinstance(node, Axis) else self.names[node])
        return scope.done[node]

    def translate(self, node: Expr, scope: _Scope) -> Expr:
        match node:
            case Axis():
                return scope.starts[node] + self.lanes.get(node, 0)
            case Fetch(tensor, indices):
                place, at = self.place(tensor), [self.lower(index, scope) for index in indices]
                mask = all_of(in_range(index, size) for index, size in zip(at, tensor.shape, strict=True))
                return zero(node.kind) if mask is FALSE else Load(place.buffer, (*place.prefix, *at), mask)
            case Fold():
                return self.run_folds(node, scope)
            case Renamed(source, old, new):
                moved = {variable: was for was, variable in zip(old, new, strict=True)}
                result = self.value(self.names.get(source, "state"), node.kind, node.free)
                was = tuple(self.lanes[moved.get(v, v)] for v in self.lanes if v in node.free)
                scope.statements.append(Relabel(result, self.lower(source, scope), was))
                return result
            case Swapped(source, variable):
                tile, lane = self.lower(source, scope), self.lanes[variable]
                if lane not in tile.free:
                    return tile
                result = self.value("swapped", node.kind, self.variables_of(tile))
                scope.statements.append(SwapPairs(result, tile, lane))
                return result
        assert not isinstance(node, State | Running), "its loop defines it"
        return rebuild(node, {operand: self.lower(operand, scope) for operand in node.operands})

    def variables_of(self, tile: Expr) -> frozenset[Axis]:
        return frozenset(variable for variable, lane in self.lanes.items() if lane in tile.free)

    def store(self, write: Write, scope: _Scope) -> None:
        place = self.place(write.tensor)
        value = self.lower(write.value, scope)
        at = [self.lower(index, scope) for index in write.indices]
        conditions = [in_range(index, size) for index, size in zip(at, write.tensor.shape, strict=True)]
        if write.accumulate:
            conditions += [self.lower(write.condition, scope), self.real_lanes(write.spans, scope)]
        else:
            # Padding of a split variable's inner part would land on the next group.
            conditions.append(self.real_lanes(write.spans, scope))
        conditions += [apply("eq", own, 0) for variable, own in self.coordinates.items() if variable not in write.spans]
        scope.statements.append(Store(place.buffer, (*place.prefix, *at), value, all_of(conditions), write.accumulate))

    def run_scan(self, serial: Axis) -> None:
        entries, unroll = self.nest.recurrences, self.tiling.price.unroll
        states = [self.lower(entry.initial, self.top) for entry in entries]
        rounds = serial.size // unroll
        states = self.run_steps(serial, states, 0, rounds, unroll)
        if rounds * unroll != serial.size:
            states = self.run_steps(serial, states, rounds * unroll, serial.size - rounds * unroll, 1)
        ends = (State(entry.state.carry, entry.state.variables, None) for entry in entries)
        self.top.done.update(zip(ends, states, strict=True))

    def run_steps(self, serial: Axis, initial: list[Expr], done: Dim, rounds: Dim, unroll: int) -> list[Expr]:
        """A loop of `unroll` steps a round, after `done` steps. It returns the states that it leaves."""
        top, entries = self.top, self.nest.recurrences
        counter = Value(serial.name, next(self.serials), Kind.INT, (), Bounds(0, rounds - 1))
        inside, final = (
            [self.value(e.state.carry.name, e.state.kind, e.state.free) for e in entries] for _ in range(2)
        )
        states: list[Expr] = list(inside)
        statements: list[Statement] = []
        for offset in range(unroll):
            step = counter * unroll + as_expr(done + offset)
            step = as_expr(serial.size - 1) - step if self.nest.scans[0].reverse else step
            scope = _Scope(top, serial, top.starts | {serial: step}, statements)
            scope.done.update({entry.state: state for entry, state in zip(entries, states, strict=True)})
            for write in self.nest.writes:
                if serial in write.spans:
                    self.store(write, scope)
            states = [self.lower(entry.updated, scope) for entry in entries]
        carried = tuple(map(Carried, inside, initial, states, final))
        # A negative length is an empty scan, though it leaves a remainder.
        stop = as_expr(rounds) if done == 0 or never_negative(serial.size) else apply("minimum", rounds, serial.size)
        top.statements.append(For(counter, as_expr(0), stop, carried, tuple(statements), unroll > 1))
        return list(final)

    # --- Reductions

    def run_folds(self, wanted: Fold, scope: _Scope) -> Expr:
        loop = self.outline.loop_of[wanted]
        looped = [variable for variable in loop.over if self.rounds(variable) != 1]
        outer = {v for v in self.outline.rank if v not in self.top.starts}
        folds = [f for f in loop.folds if f.free & outer == wanted.free & outer and f not in scope.done]
        # Without a loop to share, a maximum that belongs further out is computed there, for its other readers.
        peaks = [f.peak for f in folds if f.peak and (looped or f.peak.free & outer == wanted.free & outer)]
        folds = list(dict.fromkeys([*peaks, *folds]))
        # Without matrix instructions to leave room for, lanes are added up once, after the loop.
        deferred = bool(looped) and not self.tiling.pattern.products and not any(fold.peak for fold in folds)
        totals: Totals = {fold: identity(fold.op, fold.kind) for fold in folds}
        if looped:
            totals = self.iterate(loop, looped, totals, scope, deferred)
        else:
            totals = self.accumulate(totals, scope, deferred)
        for fold, total in totals.items():
            scope.done.setdefault(fold, self.across_lanes(fold, total, scope) if deferred else total)
        return scope.done[wanted]

    def iterate(self, loop: SharedLoop, looped: list[Axis], totals: Totals, scope: _Scope, deferred: bool) -> Totals:
        variable, *inner = looped
        for start, stop, known in self.ranges(loop, variable, inner, scope):
            counter = self.counter(variable)
            body = _Scope(scope, variable, scope.starts | {variable: counter * self.block(variable)})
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
            scope.statements.append(For(counter, start, stop, carried, tuple(body.statements)))
            totals = dict(final)
        return totals

    def ranges(
        self, loop: SharedLoop, variable: Axis, inner: list[Axis], scope: _Scope
    ) -> list[tuple[Expr, Expr, list[Expr]]]:
        """The stretches of tiles that a mask does not rule out, each with the conditions that hold throughout it."""
        block = self.block(variable)
        first = start = as_expr(0)
        last = stop = as_expr(self.rounds(variable))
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
        long = self.outline.extent[variable] >= _FEWEST_ROUNDS_TO_PEEL * block
        if not (limits and long and self.tiling.pattern.products) or inner:
            return [(start, stop, [])]
        signs = {limit.terms[variable] for limit in limits}
        first = apply("minimum", first, stop) if 1 in signs else start
        last = apply("maximum", apply("minimum", last, stop), first) if -1 in signs else stop
        stretches = [(start, first, []), (first, last, [limit.condition for limit in limits]), (last, stop, [])]
        return [stretch for stretch in stretches if stretch[0] is not stretch[1]]

    def inequalities(self, conditions: Sequence[Expr], unbound: Axis | None, scope: _Scope) -> list[Inequality]:
        known = [c for c in conditions if all(variable in scope.starts or variable is unbound for variable in c.free)]
        return inequalities(known, lambda term: term.free.isdisjoint(self.lanes) and not _has_fold(term))

    def span(self, term: Expr, scope: _Scope) -> tuple[Expr, Expr]:
        if isinstance(term, Axis):
            return scope.starts[term], scope.starts[term] + (self.block(term) - 1)
        return self.lower(term, scope), self.lower(term, scope)

    def stores_anything(self, scope: _Scope) -> Expr:
        """False for a program whose whole tile of results is masked to 0."""
        if self.nest.serial:
            return TRUE
        first, *others = (selection(write.value, 0) for write in self.nest.writes)
        shared = self.inequalities([c for c in first if all(c in other for other in others)], None, scope)
        return all_of(apply("le", 0, mask.extremes(lambda term: self.span(term, scope))[1]) for mask in shared)

    def accumulate(self, totals: Totals, scope: _Scope, deferred: bool) -> Totals:
        """One round: adds a tile of each body to its total."""
        updated: Totals = {}
        for fold, total in totals.items():
            if fold.peak:
                # Until a value counts, the maximum is -inf, and subtracting that would give NaN.
                now = updated.get(fold.peak) or self.lower(fold.peak, scope)
                if not is_const(total, 0):
                    now = where(apply("eq", now, -inf), 0.0, now)
                    total = total * apply("exp", totals[fold.peak] - now)
                self.define(Running(fold.peak), now, scope)
            real = self.real_lanes(fold.over, scope)
            if terms := self.tiling.pattern.products.get(fold):
                for term in terms:
                    total = self.multiply(fold, term, total, real, scope)
            else:
                tile = _masked(self.lower(fold.body, scope), real, identity(fold.op, fold.kind))
                tile = tile if deferred else self.across_lanes(fold, tile, scope)
                total = tile if total is identity(fold.op, fold.kind) else apply(_COMBINE[fold.op], total, tile)
            updated[fold] = total
        return updated

    def define(self, node: Expr, tile: Expr, scope: _Scope) -> None:
        while scope.parent is not None and scope.variable not in node.free:
            scope = scope.parent
        scope.done[node] = tile

    def spread(self, tile: Expr, variables: Sequence[Axis]) -> Expr:
        """The tile with a lane for each of `variables`, even where folding has shown that it does not vary."""
        for variable in variables:
            if variable in self.lanes and self.lanes[variable] not in tile.free:
                tile = Apply("where", (Apply("le", (as_expr(0), self.lanes[variable])), tile, tile))
        return tile

    def across_lanes(self, fold: Fold, tile: Expr, scope: _Scope) -> Expr:
        if self.lanes.keys().isdisjoint(fold.over):
            return tile
        tile = self.spread(tile, fold.over)
        result = self.value(self.names.get(fold, "total"), fold.kind, self.variables_of(tile) - set(fold.over))
        scope.statements.append(LaneReduce(result, fold.op, tile))
        return result

    def multiply(self, fold: Fold, term: Contraction, total: Expr, real: Expr, scope: _Scope) -> Expr:
        nothing = zero(fold.kind)
        left, right = (
            self.spread(_masked(self.lower(side, scope), real, nothing), (own, term.k))
            for side, own in ((term.left, term.m), (term.right, term.n))
        )
        scale, condition = self.lower(term.scale, scope), self.lower(term.condition, scope)
        direct = is_const(scale, 1) and condition is TRUE
        result = self.value(self.names.get(fold, "product"), fold.kind, frozenset((term.m, term.n)))
        dtype = self.outline.operand_type(fold, term)
        scope.statements.append(MatMul(result, left, right, self.lanes[term.k], total if direct else nothing, dtype))
        return result if direct else total + where(condition, result * promote(scale, fold.kind), nothing)


def _masked(tile: Expr, condition: Expr, otherwise: Expr) -> Expr:
    needed = [part for part in conjuncts(condition) if not (is_const(otherwise, 0) and vanishes(tile, part))]
    return where(all_of(needed), tile, otherwise)


def _has_fold(expr: Expr) -> bool:
    return any(isinstance(part, Fold) for part in subexpressions(expr))
