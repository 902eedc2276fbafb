"""Checks the invariants of the IR. A failure is a fault in the compiler, not in the user's program."""

from collections.abc import Iterator

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Node, Ranking, Read, Reduce, Scan, Scatter, Update
from dragonc.ir.primitives import PRIMITIVES, REDUCTIONS
from dragonc.ir.program import Program
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import Kind


class InvalidIR(AssertionError):
    pass


def verify(program: Program) -> None:
    for node in all_nodes(program.roots):
        for fault in _faults(node, program):
            raise InvalidIR(f"{fault}: {node!r}")
    for output in program.outputs:
        if output.tensor.loops:
            raise InvalidIR(f"output {output.name} depends on the inside of a scan")
        if output.tensor.kind is not output.dtype.kind:
            raise InvalidIR(f"output {output.name} is not of the kind of {output.dtype}")


def _closure_faults(bound: tuple[Axis, ...], *exprs: Expr) -> Iterator[str]:
    if len(set(bound)) < len(bound):
        yield "an axis is bound twice"
    if any(not expr.free <= set(bound) for expr in exprs):
        yield "an axis is not bound"


def _index_faults(indices: tuple[Expr, ...], rank: int) -> Iterator[str]:
    if len(indices) != rank or any(index.kind is not Kind.INT for index in indices):
        yield "one integer index is needed for each axis"


def _faults(node: Node, program: Program) -> Iterator[str]:
    match node:
        case Input() if node not in program.inputs:
            yield "not an input of the program"
        case Apply(op, args):
            kinds = {arg.kind for arg in (args[1:] if op == "where" else args)}
            if len(args) != PRIMITIVES[op].arity or len(kinds) > 1 or min(kinds) < PRIMITIVES[op].least:
                yield "wrong operands"
            if op == "where" and args[0].kind is not Kind.BOOL:
                yield "the condition is not boolean"
        case Read(tensor, indices):
            yield from _index_faults(indices, len(tensor.shape))
        case Compute(axes, body):
            yield from _closure_faults(axes, body)
        case Reduce(op, axes, over, body):
            yield from _closure_faults(axes + over, body)
            if op not in REDUCTIONS or body.kind is Kind.BOOL or not over:
                yield "not a reduction"
        case Scatter(dims, over, indices, body):
            yield from _closure_faults(over, body, *indices)
            yield from _index_faults(indices, len(dims))
        case Update(base, over, indices, body):
            yield from _closure_faults(over, body, *indices)
            yield from _index_faults(indices, len(base.shape))
            if not isinstance(base, Input | Update) or body.kind is not base.kind or node.loops:
                yield "not an update of an argument"
        case Ranking(axes, along, body):
            yield from _closure_faults((*axes, along), body)
        case Scan(loop, _, carries, inits, updates, segments=segments):
            leading = (segments.count,) if segments else ()
            for carry, init, update in zip(carries, inits, updates, strict=True):
                if carry.loop is not loop or loop in init.loops:
                    yield "a carry belongs to another loop, or its initial value to this one"
                keeps_shape = carry.shape == update.shape and init.shape == (*leading, *carry.shape)
                if not (keeps_shape and carry.kind == init.kind == update.kind):
                    yield f"{carry.name} changes its shape or kind"
