"""Recognises a carry that follows S' = decay * S + writes, where a write may be affine in read-outs of S.

Everything here is over all steps at once: `t` is an axis, and a stand-in tensor holds the state before each step.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import accumulate

from dragonc.ir.dims import power_of_two_above, product
from dragonc.ir.nodes import Axis, Carry, Compute, Const, Expr, Loop, Node, Read, Reduce, Tensor
from dragonc.ir.scalars import FALSE, TRUE, all_of, any_of, as_expr, fresh_axis, guarded, in_range, promote, sum_of
from dragonc.ir.tensors import (
    axes_of,
    compute,
    fresh_axes,
    in_bounds,
    note_of,
    open_reduction,
    read,
    reduction,
    shape_of,
)
from dragonc.ir.traverse import postorder, reads, subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain, expand, free_in, is_float_sum
from dragonc.rewrite.redirect import redirect
from dragonc.rewrite.scans.body import nodes_in
from dragonc.rewrite.scans.decays import Rate, rates_of
from dragonc.rewrite.scans.update import NotAffine, Update, analyse_update

# With more, a chunk of 16 steps has a system of equations too large for one program.
_HIGHEST_RANK = 8


@dataclass(frozen=True)
class Write:
    """Adds the product of `sides`, summed over `over`: a key, a value and a gate, where each is present."""

    sides: tuple[Expr, ...]
    over: tuple[Axis, ...]


@dataclass(frozen=True)
class Correction:
    """All the writes that read the state, one for each value of `slot`, if there are several.

    Each adds `key * (sum[keys](probe * state) + rest)`. With `decayed`, the probe reads after the step's decay.
    """

    key: Expr
    probe: ProductChain
    rest: Expr
    slot: Axis | None
    decayed: bool

    @property
    def rank(self) -> int:
        return self.slot.size if self.slot and isinstance(self.slot.size, int) else 1


@dataclass(frozen=True)
class Query:
    """The term `weight * state[at]` of a sum. With `after`, it reads the state as the step leaves it."""

    weight: ProductChain
    at: dict[Axis, Expr]
    after: bool


@dataclass(frozen=True)
class Readout:
    """A sum whose body is its queries plus `rest`."""

    tensor: Reduce
    queries: tuple[Query, ...]
    rest: Expr


@dataclass(frozen=True)
class Recurrence:
    history: Carry
    t: Axis
    axes: tuple[Axis, ...]
    keys: tuple[Axis, ...]
    """The axes that its read-outs sum over."""
    init: Tensor
    decay: Expr
    rates: tuple[Rate, ...]
    """The factors of `decay`."""
    continues: Expr
    """Where this is false the step resets the state: nothing of the old one is kept, not even a NaN."""
    writes: tuple[Write, ...]
    correction: Correction | None
    readouts: tuple[Readout, ...]
    read_entrywise: bool
    """Whether anything but the read-outs needs the state at every step."""
    wants_final: bool

    @property
    def starts_from_zero(self) -> bool:
        return read(self.init, axes_of(self.init)) is Const(0.0)

    @property
    def resets(self) -> bool:
        return self.continues is not TRUE

    @property
    def decays(self) -> bool:
        return self.decay is not Const(1.0)


def stand_in(carry: Carry) -> Carry:
    """Return the carry before each step. It has a loop of its own, so `loops` tells at once what depends on it."""
    loop = carry.loop
    marker = Loop(f"history {carry.slot}", loop.length, loop.serial)
    return Carry(marker, 0, (loop.length, *carry.shape), carry.kind, carry.name)


def recognise(
    history: Carry,
    update: Tensor,
    init: Tensor,
    t: Axis,
    users: Sequence[Tensor],
    wants_final: bool,
    claimed: Container[Tensor],
) -> Recurrence:
    """`users` are what the rest of the program takes from the scan's body. `claimed` are other carries' read-outs."""
    if history.kind is not Kind.FLOAT:
        raise NotAffine(f"{history.name} is not a float")
    axes = fresh_axes(axes_of(update)[1:], [t])
    index = [t, *(Const(0) if axis.size == 1 else axis for axis in axes)]
    before, after = read(history, index), read(update, index)
    if not isinstance(before, Read):
        raise NotAffine(f"{history.name} has no entries")
    found = tuple(r for r in _find_readouts(history, t, users, before, after) if r.tensor not in claimed)
    reached = _reached(history, users, found)
    readouts = tuple(readout for readout in found if readout.tensor in reached)
    probes = _find_readouts(history, t, [update], before, before)
    keys, values = _keys_and_values(probes or readouts, axes)
    ordered = [tuple(axis for axis in axes if axis in group) for group in (keys, values)]
    parts = analyse_update(before, after, frozenset(keys if probes else ()), note_of(update))
    if parts.feedback and history in reached:
        raise NotAffine(f"{history.name} is updated from its own read-outs, and also read entry by entry")
    return Recurrence(
        history=history,
        t=t,
        axes=axes,
        keys=ordered[0],
        init=init,
        decay=promote(sum_of(decay.value for decay in parts.decays), Kind.FLOAT),
        rates=rates_of(parts.decays, ordered),
        continues=any_of([all_of(decay.guards) for decay in parts.decays]) if parts.decays else FALSE,
        writes=tuple(write for term in parts.added for write in _writes(term.value, (), keys, values, [t, *axes])),
        correction=_correction(parts, [t, *axes], history.name) if parts.feedback else None,
        readouts=readouts,
        read_entrywise=history in reached,
        wants_final=wants_final,
    )


def _correction(update: Update, taken: Sequence[Axis], name: str) -> Correction:
    """Several writes take turns along one more axis, whose length is a power of two."""
    counts = [product(shape_of(write.over)) for write in update.feedback]
    if counts == [1] and not (only := update.feedback[0]).over:
        return Correction(only.key, only.probe, only.rest, None, update.probes_decayed)
    if not isinstance(rank := sum(counts), int) or rank > _HIGHEST_RANK:
        raise NotAffine(
            f"{name} is corrected {rank} times a step, and only a fixed number up to {_HIGHEST_RANK} is chunked"
        )
    others = (axis for write in update.feedback for axis in write.over)
    slot = fresh_axis("write", power_of_two_above(max(rank, 2)), {*taken, *others})
    sides: list[list[Expr]] = []
    for write, count, first in zip(update.feedback, counts, accumulate(counts, initial=0), strict=False):
        place, lengths = slot - as_expr(first), shape_of(write.over)
        digits = (place // as_expr(product(lengths[n + 1 :])) % as_expr(size) for n, size in enumerate(lengths))
        at = dict(zip(write.over, digits, strict=True))
        own = (promote(side, Kind.FLOAT) for side in (write.key, write.probe.value, write.rest))
        sides.append([guarded(in_range(place, count), substitute(side, at)) for side in own])
    key, probe, rest = (promote(sum_of(column), Kind.FLOAT) for column in zip(*sides, strict=True))
    return Correction(key, ProductChain((probe,)), rest, slot, update.probes_decayed)


def separate_readouts(tensors: Sequence[Tensor], updates: Container[Tensor]) -> list[Tensor]:
    """sum(q * (a + b)) over two states becomes a sum for each."""

    def mixes(expr: Expr) -> bool:
        return len(expr.loops) > 1 and not (isinstance(expr, Read) and expr.tensor in updates)

    targets: dict[Tensor, Tensor] = {}
    start: Sequence[Node] = tensors
    for node in postorder(start, lambda node: [child for child in node.children if len(child.loops) > 1]):
        if is_float_sum(node) and len(node.loops) > 1:
            groups: dict[frozenset[Loop], list[Expr]] = {}
            for term in expand(node.body, mixes):
                groups.setdefault(term.value.loops, []).append(promote(term.value, Kind.FLOAT))
            if len(groups) > 1:
                sums = (reduction("sum", node.over, sum_of(terms), node.axes, node.note) for terms in groups.values())
                targets[node] = compute(node.axes, sum_of(sums), node.note)
    return redirect(tensors, targets, lambda node: node.loops)


def _find_readouts(history: Carry, t: Axis, users: Sequence[Tensor], before: Expr, after: Expr) -> tuple[Readout, ...]:
    states = {
        state.tensor: state
        for state in (after, before)
        if isinstance(state, Read) and history.loop in state.tensor.loops and state.indices[:1] == (t,)
    }
    passing: set[Tensor] = set()  # The Computes that lead to a state with no sum in between.

    def opens(expr: Expr) -> bool:
        if isinstance(expr, Read):
            return expr.tensor in passing
        return any(isinstance(e, Read) and (e.tensor in passing or e.tensor in states) for e in subexpressions(expr))

    readouts = []
    for node in nodes_in(history.loop, users):
        if isinstance(node, Compute) and node not in states:
            if any(source.tensor in passing or source.tensor in states for source in reads(node)):
                passing.add(node)
        elif is_float_sum(node) and node.axes[:1] == (t,):
            terms = [(term, _as_query(term, node, states, history)) for term in expand(node.body, opens)]
            if queries := tuple(query for _, query in terms if query):
                readouts.append(Readout(node, queries, sum_of(term.value for term, query in terms if not query)))
    return tuple(readouts)


def _as_query(term: ProductChain, total: Reduce, states: dict[Tensor, Read], history: Carry) -> Query | None:
    found = [factor for factor in term.factors if isinstance(factor, Read) and factor.tensor in states]
    if len(found) != 1:
        return None
    (state,) = found
    t, *indices = state.indices
    if t is not total.axes[0] or any(history.loop in index.loops or t in index.free for index in indices):
        return None
    if state.free.isdisjoint(total.over) or in_bounds(state.indices, state.tensor.shape) is not TRUE:
        return None
    pairs = zip(states[state.tensor].indices[1:], indices, strict=True)
    at = {axis: index for axis, index in pairs if isinstance(axis, Axis)}
    return Query(term.without(state), at, after=state.tensor is not history)


def _keys_and_values(readouts: Sequence[Readout], axes: Sequence[Axis]) -> tuple[set[Axis], set[Axis]]:
    """Return the state's axes that the first read-out sums over, and those that its query does not have."""
    if not readouts:
        return set(), set()
    over, query = readouts[0].tensor.over, readouts[0].queries[0]
    asked = free_in(part for part in query.weight.parts if not part.free.isdisjoint(over))
    keys = {axis for axis in axes if axis in query.at and not query.at[axis].free.isdisjoint(over)}
    return keys, {axis for axis in query.at if axis not in keys and query.at[axis].free.isdisjoint(asked)}


def _writes(added: Expr, over: tuple[Axis, ...], keys: set[Axis], values: set[Axis], scope: list[Axis]) -> list[Write]:
    def joins(expr: Expr) -> bool:
        return not expr.free.isdisjoint(keys) and not expr.free.isdisjoint(values)

    writes = []
    for term in expand(added, joins):
        sums = [f for f in term.factors if isinstance(f, Read) and is_float_sum(f.tensor) and joins(f)]
        if sums and not over and not sums[0].loops:  # Several writes in a step, spelled as a sum.
            inside, more, body = open_reduction(sums[0], scope)
            opened = term.without(sums[0]) * ProductChain((body,), guards=(inside,))
            writes += _writes(opened.value, more, keys, values, scope)
            continue
        key, others = term.partition(lambda part: not part.free.isdisjoint(keys))
        value, gate = others.partition(lambda part: not part.free.isdisjoint(values))
        # Each side keeps the guards, or a NaN that they hide would meet a 0 from another side.
        sides = [side * ProductChain(guards=gate.guards) for side in (key, value) if side.parts]
        if gate.factors or gate.divisors or not sides:
            sides.append(gate)
        writes.append(Write(tuple(promote(side.value, Kind.FLOAT) for side in sides), over))
    return writes


def _reached(history: Carry, users: Sequence[Tensor], readouts: Sequence[Readout]) -> list[Node]:
    """Return what the users still need once the read-outs no longer read the state itself."""
    remaining: dict[Node, Sequence[Node]] = {
        readout.tensor: [readout.rest, *(part for query in readout.queries for part in query.weight.parts)]
        for readout in readouts
    }
    start: Sequence[Node] = users
    return postorder(
        start, lambda node: [child for child in remaining.get(node, node.children) if history.loop in child.loops]
    )
