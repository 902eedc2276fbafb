"""Groups a program's axes into classes that can only be cut together.

    y[t, n] = sum[e](x[t, e] * w[e, n])        the classes are {y.0, t, x.0}, {y.1, n, w.1} and {e, x.1, w.0}

An index that stands alone joins its axis to the dimension that it reads. Any other index pins that dimension, since it
may reach any entry, except that `h // group` can follow a cut of `h`.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Compute,
    Expr,
    Final,
    Input,
    Loop,
    Node,
    Ranking,
    Read,
    Reduce,
    Scan,
    Stack,
    Step,
    Tensor,
    Update,
)
from dragonc.ir.scalars import as_dim
from dragonc.ir.traverse import subexpressions

# A tensor's dimension by position, one of the axes that a tensor binds, or the steps of a scan. One names its class.
Member: TypeAlias = tuple[Tensor, int | Axis] | Loop


class Grouping(NamedTuple):
    """The dimension `coarse` is read at `fine // divisor`."""

    fine: Member
    coarse: Member
    divisor: Dim


class AxisClasses:
    """The classes among `nodes`. To read any other tensor is to use the values of the indices."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self._known = nodes, set(nodes)
        self._parents: dict[Member, Member] = {}
        self._pinned: list[Member] = []
        self._valued: list[Member] = []
        self._groupings: list[Grouping] = []
        for node in nodes:
            self._add(node)
        self.pinned, self.valued = (set(map(self.of, members)) for members in (self._pinned, self._valued))
        self.groupings = [Grouping(self.of(fine), self.of(coarse), by) for fine, coarse, by in self._groupings]

    def of(self, member: Member) -> Member:
        root = member
        while root in self._parents:
            root = self._parents[root]
        if root != member:
            self._parents[member] = root
        return root

    def of_dimensions(self, tensor: Tensor) -> list[Member]:
        return [self.of((tensor, position)) for position in range(len(tensor.shape))]

    def spanned_by(self, tensor: Tensor) -> Iterator[Member]:
        """Yield a class for each way in which the tensor's work extends: along it, in its sum, and around it."""
        yield from self.of_dimensions(tensor)
        yield from self.summed_by(tensor)
        yield from map(self.of, tensor.loops)

    def summed_by(self, tensor: Tensor) -> list[Member]:
        return [self.of((tensor, axis)) for axis in tensor.over] if isinstance(tensor, Reduce) else []

    def can_cut(self, cut: Collection[Member]) -> bool:
        """Return whether each piece of work needs only one device's share of these classes."""
        tensors = (node for node in self.nodes if isinstance(node, Tensor))
        return (
            self.pinned.isdisjoint(cut)
            and all(grouping.fine in cut for grouping in self.groupings if grouping.coarse in cut)
            and all(sum(member in cut for member in self.spanned_by(tensor)) <= 1 for tensor in tensors)
        )

    def _join(self, a: Member, b: Member) -> None:
        if (a := self.of(a)) != (b := self.of(b)):
            self._parents[a] = b

    def _join_dimensions(self, outer: Tensor, inner: Tensor) -> None:
        """`outer` may have one more dimension, in front."""
        for position in range(len(inner.shape)):
            self._join((outer, position + len(outer.shape) - len(inner.shape)), (inner, position))

    def _add(self, node: Node) -> None:
        match node:
            case Input(packed_axis=int(position)):
                self._pinned.append((node, position))
            case Compute(axes=axes) | Reduce(axes=axes) | Ranking(axes=axes):
                for position, axis in enumerate(axes):
                    self._join((node, position), (node, axis))
                if isinstance(node, Ranking):
                    self._pinned += [(node, len(axes)), (node, node.along)]
                elif isinstance(node, Reduce) and node.op != "sum":
                    self._pinned += [(node, axis) for axis in node.over]
                self._add_expressions(node, node.body)
            case Update(base, over, indices, body):
                self._join_dimensions(node, base)
                alone = set(zip(indices, node.shape, strict=True))
                # Otherwise each device would write only its own share into what all of them hold.
                self._pinned += [(node, axis) for axis in over if (axis, axis.size) not in alone]
                self._add_indices(node, node, indices)
                self._add_expressions(node, body, *(index for index in indices if not isinstance(index, Axis)))
            case Scan(loop=loop, segments=segments):
                for carry, init, update in zip(node.carries, node.inits, node.updates, strict=True):
                    self._join_dimensions(init, carry)
                    self._join_dimensions(update, carry)
                if segments:
                    self._pinned += [loop, *((x, 0) for x in (segments.offsets, segments.numbers, *node.inits))]
            case Final(scan, position):
                self._join_dimensions(node, scan.inits[position])
            case Stack(scan, value):
                self._join_dimensions(node, value)
                self._join((node, 0), scan.loop)

    def _add_expressions(self, owner: Tensor, *roots: Expr) -> None:
        values = list(roots)
        for expr in subexpressions(*roots):
            if isinstance(expr, Read) and expr.tensor in self._known:
                values += self._add_indices(owner, expr.tensor, expr.indices)
            else:
                values += expr.operands
        self._valued += [(owner, value) for value in values if isinstance(value, Axis)]

    def _add_indices(self, owner: Tensor, tensor: Tensor, indices: Sequence[Expr]) -> list[Expr]:
        """Return the indices that joined nothing."""
        others = []
        for position, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            match index:
                case Axis() if index.size == size:
                    self._join((owner, index), (tensor, position))
                    continue
                case Step(loop) if loop.length == size:
                    self._join(loop, (tensor, position))
                    continue
                case Apply("floordiv", (Axis() as axis, divisor)) if owner is not tensor and (by := as_dim(divisor)):
                    self._groupings.append(Grouping((owner, axis), (tensor, position), by))
                case _:
                    self._pinned.append((tensor, position))
            others.append(index)
        return others


def size_of(member: Member) -> Dim:
    if isinstance(member, Loop):
        return member.length
    tensor, which = member
    return which.size if isinstance(which, Axis) else tensor.shape[which]
