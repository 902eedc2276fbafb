"""Replaces tensors with others that are themselves rewritten."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dragonc.ir.nodes import Node, Tensor
from dragonc.ir.traverse import postorder, rebuild


def redirect(
    roots: Sequence[Tensor], targets: Mapping[Any, Tensor], enters: Callable[[Node], object] = lambda _: True
) -> list[Tensor]:
    """Replace each key of `targets`, in the roots and in the targets. It skips what `enters` turns down."""

    def successors(node: Node) -> Sequence[Node]:
        return (targets[node],) if node in targets else [child for child in node.children if enters(child)]

    done: dict[Node, Any] = {}
    start: Sequence[Node] = roots
    for node in postorder(start, successors):
        done[node] = done[targets[node]] if node in targets else rebuild(node, done)
    return [done[root] for root in roots]
