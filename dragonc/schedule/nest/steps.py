"""Decides whether a kernel may run the steps of its scans a tile at a time.

before: s steps to exp(g) * s + x
after:  s steps by scale exp(g) and offset x, so the serial variable may have lanes
"""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from dragonc.ir.analysis.affine import affine_step
from dragonc.ir.nodes import Expr
from dragonc.ir.scan_forms import ScanKind
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.schedule.nest.nodes import DoesNotFuse, Nest, NestScan, ScanState

_MOST_STEPS = 8192


def settle_steps(nest: Nest) -> None:
    """Give the serial variable its limits, and order the recurrences so that each follows those that it reads."""
    if not nest.recurrences:
        return
    assert nest.serial is not None
    periods = {entry.period for entry in nest.recurrences if entry.period}
    if len(periods) > 1:
        raise DoesNotFuse
    entries = _with_steps(nest) if all(scan.form.is_elementwise for scan in nest.scans) else None
    if entries is None:
        if periods:
            _prepare_replay(nest)
        return
    nest.recurrences = entries
    is_forced = any(scan.form.kind is ScanKind.PARALLEL for scan in nest.scans)
    most = min([_MOST_STEPS, *periods, *(write.period for write in nest.writes if write.period)])
    least = max([2 if is_forced else 1, *periods])
    if least > most:
        raise DoesNotFuse
    nest.limits[nest.serial] = least, most


def states_in(*exprs: Expr) -> list[ScanState]:
    return [part for part in subexpressions(*exprs) if isinstance(part, ScanState)]


def _with_steps(nest: Nest) -> list[NestScan] | None:
    entries, needs = {}, {}
    for entry in nest.recurrences:
        dependent: set[Expr] = {entry.state}
        for part in subexpressions(entry.updated):
            if not dependent.isdisjoint(part.operands):
                dependent.add(part)
        if not (step := affine_step(entry.updated, entry.state, dependent.__contains__)):
            return None
        entries[entry.state] = replace(entry, step=step, exclusive=_needs_state_before(entry, nest))
        needs[entry.state] = [state for state in states_in(entry.updated) if state is not entry.state]
    try:
        return [entries[state] for state in TopologicalSorter(needs).static_order()]
    except CycleError:
        return None


def is_scanned(entry: NestScan, nest: Nest) -> bool:
    """Return False for a total of which only the end is read, since a reduction of each tile gives that."""
    is_read = not {entry.state, entry.updated}.isdisjoint(_parts_that_others_read(entry, nest))
    return is_read or bool(entry.period) or not (entry.step and entry.step.only_accumulates)


def _parts_that_others_read(entry: NestScan, nest: Nest) -> list[Expr]:
    """Return what the kernel computes apart from the inside of this recurrence's update."""
    goals = [expr for write in nest.writes if not write.period for expr in (write.value, *write.indices)]
    goals += [other.updated for other in nest.recurrences if other is not entry]
    return postorder(goals, lambda part: () if part is entry.updated else part.operands)


def _needs_state_before(entry: NestScan, nest: Nest) -> bool:
    return entry.updated.free != entry.state.free or entry.state in _parts_that_others_read(entry, nest)


def _prepare_replay(nest: Nest) -> None:
    """A period is replayed ahead of the other scans' steps, into scratch that no other program may share."""
    own = {entry.state for entry in nest.recurrences if entry.period}
    # Only the lesser states are repeated, so that none takes more scratch than one with all their variables would.
    spanned = {variable for state in own for variable in state.variables} | {nest.segment}
    nest.whole.update({variable: None for variable in nest.grid if variable not in spanned})
    for position, entry in enumerate(nest.recurrences):
        if entry.period:
            if not own.issuperset(states_in(entry.updated)):
                raise DoesNotFuse
            copies = (v for v in nest.grid if v not in nest.whole and v not in entry.state.variables)
            nest.recurrences[position] = replace(entry, copies=tuple(copies))
