"""What a kernel does once it is known which of its variables have more than one lane, but not how many."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from dragonc.ir.nodes import Axis, Expr, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import DType, Kind
from dragonc.schedule.loops import SharedLoop, share_loops
from dragonc.schedule.nest import Fetch, Fold, Nest, State, Swapped
from dragonc.schedule.products import Contraction, contractions
from dragonc.schedule.target import Target
from dragonc.schedule.tile import Buffer


@dataclass(frozen=True)
class Setting:
    """What every kernel of one program is tiled against. `buffer` describes where a tensor is or would be stored."""

    target: Target
    sizes: SizeFacts
    precision: DType
    buffer: Callable[[Tensor], Buffer]


class Outline:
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
        self.variables = list(dict.fromkeys(reversed(ordered)))[::-1]
        self.rank = {variable: position for position, variable in enumerate(self.variables)}
        if nest.serial:
            self.rank[nest.serial] = -1
        self.extent = {variable: max(setting.sizes.estimate(variable.size), 1) for variable in self.rank}

    @cached_property
    def loop_of(self) -> dict[Fold, SharedLoop]:
        return share_loops(self.nest)

    def ordered(self, variables: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(variables, key=self.rank.__getitem__))

    def operand_type(self, fold: Fold, contraction: Contraction) -> DType:
        if fold.kind is Kind.INT:
            return DType.I8
        if fold.coarse:
            return self.setting.precision
        sides = (contraction.left, contraction.right)
        stored = {self.setting.buffer(side.tensor).dtype if isinstance(side, Fetch) else DType.F32 for side in sides}
        return stored.pop() if len(stored) == 1 else DType.F32


class Pattern:
    """`lanes` orders the tiled variables so that a product's result can feed the next without a transpose.

    With `flipped`, the outermost product is computed transposed.
    """

    def __init__(self, outline: Outline, tiled: frozenset[Axis], flipped: bool) -> None:
        self.outline, self.tiled = outline, tiled
        self._before: dict[Axis, list[Axis]] = {variable: [] for variable in outline.ordered(tiled)}
        found = {fold: contractions(fold, tiled, outline.rank.__getitem__) for fold in reversed(outline.folds)}
        terms = [term for products in found.values() for term in products or ()]
        for position, term in enumerate(terms):
            term = term.transposed() if flipped and position == 0 else term
            term = term if self._require(term.m, term.n) else term.transposed()
            if _is_in_registers(term.left):
                self._require(term.m, term.k)
            if _is_in_registers(term.right):
                self._require(term.k, term.n)
        for first, second in zip(list(self._before), list(self._before)[1:], strict=False):
            self._require(first, second)
        self.lanes = tuple(TopologicalSorter(self._before).static_order())
        position_of = self.lanes.index
        self.products: dict[Fold, list[Contraction]] = {
            fold: [term if position_of(term.m) < position_of(term.n) else term.transposed() for term in products]
            for fold, products in found.items()
            if products
        }

    def _require(self, first: Axis, second: Axis) -> bool:
        """Puts `first` before `second`, unless the opposite is required already."""
        self._before[second].append(first)
        try:
            TopologicalSorter(self._before).prepare()
        except CycleError:
            self._before[second].pop()
            return False
        return True


def _is_in_registers(operand: Expr) -> bool:
    return any(isinstance(part, Fold | State) and len(part.free) > 1 for part in subexpressions(operand))
