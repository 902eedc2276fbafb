"""The op that one device runs under a rule.

    before: y = sum[e < E](x[e] * w[e]) / E + bias
    after:  y = sum[e < E_shard](x[e] * w[e]) / E + where(rank == 0, bias, 0)

Sizes and indices keep their values, so means, masks and random numbers are those of the whole op.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dragonc.ir.dims import symbol, symbols
from dragonc.ir.nodes import Compute, Expr, Final, Loop, Node, Reduce, Tensor
from dragonc.ir.scalars import apply, guarded
from dragonc.ir.signature import Definition, Parameter, Signature
from dragonc.ir.tensors import axes_of, compute, note_of, read
from dragonc.ir.traverse import reads
from dragonc.ir.types import DType
from dragonc.sharding.classes import size_of
from dragonc.sharding.linear import with_constant_terms
from dragonc.sharding.resizing import Share, resized
from dragonc.sharding.rules import Rule, Whole


class LocalOp(NamedTuple):
    """For each class that the rule cuts, `sizes` names the size of the share and `firsts` a parameter for its start.

    The parameter `shape` has no elements, and gives the op all its sizes. `loops` are those of the rule's scans.
    """

    definition: Definition
    sizes: tuple[str, ...]
    firsts: tuple[str, ...]
    rank: Parameter
    shape: Parameter
    loops: tuple[Loop, ...]


def free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def names_in(signature: Signature) -> set[str]:
    declared = (*signature.parameters, *signature.results)
    return {*(each.name for each in declared), *symbols(*(dim for each in declared for dim in each.shape))}


def local_op(definition: Definition, rule: Rule, devices: int) -> LocalOp:
    """The definition has no consts and no `H|1` axes left. The caller checks its conditions, on the whole sizes."""
    signature, program = definition.signature, definition.program
    taken = names_in(signature)
    stems = [next(iter(symbols(size_of(member))), "size") for member in rule.cut]
    sizes = tuple(free_name(f"{stem}_shard", taken) for stem in stems)
    firsts = [Parameter(free_name(f"first_{stem}", taken), DType.I32) for stem in stems]
    rank = Parameter(free_name("rank", taken), DType.I32)
    whole = symbols(*(dim for each in (*signature.parameters, *signature.results) for dim in each.shape))
    shape = Parameter(free_name("sizes", taken), DType.BOOL, (0, *map(symbol, (*whole, *sizes))))
    shares = {
        m: Share(symbol(size), read(first.input, ())) for m, size, first in zip(rule.cut, sizes, firsts, strict=True)
    }

    def on_device(number: int, value: Expr) -> Expr:
        return guarded(apply("eq", read(rank.input, ()), number), value)

    def only_on(number: int, tensor: Tensor) -> Tensor:
        axes = axes_of(tensor)
        return compute(axes, on_device(number, read(tensor, axes)), note_of(tensor))

    def as_partial_sum(old: Tensor, new: Any, done: Mapping[Node, Any]) -> Tensor:
        if isinstance(old, Final) and old in rule.partial:
            return only_on(0 if old.scan.reverse else devices - 1, new)
        if isinstance(old, Compute | Reduce) and any(each.tensor in rule.partial for each in reads(old)):
            parts = {done[tensor] for tensor in rule.partial if tensor in done}
            body = with_constant_terms(new.body, parts, lambda term: on_device(0, term))
            return new.with_children([body, *new.children[1:]])  # type: ignore[no-any-return]
        return new  # type: ignore[no-any-return]

    done = resized(rule.classes, shares, as_partial_sum)
    roots = [done[root] for root in program.roots]
    for position, placement in enumerate(rule.results):
        if placement is Whole.PARTIAL_SUM and program.roots[position] not in rule.partial:
            roots[position] = only_on(0, roots[position])
    inputs = {node.name: done[node] for node in program.inputs}
    added = (*firsts, rank, shape)
    local = replace(
        signature,
        parameters=(*(replace(each, shape=inputs[each.name].shape) for each in signature.parameters), *added),
        results=tuple(replace(each, shape=root.shape) for each, root in zip(signature.results, roots, strict=False)),
        requirements=(),
        conditions=(),
    )
    program = replace(program.with_roots(roots), inputs=(*inputs.values(), *(each.input for each in added)))
    loops = tuple(done[scan.loop] for scan in rule.scans)
    return LocalOp(Definition(local, program), sizes, tuple(each.name for each in firsts), rank, shape, loops)
