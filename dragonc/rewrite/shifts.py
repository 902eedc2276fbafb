"""Stops the gradient of a maximum that is subtracted only for the sake of range, as in a softmax.

    before: m = max[s](x[s]);  w[s] = exp(x[s] - m);  y[s] = w[s] / sum[u](w[u])
    after:  the same, with w[s] = exp(x[s] - stop_grad(m))

Move the maximum by a small amount and follow the effect: a value stays put, shifts by a multiple of the amount, or is
scaled by the exponential of one. If every result stays put, the maximum's gradient is exactly 0, and computing it
would take a comparison with every score.

Numerical condition: the results must be finite. Values keep their bits, and the gradient loses only terms that cancel.
Those terms also take up the rounding error of the others, which matters if something that a row's scores share, such
as a query, gets their sum. So in f32 such a maximum keeps its gradient, as long as its scores take at most 64 MiB. They
are then stored once, for the maximum and the exponent alike, so that no exponent is above 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonc.ir import traverse
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Expr, Node, Note, Read, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import TRUE, apply
from dragonc.ir.tensors import in_bounds, is_inlinable, outline, unfold
from dragonc.ir.traverse import all_nodes, rebuild, subexpressions, substitute
from dragonc.ir.types import DType, Kind
from dragonc.rewrite.masks import masked_weight, unmasked
from dragonc.rewrite.products import is_float_sum
from dragonc.rewrite.ties import over_one_tensor

_DEEPEST_SCORE = 3
_MOST_STORED_SCORES = 2**24


@dataclass(frozen=True)
class _Effect:
    """The value gains `rate * amount`, or with `scales` is multiplied by exp of that.

    In `amount`, a read of the maximum stands for how far that entry moved.
    """

    scales: bool
    rate: float
    amount: Expr

    def times(self, rate: float) -> "_Effect":
        return replace(self, rate=self.rate * rate)


class _Matters(Exception):
    """The effect is of no kind that could cancel later."""


def detach_shifts(roots: Sequence[Tensor], sizes: SizeFacts, precision: DType) -> list[Tensor]:
    nodes = all_nodes(roots)
    shifts = _idle_shifts(nodes, roots)
    if not shifts:
        return list(roots)
    needed = [node for node in nodes if precision is DType.F32 and node in shifts and _keeps_gradient(node, sizes)]
    shifts.difference_update(needed)
    done: dict = {}
    for node in nodes:
        done[node] = rebuild(node, done)
        if isinstance(node, Read) and node.tensor in shifts:
            done[node] = apply("stop_grad", done[node])
    roots = [done[root] for root in roots]
    for shift in reversed(needed):  # Changing a later one leaves the earlier ones as they are.
        roots = _over_stored_scores(roots, done[shift])
    return list(roots)


def _over_stored_scores(roots: Sequence[Tensor], shift: Reduce) -> list[Tensor]:
    """The differences get a tensor of their own, whose cotangent then goes whole to the scores and to the maximum."""
    roots = traverse.replace(roots, {node: weight for node in all_nodes(roots) if (weight := _masked(node, shift))})
    changes: dict[Node, Node] = {}
    note = Note(f"{shift.label}_shifted", shift.note.lines)
    for node in all_nodes(roots):
        match node:
            case Apply("sub", (score, Read(tensor) as top)) if tensor is shift:
                stored, greatest = over_one_tensor(score, top) or (score, None)
                if isinstance(greatest, Read) and changes.setdefault(shift, greatest.tensor) is greatest.tensor:
                    axes = [part for part in subexpressions(stored, greatest) if isinstance(part, Axis)]
                    changes[node] = outline(stored - greatest, axes, note)
    return traverse.replace(roots, changes)


def _masked(node: Node, shift: Reduce) -> Expr | None:
    """Repeat a score's mask around its exponential. Inside a stored tensor it would bound no loop and stop no NaN."""
    match node:
        case Apply("exp", (exponent,)):
            match unfold(exponent) if is_inlinable(exponent) else exponent:
                case Apply("sub", (score, Read(tensor) as top)) if tensor is shift:
                    condition = unmasked(score)[0]
                    return None if condition is TRUE else masked_weight(condition, exponent, top)
    return None


def _keeps_gradient(shift: Node, sizes: SizeFacts) -> bool:
    if not isinstance(shift, Reduce):
        return False
    bounds = [sizes.upper_bound(axis.size) for axis in shift.axes + shift.over]
    is_small = None not in bounds and math.prod(filter(None, bounds)) <= _MOST_STORED_SCORES
    return is_small and _shares_along(shift.body, shift.over)


def _shares_along(expr: Expr, over: Sequence[Axis], depth: int = _DEEPEST_SCORE) -> bool:
    """Return whether its values along `over` come from sums, or share any float but a scalar that scales them."""
    parts = subexpressions(expr)
    factors = [arg for part in parts if isinstance(part, Apply) and part.op in ("mul", "div") for arg in part.args]
    scales = set(subexpressions(*(factor for factor in factors if not factor.free)))
    return any(
        part.free.isdisjoint(over)
        or is_float_sum(part.tensor)
        or (depth > 0 and is_inlinable(part) and _shares_along(unfold(part), over, depth - 1))
        for part in parts
        if isinstance(part, Read) and part.kind is Kind.FLOAT and part not in scales
    )


def _is_candidate(node: Node) -> bool:
    """Return whether it is a maximum, or one that is clamped or made finite."""
    match node:
        case Reduce("max" | "min") if node.kind is Kind.FLOAT:
            return True
        case Compute(axes, Apply("maximum" | "minimum" | "where", args)):
            tensors = [arg.tensor for arg in args if isinstance(arg, Read) and len(arg.free) == len(axes)]
            return any(isinstance(tensor, Reduce) and _is_candidate(tensor) for tensor in tensors)
    return False


def _idle_shifts(nodes: Sequence[Node], roots: Sequence[Tensor]) -> set[Tensor]:
    """All the candidates are followed in one walk. Each is dropped where its effect cancels."""
    idle: set[Tensor] = set()
    effects: dict[Node, dict[Tensor, _Effect]] = {}
    for node in nodes:
        own: dict[Tensor, _Effect] = {}
        for shift in {shift for child in node.children for shift in effects.get(child, ()) if shift in idle}:
            try:
                if effect := _effect_on(node, [effects.get(child, {}).get(shift) for child in node.children]):
                    own[shift] = effect
            except _Matters:
                idle.remove(shift)
        if isinstance(node, Compute | Reduce) and _is_candidate(node):
            idle.add(node)
            own[node] = _Effect(False, 1.0, Read(node, node.axes))
        if own:
            effects[node] = own
    return idle.difference(*(effects.get(root, ()) for root in roots))


def _effect_on(node: Node, children: list[_Effect | None]) -> _Effect | None:
    first = children[0]
    match node:
        case Apply(op, args):
            return _effect_on_primitive(op, args, children)
        case Compute():
            return first
        case Reduce(op, _, over) if first and first.amount.free.isdisjoint(over) and (first.scales or op != "sum"):
            return first
        case Read(Compute(axes=axes) | Reduce(axes=axes) as tensor, indices) if first and not any(children[1:]):
            if first.scales or in_bounds(indices, tensor.shape) is TRUE:
                return replace(first, amount=substitute(first.amount, dict(zip(axes, indices, strict=True))))
    raise _Matters


def _effect_on_primitive(op: str, args: Sequence[Expr], effects: list[_Effect | None]) -> _Effect | None:
    a, b = effects[0], effects[-1]
    present = [effect for effect in effects if effect]
    scales = present[0].scales
    if op == "stop_grad":
        return None
    if any(effect.scales != scales for effect in present):
        raise _Matters
    match op, scales:
        case ("add", False) | ("mul", True):
            return _combined(a, b)
        case ("sub", False) | ("div", True):
            return _combined(a, b and b.times(-1))
        case ("exp", False) | ("log", True):
            return replace(present[0], scales=not scales)
        case ("neg", False):
            return present[0].times(-1)
        case ("neg" | "abs" | "relu", True):
            return a
        case ("sqrt" | "rsqrt", True):
            return present[0].times(0.5 if op == "sqrt" else -0.5)
        case ("mul" | "div", False) if len(present) == 1 and (a or op == "mul"):
            return replace(present[0], amount=apply(op, present[0].amount, args[1] if a else args[0]))
        case ("add" | "sub", True) | ("maximum" | "minimum", _):
            return _common(args, effects)
        case ("where", _) if not a:
            return _common(args[1:], effects[1:])
    raise _Matters


def _combined(a: _Effect | None, b: _Effect | None) -> _Effect | None:
    if a is None or b is None:
        return a or b
    if a.amount is not b.amount:
        raise _Matters
    return replace(a, rate=a.rate + b.rate) if a.rate + b.rate else None


def _common(args: Sequence[Expr], effects: list[_Effect | None]) -> _Effect:
    """Return the effect that all the operands share. Scaling leaves 0 as it is, and shifting leaves an infinity."""
    shared = next(effect for effect in effects if effect)
    for arg, effect in zip(args, effects, strict=True):
        is_fixed_point = isinstance(arg, Const) and (arg.value == 0 if shared.scales else math.isinf(arg.value))
        if effect != shared and not is_fixed_point:
            raise _Matters
    return shared
