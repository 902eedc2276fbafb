"""Builds the nest of one kernel by inlining every tensor that is not in memory.

before: square[t, e] = x[t, e] * x[t, e];  y[t] = sum[e](square[t, e])
after:  store y[t] = Fold(sum over e, Fetch(x, t, e) * Fetch(x, t, e))
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from dragonc.ir.analysis.zeros import selected, selection
from dragonc.ir.checkpoints import as_checkpoints, as_restart, starts_period
from dragonc.ir.dims import ceil_div, is_multiple
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Carry,
    Compute,
    Const,
    Expr,
    Final,
    InvertibleRead,
    Read,
    Reduce,
    Scatter,
    Stack,
    Step,
    Tensor,
    Update,
)
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import (
    all_of,
    apply,
    fresh_axis,
    guarded,
    identity,
    in_range,
    linear_form,
    where,
)
from dragonc.ir.tensors import in_bounds
from dragonc.ir.traverse import postorder, rebuild, subexpressions, substitute
from dragonc.ir.types import DType
from dragonc.schedule.nest.gathers import with_guard_in_index
from dragonc.schedule.nest.in_place import settle_updates
from dragonc.schedule.nest.masks import length_limits, stored_support, with_loads_inside
from dragonc.schedule.nest.nodes import (
    DoesNotFuse,
    Fetch,
    Fold,
    Nest,
    Renamed,
    Swapped,
    TensorWrite,
    TileSum,
)
from dragonc.schedule.nest.online import made_online
from dragonc.schedule.nest.roots import Root, root_axes
from dragonc.schedule.nest.scans import NestScans
from dragonc.schedule.nest.steps import settle_steps
from dragonc.schedule.nest.variables import Inlining, Replacements

# Tensors outside scans that one kernel may inline. It bounds the size of generated code and the compile time.
MOST_INLINED = 64
# One tile spans a variable that is renamed.
_LONGEST_RENAMED = 128


def build_nests(roots: Sequence[Root], inlining: Inlining) -> list[Nest]:
    """Return the kernel as written and, where it reads a variable through // c or % c, with that variable split.

    Where it reads one through a table of slots, there is also a kernel that goes through those slots. Where it
    computes one product twice over other variables, there is also one that renames the tile instead. If that
    tile cannot be renamed and one of those variables is the grid's, there is one whose sum runs over that variable.
    """
    nests = []
    replacements: Replacements | None = Replacements()
    while replacements:
        builder, built = _NestBuilder(inlining, replacements, renames=False), []
        with suppress(DoesNotFuse):
            built.append(builder.build(roots))
        if builder.could_rename:
            with suppress(DoesNotFuse):
                built.append(_NestBuilder(inlining, replacements, renames=True).build(roots))
        for lent in builder.could_lend:
            with suppress(DoesNotFuse):
                built.append(_NestBuilder(inlining, replacements, renames=False, lent=lent).build(roots))
        # Slots are there to be cut into tiles.
        if builder.slot_variables.isdisjoint(builder.divisors()):
            nests += built
        replacements = builder.next_replacements()
    return nests


class _NestBuilder(NestScans):
    def __init__(self, inlining: Inlining, replacements: Replacements, renames: bool, lent: Axis | None = None) -> None:
        super().__init__(inlining, replacements, lent)
        self.renames, self.could_rename = renames, False
        self.could_lend: dict[Axis, None] = {}
        self.products: dict[Tensor, list[tuple[Expr, ...]]] = {}  # Where each has been computed.
        self.inlined = 0

    def build(self, roots: Sequence[Root]) -> Nest:
        nest = self.nest
        self.variables.update(variable for root in roots for variable in root.variables)
        for rows, chunk, length in {root.chunks for root in roots if root.chunks}:
            self.variables.add(rows)
            nest.serial = self.new_variable(f"{rows.name}_step", length)
            self.pieces[chunk] = ((chunk,), chunk)
            self.pieces[rows] = ((chunk, nest.serial), chunk * length + nest.serial)
        self.replace_variables(roots)
        nest.grid = list(dict.fromkeys(p for root in roots for v in root.variables for p in self.split(v)[0]))
        self.lend_variables(roots)
        nest.writes = [self.write(root) for root in roots]
        while len(nest.recurrences) < len(self.states):
            nest.recurrences.append(self.recurrence(list(self.states.values())[len(nest.recurrences)]))
        if nest.serial in nest.grid:
            nest.grid.remove(nest.serial)
        self.share_out_segments()
        self.check_order()
        settle_steps(nest)
        settle_updates(nest, self.inlining.sizes)
        return nest

    def write(self, root: Root) -> TensorWrite:
        tensor = root.tensor
        spans = tuple(dict.fromkeys(piece for variable in root.variables for piece in self.split(variable)[0]))
        at = tuple(self.split(variable)[1] for variable in root.variables)
        inside = in_bounds(at, tuple(variable.size for variable in root.variables))
        if isinstance(tensor, Scatter | Update):
            values = dict(zip(tensor.over, at, strict=True))
            indices = tuple(self.expression(index, values) for index in tensor.indices)
            value = self.expression(tensor.body, values)
            return TensorWrite(tensor, indices, value, inside, spans, isinstance(tensor, Scatter), point=at)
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

    def expression(self, body: Expr, values: Mapping[Axis, Expr]) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in _nodes_of(body):
            if isinstance(node, Axis):
                done[node] = values[node]
            elif isinstance(node, InvertibleRead):
                done[node] = self.table_entry(node, done[node.indices[0]])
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
        return with_guard_in_index(guarded(all_of(in_range(index, size) for index, size in checked), value))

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
            self.note_lender(earlier, indices)
        self.first_indices.setdefault(tensor, indices)
        value = self.computed(tensor, indices)
        if isinstance(tensor, Compute | Reduce) and _holds_product(value):
            self.nest.elements[tensor, indices] = value
            self.products.setdefault(tensor, []).append(indices)
        return value

    def note_lender(self, earlier: tuple[Expr, ...], indices: tuple[Expr, ...]) -> None:
        before, now = (frozenset[Axis]().union(*(index.free for index in at)) for at in (earlier, indices))
        match [*(before - now), *(now - before)]:
            case [old, new] if old in before and new in now and old.size == new.size and not self.could_rename:
                if all(substitute(was, {old: new}) is index for was, index in zip(earlier, indices, strict=True)):
                    self.could_lend.update({v: None for v in (old, new) if self.may_lend(v) and v not in self.lent})

    def renamed(self, value: Expr, earlier: tuple[Expr, ...], indices: tuple[Expr, ...]) -> Expr | None:
        """Return the tile under another name for one of its variables, if that is all that the indices differ in."""
        match [pair for pair in zip(earlier, indices, strict=True) if pair[0] is not pair[1]]:
            case [(Axis(size=int(size)) as old, Axis() as new)] if size == new.size and size <= _LONGEST_RENAMED:
                others = {v for was, index in zip(earlier, indices, strict=True) if was is index for v in index.free}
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
                return self.fold(definition, indices, self.inlining.rounding(tensor))
            case Carry() as carry if not self.scans[carry.loop].form.period:
                return self.state(carry, indices, final=False)
            case Stack(scan, value):
                self.enter(scan, indices[0])
                return self.element(value, indices[1:])
            case Final(scan, position) if not scan.form.period:
                self.enter(scan, self.nest.serial or self.new_variable(scan.loop.name, scan.loop.length), final=True)
                if scan.segments:
                    self.check_segment(indices[0], scan.segments)
                return self.state(scan.carries[position], indices[bool(scan.segments) :], final=True)
        raise DoesNotFuse

    def fold(self, tensor: Reduce, indices: tuple[Expr, ...], rounding: DType) -> Expr:
        busy = {variable for index in indices for variable in index.free}
        variables = [self.reduced_variable(axis, busy) for axis in tensor.over]
        at = [self.split(variable)[1] for variable in variables]
        body = self.expression(tensor.body, dict(zip((*tensor.axes, *tensor.over), (*indices, *at), strict=True)))
        nothing = identity(tensor.op, body.kind)
        body = where(in_bounds(at, tuple(axis.size for axis in tensor.over)), body, nothing)
        over = [piece for variable in variables for piece in self.split(variable)[0]]
        lengths = length_limits(selection(body, nothing.value))
        self.bounded.update(term for limit in lengths for term in limit.terms)
        # A length that masks the whole sum stands outside it, where it shows which results need no work.
        beside = [limit.condition for limit in lengths if limit.condition.free.isdisjoint(over)]
        body = _without_masks(body, beside, nothing) if beside else body
        used = tuple(variable for variable in over if variable in body.free)
        body = with_loads_inside(body, used[0]) if used and tensor.op == "sum" else body
        total: Expr = _made_online(Fold(tensor.op, used, body, rounding, None)) if used else body
        for variable in over:
            if variable not in used:
                repeated = total * apply("relu", variable.size) if tensor.op == "sum" else total
                total = where(apply("lt", 0, variable.size), repeated, nothing)
        return where(all_of(beside), total, nothing)


def _without_masks(body: Expr, masks: Sequence[Expr], nothing: Const) -> Expr:
    """Only the outermost are dropped, since a reduction further in may bind their variables anew."""
    kept = [mask for mask in selection(body, nothing.value) if mask not in masks]
    while picked := selected(body, nothing.value):
        body = picked.value
    return where(all_of(kept), body, nothing)


# The fusion search inlines the same bodies over the same variables again and again, so these steps are memoised.
_memoised = lru_cache(maxsize=2**13)
_nodes_of, _made_online = _memoised(subexpressions), _memoised(made_online)


@_memoised
def _rebuilt(node: Expr, *operands: Expr) -> Expr:
    return with_guard_in_index(_with_joined_sums(rebuild(node, dict(zip(node.operands, operands, strict=True)))))


@_memoised
def _fetch(tensor: Tensor, indices: tuple[Expr, ...]) -> Fetch:
    return Fetch(tensor, indices, stored_support(tensor, indices))


def _with_joined_sums(expr: Expr) -> Expr:
    """Two sums over the same variables that are added need one accumulator."""
    match expr:
        case Apply("add", (Fold("sum", running_max=None) as a, Fold("sum", running_max=None) as b)):
            if a is not b and (a.over, a.free, a.rounding) == (b.over, b.free, b.rounding):
                return Fold("sum", a.over, a.body + b.body, a.rounding, None)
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
