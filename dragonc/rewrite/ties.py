"""Makes values that the source computes once, and then compares or subtracts, have the same bits for every reader.

    before: x[i] * w[i] == max[j](x[j] * w[j])
    after:  u[i] == max[j](u[j]), with u[i] = x[i] * w[i] stored

Computed again in another place, a value may round differently, as when its last product is fused with a subtraction.
Then `x == max(x)` finds no maximum, and `u[i] - u[j]` is not 0 where `i == j`.

Numerical condition: none. It only forbids recomputing and rounding.
"""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Node, Read, Reduce, Tensor
from dragonc.ir.primitives import COMPARISONS
from dragonc.ir.scalars import apply
from dragonc.ir.tensors import compute, is_inlinable, read, unfold
from dragonc.ir.traverse import subexpressions, substitute, transform
from dragonc.ir.types import Kind

_DEEPEST_NAME = 3


def share_compared_values(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(roots, _shared)


def _shared(node: Node) -> Expr | None:
    match node:
        case Apply("sub", (a, b)) | Apply("add", (a, Apply("neg", (b,))) | (Apply("neg", (b,)), a)):
            return _pairwise_difference(a, b) if node.kind is Kind.FLOAT else None
    if not (isinstance(node, Apply) and node.op in COMPARISONS and node.args[0].kind is Kind.FLOAT):
        return None
    a, b = node.args
    if pair := _over_one_tensor(a, b):
        return apply(node.op, *pair)
    return apply(node.op, *reversed(pair)) if (pair := _over_one_tensor(b, a)) else None


def _pairwise_difference(a: Expr, b: Expr) -> Expr | None:
    """The differences between all pairs of a tensor's entries far outnumber the entries, so storing costs little."""
    if not (isinstance(a, Read) and isinstance(b, Read) and a.tensor is b.tensor) or a.free == b.free:
        return None
    tensor = a.tensor
    if not isinstance(tensor, Compute | Reduce) or _is_stored(a) or tensor.loops or a.free < b.free or b.free < a.free:
        return None
    kept = compute(tensor.axes, Read(tensor, tensor.axes), tensor.note, keep=True)
    return read(kept, a.indices) - read(kept, b.indices)


def _over_one_tensor(value: Expr, extreme: Expr) -> tuple[Expr, Expr] | None:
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
