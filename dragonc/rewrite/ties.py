"""Makes values that the source computes once, and then compares or subtracts, have the same bits for every reader.

    before: x[i] * w[i] == max[j](x[j] * w[j])
    after:  u[i] == max[j](u[j]), with u[i] = x[i] * w[i] stored

Computed again in another place, a value may round differently, as when its last product is fused with a subtraction.
Then `x == max(x)` finds no maximum, and `u[i] - u[j]` is not 0 where `i == j`. The other readers of an
element-wise `u` get the stored copy too, since near entries magnify a disagreement. Those of a reduction may fuse it.

Numerical condition: none. It only forbids recomputing and rounding.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Node, Read, Reduce, Tensor
from dragonc.ir.primitives import COMPARISONS
from dragonc.ir.scalars import apply
from dragonc.ir.tensors import compute, is_inlinable, read, unfold
from dragonc.ir.traverse import all_nodes, postorder, rebuild, subexpressions, substitute, transform
from dragonc.ir.types import Kind

_DEEPEST_NAME = 3


def share_compared_values(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(_keep_subtracted(roots), _shared)


def _keep_subtracted(roots: Sequence[Tensor]) -> list[Tensor]:
    """The differences between all pairs of a tensor's entries far outnumber the entries, so storing costs little."""
    nodes = all_nodes(roots)
    subtracted = {entry.tensor for node in nodes for entry in _subtracted_pairwise(node)}
    done: dict[Node, Any] = {}
    for node in nodes:
        new = rebuild(node, done)
        done[node] = _kept(new) if node in subtracted and isinstance(new, Compute) else new
    return [done[root] for root in roots]


def _kept(tensor: Compute | Reduce) -> Tensor:
    return compute(tensor.axes, Read(tensor, tensor.axes), tensor.note, keep=True)


def _subtracted_pairwise(node: Node) -> Iterator[Read]:
    """Yield `u[i]` and `u[j]`, if the node is `f(u[i]) - f(u[j])` and `u` is not stored yet."""
    match node:
        case Apply("sub", (a, b)) | Apply("add", (a, Apply("neg", (b,))) | (Apply("neg", (b,)), a)):
            for x, y in postorder([(a, b)] if node.kind is Kind.FLOAT else [], _counterparts):
                if not (isinstance(x, Read) and isinstance(y, Read) and x.tensor is y.tensor):
                    continue
                if x.free - y.free and y.free - x.free and not (_is_stored(x) or x.tensor.loops):
                    yield from (x, y)


def _counterparts(pair: tuple[Expr, Expr]) -> list[tuple[Expr, Expr]]:
    a, b = pair
    is_alike = isinstance(a, Apply) and isinstance(b, Apply) and a is not b and a.op == b.op
    return [(x, y) for x, y in zip(a.operands, b.operands, strict=True) if x.kind is Kind.FLOAT] if is_alike else []


def _shared(node: Node) -> Expr | None:
    entries = _subtracted_pairwise(node)
    copies = {entry: read(_kept(entry.tensor), entry.indices) for entry in entries if isinstance(entry.tensor, Reduce)}
    if copies and isinstance(node, Expr):
        return substitute(node, copies)
    if not (isinstance(node, Apply) and node.op in COMPARISONS and node.args[0].kind is Kind.FLOAT):
        return None
    a, b = node.args
    if pair := over_one_tensor(a, b):
        return apply(node.op, *pair)
    return apply(node.op, *reversed(pair)) if (pair := over_one_tensor(b, a)) else None


def over_one_tensor(value: Expr, extreme: Expr) -> tuple[Expr, Expr] | None:
    """Return both as reads of one stored tensor and of its extreme, if the value is among those that compete."""
    if isinstance(extreme, Apply) and extreme.op == "stop_grad":
        extreme = extreme.args[0]
    if not (isinstance(extreme, Read) and isinstance(extreme.tensor, Reduce) and extreme.tensor.op != "sum"):
        return None
    best = extreme.tensor
    for body in _spellings(best.body):
        for part in [body, *(body.args[1:] if isinstance(body, Apply) and body.op == "where" else ())]:
            at = next(filter(None, (_instance(part, spelling) for spelling in _spellings(value))), None)
            if at and _is_stored(part):
                return None
            if at:
                axes = tuple(axis for axis in best.axes + best.over if axis in part.free)
                kept = compute(axes, part, best.note.renamed(f"{best.label}_of"), keep=True)
                reduced = Reduce(best.op, best.axes, best.over, substitute(body, {part: read(kept, axes)}), best.note)
                return read(kept, [at[axis] for axis in axes]), read(reduced, extreme.indices)
    return None


def _is_stored(expr: Expr) -> bool:
    tensor = expr.tensor if isinstance(expr, Read) else None
    return isinstance(tensor, Input) or (isinstance(tensor, Compute) and tensor.keep)


def _spellings(expr: Expr) -> list[Expr]:
    found = [expr]
    while len(found) <= _DEEPEST_NAME and is_inlinable(last := found[-1]):
        found.append(unfold(last))
    return found


def _instance(pattern: Expr, expr: Expr) -> dict[Axis, Expr] | None:
    """Return the values of the pattern's axes that turn it into `expr`."""
    matched = {pattern: expr}
    for part in reversed(subexpressions(pattern)):
        if part in matched:
            for operand, counterpart in zip(part.operands, matched[part].operands, strict=False):
                matched.setdefault(operand, counterpart)
    at = {axis: value for axis, value in matched.items() if isinstance(axis, Axis) and value.kind is Kind.INT}
    return at if len(at) == len(pattern.free) and substitute(pattern, at) is expr else None
