"""Recognises a carry that follows S' = decay * S + writes, and the sums that read it.

Everything here is over all steps at once: `t` is an axis, and a stand-in tensor holds the state before each step.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from dragonc.ir.nodes import Axis, Carry, Compute, Const, Expr, Loop, Node, Read, Reduce, Tensor
from dragonc.ir.scalars import FALSE, TRUE, all_of, any_of, promote, sum_of
from dragonc.ir.tensors import axes_of, compute, fresh_axes, in_bounds, open_reduction, read, reduction
from dragonc.ir.traverse import postorder, reads, subexpressions
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain, expand, free_in, is_float_sum
from dragonc.rewrite.redirect import redirect
from dragonc.rewrite.scans.body import nodes_in


class NotAffine(Exception):
    """Its message says why, in the user's terms."""


@dataclass(frozen=True)
class Write:
    """Adds the product of `sides`, summed over `over`: a key, a value and a gate, where each is present."""

    sides: tuple[Expr, ...]
    over: tuple[Axis, ...]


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
    init: Tensor
    decay: Expr
    continues: Expr
    """Where this is false the step resets the state: nothing of the old one is kept, not even a NaN."""
    writes: tuple[Write, ...]
    readouts: tuple[Readout, ...]
    read_entrywise: bool
    """Whether anything but the read-outs needs the state at every step."""
    wants_final: bool

    @property
    def starts_from_zero(self) -> bool:
        return read(self.init, self.axes) is Const(0.0)

    @property
    def resets(self) -> bool:
        return self.continues is not TRUE

    @property
    def decays(self) -> bool:
        return self.decay is not Const(1.0)


def stand_in(carry: Carry) -> Carry:
    """The carry before each step. It has a loop of its own, so `loops` tells at once what depends on it."""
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
    decay, continues, added = _affine_terms(history, before, after)
    readouts = tuple(r for r in _find_readouts(history, t, users, before, after) if r.tensor not in claimed)
    keys, values = _keys_and_values(readouts, axes)
    writes = [write for term in added for write in _writes(term.value, (), keys, values, [t, *axes])]
    entrywise = _is_read_entrywise(history, users, readouts)
    return Recurrence(history, t, axes, init, decay, continues, tuple(writes), readouts, entrywise, wants_final)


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


def _affine_terms(history: Carry, before: Expr, after: Expr) -> tuple[Expr, Expr, list[ProductChain]]:
    """Return the decay, the condition under which the state continues, and the terms that are added."""
    decays, added = [], []
    for term in expand(after, lambda expr: history.loop in expr.loops):
        stateful = [part for part in term.parts if history.loop in part.loops]
        if not stateful:
            added.append(term)
        elif stateful == [before] and before in term.factors:
            decays.append(term.without(before))
        elif len(stateful) == 1 and isinstance(stateful[0], Read) and stateful[0] in term.factors:
            raise NotAffine(f"each entry of {history.name} is updated from other entries of it")
        else:
            raise NotAffine(f"the update of {history.name} is not linear in {history.name}")
    continues = any_of([all_of(decay.guards) for decay in decays]) if decays else FALSE
    return promote(sum_of(decay.value for decay in decays), Kind.FLOAT), continues, added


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
    """The state's axes that the first read-out sums over, and those that its query does not have."""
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


def _is_read_entrywise(history: Carry, users: Sequence[Tensor], readouts: Sequence[Readout]) -> bool:
    remaining: dict[Node, Sequence[Node]] = {
        readout.tensor: [readout.rest, *(part for query in readout.queries for part in query.weight.parts)]
        for readout in readouts
    }
    start: Sequence[Node] = users
    return history in postorder(
        start, lambda node: [child for child in remaining.get(node, node.children) if history.loop in child.loops]
    )
