"""Chooses the variables of one kernel, and what stands for those of its roots.

before: y[t] reads x[t // 64], or x[slot[t]]
after:  the kernel runs over the groups and the places within them, or over the slots
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from dragonc.ir.checkpoints import as_checkpoints
from dragonc.ir.dims import Dim, ceil_div, product
from dragonc.ir.flattening import flattened, unflattened
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Const,
    Expr,
    InvertibleRead,
    Tensor,
    Update,
    position_along,
)
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import (
    all_of,
    apply,
    as_expr,
    fresh_axis,
)
from dragonc.ir.tensors import shape_of
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import DType
from dragonc.schedule.graph import Graph
from dragonc.schedule.nest.nodes import (
    CutAxis,
    DoesNotFuse,
    Nest,
    Slots,
    TileSum,
)
from dragonc.schedule.nest.roots import Root

# A sum over no more than this may borrow a variable of the grid.
_LONGEST_BORROWED = 256


@dataclass(frozen=True)
class Inlining:
    """`in_memory` is loaded, not inlined. `rounding` gives the type to which a sum may round its matrix operands."""

    graph: Graph
    in_memory: Container[Tensor]
    rounding: Callable[[Tensor], DType]
    swaps_pairs: bool
    sizes: SizeFacts


@dataclass(frozen=True)
class Replacements:
    """What stands for the roots' variables: two parts, a slot, or the segment of a scan."""

    splits: Mapping[Axis, int] = field(default_factory=dict)
    slots: Mapping[tuple[Axis, ...], Slots] = field(default_factory=dict)
    segment: Axis | None = None


class NestVariables(ABC):
    def __init__(self, inlining: Inlining, replacements: Replacements, lent: Axis | None) -> None:
        """Every sum of the same length as `lent`, a variable of the grid, runs over it."""
        self.inlining, self.lent_to_all = inlining, lent
        self.replacements, self.splits = replacements, replacements.splits
        self.slot_variables: set[Axis] = set()
        self.slot_counts: set[Dim] = set()
        self.known_slots: dict[tuple[Tensor, Expr], Expr] = {}
        self.found_slots: dict[tuple[Axis, ...], Slots] = {}
        self.found_segment: Axis | None = None
        self.movable: set[Axis] = set()  # The variables that may go through slots.
        self.nest = Nest()
        self.variables: set[Axis] = set()
        self.pieces: dict[Axis, tuple[tuple[Axis, ...], Expr]] = {}
        self.reduced: dict[Dim, list[Axis]] = {}
        self.divided: dict[Axis, int] = {}
        # The variables that a length bounds stay whole, so that one loop can stop there, as over a cache in pages.
        self.bounded: set[Expr] = set()
        self.lent: list[Axis] = [lent] if lent else []
        self.updates = False

    @abstractmethod
    def element(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
        """Return a read, which is 0 outside the tensor."""

    def replace_variables(self, roots: Sequence[Root]) -> None:
        nest, cuts = self.nest, list(dict.fromkeys(cut for root in roots for cut in root.cuts))
        is_plain = not any(r.chunks or isinstance(r.tensor, TileSum) or as_checkpoints(r.tensor) for r in roots)
        for cut in cuts:
            if any(root.chunks for root in roots) or (cut.slots and not is_plain):
                raise DoesNotFuse
            self.variables.update(cut.pieces)
            self.pieces |= {piece: ((piece,), piece) for piece in cut.pieces}
            self.pieces[cut.whole] = (cut.pieces, cut.group * as_expr(cut.within.size) + cut.within)
            if cut.slots:
                self.go_through_slots(roots, (cut.whole,), cut.slots, *self.pieces[cut.whole])
        for rows, slots in self.replacements.slots.items():
            self.slot_variables.add(slot := self.new_variable("slot", slots.rows.shape[0]))
            self.go_through_slots(roots, rows, slots, *self.split(slot))
        if root_variable := self.replacements.segment:
            nest.segment = self.new_variable("segment", root_variable.size + 2)
            self.pieces[root_variable] = ((nest.segment,), nest.segment - 1)
        if is_plain:
            self.movable = {v for root in roots for v in root.variables if v not in self.pieces}

    def go_through_slots(
        self, roots: Sequence[Root], rows: tuple[Axis, ...], slots: Slots, pieces: tuple[Axis, ...], slot: Expr
    ) -> None:
        """The variables `rows` take the values of the row in each slot."""
        slot = position_along(slot, slots.rows.shape[0])
        row = self.element(slots.rows, (slot,))
        values = dict(zip(rows, unflattened(row, shape_of(rows)), strict=True))
        self.pieces |= {variable: (pieces, value) for variable, value in values.items()}
        self.known_slots[slots.of_row, substitute(flattened(rows, shape_of(rows)), values)] = slot
        # A root over the slots themselves has values in the empty ones too.
        if all(set(rows) <= set(root.variables) for root in roots):
            self.nest.has_row = all_of([self.nest.has_row, apply("le", 0, row)])
        if len(rows) == 1 and len(pieces) == 2:
            self.nest.slot_cuts.append(CutAxis(rows[0], pieces[0], pieces[1], slots))

    def next_replacements(self) -> Replacements | None:
        """Return the replacements with one more that this kernel has turned out to suggest."""
        old = self.replacements
        if self.found_segment and not old.segment:
            return replace(old, segment=self.found_segment)
        for rows, slots in self.found_slots.items():
            return replace(old, slots={**old.slots, rows: slots})
        divisors = self.divisors()
        # Tiles of slots come first, so that one kernel has them and still sums along a whole variable.
        divisors = {v: divisor for v, divisor in divisors.items() if v.size in self.slot_counts} or divisors
        largest = {variable: divisor for variable, divisor in divisors.items() if divisor == max(divisors.values())}
        return replace(old, splits={**old.splits, **largest}) if divisors else None

    def lend_variables(self, roots: Sequence[Root]) -> None:
        """Where one result spans a state and another sums it, the sum takes the grid's variable, to share its tile."""
        for root in roots:
            if isinstance(root.tensor, TileSum):
                for variable, width in zip(root.variables, root.tensor.widths, strict=False):
                    if self.nest.limits.setdefault(variable, (width, width))[0] != width or variable in self.splits:
                        raise DoesNotFuse
        self.updates = any(isinstance(root.tensor, Update) for root in roots)
        if self.inlining.graph.fused or self.updates or any(as_checkpoints(root.tensor) for root in roots):
            self.lent += filter(self.may_lend, self.nest.grid)

    def may_lend(self, variable: Axis) -> bool:
        size, most = (
            self.inlining.sizes.upper_bound(variable.size),
            self.nest.limits.get(variable, (0, _LONGEST_BORROWED))[1],
        )
        return variable in self.nest.grid and size is not None and size <= most

    def divisors(self) -> dict[Axis, int]:
        return {v: divisor for v, divisor in self.divided.items() if v not in self.splits and v not in self.bounded}

    def new_variable(self, name: str, size: Dim) -> Axis:
        variable = fresh_axis(name, size, self.variables)
        self.variables.add(variable)
        return variable

    def split(self, variable: Axis) -> tuple[tuple[Axis, ...], Expr]:
        """Return the variables that stand for this one, and its value in terms of them."""
        if variable not in self.pieces:
            self.pieces[variable] = ((variable,), variable)
            if divisor := self.splits.get(variable):
                outer, high = self.split(self.new_variable(f"{variable.name}_group", ceil_div(variable.size, divisor)))
                inner, low = self.split(self.new_variable(f"{variable.name}_within", divisor))
                self.pieces[variable] = (outer + inner, high * divisor + low)
        return self.pieces[variable]

    def reduced_variable(self, axis: Axis, busy: set[Axis]) -> Axis:
        """Reductions of one length get one variable where they can, so that they share loops and operands."""
        for lent in self.lent:
            is_alike = lent.size == axis.size and (lent.name == axis.name or self.updates or lent is self.lent_to_all)
            if is_alike and lent not in busy and lent is not self.nest.serial:
                self.nest.whole[lent] = None
                busy.add(lent)
                return lent
        same_size = self.reduced.setdefault(axis.size, [])
        variable = next((known for known in same_size if busy.isdisjoint(self.split(known)[0])), None)
        if variable is None:
            same_size.append(variable := self.new_variable(axis.name, axis.size))
        busy.update(self.split(variable)[0])
        return variable

    def note_divisions(self, indices: Sequence[Expr]) -> None:
        for index in indices:
            for variable, divisor in _divisions(index):
                self.divided[variable] = max(divisor, self.divided.get(variable, 0))

    def table_entry(self, node: InvertibleRead, index: Expr) -> Expr:
        self.slot_counts.add((node.inverse if node.is_total else node.tensor).shape[0])
        if node.is_total:
            rows = tuple(part for part in subexpressions(index) if isinstance(part, Axis))
            is_whole = 0 < len(rows) <= 2 and product(shape_of(rows)) == node.tensor.shape[0]
            if is_whole and self.movable.issuperset(rows) and index is flattened(rows, shape_of(rows)):
                self.found_slots.setdefault(rows, Slots(node.tensor, node.inverse))
        return self.known_slots.get((node.tensor, index)) or self.element(
            node.tensor, (position_along(index, node.tensor.shape[0]),)
        )


@lru_cache(maxsize=2**13)
def _divisions(index: Expr) -> list[tuple[Axis, int]]:
    found = []
    for part in subexpressions(index) if isinstance(index, Apply) else ():
        match part:
            case Apply("floordiv" | "mod", (Axis() as variable, Const(int(divisor)))) if divisor > 2:
                found.append((variable, divisor))
    return found
