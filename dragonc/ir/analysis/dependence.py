"""Which values depend on which, following a scan's carries from one step to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from dragonc.ir.nodes import Apply, Expr, Final, Node, Scan, Stack, Tensor
from dragonc.ir.traverse import all_nodes, postorder
from dragonc.ir.types import Kind


class Dependence:
    """With `differentiable`, only the paths that a gradient takes count.

    Two calls of one op may share a carry, which then depends on what it does in either.
    """

    def __init__(self, roots: Sequence[Tensor], differentiable: bool = False) -> None:
        self.nodes = all_nodes(roots)
        self._sources: dict[Node, list[Node]] = defaultdict(list)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        edges: Callable[[Node], Iterable[tuple[Node, Node]]] = _gradient_edges if differentiable else _edges
        for node in self.nodes:
            for source, user in edges(node):
                self._sources[user].append(source)
                self._users[source].append(user)

    def dependents(self, sources: Iterable[Node]) -> set[Node]:
        """Return these nodes and all that depend on them."""
        return set(postorder(sources, self._users.__getitem__))

    def sources(self, users: Iterable[Node]) -> set[Node]:
        """Return these nodes and all on which they depend."""
        return set(postorder(users, self._sources.__getitem__))


def _edges(node: Node) -> list[tuple[Node, Node]]:
    match node:
        case Scan(carries=carries, inits=inits, updates=updates):
            return [*zip(inits, carries, strict=True), *zip(updates, carries, strict=True)]
        case Final(scan, position):
            return [(scan.carries[position], node)]
        case Stack(value=value):
            return [(value, node)]
    return [(child, node) for child in node.children]


def _gradient_edges(node: Node) -> list[tuple[Node, Node]]:
    # The first argument of a gradient mark gives only its value.
    is_mark = isinstance(node, Apply) and node.op in ("ste", "stop_grad")
    edges = _edges(node)[is_mark:]
    return [edge for edge in edges if all(isinstance(end, Expr | Tensor) and end.kind is Kind.FLOAT for end in edge)]
