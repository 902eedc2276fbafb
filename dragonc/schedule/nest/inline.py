"""Builds the nest of one kernel by inlining every tensor that is not in memory.

before: square[t, e] = x[t, e] * x[t, e];  y[t] = sum[e](square[t, e])
after:  store y[t] = Fold(sum over e, Fetch(x, t, e) * Fetch(x, t, e))
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from dragonc.ir.checkpoints import as_checkpoints, as_restart, starts_period
from dragonc.ir.dims import Dim, ceil_div, is_multiple
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Carry,
    Compute,
    Const,
    Expr,
    Final,
    Loop,
    Read,
    Reduce,
    Scan,
    Scatter,
    Stack,
    Step,
    Tensor,
)
from dragonc.ir.program import SizeFacts
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import (
    all_of,
    apply,
    as_expr,
    fresh_axis,
    guarded,
    identity,
    in_range,
    linear_form,
    promote,
    truth,
    where,
)
from dragonc.ir.tensors import axes_of, in_bounds
from dragonc.ir.traverse import postorder, rebuild, subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.schedule.graph import Graph
from dragonc.schedule.nest.masks import stored_support, with_loads_inside
from dragonc.schedule.nest.nodes import (
    DoesNotFuse,
    Fetch,
    Fold,
    Nest,
    NestScan,
    Renamed,
    ScanState,
    Swapped,
    TensorWrite,
    TileSum,
)
from dragonc.schedule.nest.online import made_online
from dragonc.schedule.nest.steps import settle_steps

# Tensors outside scans that one kernel may inline. It bounds the size of generated code and the compile time.
MOST_INLINED = 64
# A sum over no more than this may borrow a variable of the grid.
_LONGEST_BORROWED = 256
# One tile spans a variable that is renamed.
_LONGEST_RENAMED = 128


class ChunkedAxis(NamedTuple):
    """The kernel steps through its variable `rows`, `length` at a time for each value of `chunk`."""

    rows: Axis
    chunk: Axis
    length: int


class CutAxis(NamedTuple):
    """The variable `whole` is `group * within.size + within`, whose two variables other roots may span."""

    whole: Axis
    group: Axis
    within: Axis


@dataclass(frozen=True)
class Root:
    """A tensor that a kernel stores, with the kernel's variable for each of its axes."""

    tensor: Tensor
    variables: tuple[Axis, ...]
    chunks: ChunkedAxis | None = None
    cuts: tuple[CutAxis, ...] = ()


@dataclass(frozen=True)
class Inlining:
    """`in_memory` is loaded, not inlined. `allows_16bit` says whether a sum may round its matrix operands."""

    graph: Graph
    in_memory: Container[Tensor]
    allows_16bit: Callable[[Tensor], bool]
    swaps_pairs: bool
    sizes: SizeFacts


def root_axes(tensor: Tensor) -> tuple[Axis, ...]:
    if isinstance(tensor, TileSum):
        return (*tensor.over, *tensor.axes)
    if checkpoints := as_checkpoints(tensor):
        _, *axes = axes_of(tensor)
        return (fresh_axis(checkpoints[0].scan.loop.name, checkpoints[0].shape[0], axes), *axes)
    return tensor.over if isinstance(tensor, Scatter) else axes_of(tensor)


def build_nests(roots: Sequence[Root], inlining: Inlining) -> list[Nest]:
    """Return the kernel as written and, where it reads a variable through // c or % c, with that variable split.

    Where it computes one product twice over other variables, there is also a kernel that renames the tile instead.
    """
    nests = []
    splits: dict[Axis, int] = {}
    while True:
        builder = _NestBuilder(inlining, splits, renames=False)
        with suppress(DoesNotFuse):
            nests.append(builder.build(roots))
        if builder.could_rename:
            with suppress(DoesNotFuse):
                nests.append(_NestBuilder(inlining, splits, renames=True).build(roots))
        divisors = builder.divisors()
        if not divisors:
            return nests
        largest = max(divisors.values())
        splits = splits | {variable: divisor for variable, divisor in divisors.items() if divisor == largest}


class _NestBuilder:
    def __init__(self, inlining: Inlining, splits: Mapping[Axis, int], renames: bool) -> None:
        self.inlining = inlining
        self.renames, self.could_rename = renames, False
        self.products: dict[Tensor, list[tuple[Expr, ...]]] = {}  # Where each has been computed.
        self.splits = splits
        self.nest = Nest()
        self.variables: set[Axis] = set()
        self.pieces: dict[Axis, tuple[tuple[Axis, ...], Expr]] = {}
        self.reduced: dict[Dim, list[Axis]] = {}
        self.scans: dict[Loop, Scan] = {}
        self.states: dict[Carry, ScanState] = {}
        self.finished: set[Loop] = set()
        self.divided: dict[Axis, int] = {}
        self.inlined = 0
        self.restarts: dict[Carry, Compute] = {}
        self.lent: list[Axis] = []

    def build(self, roots: Sequence[Root]) -> Nest:
        nest = self.nest
        self.variables.update(variable for root in roots for variable in root.variables)
        for rows, chunk, length in {root.chunks for root in roots if root.chunks}:
            self.variables.add(rows)
            nest.serial = self.new_variable(f"{rows.name}_step", length)
            self.pieces[chunk] = ((chunk,), chunk)
            self.pieces[rows] = ((chunk, nest.serial), chunk * length + nest.serial)
        for whole, group, within in (cut for root in roots for cut in root.cuts):
            if any(root.chunks for root in roots):
                raise DoesNotFuse
            self.variables.update((group, within))
            self.pieces |= {group: ((group,), group), within: ((within,), within)}
            self.pieces[whole] = ((group, within), group * as_expr(within.size) + within)
        nest.grid = list(dict.fromkeys(p for root in roots for v in root.variables for p in self.split(v)[0]))
        self.lend_variables(roots)
        nest.writes = [self.write(root) for root in roots]
        while len(nest.recurrences) < len(self.states):
            nest.recurrences.append(self.recurrence(list(self.states.values())[len(nest.recurrences)]))
        if nest.serial in nest.grid:
            nest.grid.remove(nest.serial)
        self.check_order()
        settle_steps(nest)
        return nest

    def lend_variables(self, roots: Sequence[Root]) -> None:
        """Where one result spans a state and another sums it, the sum takes the grid's variable, to share its tile."""
        for root in roots:
            if isinstance(root.tensor, TileSum):
                for variable, width in zip(root.variables, root.tensor.widths, strict=False):
                    if self.nest.limits.setdefault(variable, (width, width))[0] != width or variable in self.splits:
                        raise DoesNotFuse
        if self.inlining.graph.fused or any(as_checkpoints(root.tensor) for root in roots):
            for variable in self.nest.grid:
                most = self.nest.limits.get(variable, (0, _LONGEST_BORROWED))[1]
                if (size := self.inlining.sizes.upper_bound(variable.size)) is not None and size <= most:
                    self.lent.append(variable)

    def divisors(self) -> dict[Axis, int]:
        return {variable: divisor for variable, divisor in self.divided.items() if variable not in self.splits}

    def write(self, root: Root) -> TensorWrite:
        tensor = root.tensor
        spans = tuple(piece for variable in root.variables for piece in self.split(variable)[0])
        at = tuple(self.split(variable)[1] for variable in root.variables)
        inside = in_bounds(at, tuple(variable.size for variable in root.variables))
        if isinstance(tensor, Scatter):
            values = dict(zip(tensor.over, at, strict=True))
            indices = tuple(self.expression(index, values) for index in tensor.indices)
            return TensorWrite(tensor, indices, self.expression(tensor.body, values), inside, spans, True)
        if isinstance(tensor, TileSum):
            value = self.expression(tensor.body, dict(zip(root_axes(tensor), at, strict=True)))
            count = len(tensor.over)
            tiles = (index // width for index, width in zip(at, tensor.widths, strict=False))
            return TensorWrite(tensor, (*tiles, *at[count:]), value, inside, spans, False, root.variables[:count])
        if checkpoints := as_checkpoints(tensor):
            (states, period), (step, *rest) = checkpoints, at
            starts = starts_period(step, states.shape[0], period, states.scan.reverse)
            value = self.element(states, at)
            return TensorWrite(tensor, (step // period, *rest), value, starts, spans, False, period=period)
        if (tensor, at) not in self.nest.elements:
            self.nest.elements[tensor, at] = self.inline(tensor, at)
        return TensorWrite(tensor, at, self.nest.elements[tensor, at], inside, spans, False)

    def check_order(self) -> None:
        """Nothing that the scan's loop runs may wait for the scan's end."""
        nest = self.nest
        if nest.serial in nest.whole or nest.serial in nest.limits:
            raise DoesNotFuse
        # In a loop over steps, a checkpoint is the carried state itself.
        if nest.serial and any(write.period and not isinstance(write.value, ScanState) for write in nest.writes):
            raise DoesNotFuse
        if self.finished:
            early = [expr for entry in nest.recurrences for expr in (entry.initial, entry.updated)]
            early += [write.value for write in nest.writes if nest.serial in write.spans]
            if any(isinstance(part, ScanState) and part.serial is None for part in subexpressions(*early)):
                raise DoesNotFuse
        for entry in nest.recurrences:
            if (nest.serial in entry.initial.free and not entry.period) or nest.serial in entry.state.variables:
                raise DoesNotFuse

    # --- Variables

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
            if (lent.name, lent.size) == (axis.name, axis.size) and lent not in busy and lent is not self.nest.serial:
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

    # --- Expressions

    def expression(self, body: Expr, values: Mapping[Axis, Expr]) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in _nodes_of(body):
            if isinstance(node, Axis):
                done[node] = values[node]
            elif isinstance(node, Read):
                done[node] = self.element(node.tensor, tuple([done[index] for index in node.indices]))
            elif isinstance(node, Step):
                assert self.nest.serial is not None
                done[node] = self.nest.serial
            else:
                done[node] = _rebuilt(node, *map(done.__getitem__, node.operands))
        return done[body]

    def element(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
        """Return a read, which is 0 outside the tensor."""
        if self.inlining.swaps_pairs and (swapped := self.swapped_element(tensor, indices)):
            return swapped
        stored = tensor in self.inlining.in_memory
        if (tensor, indices) not in self.nest.elements:
            self.note_divisions(indices)
            value = _fetch(tensor, indices) if stored else self.inline(tensor, indices)
            self.nest.elements[tensor, indices] = value
        value = self.nest.elements[tensor, indices]
        if stored:
            return value
        checked = list(zip(indices, tensor.shape, strict=True))
        if isinstance(value, Fetch):
            covered = set(zip(value.indices, value.tensor.shape, strict=True))
            checked = [pair for pair in checked if pair not in covered]
        return guarded(all_of(in_range(index, size) for index, size in checked), value)

    def swapped_element(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr | None:
        for position, index in enumerate(indices):
            variable = _swapped_variable(index)
            others = (*indices[:position], *indices[position + 1 :])
            if variable is None or variable is self.nest.serial or any(variable in other.free for other in others):
                continue
            if variable.size == tensor.shape[position] and is_multiple(variable.size, 2):
                source = self.element(tensor, (*others[:position], variable, *others[position:]))
                return Swapped(source, variable) if variable in source.free else source
        return None

    def inline(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
        """Return an element inside the tensor."""
        for earlier in self.products.get(tensor, ()):
            if renamed := self.renamed(self.nest.elements[tensor, earlier], earlier, indices):
                return renamed
        value = self.computed(tensor, indices)
        if isinstance(tensor, Compute | Reduce) and _holds_product(value):
            self.nest.elements[tensor, indices] = value
            self.products.setdefault(tensor, []).append(indices)
        return value

    def renamed(self, value: Expr, earlier: tuple[Expr, ...], indices: tuple[Expr, ...]) -> Expr | None:
        """Return the tile under another name for one of its variables, if that is all that the indices differ in."""
        match [pair for pair in zip(earlier, indices, strict=True) if pair[0] is not pair[1]]:
            case [(Axis(size=int(size)) as old, Axis() as new)] if size == new.size and size <= _LONGEST_RENAMED:
                others = {variable for index in indices if index is not new for variable in index.free}
                if old not in value.free or not others.isdisjoint((old, new)) or self.nest.serial in (old, new):
                    return None
                self.could_rename = True
                if self.renames:
                    self.nest.whole.update({old: None, new: None})
                    kept = tuple(
                        part for part in subexpressions(*earlier) if isinstance(part, Axis) and part in value.free
                    )
                    return Renamed(value, kept, tuple(new if variable is old else variable for variable in kept))
        return None

    @any_depth
    def computed(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
        self.inlined += not tensor.loops
        if self.inlined > MOST_INLINED:
            raise DoesNotFuse
        if (restart := as_restart(tensor)) and self.scans[restart[0].loop].form.period:
            assert isinstance(tensor, Compute)
            self.restarts[restart[0]] = tensor
            return self.state(restart[0], indices, final=False)
        match self.inlining.graph.definition(tensor):
            case Compute(axes, body):
                return self.expression(body, dict(zip(axes, indices, strict=True)))
            case Reduce() as definition:
                return self.fold(definition, indices, self.inlining.allows_16bit(tensor))
            case Carry() as carry if not self.scans[carry.loop].form.period:
                return self.state(carry, indices, final=False)
            case Stack(scan, value):
                self.enter(scan, indices[0])
                return self.element(value, indices[1:])
            case Final(scan, position) if not scan.form.period:
                self.enter(scan, self.nest.serial or self.new_variable(scan.loop.name, scan.loop.length), final=True)
                return self.state(scan.carries[position], indices, final=True)
        raise DoesNotFuse

    def fold(self, tensor: Reduce, indices: tuple[Expr, ...], allows_16bit: bool) -> Expr:
        busy = {variable for index in indices for variable in index.free}
        variables = [self.reduced_variable(axis, busy) for axis in tensor.over]
        at = [self.split(variable)[1] for variable in variables]
        body = self.expression(tensor.body, dict(zip((*tensor.axes, *tensor.over), (*indices, *at), strict=True)))
        nothing = identity(tensor.op, body.kind)
        body = where(in_bounds(at, tuple(axis.size for axis in tensor.over)), body, nothing)
        over = [piece for variable in variables for piece in self.split(variable)[0]]
        used = tuple(variable for variable in over if variable in body.free)
        body = with_loads_inside(body, used[0]) if used and tensor.op == "sum" else body
        total: Expr = _made_online(Fold(tensor.op, used, body, allows_16bit, None)) if used else body
        for variable in over:
            if variable not in used:
                repeated = total * apply("relu", variable.size) if tensor.op == "sum" else total
                total = where(apply("lt", 0, variable.size), repeated, nothing)
        return total

    # --- Scans

    def enter(self, scan: Scan, step: Expr, final: bool = False) -> None:
        """Run the scan in this kernel. All of a kernel's scans share one loop, over a variable of its roots."""
        nest = self.nest
        first = nest.serial is None and (final or step in nest.grid)
        if not isinstance(step, Axis) or not (first or step is nest.serial) or step.size != scan.loop.length:
            raise DoesNotFuse
        if self.scans.setdefault(scan.loop, scan) is not scan or scan.loops:
            raise DoesNotFuse
        reverse = scan.reverse != bool(scan.form.period)
        if nest.scans and reverse != nest.reverse:
            raise DoesNotFuse
        nest.serial, nest.scans, nest.reverse = step, list(self.scans.values()), reverse
        if final:
            self.finished.add(scan.loop)

    def state(self, carry: Carry, indices: tuple[Expr, ...], final: bool) -> Expr:
        """An axis that is always read at one grid variable is shared out. Any other lies whole in registers."""
        nest = self.nest
        at: list[Axis] = []
        picks: list[tuple[Axis, Expr]] = []
        for index, size in zip(indices, carry.shape, strict=True):
            if isinstance(index, Axis) and index.size == size and index is not nest.serial and index not in at:
                at.append(index)
            else:
                at.append(self.new_variable("slot", size))
                picks.append((at[-1], index))
        own = self.states.setdefault(carry, ScanState(carry, tuple(at), nest.serial)).variables
        for old, new in zip(own, at, strict=True):
            if old is not new or old not in nest.grid:
                nest.whole.update({old: None, new: None})
        value: Expr = ScanState(carry, own, None if final else nest.serial)
        if own != tuple(at):
            value = Renamed(value, own, tuple(at))
        if picks:
            picked = guarded(all_of(apply("eq", slot, index) for slot, index in picks), promote(value, Kind.INT))
            value = Fold("sum", tuple(slot for slot, _ in picks), picked, False, None)
        return truth(value) if carry.kind is Kind.BOOL else value

    def recurrence(self, state: ScanState) -> NestScan:
        scan = self.scans[state.carry.loop]
        position = scan.carries.index(state.carry)
        if scan.form.period:
            start = self.restarts[state.carry]
            checkpoint = self.expression(start.body.operands[1], dict(zip(start.axes, state.variables, strict=True)))
            return NestScan(state, checkpoint, self.element(scan.updates[position], state.variables), scan.form.period)
        initial, updated = (self.element(part[position], state.variables) for part in (scan.inits, scan.updates))
        return NestScan(state, initial, updated)


# The fusion search inlines the same bodies over the same variables again and again, so these steps are memoised.
_memoised = lru_cache(maxsize=2**13)
_nodes_of, _made_online = _memoised(subexpressions), _memoised(made_online)


@_memoised
def _rebuilt(node: Expr, *operands: Expr) -> Expr:
    return _with_joined_sums(rebuild(node, dict(zip(node.operands, operands, strict=True))))


@_memoised
def _fetch(tensor: Tensor, indices: tuple[Expr, ...]) -> Fetch:
    return Fetch(tensor, indices, stored_support(tensor, indices))


@_memoised
def _divisions(index: Expr) -> list[tuple[Axis, int]]:
    found = []
    for part in subexpressions(index) if isinstance(index, Apply) else ():
        match part:
            case Apply("floordiv" | "mod", (Axis() as variable, Const(int(divisor)))) if divisor > 2:
                found.append((variable, divisor))
    return found


def _with_joined_sums(expr: Expr) -> Expr:
    """Two sums over the same variables that are added need one accumulator."""
    match expr:
        case Apply("add", (Fold("sum", running_max=None) as a, Fold("sum", running_max=None) as b)):
            if a is not b and (a.over, a.free, a.allows_16bit) == (b.over, b.free, b.allows_16bit):
                return Fold("sum", a.over, a.body + b.body, a.allows_16bit, None)
    return expr


@_memoised
def _holds_product(value: Expr) -> bool:
    """Return whether it is a matrix product, or element-wise work on one."""
    spanning = postorder([value], lambda part: [operand for operand in part.operands if value.free <= operand.free])
    return any(isinstance(part, Fold) and part.op == "sum" and _has_two_operands(part) for part in spanning)


def _has_two_operands(fold: Fold) -> bool:
    return any(len(fold.free - part.free) and not part.free.isdisjoint(fold.over) for part in subexpressions(fold.body))


@_memoised
def _swapped_variable(index: Expr) -> Axis | None:
    """Return the variable n, if the index is n ^ 1, however it is spelled."""
    if not isinstance(index, Apply) or len(index.free) != 1 or index.op in ("floordiv", "mod"):
        return None
    (variable,) = index.free
    pair = fresh_axis("pair", ceil_div(variable.size, 2), index.free)
    swaps = all(linear_form(substitute(index, {variable: 2 * pair + odd})) == ({pair: 2}, 1 - odd) for odd in (0, 1))
    return variable if swaps else None
