"""Marks the quotients that feed a rounding, so that quantisers agree across targets.

    before: round(x[i] / scale)
    after:  round(div_exact(x[i], scale))

Numerical condition: none. A marked quotient is exact whenever f32 holds it, and no other rule moves its divisor.
"""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Compute, Final, Node, Read, Reduce, Scan, Stack, Tensor
from dragonc.ir.primitives import CASTS, FLOAT_FUNCTIONS, ROUNDINGS
from dragonc.ir.scalars import apply
from dragonc.ir.traverse import all_nodes, postorder, rebuild
from dragonc.ir.types import Kind

_ROUNDS = {*ROUNDINGS, "floordiv", "mod", *(name for name, dtype in CASTS.items() if dtype.kind is Kind.INT)}


def mark_exact_quotients(roots: Sequence[Tensor]) -> list[Tensor]:
    nodes = all_nodes(roots)
    rounded: list[Node] = [arg for node in nodes if isinstance(node, Apply) and node.op in _ROUNDS for arg in node.args]
    carried: dict[Node, Sequence[Node]] = {
        carry: sources
        for scan in nodes
        if isinstance(scan, Scan)
        for carry, *sources in zip(scan.carries, scan.inits, scan.updates, strict=True)
    }
    feeding = postorder(rounded, lambda node: carried.get(node) or _exact_sources(node))
    quotients = {node for node in feeding if isinstance(node, Apply) and node.op == "div"}
    if not quotients:
        return list(roots)
    done: dict = {}
    for node in nodes:
        exact = isinstance(node, Apply) and node in quotients
        done[node] = apply("div_exact", *(done[arg] for arg in node.children)) if exact else rebuild(node, done)
    return [done[root] for root in roots]


def _exact_sources(node: Node) -> Sequence[Node]:
    """Return what flows into a float without passing a step that is inexact anyway."""
    match node:
        case Apply(op, args) if node.kind is Kind.FLOAT and op not in FLOAT_FUNCTIONS:
            return args
        case Read(tensor):
            return [tensor]
        case Compute(body=body) | Reduce(op="max" | "min", body=body):
            return [body]
        case Stack(_, value):
            return [value]
        case Final(scan, position):
            return [scan.carries[position]]
    return []
