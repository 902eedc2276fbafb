"""What a kernel does once it is known which of its variables have more than one lane, but not how many."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import filterfalse
from math import inf, prod

from dragonc.ir.analysis.products import MATRIX_SIDE
from dragonc.ir.analysis.zeros import common_conditions, selection
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Tensor, Update
from dragonc.ir.program import SizeFacts
from dragonc.ir.recursion import any_depth
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.target import Target
from dragonc.schedule.nest.loops import SharedLoop, share_loops
from dragonc.schedule.nest.masks import (
    constant_run,
    data_share,
    inequalities,
    is_tied_by_data,
    length_limits,
    limits_on,
    rare_condition,
    unmasked_share,
)
from dragonc.schedule.nest.nodes import Fetch, Fold, Nest, Renamed, ScanState, Swapped
from dragonc.schedule.nest.products import Contraction, contractions, product_shapes

# How many iterations a loop that is a rare path is expected to run.
RARE_ITERATIONS = 0.25
# A loop of at most this many iterations spends much of its time filling a pipeline.
SHORT_LOOP = 16


@dataclass(frozen=True)
class Setting:
    """What every kernel of one program is tiled against. `buffer` describes where a tensor is or would be stored."""

    target: Target
    sizes: SizeFacts
    precision: DType
    buffer: Callable[[Tensor], Buffer]
    _elements: dict[Tensor, int] = field(default_factory=dict, init=False, compare=False)

    def elements(self, tensor: Tensor) -> int:
        if tensor not in self._elements:
            self._elements[tensor] = self.sizes.elements(tensor.shape)
        return self._elements[tensor]

    def bytes_of(self, tensor: Tensor, reached: float = inf) -> float:
        """Return the bytes of the stored tensor, or of as many elements as are `reached` if that is fewer."""
        return min(reached, self.elements(tensor)) * self.buffer(tensor).dtype.bits / 8


class NestSummary:
    """The facts about a nest that no tiling changes."""

    def __init__(self, nest: Nest, setting: Setting) -> None:
        self.nest, self.setting = nest, setting
        self.nodes = subexpressions(*nest.goals)
        self.folds = [node for node in self.nodes if isinstance(node, Fold)]
        self.fetches = [node for node in self.nodes if isinstance(node, Fetch)]
        self.swapped = [node.variable for node in self.nodes if isinstance(node, Swapped)]
        reduced = [variable for fold in reversed(self.folds) for variable in fold.over]
        # The last axis of a result is contiguous, so it makes the columns of a tile.
        ordered = [*nest.grid[:-1], *reduced, *nest.whole, *nest.grid[-1:]]
        # The lanes of a replayed state follow its checkpoints, whose layout Triton gives it.
        ordered += [variable for entry in nest.recurrences if entry.period for variable in entry.state.variables]
        self.variables = list(dict.fromkeys(reversed(ordered)))[::-1]
        self.rank = {variable: position for position, variable in enumerate(self.variables)}
        if nest.serial:
            self.rank[nest.serial] = -1
        self.extent = {variable: max(setting.sizes.estimate(variable.size), 1) for variable in self.rank}
        # Ahead of time the sizes are a guess, and a fine search of tiles is not worth its time.
        self.knows_sizes = setting.sizes.knows(*(variable.size for variable in self.variables))

    @cached_property
    def loop_of(self) -> dict[Fold, SharedLoop]:
        loop_of = share_loops(self.nest)
        for loop in dict.fromkeys(loop_of.values()):
            loop.over = self._short_loops_outside(loop)
        return loop_of

    def _short_loops_outside(self, loop: SharedLoop) -> tuple[Axis, ...]:
        """Only an innermost loop has a pipeline, and one that a mask trims cannot be joined with a short one."""
        masked = {variable for condition in loop.conditions for variable in condition.free}
        if not any(v in masked and self.extent[v] > SHORT_LOOP for v in loop.over):
            return loop.over
        return tuple(sorted(loop.over, key=lambda v: v in masked or self.extent[v] > SHORT_LOOP))

    @cached_property
    def shares(self) -> dict[SharedLoop, tuple[tuple[Axis, float], ...]]:
        """The variables of each loop, each with the share of its iterations that masks leave, or 0 if it is rare."""
        shares = {}
        for loop in dict.fromkeys(self.loop_of.values()):
            limits = inequalities(loop.conditions, lambda term: False)
            own = [v for v in loop.over if v not in self.nest.grid]  # One that the grid lends makes no loop.
            share = {v: unmasked_share(limits_on(v, limits), self.extent) for v in own}
            tied = [v for v in own if is_tied_by_data(v, loop.conditions, self.extent)]
            for v in tied:
                share[v] *= data_share(v, loop.conditions, self.fetches, self.extent, self.setting.sizes)
            shares[loop] = tuple((v, 0.0 if rare_condition(v, loop.conditions) else share[v]) for v in own)
        return shares

    @cached_property
    def block_masks(self) -> dict[Fetch, set[Axis]]:
        """The data of masks that list tiles, each with the variables along which one entry serves about a tile."""
        masks = [(v, c) for loop in dict.fromkeys(self.loop_of.values()) for v in loop.over for c in loop.conditions]
        tying = [mask for variable, mask in masks if is_tied_by_data(variable, [mask], self.extent)]
        fetches = (part for part in subexpressions(*tying) if isinstance(part, Fetch))
        return {fetch: {v for v in fetch.free if constant_run(fetch, v) >= MATRIX_SIDE} for fetch in fetches}

    @cached_property
    def lists_tiles(self) -> bool:
        """Whether a mask on data chooses the tiles of some loop."""
        return any(is_tied_by_data(v, loop.conditions, self.extent) for loop in self.shares for v in loop.over)

    @cached_property
    def masked_grid(self) -> list[Expr]:
        """The grid variables of a mask on the first result, if every result has a mask."""
        masks = [inequalities(selection(write.value, 0), lambda term: False) for write in self.nest.writes]
        return [term for term in masks[0][0].terms if term in self.nest.grid] if all(masks) else []

    @cached_property
    def buffers(self) -> int:
        tensors = {fetch.tensor for fetch in self.fetches} | {write.tensor for write in self.nest.writes}
        return sum([self.setting.buffer(tensor).role is not Role.NUMBER for tensor in tensors])

    @cached_property
    def shared_masks(self) -> list[Expr]:
        """The conditions outside which all the kernel's results are 0."""
        return common_conditions(selection(write.value, 0) for write in self.nest.writes)

    @cached_property
    def grid_under_lengths(self) -> dict[SharedLoop, list[Axis]]:
        """For each loop that a program may skip whole, the grid variables that can put it beyond a length."""
        found = {}
        for loop in () if self.nest.serial else self.shares:
            limits = length_limits([*self.shared_masks, *loop.conditions])
            if variables := [v for v in self.nest.grid if any(v in limit.terms for limit in limits)]:
                found[loop] = variables
        return found

    @cached_property
    def cache_axes(self) -> list[Axis]:
        """The variables that are summed up to a length. A row that is also stored gains more from being one tile."""
        sums = [fold for fold in self.folds if fold.op == "sum"]
        ended = [v for fold in sums for v in fold.over if limits_on(v, length_limits(selection(fold.body, 0)))]
        return [v for v in ended if all(v.size != other.size for other in self.nest.grid)]

    @cached_property
    def memory_bytes(self) -> float:
        """Count each tensor once, or as much of it as the kernel's variables can reach."""
        setting, reached = self.setting, defaultdict[Tensor, float](float)
        rare = {variable for chain in self.shares.values() for variable, share in chain if not share}
        for fetch in self.fetches:
            count = prod([self.extent[variable] for variable in fetch.free - rare])
            reached[fetch.tensor] += count if rare.isdisjoint(fetch.free) else count * RARE_ITERATIONS
        written = {
            write.tensor: prod([self.extent[v] for v in write.spans]) if isinstance(write.tensor, Update) else inf
            for write in self.nest.writes
        }
        return sum(setting.bytes_of(tensor, count) for tensor, count in (*reached.items(), *written.items()))

    def bytes_shared_along(self, variable: Axis, blocks: Mapping[Axis, int], varying: Axis | None = None) -> float:
        """Return what one program reads that all along `variable` read too. With `varying`, only what that changes."""
        reached = {
            fetch.tensor: prod(blocks.get(v, 1) if v in self.nest.grid else self.extent[v] for v in fetch.free)
            for fetch in self.fetches
            if variable not in fetch.free and (varying is None or varying in fetch.free)
        }
        return sum(self.setting.bytes_of(tensor, count) for tensor, count in reached.items())

    def product_shapes(self, fold: Fold) -> tuple[tuple[Axis, Axis, Axis], ...]:
        return _product_shapes(fold, self.ordered(fold.free))

    def contractions(self, fold: Fold, tiled: frozenset[Axis]) -> list[Contraction] | None:
        return _contractions(fold, self.ordered(tiled & fold.free.union(fold.over)))

    def ordered(self, variables: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(variables, key=self.rank.__getitem__))

    def operand_type(self, fold: Fold, contraction: Contraction) -> DType:
        if fold.kind is Kind.INT:
            return DType.I8
        # A sum under a mask, such as a running total, has a mask for one operand, and its terms are not rounded.
        sides = [side for side in (contraction.left, contraction.right) if not _is_mask(side)]
        if fold.rounding is not DType.F32 and len(sides) == 2:
            return fold.rounding
        stored = {self.setting.buffer(side.tensor).dtype if isinstance(side, Fetch) else DType.F32 for side in sides}
        return stored.pop() if len(stored) == 1 else DType.F32


def _is_mask(side: Expr) -> bool:
    return isinstance(side, Apply) and side.op == "where" and all(isinstance(arg, Const) for arg in side.args[1:])


# Many of the kernels that the fusion search weighs hold the same folds. `ordered` are variables by their rank.
@lru_cache(maxsize=2**12)
def _product_shapes(fold: Fold, ordered: tuple[Axis, ...]) -> tuple[tuple[Axis, Axis, Axis], ...]:
    return tuple(product_shapes(fold, ordered.index))


@lru_cache(maxsize=2**12)
def _contractions(fold: Fold, ordered: tuple[Axis, ...]) -> list[Contraction] | None:
    return contractions(fold, frozenset(ordered), ordered.index)


Precedence = list[tuple[Axis, Axis]]


class Pattern:
    """`lanes` orders the tiled variables so that a product's result can feed the next without a transpose.

    With `flipped`, the outermost product is computed transposed, or the last two lanes of a tile of steps change
    places. `transposes` says that no such order exists.
    """

    def __init__(self, summary: NestSummary, tiled: frozenset[Axis], flipped: bool) -> None:
        self.summary, self.tiled = summary, tiled
        # Beside a scan across lanes, sums stay element-wise.
        folds = [] if summary.nest.serial in tiled else summary.folds
        found = {fold: summary.contractions(fold, tiled) for fold in reversed(folds)}
        terms = [term for products in found.values() for term in products or ()]
        options = [[_precedence(way, tiled) for way in (term, term.transposed())] for term in terms]
        if options:
            options[0] = [options[0][flipped]]
        required = _consistent_choice(options, [])
        self.transposes = required is None
        self.lanes = _in_order(summary.ordered(tiled), required or [])
        if flipped and summary.nest.serial in tiled and len(self.lanes) > 2:
            self.lanes = (*self.lanes[:-2], *self.lanes[:-3:-1])
        position_of = self.lanes.index
        self.products: dict[Fold, list[Contraction]] = {
            fold: [term if position_of(term.m) < position_of(term.n) else term.transposed() for term in products]
            for fold, products in found.items()
            if products
        }


def _precedence(term: Contraction, tiled: frozenset[Axis]) -> Precedence:
    """Return the order of lanes in which this product's result, and the results that it reads, need no transpose."""
    pairs = [(term.m, term.n)]
    for operand, lanes in ((term.left, (term.m, term.k)), (term.right, (term.k, term.n))):
        for part in _results_in(operand):
            if len(part.free & tiled) > 1:
                pairs.append(lanes)
                if isinstance(part, Renamed):
                    was = dict(zip(part.new, part.old, strict=True))
                    pairs.append((was[lanes[0]], was[lanes[1]]))
    return pairs


@lru_cache(maxsize=2**12)
def _results_in(operand: Expr) -> list[Expr]:
    parts = postorder([operand], lambda part: () if isinstance(part, Fold | Renamed) else part.operands)
    return [part for part in parts if isinstance(part, Fold | ScanState | Renamed)]


@any_depth
def _consistent_choice(options: list[list[Precedence]], chosen: Precedence) -> Precedence | None:
    if not options:
        return chosen
    for pairs in options[0]:
        combined = list(dict.fromkeys(chosen + pairs))
        if _in_order(tuple(dict.fromkeys(lane for pair in combined for lane in pair)), combined):
            if (result := _consistent_choice(options[1:], combined)) is not None:
                return result
            if len(combined) == len(chosen):
                break
    return None


def _in_order(variables: tuple[Axis, ...], required: Precedence) -> tuple[Axis, ...]:
    """Return the order nearest the given one that `required` allows, or none if that has a cycle."""
    left, placed = list(variables), []
    while left:
        waiting = [second for first, second in required if first in left]
        ready = next(filterfalse(waiting.__contains__, left), None)
        if ready is None:
            return ()
        left.remove(ready)
        placed.append(ready)
    return tuple(placed)
