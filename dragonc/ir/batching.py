"""Gives an op a first axis along which it maps, as its author could have.

    before: y[t, n] = sum[e](x[t, e] * w[e, n])
    after:  y[b, t, n] = sum[e](x[b, t, e] * w[e, n])        with x batched

Only the tensors that depend on a batched argument gain the axis, so the rest is computed once for all samples.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dragonc.errors import ArgumentError
from dragonc.ir.analysis.dependence import Dependence
from dragonc.ir.dims import Dim
from dragonc.ir.nodes import (
    Axis,
    Carry,
    Compute,
    Final,
    Input,
    Node,
    Ranking,
    Read,
    Reduce,
    Scan,
    Scatter,
    Stack,
    Tensor,
)
from dragonc.ir.program import Program
from dragonc.ir.signature import Definition, Parameter
from dragonc.ir.tensors import axes_of, compute, note_of, read
from dragonc.ir.traverse import rebuild


@dataclass(frozen=True)
class BatchedDefinition(Definition):
    """It keeps what it was made from, to be saved as that."""

    original: Definition = field(compare=False, repr=False)
    names: tuple[str, ...] = field(compare=False, repr=False)


def batch_definition(definition: Definition, names: Collection[str], size: Dim) -> BatchedDefinition:
    """Return the op whose parameters `names` and whose results have a first axis of `size`, a size that it lacks.

    The op has no `inout` parameter.
    """
    signature, program = definition.signature, definition.program
    given = [node for node in program.inputs if node.name in names]
    batching = _Batching(signature.name, [*program.inputs, *program.roots], given, Axis("batch", size, 0))
    outputs = (
        replace(output, tensor=batching.batched(output.tensor), packed_axis=_shifted(output.packed_axis))
        for output in program.outputs
    )
    signature = replace(
        signature,
        name=f"{signature.name}_vmap",
        parameters=tuple(_batched_parameter(p, size) if p.name in names else p for p in signature.parameters),
        results=tuple(_batched_parameter(result, size) for result in signature.results),
    )
    inputs = tuple(batching.done[node] for node in program.inputs)
    batched = tuple(parameter.name for parameter in signature.parameters if parameter.name in names)
    return BatchedDefinition(signature, Program(inputs, tuple(outputs), program.precision), definition, batched)


def batch_roots(roots: Sequence[Tensor], varying: Input, axis: Axis) -> tuple[Input, list[Tensor]]:
    """Return the input and the roots with `axis` in front. They do not bind it yet, and no offsets vary."""
    batching = _Batching("", [varying, *roots], [varying], axis)
    return batching.done[varying], [batching.batched(root) for root in roots]


def _shifted(axis: int | None) -> int | None:
    return None if axis is None else axis + 1


def _batched_parameter(parameter: Parameter, size: Dim) -> Parameter:
    return replace(
        parameter,
        shape=(size, *parameter.shape),
        packed_axis=_shifted(parameter.packed_axis),
        broadcast=tuple((axis + 1, own) for axis, own in parameter.broadcast),
    )


class _Batching:
    """In `done`, a tensor that varies along the batch has it as its first axis, and an expression has `axis` free."""

    def __init__(self, op: str, tensors: Sequence[Tensor], given: Sequence[Input], axis: Axis) -> None:
        dependence = Dependence(tensors)
        self._axis, self._varying = axis, dependence.dependents(given)
        self.done: dict[Node, Any] = {}
        for node in dependence.nodes:
            if isinstance(node, Scan) and node.segments and node.segments.offsets in self._varying:
                sources = dependence.sources([node.segments.offsets])
                name = next(argument.name for argument in given if argument in sources)
                raise ArgumentError(
                    f"{op}: argument '{name}' gives the offsets of a scan, so it cannot differ along a vmap; "
                    "share it with in_dims=None, or pack the batch into one sequence"
                )
            self.done[node] = self._mapped(node)

    def batched(self, tensor: Tensor) -> Tensor:
        """Return the tensor with the batch first, whether it varies or not."""
        if tensor in self._varying:
            return self.done[tensor]  # type: ignore[no-any-return]
        axes = axes_of(tensor)
        return compute((self._axis, *axes), read(self.done[tensor], axes), note_of(tensor))

    def _mapped(self, node: Node) -> Node:
        done = self.done
        match node:
            case Scan():
                return self._scan(node)
            case Read(tensor, indices) if tensor in self._varying:
                return read(done[tensor], [self._axis, *(done[index] for index in indices)])
            case Tensor() if node in self._varying:
                return self._tensor(node)
        return rebuild(node, done)

    def _tensor(self, tensor: Tensor) -> Tensor:
        batch = self._axis
        match rebuilt := rebuild(tensor, self.done):
            case Input(name, dims, dtype, packed_axis):
                return Input(name, (batch.size, *dims), dtype, _shifted(packed_axis))
            case Carry(loop, slot, dims, element, name):
                return Carry(loop, slot, (batch.size, *dims), element, name)
            case Compute(axes, body, note, keep):
                return Compute((batch, *axes), body, note, keep)
            case Reduce(op, axes, over, body, note):
                return Reduce(op, (batch, *axes), over, body, note)
            case Ranking(axes, along, body, note):
                return Ranking((batch, *axes), along, body, note)
            case Scatter(dims, over, indices, body, note):
                return Scatter((batch.size, *dims), (batch, *over), (batch, *indices), body, note)
            case Final(scan) if scan.segments is None:
                return rebuilt
            case Final() | Stack():  # The segment or the step comes before the carry's own axes.
                first, *rest = axes_of(tensor)
                return _swapped(rebuilt, (first, batch, *rest))
        raise AssertionError(type(tensor))

    def _scan(self, scan: Scan) -> Scan:
        inits, updates = [], []
        for carry, init, update in zip(scan.carries, scan.inits, scan.updates, strict=True):
            if carry not in self._varying:
                inits.append(self.done[init])
                updates.append(self.done[update])
                continue
            start = self.batched(init)
            inits.append(_swapped(start, (self._axis, *axes_of(init))) if scan.segments else start)
            updates.append(self.batched(update))
        carries, segments = (
            tuple(self.done[carry] for carry in scan.carries),
            scan.segments and self.done[scan.segments],
        )
        return Scan(scan.loop, scan.reverse, carries, tuple(inits), tuple(updates), scan.note, scan.form, segments)


def _swapped(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Return the tensor, which `axes` span, with the first two exchanged."""
    return compute((axes[1], axes[0], *axes[2:]), read(tensor, axes), note_of(tensor))
