"""Counts the floating-point operations of an op's matrix products, by the conventions of torch's `FlopCounterMode`.

The count is of the formula as written, so it is the same on every target. A gradient costs each product once more for
each operand that needs one. What a backward pass computes again is not counted.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.ir.analysis.dependence import Dependence
from dragonc.ir.analysis.zeros import selected
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Apply, Expr, Read, Reduce
from dragonc.ir.program import Program
from dragonc.ir.traverse import all_nodes, postorder, subexpressions


class _Product(NamedTuple):
    tensor: Reduce
    operands: list[Expr]
    flops: int


def forward_flops(source: Source, variant: Variant, sizes: Mapping[str, int]) -> int:
    """A `vjp` op counts as the backward pass of the op that it came from."""
    if not source.derivatives:
        return sum(product.flops for product in _products(pipeline.marked(source, variant), sizes))
    last = source.derivatives[-1]
    used = [result for result, cotangent in last.cotangents if cotangent.name not in variant.absent]
    primal = replace(source, derivatives=source.derivatives[:-1])
    return backward_flops(primal, variant, sizes, [name for _, name in last.wrt], used)


def backward_flops(
    source: Source, variant: Variant, sizes: Mapping[str, int], wrt: Collection[str], used: Collection[str]
) -> int:
    """Count the gradients of `wrt`, given cotangents for the results `used`."""
    program = pipeline.marked(source, variant)
    dependence = Dependence(program.roots, differentiable=True)
    reached = dependence.sources(output.tensor for output in program.outputs if output.name in used)
    needing = dependence.dependents(node for node in program.inputs if node.name in wrt)
    # Further factors only scale one of the two operands.
    return sum(
        product.flops * min(sum(operand in needing for operand in product.operands), 2)
        for product in _products(program, sizes)
        if product.tensor in reached
    )


def _products(program: Program, sizes: Mapping[str, int]) -> Iterator[_Product]:
    """A summed term is a product if its factors along the sum differ in their axes, as a matrix and a vector do."""
    for node in all_nodes(program.roots):
        if not (isinstance(node, Reduce) and node.op == "sum"):
            continue
        for term in _parts(node.body, ("add", "sub")):
            operands = [
                factor
                for factor in _parts(term, ("mul",))
                if any(
                    isinstance(part, Read) and not part.free.isdisjoint(node.over) for part in subexpressions(factor)
                )
            ]
            if len({operand.free for operand in operands}) > 1:
                dims = [*(axis.size for axis in term.free), *(loop.length for loop in node.loops)]
                yield _Product(node, operands, 2 * prod(extent(dim, sizes) for dim in dims))


def _parts(expr: Expr, joined_by: Collection[str]) -> list[Expr]:
    """Return the terms or the factors, without their signs, divisors and guards."""

    def inner(part: Expr) -> Sequence[Expr]:
        match part:
            case Apply(op, args) if op in joined_by:
                return args
            case Apply("neg" | "div", (first, *_)):
                return [first]
        return [picked.value] if (picked := selected(part)) else []

    return [part for part in postorder([expr], inner) if not inner(part)]
