"""Runs a scan that no one kernel can run as a loop on the host, with a few launches for each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dragonc.ir.dims import symbol
from dragonc.ir.nodes import Carry, Expr, Final, Input, Node, Scan, Segments, Stack, Step, Tensor
from dragonc.ir.scalars import TRUE, apply, as_expr, in_range, where, zero
from dragonc.ir.segments import restarted
from dragonc.ir.tensors import filled, note_of
from dragonc.ir.traverse import replace_in_body
from dragonc.ir.types import COMPUTE_DTYPE
from dragonc.kernel_ir.kernel import Load, Role
from dragonc.kernel_ir.plan import PlanStep, Repeat
from dragonc.schedule.graph import Graph, Place
from dragonc.schedule.prepare.outline import outline_candidates
from dragonc.schedule.prepare.storage import dense_buffer

if TYPE_CHECKING:
    from dragonc.schedule.planner import Planner


def host_loop(
    planner: Planner,
    scan: Scan,
    wanted: list[Final | Stack],
    graph: Graph,
    place: Callable[[Tensor], Place],
    places: dict[Tensor, Place],
) -> list[PlanStep]:
    """Each state has two copies in memory: a step reads one and writes the other.

    Segments run one after another, since the host does not know their lengths.
    """
    loop = scan.loop
    counter = planner.names.fresh(f"{loop.name}_step") + ".count"
    done, length = as_expr(symbol(counter)), as_expr(loop.length)
    step = length - 1 - done if scan.reverse else done
    given = graph.given | {operand: place(operand) for result in wanted for operand in graph.operands(result)}
    stand_ins: dict[Step | Carry, Node] = {Step(loop): step}
    states = []
    for carry in scan.carries:
        dtype = COMPUTE_DTYPE[carry.kind]
        states.append(dense_buffer(planner.names.fresh(carry.name), Role.SCRATCH, dtype, (2, *carry.shape)))
        stand_ins[carry] = before = Input(states[-1].name, carry.shape, dtype, None)
        given[before] = Place(states[-1], (done % 2,))
    stacks = [result for result in wanted if isinstance(result, Stack)]
    finals = [result for result in wanted if isinstance(result, Final)]
    inits, values = list(scan.inits), [*scan.updates, *(stack.value for stack in stacks)]
    starts = [Place(state, (as_expr(0),)) for state in states]
    sinks = [Place(state, ((done + 1) % 2,)) for state in states]
    sinks += [Place(place(stack).buffer, (*place(stack).prefix, step)) for stack in stacks]
    if segments := scan.segments:
        inits = [filled(carry.shape, zero(carry.kind), note_of(carry)) for carry in scan.carries]
        values = restarted(scan, [*values, *(scan.updates[final.position] for final in finals)])
        for final in finals:
            shape = (segments.count + 1, *final.shape[1:])
            ends = dense_buffer(planner.names.fresh(final.label), Role.SCRATCH, COMPUTE_DTYPE[final.kind], shape)
            places[final] = Place(ends)
            inits.append(scan.inits[final.position])
            starts.append(Place(ends))
            sinks.append(Place(ends, (_row_of_step(segments, step, place(segments.numbers)),)))
    else:
        places.update({final: Place(states[final.position], (apply("relu", length) % 2,)) for final in finals})
    steps = planner.region(list(zip(inits, starts, strict=True)), Graph(given, graph.definitions))
    values = replace_in_body(values, loop, stand_ins)
    planner.host_forms.append(f"{scan.note.name}: {scan.form}; the host runs its steps")
    body = planner.region(list(zip(outline_candidates(values), sinks, strict=True)), Graph(given, graph.definitions))
    planner.host_forms.pop()
    return [*steps, Repeat(counter, loop.length, tuple(body))]


def _row_of_step(segments: Segments, step: Expr, numbers: Place) -> Expr:
    """Return the step's segment. Steps that have none get a spare row after the last."""
    number = Load(numbers.buffer, (*numbers.prefix, step), TRUE)
    return where(in_range(number, segments.count), number, segments.count)
