"""Finds the linear part of a scan's affine update, on the smallest state that shows all of it.

before: s'[n, d] = a * s[n, d] + sum[j](k[j, n] * (v[j, d] - sum[m](k[j, m] * s[m, d])))
after:  x'[n, e] = a * x[n, e] + sum[j](k[j, n] * -sum[m](k[j, m] * x[m, e])),  with e as long as n

The update treats every `d` alike, so that axis can hold the columns of an identity matrix instead.
"""

from dataclasses import dataclass

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Apply, Axis, Carry, Compute, Const, Expr, Read, Reduce, Scan, Tensor
from dragonc.ir.scalars import apply, fresh_axis, where
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import read
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.rewrite.guards import is_positional
from dragonc.rewrite.products import is_float_sum

_ZERO = Const(0.0)


@dataclass(frozen=True)
class Transition:
    """`update` is linear in `carry`. With `mixes`, those two of its axes are a matrix's rows and columns.

    Without, it scales each entry. Either way, an axis along which nothing varies has one entry.
    """

    carry: Carry
    update: Tensor
    mixes: tuple[int, int] | None


class _NotLinear(Exception):
    pass


def transition_of(scan: Scan) -> Transition | None:
    """Return None unless the scan's one update is affine, and mixes the entries along at most one axis."""
    try:
        return _Linearisation(scan).transition()
    except _NotLinear:
        return None


class _Linearisation:
    def __init__(self, scan: Scan) -> None:
        (self.carry,), (self.update,), scopes = scan.carries, scan.updates, Scopes()
        self.dependent: dict[Tensor, Expr] = {self.carry: _ZERO}  # Each with the linear part of its body.
        # Which of each tensor's axes hands on each axis of the state, if one does.
        self.handed_on: dict[Tensor, dict[int, int]] = {self.carry: {p: p for p in range(len(self.carry.shape))}}
        self.varied: set[int] = set()
        for tensor in scopes.body(scan.loop, [self.update]):
            if not self.dependent.keys().isdisjoint(scopes.needs(tensor)):
                self._add(tensor)

    def _add(self, tensor: Tensor) -> None:
        if not (isinstance(tensor, Compute) or is_float_sum(tensor)):
            raise _NotLinear
        body = self.dependent[tensor] = self._linear(tensor.body)
        sources = [node for node in subexpressions(body) if isinstance(node, Read) and node.tensor in self.dependent]
        coefficients = substitute(body, dict.fromkeys(sources, Const(2.0))).free
        self.handed_on[tensor] = {}
        for position in range(len(self.carry.shape)):
            places = [(node, self.handed_on[node.tensor].get(position)) for node in sources]
            match list({None if place is None else node.indices[place] for node, place in places}):
                case [Axis() as axis] if axis in tensor.axes:
                    self.handed_on[tensor][position] = tensor.axes.index(axis)
                    self.varied.update([position] * (axis in coefficients))

    def _depends(self, expr: Expr) -> bool:
        return any(isinstance(node, Read) and node.tensor in self.dependent for node in subexpressions(expr))

    def _linear(self, expr: Expr) -> Expr:
        """Return the terms that hold the state."""
        flags = [self._depends(operand) for operand in expr.operands]
        match expr, flags:
            case _ if not self._depends(expr):
                return _ZERO
            case Read(), _ if not any(flags):
                return expr
            case Apply("add" | "sub" | "neg" as op, args), _:
                return apply(op, *map(self._linear, args))
            case (Apply("mul" | "div" as op, (a, b)), [True, False]) | (Apply("mul" as op, (b, a)), [False, True]):
                return apply(op, self._linear(a), b)
            case Apply("where", (condition, a, b)), _ if is_positional(condition):
                return where(condition, self._linear(a), self._linear(b))
        raise _NotLinear

    def transition(self) -> Transition:
        shape, kept = self.carry.shape, self.handed_on.get(self.update, {})
        mixed = [p for p, size in enumerate(shape) if kept.get(p) != p and size != 1]
        spare = [p for p, size in enumerate(shape) if kept.get(p) == p and p not in self.varied]
        if self.update not in self.dependent or self.update is self.carry or mixed[1:] or (mixed and not spare):
            raise _NotLinear
        sizes = dict.fromkeys(spare, 1) | ({spare[-1]: shape[mixed[0]]} if mixed else {})
        resized = tuple(sizes.get(position, size) for position, size in enumerate(shape))
        new: dict[Tensor, Tensor] = {
            self.carry: Carry(self.carry.loop, 1, resized, self.carry.element, self.carry.name)
        }
        for tensor, body in self.dependent.items():
            if isinstance(tensor, Compute | Reduce):
                new[tensor] = self._resized(tensor, body, sizes, new)
        carry = new[self.carry]
        assert isinstance(carry, Carry)
        return Transition(carry, new[self.update], (mixed[0], spare[-1]) if mixed else None)

    def _resized(
        self, tensor: Compute | Reduce, body: Expr, sizes: dict[int, Dim], new: dict[Tensor, Tensor]
    ) -> Tensor:
        own = tensor.axes + tensor.over if isinstance(tensor, Reduce) else tensor.axes
        bound = list(own)
        at: dict[Expr, Expr] = {}
        for position, size in sizes.items():
            if (place := self.handed_on[tensor].get(position)) is None:
                raise _NotLinear
            bound.append(axis := fresh_axis(tensor.axes[place].name, size, bound))
            at[tensor.axes[place]] = axis
        for node in subexpressions(body):
            if isinstance(node, Read) and node.tensor in new:
                at[node] = read(new[node.tensor], [at.get(index, index) for index in node.indices])
        return tensor.with_children([substitute(body, at), *(at.get(axis, axis) for axis in own)])
