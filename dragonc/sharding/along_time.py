"""Splits a scan's steps across devices, which exchange only states and transitions.

    first stage:  end = the last state of this device's steps, from 0;  transition = their map of a starting state
    last stage:   start = init;  for each earlier device r:  start = transition[r] @ start + end[r];  the op from start

The backward pass is the derivative of these stages, so it sends back only the gradients of the same tensors.
"""

from collections.abc import Sequence
from dataclasses import replace

from dragonc.ir import traverse
from dragonc.ir.nodes import Final, Loop, Scan, Step, Tensor
from dragonc.ir.program import Output
from dragonc.ir.scalars import apply, sum_of, where
from dragonc.ir.signature import Definition, Parameter
from dragonc.ir.tensors import axes_for, carry_like, compute, filled, read
from dragonc.ir.types import DType
from dragonc.sharding.local import free_name, names_in
from dragonc.sharding.transitions import Transition, transitions_of


def stages_along_time(definition: Definition, loops: Sequence[Loop], rank: Parameter, devices: int) -> list[Definition]:
    """Return an op for each loop, and then the op itself.

    Each takes the parameters of the one before, and then that one's results from all devices, stacked, by their names.
    """
    stages = []
    for loop in loops:
        signature, program = definition.signature, definition.program
        nodes = traverse.all_nodes(program.roots)
        scan = next(node for node in nodes if isinstance(node, Scan) and node.loop is loop)
        zeros = tuple(filled(init.shape, 0.0, scan.note) for init in scan.inits)
        transitions, taken = transitions_of(scan), names_in(signature)
        sent: list[Tensor] = [Final(_starting_from(scan, zeros), position) for position in range(len(zeros))]
        sent += [transition.tensor for transition in transitions]
        names = [f"{carry.name}_end" for carry in scan.carries]
        names += [f"{scan.carries[transition.target].name}_transition" for transition in transitions]
        results = [Parameter(free_name(name, taken), DType.F32, x.shape) for name, x in zip(names, sent, strict=True)]
        outputs = tuple(Output(result.name, tensor, DType.F32) for result, tensor in zip(results, sent, strict=True))
        summary = replace(signature, name=f"{signature.name}_summary", results=tuple(results))
        stages.append(Definition(summary, replace(program, outputs=outputs)))

        received = [replace(result, shape=(devices, *result.shape)) for result in results]
        inputs = [parameter.input for parameter in received]
        starts = _starts(scan, transitions, inputs, rank, devices)
        program = program.with_roots(traverse.replace(program.roots, {scan: _starting_from(scan, starts)}))
        definition = Definition(
            replace(signature, parameters=(*signature.parameters, *received)),
            replace(program, inputs=(*program.inputs, *inputs)),
        )
    return [*stages, definition]


def _starting_from(scan: Scan, inits: tuple[Tensor, ...]) -> Scan:
    return Scan(scan.loop, scan.reverse, scan.carries, inits, scan.updates, scan.note, scan.form, None)


def _starts(
    scan: Scan, transitions: Sequence[Transition], received: Sequence[Tensor], rank: Parameter, devices: int
) -> tuple[Tensor, ...]:
    """Return the state after the devices that run before this one."""
    loop = Loop.fresh("device", devices)
    device, own = Step(loop), read(rank.input, ())
    runs_before = apply("lt", own, device) if scan.reverse else apply("lt", device, own)
    states = tuple(
        carry_like(init, loop, carry.slot, carry.name) for init, carry in zip(scan.inits, scan.carries, strict=True)
    )
    maps = list(zip(transitions, received[len(states) :], strict=True))
    updates = []
    for target, state in enumerate(states):
        axes = axes_for(state.shape)
        kept = (t.applied(tensor, [device], states[t.source], axes) for t, tensor in maps if t.target == target)
        after = sum_of([*kept, read(received[target], [device, *axes])])
        updates.append(compute(axes, where(runs_before, after, read(state, axes)), scan.note.renamed(state.name)))
    joined = Scan(loop, scan.reverse, states, scan.inits, tuple(updates), scan.note, scan.form, None)
    return tuple(Final(joined, position) for position in range(len(states)))
