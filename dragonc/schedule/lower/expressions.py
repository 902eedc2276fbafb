"""Turns the variables and expressions of a nest into tiles.

before: Fetch(x, i), with 128 lanes of i
after:  Load(x, 128 * program + lane, mask=128 * program + lane < N)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from dragonc.ir.bounds import UNBOUNDED, Bounds
from dragonc.ir.dims import Dim, at_least_one, ceil_div
from dragonc.ir.nodes import Axis, Expr, Tensor
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import FALSE, TRUE, all_of, apply, as_expr, zero
from dragonc.ir.tensors import in_bounds
from dragonc.ir.traverse import rebuild
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import For, Load, Relabel, Statement, SwapPairs, TileValue
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.grid import band_height, grid_order, in_bands
from dragonc.schedule.lower.guides import Guides
from dragonc.schedule.nest.gathers import unguarded
from dragonc.schedule.nest.masks import inequalities, limits_on
from dragonc.schedule.nest.nodes import Fetch, Fold, Renamed, RunningMax, ScanState, Swapped
from dragonc.schedule.tiling.search import Tiling


@dataclass(eq=False)
class LoopScope:
    """The kernel's top level, or one loop over `variable`. `done` holds what has been lowered for it.

    Outside `seen`, no position of the loop's current tile adds anything.
    """

    parent: LoopScope | None
    variable: Axis | None
    starts: dict[Axis, Expr]
    statements: list[Statement] = field(default_factory=list)
    done: dict[Expr, Expr] = field(default_factory=dict)
    is_rare: bool = False
    seen: Expr = TRUE

    def scope_for(self, node: Expr) -> LoopScope:
        """Return the outermost scope that has all of the node's variables."""
        scope = self
        while scope.parent is not None and scope.variable not in node.free:
            scope = scope.parent
        return scope


def within(position: Expr, size: Dim) -> Expr:
    """The clamp changes nothing, but spares the accesses at this position their masks."""
    return apply("maximum", apply("minimum", position, size - 1), 0)


class ExpressionLowering(ABC):
    def __init__(self, tiling: Tiling, place: Callable[[Tensor], Place], guides: Guides) -> None:
        self.tiling, self.place, self.guides = tiling, place, guides
        self.summary, self.nest = tiling.pattern.summary, tiling.pattern.summary.nest
        self.lanes = {v: Axis(v.name, tiling.blocks[v], tag) for tag, v in enumerate(tiling.pattern.lanes)}
        self.serials = count()
        self.labels: dict[Expr, str] = {}
        self.names = {value: tensor.label for (tensor, _), value in reversed(self.nest.elements.items())}
        self.uneven = self.uneven_variables()
        self.grid, self.coordinates = self.lay_out_grid()
        self.sweep_loop = self.start_sweep()
        unlooped = [v for v in self.summary.variables if self.trip_count(v) == 1]
        starts = {v: as_expr(0) for v in unlooped} | {v: self.position(v) * self.block(v) for v in self.coordinates}
        self.top = LoopScope(None, None, starts)
        # The steps of this program's segment. Each scan that has segments sets them.
        self.steps: tuple[Expr, Expr] | None = None

    @abstractmethod
    def run_folds(self, wanted: Fold, scope: LoopScope) -> Expr:
        """Return the tile of a reduction."""

    # --- Variables

    def block(self, variable: Axis) -> int:
        return self.tiling.blocks.get(variable, 1)

    def trip_count(self, variable: Axis) -> Dim:
        block, most = self.block(variable), self.summary.setting.sizes.upper_bound(variable.size)
        # Even an empty axis gets its one tile, all of it padding.
        if block > 1 and most is not None and most <= block:
            return 1
        # A result that lacks this axis must be stored even when the axis is empty.
        is_optional = variable in self.nest.grid and any(variable not in write.spans for write in self.nest.writes)
        return ceil_div(at_least_one(variable.size) if is_optional else variable.size, block)

    def counter(self, variable: Axis) -> TileValue:
        name = f"{variable.name}_tile" if variable in self.lanes else variable.name
        return TileValue(name, next(self.serials), Kind.INT, (), Bounds(0, self.trip_count(variable) - 1))

    def value(self, name: str, kind: Kind, variables: frozenset[Axis]) -> TileValue:
        lanes = tuple(lane for variable, lane in self.lanes.items() if variable in variables)
        return TileValue(name, next(self.serials), kind, lanes, UNBOUNDED)

    def uneven_variables(self) -> dict[Axis, bool]:
        """Return the grid variables that a mask gives loops of different lengths, and whether those grow with it."""
        loops = dict.fromkeys(self.summary.loop_of.values())
        limits = [
            limit
            for loop in loops
            for limit in limits_on(loop.over[-1], inequalities(loop.conditions, lambda _: False))
        ]
        return {v: limit.terms[v] > 0 for limit in limits for v in self.nest.grid if v in limit.terms}

    def position(self, variable: Axis) -> Expr:
        """The longest programs start first, so that the last to finish is a short one."""
        coordinate, order = self.coordinates[variable], self.guides.segment_order
        if order and variable is self.nest.segment:
            return within(Load(self.place(order).buffer, (coordinate,), TRUE), variable.size)
        return as_expr(self.trip_count(variable) - 1) - coordinate if self.uneven.get(variable) else coordinate

    def programs_along(self, variable: Axis) -> Dim:
        return ceil_div(self.trip_count(variable), self.tiling.spans.get(variable, 1) // self.block(variable))

    def coordinate(self, variable: Axis) -> TileValue:
        if self.programs_along(variable) == self.trip_count(variable):
            return self.counter(variable)
        bounds = Bounds(0, self.programs_along(variable) - 1)
        return TileValue(f"{variable.name}_sweep", next(self.serials), Kind.INT, (), bounds)

    def start_sweep(self) -> For | None:
        """Return the loop of a program's sweep, still empty. Its counter becomes the coordinate of that variable."""
        if not self.tiling.sweep:
            return None
        variable, length = self.tiling.sweep
        start = self.coordinates.get(variable, as_expr(0)) * length
        self.coordinates[variable] = counter = self.counter(variable)
        return For(counter, start, apply("minimum", start + length, self.trip_count(variable)), (), ())

    def lay_out_grid(self) -> tuple[list[tuple[TileValue, Dim]], dict[Axis, Expr]]:
        """Return the kernel's grid, and the number of each variable's tile at a point of it."""
        order = [variable for variable in grid_order(self.summary, self.uneven) if self.programs_along(variable) != 1]
        grid = [(self.coordinate(variable), self.programs_along(variable)) for variable in order]
        coordinates: dict[Axis, Expr] = {variable: at for variable, (at, _) in zip(order, grid, strict=True)}
        # Programs of different lengths keep their order, in which the longest start first.
        pair = [v for v in order[-2:] if v not in self.uneven and v is not self.nest.segment]
        if len(pair) == 2 and (height := band_height(self.summary, self.tiling.spans, *pair)) > 1:
            *grid, (row, rows), (column, columns) = grid
            program = TileValue("tile", next(self.serials), Kind.INT, (), Bounds(0, rows * columns - 1))
            grid.append((program, rows * columns))
            numbers = tuple(map(within, in_bands(program, rows, columns, height), (rows, columns)))
            coordinates.update(zip(pair, numbers, strict=True))
            self.labels.update(zip(numbers, (row.name, column.name), strict=True))
        return grid, coordinates

    def real_lanes(self, variables: Sequence[Axis], scope: LoopScope) -> Expr:
        return all_of(self.is_real(v, self.lower(v, scope)) for v in variables if v in self.lanes)

    def is_real(self, variable: Axis, position: Expr) -> Expr:
        if self.steps and variable is self.nest.serial:
            return all_of([apply("le", self.steps[0], position), apply("lt", position, self.steps[1])])
        return apply("lt", position, variable.size)

    def address(self, tensor: Tensor, indices: Sequence[Expr], scope: LoopScope) -> tuple[list[Expr], Expr]:
        """Return the tiles of the indices, and whether they lie inside the tensor."""
        at, conditions = [], []
        for index in indices:
            condition, inner = (self.lower(part, scope) for part in unguarded(index))
            # A mask has no lane that the address lacks.
            at.append(inner if condition.free <= inner.free else self.lower(index, scope))
            conditions.append(condition)
        return at, all_of([*conditions, in_bounds(at, tensor.shape)])

    # --- Expressions

    def lower(self, node: Expr, scope: LoopScope) -> Expr:
        scope = scope.scope_for(node)
        if node not in scope.done:
            scope.done[node] = tile = self.translate(node, scope)
            if isinstance(node, Axis) or node in self.names:
                self.labels.setdefault(tile, node.name if isinstance(node, Axis) else self.names[node])
        return scope.done[node]

    @any_depth
    def translate(self, node: Expr, scope: LoopScope) -> Expr:
        match node:
            case Axis():
                return scope.starts[node] + self.lanes.get(node, 0)
            case Fetch(tensor, indices):
                place, (at, mask) = self.place(tensor), self.address(tensor, indices, scope)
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
        assert not isinstance(node, ScanState | RunningMax), "its loop defines it"
        return rebuild(node, {operand: self.lower(operand, scope) for operand in node.operands})

    def variables_of(self, tile: Expr) -> frozenset[Axis]:
        return frozenset(variable for variable, lane in self.lanes.items() if lane in tile.free)
