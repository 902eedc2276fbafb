"""A key under which nests are equal if they differ only in the names of their variables and tensors.

Such nests tile alike. The layers of a model repeat them, and so do the training cut and the schedules of its halves.
The key is read off the fields of the nest and its nodes, so it needs no change for a new kind of either.
"""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache

from dragonc.ir.nodes import Axis, Const, Node, Size, Tensor
from dragonc.ir.traverse import postorder
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.schedule.tiling.pattern import NestSummary

# These fields of a nest say where it came from, and no tiling depends on them.
_PROVENANCE = ("elements", "scans", "slot_cuts")


def structure_of(summary: NestSummary) -> Hashable:
    nest, setting = summary.nest, summary.setting
    roots: list[Node] = []
    outline = _skeleton([getattr(nest, field.name) for field in fields(nest) if field.name not in _PROVENANCE], roots)
    nodes = postorder(roots, lambda node: _parts(node)[1])
    number = {node: position for position, node in enumerate(nodes)}.__getitem__
    entries: list[Hashable] = [outline, *map(number, roots)]
    for node in nodes:
        skeleton, children = _parts(node)
        entries += (skeleton, *map(number, children))
    buffers = [_unnamed(setting.buffer(node)) for node in nodes if isinstance(node, Tensor)]
    sizes = frozenset(setting.sizes.typical.items()), frozenset(setting.sizes.limit.items())
    # A bound method stands for the target and its code, so prices that were replaced find no earlier results.
    return setting.target.price, setting.target.prices, setting.precision, sizes, *buffers, *entries


@lru_cache(maxsize=2**14)
def _parts(node: Node) -> tuple[Hashable, Sequence[Node]]:
    """Return what the node is apart from names and other nodes, and those nodes."""
    if isinstance(node, Const | Size):
        return node, ()
    if isinstance(node, Axis):
        return (Axis, node.size), ()
    if isinstance(node, Tensor):
        return (Tensor, node.shape, node.kind, node.bounds), ()
    children: list[Node] = []
    return (type(node), _skeleton(_values(node), children)), children


def _skeleton(value: object, nodes: list[Node]) -> Hashable:
    """Return the value with a blank for each of its nodes, which are added to `nodes`."""
    if isinstance(value, Node):
        nodes.append(value)
        return Node
    if isinstance(value, tuple | list):
        return tuple([_skeleton(item, nodes) for item in value])
    if isinstance(value, dict):
        return _skeleton(list(value.items()), nodes)
    return _skeleton(_values(value), nodes) if is_dataclass(value) else value


def _values(instance: object) -> list[object]:
    return [getattr(instance, name) for name in vars(type(instance))["__match_args__"]]


@lru_cache(maxsize=2**10)
def _unnamed(buffer: Buffer) -> Buffer:
    """Arguments, results and scratch cost alike."""
    return replace(buffer, name="", role=buffer.role if buffer.role is Role.NUMBER else Role.SCRATCH)
