"""Gives a tensor of its own to each read of contents that an update will overwrite.

before: y = a[0];  a[i, j] <- a[j, i]
after:  old = a[0], y = old;  turned[i, j] = a[j, i], a[i, j] <- turned[i, j]

With all of these stored, the kernels can be put in an order. The fusion search inlines each where they still can.
"""

from collections.abc import Sequence

from dragonc.ir.nodes import Axis, Compute, Expr, Input, Node, Note, Read, Reduce, Scan, Scatter, Tensor, Update
from dragonc.ir.tensors import axes_of
from dragonc.ir.traverse import all_nodes, all_tensors, postorder, reads, subexpressions, substitute, transform
from dragonc.schedule.graph import Graph
from dragonc.schedule.prepare.storage import StorageFormats


def versions(tensor: Tensor) -> list[Tensor]:
    """Return the argument and each of its updates up to this one."""
    return postorder([tensor], lambda version: [version.base] if isinstance(version, Update) else [])


def with_old_contents_apart(roots: Sequence[Tensor], graph: Graph) -> list[Tensor]:
    chains = [versions(tensor) for tensor in all_tensors(roots) if isinstance(tensor, Update)]
    lengths = {chain[0]: len(chain) for chain in sorted(chains, key=len)}

    def is_overwritten(tensor: Tensor) -> bool:
        return len(chain := versions(tensor)) < lengths.get(chain[0], 0)

    def snapshot(axes: Sequence[Axis], source: Read) -> Tensor:
        # Built as it stands, since the constructors would see through a plain copy.
        graph.snapshots.add(old := Compute(tuple(axes), source, Note(f"old_{source.tensor.label}"), False))
        return old

    def whole(tensor: Tensor) -> Tensor:
        return snapshot(axes_of(tensor), Read(tensor, axes_of(tensor))) if is_overwritten(tensor) else tensor

    def apart(source: Read, indices: tuple[Expr, ...]) -> Read:
        if source.loops or any(isinstance(node, Update) for node in all_nodes(indices)):
            return Read(whole(source.tensor), indices)
        axes = tuple(part for part in subexpressions(*source.indices) if isinstance(part, Axis))
        return Read(snapshot(axes, Read(source.tensor, indices)), axes)

    def rule(node: Node) -> Node | None:
        if isinstance(node, Scan):
            return node.with_children([whole(part) if part in node.inits else part for part in node.children])
        if not isinstance(node, Compute | Reduce | Scatter | Update):
            return None
        moved: dict[Expr, Expr] = {}
        for source in reads(node):
            if is_overwritten(source.tensor):
                moved[source] = apart(source, tuple(substitute(index, moved) for index in source.indices))
        return node.with_children([substitute(c, moved) if isinstance(c, Expr) else c for c in node.children])

    return transform(roots, rule) if chains else list(roots)


def keep_updates_exact(roots: Sequence[Tensor], graph: Graph, storage: StorageFormats) -> None:
    """What is on its way from a 32-bit argument, or into one, is not rounded when it is stored."""
    for tensor in graph.computed(roots):
        held = tensor if isinstance(tensor, Update) else reads(tensor)[-1].tensor if tensor in graph.snapshots else None
        if held and isinstance(argument := versions(held)[0], Input) and argument.dtype.bits == 32:
            feeding = postorder([tensor], lambda t: graph.operands(t) if isinstance(t, Compute | Update) else ())
            storage.rounded.difference_update(feeding)
