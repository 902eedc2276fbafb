"""Rebuilds a program's tensors over a part of some classes of axes.

before: y[t < T] = x[t] * t
after:  y[t < T_shard] = x[t] * (t + first)
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Axis, Carry, Compute, Expr, Input, Loop, Node, Ranking, Read, Reduce, Step, Tensor, Update
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.tensors import read
from dragonc.ir.traverse import rebuild, subexpressions, substitute
from dragonc.sharding.classes import AxisClasses, Member


class Share(NamedTuple):
    """`size` entries, from the entry `first`."""

    size: Dim
    first: Expr


def resized(
    classes: AxisClasses,
    shares: Mapping[Member, Share],
    finish: Callable[[Tensor, Any, Mapping[Node, Any]], Tensor] = lambda old, new, done: new,
) -> dict[Node, Any]:
    """Return what each node becomes. `finish` may change a new tensor before others read it."""
    done: dict[Node, Any] = {}
    for node in classes.nodes:
        if isinstance(node, Loop) and (share := shares.get(classes.of(node))):
            done[node] = Loop(node.name, share.size, node.serial)
        elif isinstance(node, Tensor):
            done[node] = finish(node, _tensor(node, classes, shares, done), done)
        elif not isinstance(node, Expr):
            done[node] = rebuild(node, done)
    return done


def _tensor(tensor: Tensor, classes: AxisClasses, shares: Mapping[Member, Share], done: Mapping[Node, Any]) -> Node:
    members = classes.of_dimensions(tensor)
    shape = tuple(shares[m].size if m in shares else size for m, size in zip(members, tensor.shape, strict=True))
    match tensor:
        case Input(name, _, dtype, packed_axis):
            return Input(name, shape, dtype, packed_axis)
        case Carry(loop, slot, _, element, name):
            return Carry(done.get(loop, loop), slot, shape, element, name)

    # An expression has its own meaning in each tensor that holds it, so nothing is shared between tensors.
    children = tensor.children
    axes = dict.fromkeys(child for child in children if isinstance(child, Axis))
    bound = list(axes)
    local: dict[Any, Any] = {}
    values: dict[Node, Any] = {}
    for axis in axes:
        if share := shares.get(classes.of((tensor, axis))):
            bound.append(own := fresh_axis(axis.name, share.size, bound))
            local[axis], values[axis] = own, own + share.first
    for loop in tensor.loops:
        if share := shares.get(classes.of(loop)):
            local[Step(loop)], values[Step(loop)] = Step(done[loop]), Step(done[loop]) + share.first

    def indices(of: Tensor, old: tuple[Expr, ...]) -> list[Expr]:
        is_cut = [member in shares for member in classes.of_dimensions(of)]
        return [substitute(index, local) if cut else values[index] for index, cut in zip(old, is_cut, strict=True)]

    for expr in subexpressions(*(child for child in children if isinstance(child, Expr))):
        if isinstance(expr, Read):
            values[expr] = read(done.get(expr.tensor, expr.tensor), indices(expr.tensor, expr.indices))
        elif expr not in values:
            values[expr] = rebuild(expr, values)
    match tensor:
        case Update(base, over, at, body, note):
            own_axes = tuple(local.get(axis, axis) for axis in over)
            return Update(done[base], own_axes, tuple(indices(tensor, at)), values[body], note)
        case Compute() | Reduce() | Ranking():
            return tensor.with_children([values[tensor.body], *(local.get(axis, axis) for axis in children[1:])])
    return rebuild(tensor, done)
