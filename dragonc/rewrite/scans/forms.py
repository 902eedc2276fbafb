"""Gives each of the user's scans its form: sequential, chunked or quadratic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import Axis, Carry, Final, Note, Scan, Stack, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.scan_forms import TYPICAL_RATES, ScanForm, ScanKind, ScanRates
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import axes_of
from dragonc.ir.types import DType
from dragonc.rewrite.redirect import redirect
from dragonc.rewrite.scans.body import Result, carries_in, moved, nodes_in, restricted, rewrite_scans, stacked_values
from dragonc.rewrite.scans.chunked import form_of, solve_by_contractions
from dragonc.rewrite.scans.chunks import Chunks
from dragonc.rewrite.scans.cost import DEFAULT_CHUNK, Form, cheapest_form, chunk_for
from dragonc.rewrite.scans.elementwise import elementwise_form
from dragonc.rewrite.scans.recurrence import Recurrence, recognise, separate_readouts, stand_in
from dragonc.rewrite.scans.sequential import keep_sequential
from dragonc.rewrite.scans.update import NotAffine

# Besides the user's choices, tests ask for "quadratic" or for a chunk length.
Requested: TypeAlias = str | int

_CHUNK_OF_FORM = {"chunked": DEFAULT_CHUNK, "quadratic": None}
# A carry that stays sequential beside a chunked one is stored at every step, so it must be this much smaller.
_SMALL_CARRY_RATIO = 4


@dataclass
class FormChooser:
    sizes: SizeFacts
    precision: DType
    requested: Requested
    rates: ScanRates = TYPICAL_RATES
    derivatives: int = 0
    chosen: list[tuple[Note, ScanForm]] = field(default_factory=list)

    def apply(self, roots: Sequence[Tensor]) -> list[Tensor]:
        return rewrite_scans(roots, self._rewritten)

    def _rewritten(self, scan: Scan, results: list[Result]) -> list[Tensor]:
        body = _UnrolledBody(scan, results)
        solved, reason = self._solvable_carries(body)
        rest = [carry for carry in scan.carries if carry not in solved]
        sequential = ScanForm(ScanKind.SEQUENTIAL, f"sequential: {reason}")
        if not solved or not self._are_small(rest, list(solved)):
            sequential = elementwise_form(scan, self.requested) or sequential
            self.chosen.append((scan.note, sequential))
            return keep_sequential(scan, results, sequential, self.sizes)
        sequential = elementwise_form(restricted(scan, rest, sequential), self.requested) or sequential
        tensors, forms = body.solve(solved, restricted(scan, rest, sequential), self)
        self.chosen += [(scan.note, form) for form in forms + [sequential] * bool(rest)]
        return tensors

    def _solvable_carries(self, body: "_UnrolledBody") -> tuple[dict[Carry, tuple[Recurrence, Form]], str]:
        """Return those that can leave the scan, and why the others cannot. A carry leaves after all that read it."""
        scan = body.scan
        needs = {c: carries_in(scan.loop, [update]) for c, update in zip(scan.carries, scan.updates, strict=True)}
        solved: dict[Carry, tuple[Recurrence, Form]] = {}
        reasons: dict[Carry, str] = {}
        while ready := [
            carry
            for carry in needs
            if carry not in reasons and not any(carry in needs[other] for other in needs if other is not carry)
        ]:
            for carry in sorted(ready, key=lambda carry: -self.sizes.elements(carry.shape)):
                try:
                    recurrence = body.recurrence(carry, (other for other, _ in solved.values()))
                    solved[carry] = recurrence, self._form_of(recurrence, bool(scan.segments))
                    del needs[carry]
                except NotAffine as obstacle:
                    reasons[carry] = str(obstacle)
        if not reasons:
            return solved, f"{' and '.join(carry.name for carry in needs)} depend on each other"
        return solved, reasons[max(reasons, key=lambda carry: self.sizes.elements(carry.shape))]

    def _form_of(self, recurrence: Recurrence, has_segments: bool) -> Form:
        requested = self.requested
        if requested == "sequential":
            raise NotAffine("as requested")
        if recurrence.read_entrywise:
            raise NotAffine(f"{recurrence.history.name} is read entry by entry")
        if requested != "auto":
            if recurrence.correction:
                return Form(requested if isinstance(requested, int) else chunk_for(recurrence.correction))
            length = requested if isinstance(requested, int) else _CHUNK_OF_FORM[requested]
            return Form(length or DEFAULT_CHUNK if has_segments else length)
        form = cheapest_form(recurrence, self.sizes, self.precision, self.rates, has_segments)
        if form is None:
            raise NotAffine(f"at these sizes, chunking {recurrence.history.name} would cost more than it saves")
        return form

    def _are_small(self, rest: Sequence[Carry], solved: Sequence[Carry]) -> bool:
        largest = max(self.sizes.elements(carry.shape) for carry in solved)
        return all(self.sizes.elements(carry.shape) * _SMALL_CARRY_RATIO <= largest for carry in rest)


class _UnrolledBody:
    """A scan's updates and stacked values for all steps at once, in terms of stand-ins for its carries."""

    def __init__(self, scan: Scan, results: list[Result]) -> None:
        self.scan, self.results = scan, results
        values = [*scan.updates, *stacked_values(results)]
        body = [*values, *nodes_in(scan.loop, values)]
        taken = {child for node in body for child in node.children if isinstance(child, Axis)}
        self.t = fresh_axis(scan.loop.name, scan.loop.length, taken.union(*map(axes_of, values)))
        self.history = {carry: stand_in(carry) for carry in scan.carries}
        lifting = Lifting(scan, Scopes(), self.t)
        lifting.lifted.update(self.history.items())
        lifted = [lifting.lift(value) for value in values]
        self.unrolled = dict(zip(values, separate_readouts(lifted, lifted[: len(scan.updates)]), strict=True))

    def recurrence(self, carry: Carry, others: Iterable[Recurrence]) -> Recurrence:
        scan = self.scan
        position = scan.carries.index(carry)
        users = [*stacked_values(self.results), *scan.updates[:position], *scan.updates[position + 1 :]]
        update, init = self.unrolled[scan.updates[position]], scan.inits[position]
        wants_final = Final(scan, position) in self.results
        claimed = {readout.tensor for other in others for readout in other.readouts}
        unrolled = [self.unrolled[user] for user in users]
        return recognise(self.history[carry], update, init, self.t, unrolled, wants_final, claimed)

    def solve(
        self, solved: dict[Carry, tuple[Recurrence, Form]], rest: Scan, chooser: FormChooser
    ) -> tuple[list[Tensor], list[ScanForm]]:
        """The scan's results, and the forms they took."""
        targets: dict[Tensor, Tensor] = {self.history[carry]: Stack(rest, carry) for carry in rest.carries}
        taken = [axis for recurrence, _ in solved.values() for axis in _axes_in(recurrence)]
        chunkings = {
            form.length: Chunks(self.scan, self.t, form.length, taken, chooser.precision, chooser.derivatives)
            for _, form in solved.values()
        }
        finals: dict[Carry, Tensor] = {}
        for carry, (recurrence, form) in solved.items():
            solution = solve_by_contractions(recurrence, chunkings[form.length])
            finals[carry] = solution.final
            targets |= solution.replacements
        tensors = [
            self.unrolled[r.value]
            if isinstance(r, Stack)
            else finals.get(self.scan.carries[r.position]) or moved(r, rest)
            for r in self.results
        ]
        return redirect(tensors, targets, lambda node: node.loops), list(
            dict.fromkeys(form_of(recurrence, chunkings[form.length]) for recurrence, form in solved.values())
        )


def _axes_in(recurrence: Recurrence) -> list[Axis]:
    sums = [readout.tensor for readout in recurrence.readouts]
    repeats = [axis for write in recurrence.writes for axis in write.over]
    if recurrence.correction and recurrence.correction.slot:
        repeats.append(recurrence.correction.slot)
    return [*recurrence.axes, *repeats, *(axis for total in sums for axis in total.axes + total.over)]
