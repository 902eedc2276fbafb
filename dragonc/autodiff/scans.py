"""The adjoint of a scan: a scan the other way, which carries the cotangents of the states and little else.

Once the states and their cotangents are stacked, the steps are independent. So the gradients of all that the body
reads from outside come from differentiating the lifted body, as contractions after the scan. A scan that holds
scans is not lifted, since the states of all its inner scans would be live at once: it recomputes its body instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from dragonc.autodiff.checkpoints import Results, by_periods, period_length, replay_form
from dragonc.autodiff.cotangents import Cotangent, at_index_axes, collect
from dragonc.autodiff.flows import Flow, by_tensor, gradient_note, seed
from dragonc.ir import traverse
from dragonc.ir.checkpoints import replayed
from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Carry,
    Compute,
    Expr,
    Final,
    Loop,
    Node,
    Note,
    Read,
    Reduce,
    Scan,
    Stack,
    Step,
    Tensor,
)
from dragonc.ir.scalars import TRUE, fresh_axis
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.segments import in_segment
from dragonc.ir.tensors import axes_of, carry_like, compute, filled, note_of, read, shape_of
from dragonc.ir.traverse import replace_in_body, subexpressions, substitute

if TYPE_CHECKING:
    from dragonc.autodiff.walk import ReverseWalk

Predicate: TypeAlias = Callable[[Tensor], bool]
Settle: TypeAlias = Callable[[Tensor, Cotangent], Cotangent]


@dataclass(frozen=True)
class _State:
    """One carry of the backward scan."""

    carry: Carry
    init: Tensor
    update: Tensor


@dataclass(frozen=True)
class _Export:
    """What one step adds, at each point of `axes`, to the element `target` of a tensor from outside."""

    target: Read
    axes: tuple[Axis, ...]
    value: Expr
    note: Note


def pull_through_scan(walk: ReverseWalk, results: Results, is_active: Predicate) -> list[Flow]:
    """Return the flows that the cotangents of one scan's results send to the active tensors outside it."""
    adjoint = _ScanAdjoint(walk, results, is_active)
    if any(isinstance(tensor, Final | Stack) for tensor in adjoint.body):
        return adjoint.by_recomputing(set())
    if length := period_length(adjoint.scan, results, walk.largest_argument, walk.sizes):
        if form := replay_form(adjoint.scan, adjoint.body, results, length, walk.sizes):
            return adjoint.by_replaying(form)
        # Periods that cut across segments would run them one after another.
        if not adjoint.scan.segments:
            # A reduction that is written in the body but is the same at every step lies outside. Guards must reach it.
            own = {statement for tensor in adjoint.body for statement in note_of(tensor).statements}
            return _ScanAdjoint(walk, by_periods(adjoint.scan, results, length), is_active).by_recomputing(own)
    return adjoint.by_lifting()


class _ScanAdjoint:
    def __init__(self, walk: ReverseWalk, results: Results, is_active: Predicate) -> None:
        self.walk, self.results, self.is_active = walk, results, is_active
        self.scan = scan = next(iter(results)).scan
        self.stacks = [result for result in results if isinstance(result, Stack)]
        self.body = walk.scopes.body(scan.loop, [*scan.updates, *(stack.value for stack in self.stacks)])
        self.loop = Loop.fresh(scan.loop.name, scan.loop.length)
        self.lifting = Lifting(scan, walk.scopes)
        self.form = replace(scan.form, period=0)
        self.cotangents: dict[Tensor, Tensor] = {}  # Of the body's tensors, within one step.
        reached = set(walk.sources.reached_in(scan, results))
        # By position in the forward scan. A state that no gradient needs gets no cotangent.
        self.carries = {
            position: carry_like(carry, self.loop, position, f"d_{carry.name}")
            for position, carry in enumerate(scan.carries)
            if carry in reached and any(map(is_active, walk.sources.of(Final(scan, position))))
        }

    def by_replaying(self, form: ScanForm) -> list[Flow]:
        """The states are read from a replay, which the scheduler runs in one kernel with all that reads them."""
        self.lifting.lifted.update(zip(self.scan.carries, replayed(self.scan, form), strict=True))
        self.form = replace(form, period=0, follows_replay=True)
        return self.by_lifting()

    def by_lifting(self) -> list[Flow]:
        scan, lift = self.scan, self.lifting.lift
        states = self._states(self._pull_step(lambda _: False, lambda _: False))
        # What does not depend on a cotangent is known for all steps beforehand. Only element-wise work is repeated.
        needed = self.walk.scopes.body(scan.loop, [state.update for state in states])
        known = [t for t in needed if self.loop not in t.loops and (not isinstance(t, Compute) or t.keep)]
        summed = self._summed_cotangents()
        backward, kept = self._backward(states, list(summed.values()), known)
        stacked = {lift(tensor): Stack(backward, cotangent) for tensor, cotangent in zip(summed, kept, strict=True)}
        seeds = [seed(lift(scan.updates[position]), Stack(backward, carry)) for position, carry in self.carries.items()]
        seeds += [seed(lift(stack.value), self.results[stack]) for stack in self.stacks]
        if scan.segments and scan.form.kind is not ScanKind.ACROSS_CHUNKS:  # Chunks in no segment hold only zeros.
            guards = [in_segment(scan.segments, flow.axes[0]) for flow in seeds]
            seeds = [replace(flow, guard=guard, inherited=guard) for flow, guard in zip(seeds, guards, strict=True)]
        needs = self.walk.scopes.scan_needs(scan, self.stacks)
        outside = {*needs, *(viewed for need in needs for viewed in self.walk.scopes.needs(need))}  # Reads skip views.
        inside = {t for t in self.lifting.lifted.values() if t not in outside and not isinstance(t, Stack)}

        def settle(tensor: Tensor, found: Cotangent) -> Cotangent:
            return replace(found, tensor=stacked.get(tensor, found.tensor))

        flows = self.walk.pull(seeds, inside.__contains__, lambda t: t in outside and self.is_active(t), settle)
        return self._to_inits(backward) + self._reading_stacks(flows)

    def _summed_cotangents(self) -> dict[Tensor, Tensor]:
        """Return the cotangents that a walk over chunks makes by products, which are worth keeping for each chunk."""
        if self.scan.form.kind is not ScanKind.ACROSS_CHUNKS:
            return {}
        return {t: d for t, d in self.cotangents.items() if isinstance(d, Reduce) and self.loop in d.loops}

    def _reading_stacks(self, flows: list[Flow]) -> list[Flow]:
        """What a walk over chunks stacks for its read-outs is read from there, and not made again."""
        if self.scan.form.kind is not ScanKind.ACROSS_CHUNKS:
            return flows
        values = [stack.value for stack in self.stacks if not isinstance(stack.value, Carry)]
        values += [node.tensor for value in values if (node := _straight_through_value(value))]
        stacks = {self.lifting.lift(value): Stack(self.scan, value) for value in values}
        replaced = traverse.replace([flow.value for flow in flows], stacks)
        return [replace(flow, value=value) for flow, value in zip(flows, replaced, strict=True)]

    def by_recomputing(self, own: set[tuple[str, int]]) -> list[Flow]:
        flows = self._pull_step(
            lambda t: isinstance(t, Reduce) and not own.isdisjoint(t.note.statements), self.is_active
        )
        exports = _exports([flow for flow in flows if self.scan.loop not in flow.read.tensor.loops])
        moving = [export for export in exports if self.scan.loop in export.target.loops]
        fixed = [export for export in exports if export not in moving]
        states = self._states(flows) + [self._total(export, slot) for slot, export in enumerate(fixed)]
        parts = [(export, part) for export in moving for part in (export.value, *self._stored_indices(export))]
        stored = [compute(export.axes, part, export.note) for export, part in parts]
        backward, stored = self._backward(states, stored, self.scan.carries)
        stacks = {part: Stack(backward, tensor) for part, tensor in zip(parts, stored, strict=True)}
        totals = [
            Flow(export.target, export.axes, TRUE, read(Final(backward, position), export.axes), export.note)
            for position, export in enumerate(fixed, len(self.carries))
        ]
        return self._to_inits(backward) + totals + [self._unstacked(export, stacks) for export in moving]

    def _pull_step(self, also_inside: Predicate, wanted_outside: Predicate) -> list[Flow]:
        """Return the flows of one step, in terms of the forward body and the backward carries."""
        scan = self.scan
        seeds = [seed(scan.updates[position], carry) for position, carry in self.carries.items()]
        seeds += [seed(stack.value, self.results[stack], Step(scan.loop)) for stack in self.stacks]
        wanted = {scan.carries[position] for position in self.carries}

        def record(tensor: Tensor, found: Cotangent) -> Cotangent:
            self.cotangents[tensor] = found.tensor
            return found

        return self.walk.pull(
            seeds,
            lambda t: t not in scan.carries if scan.loop in t.loops else also_inside(t),
            lambda t: t in wanted if scan.loop in t.loops else wanted_outside(t),
            record,
        )

    def _states(self, flows: Sequence[Flow]) -> list[_State]:
        arrived, states = by_tensor(flows), []
        for position, carry in self.carries.items():
            final, primal = Final(self.scan, position), self.scan.carries[position]
            init = self.results.get(final) or filled(final.shape, 0.0, gradient_note(note_of(final)))
            states.append(_State(carry, init, collect(primal, arrived.get(primal, []), self.walk.sizes).tensor))
        return states

    def _total(self, export: _Export, slot: int) -> _State:
        init = filled(shape_of(export.axes), 0.0, export.note)
        carry = carry_like(init, self.loop, len(self.scan.carries) + slot, export.note.name)
        return _State(carry, init, compute(export.axes, read(carry, export.axes) + export.value, export.note))

    def _backward(
        self, states: list[_State], others: list[Tensor], known: Sequence[Tensor]
    ) -> tuple[Scan, list[Tensor]]:
        """The backward scan, and `others` moved into its body. It reads the tensors `known` from their lifted forms."""
        scan, step = self.scan, Step(self.loop)
        values: dict[Node, Node] = {Step(scan.loop): step}
        for tensor in known:
            axes = axes_of(tensor)
            values[tensor] = compute(axes, read(self.lifting.lift(tensor), [step, *axes]), note_of(tensor))
        moved = replace_in_body([*(state.update for state in states), *others], scan.loop, values)
        carries, inits = tuple(state.carry for state in states), tuple(state.init for state in states)
        updates, note = tuple(moved[: len(states)]), gradient_note(scan.note)
        backward = Scan(self.loop, not scan.reverse, carries, inits, updates, note, self.form, scan.segments)
        return backward, moved[len(states) :]

    def _to_inits(self, backward: Scan) -> list[Flow]:
        return [seed(self.scan.inits[position], Final(backward, slot)) for slot, position in enumerate(self.carries)]

    def _stored_indices(self, export: _Export) -> list[Expr]:
        """Return the indices that read the body's tensors, and so cannot be formed again after the scan."""
        return [
            index
            for index in export.target.indices
            if any(isinstance(node, Read) and self.scan.loop in node.tensor.loops for node in subexpressions(index))
        ]

    def _unstacked(self, export: _Export, stacks: dict[tuple[_Export, Expr], Stack]) -> Flow:
        loop = self.scan.loop
        axes = (fresh_axis(loop.name, loop.length, export.axes), *export.axes)
        values = {index: read(stacks[export, index], axes) for index in self._stored_indices(export)}
        indices = tuple(substitute(index, {Step(loop): axes[0], **values}) for index in export.target.indices)
        value = read(stacks[export, export.value], axes)
        return Flow(Read(export.target.tensor, indices), axes, TRUE, value, export.note)


def _straight_through_value(tensor: Tensor) -> Read | None:
    match tensor:
        case Compute(body=Apply("ste", (Read() as value, _))):
            return value
    return None


def _exports(flows: Sequence[Flow]) -> list[_Export]:
    """One export for each distinct read, summed over the axes that its indices do not use."""
    exports: dict[Read, _Export] = {}
    for flow in flows:
        note = gradient_note(flow.note.renamed(flow.read.tensor.label))
        axes, value = at_index_axes(flow, note)
        earlier = exports.get(flow.read)
        exports[flow.read] = (
            replace(earlier, value=earlier.value + value) if earlier else _Export(flow.read, axes, value, note)
        )
    return list(exports.values())
