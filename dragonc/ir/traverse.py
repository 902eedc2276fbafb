"""Memoised, iterative walks over the IR."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

from dragonc.ir.dims import Dim, substitute_dim
from dragonc.ir.nodes import Axis, Carry, Expr, Input, Loop, Node, Note, Read, Scan, Scatter, Size, Stack, Tensor
from dragonc.ir.scalars import as_expr, fresh_axis

N = TypeVar("N", bound=Node)
T = TypeVar("T")


def postorder(roots: Iterable[T], successors: Callable[[T], Sequence[T]]) -> list[T]:
    """Return everything reachable, once, with each item after its successors."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[tuple[T, Iterator[T]]] = []
    unvisited = iter(list(roots))
    while True:
        for item in unvisited:
            if item not in seen:
                seen.add(item)
                if following := successors(item):
                    path.append((item, unvisited))
                    unvisited = iter(following)
                    break
                order.append(item)
        else:
            if not path:
                return order
            item, unvisited = path.pop()
            order.append(item)


def all_nodes(roots: Iterable[Node]) -> list[Node]:
    return postorder(roots, attrgetter("children"))


def all_tensors(roots: Iterable[Node]) -> list[Tensor]:
    """Return each tensor after those it needs, the bodies of scans included."""
    return [node for node in all_nodes(roots) if isinstance(node, Tensor)]


def subexpressions(*roots: Expr) -> list[Expr]:
    """Return the expressions' own nodes, operands first. It does not enter the tensors that they read."""
    return postorder(roots, attrgetter("operands"))


def reads(tensor: Tensor) -> list[Read]:
    """Return the reads in the body, and the indices, of a tensor that has them."""
    own = [child for child in tensor.children if isinstance(child, Expr)]
    return [expr for expr in subexpressions(*own) if isinstance(expr, Read)]


def rebuild(node: N, replaced: Mapping[Any, Any]) -> N:
    """Return the node with its children looked up in `replaced`, and folded again."""
    old = node.children
    new = tuple([replaced.get(child, child) for child in old])
    return node if new == old else cast(N, node.with_children(new))


def transform(roots: Sequence[N], rule: Callable[[Any], Node | None]) -> list[N]:
    """Offer every node to `rule`, from the leaves up and with its children replaced. None keeps the node."""
    done: dict[Node, Node] = {}
    for node in all_nodes(roots):
        rebuilt = rebuild(node, done)
        done[node] = rule(rebuilt) or rebuilt
    return [cast(N, done[root]) for root in roots]


def with_notes(roots: Sequence[N], change: Callable[[Note], Note]) -> list[N]:
    """Change the note of every tensor and scan."""

    def noted(node: Node) -> Node | None:
        kind, fields = node.__reduce__()
        return kind(*(change(f) if isinstance(f, Note) else f for f in fields)) if hasattr(node, "note") else None

    return transform(roots, noted)


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replace axes or other subexpressions, all at once. It does not enter tensors."""
    done = dict(values)
    for node in postorder([expr], lambda node: () if node in values else node.operands):
        if node not in values:
            done[node] = rebuild(node, done)
    return done[expr]


def replace(roots: Sequence[N], values: Mapping[Any, Node]) -> list[N]:
    """Replace tensors everywhere, all at once. For a Step or a Carry use `replace_in_body`."""
    done = dict(values)
    for node in postorder(cast(Sequence[Node], roots), lambda node: () if node in values else node.children):
        if node not in values:
            done[node] = rebuild(node, done)
    return [cast(N, done[root]) for root in roots]


def replace_in_body(roots: Sequence[N], loop: Loop, values: Mapping[Any, Node]) -> list[N]:
    """Replace the step, carries or body tensors of `loop`, but not inside the finished results of a scan over it."""
    done: dict[Node, Node] = {}

    def inside(node: Node) -> list[Node]:
        binds = isinstance(node, Scan | Stack) and loop not in node.loops
        return [] if binds or node in values else [child for child in node.children if loop in child.loops]

    for node in postorder([cast(Node, root) for root in roots if loop in root.loops], inside):
        done[node] = values[node] if node in values else rebuild(node, done)
    return [cast(N, done.get(root, root)) for root in roots]


def resize(roots: Sequence[N], sizes: Mapping[str, Dim], values: Mapping[Any, Node] | None = None) -> list[N]:
    """Give size symbols values, and fold what follows from them. `values` replaces nodes, as in `replace`."""
    done: dict[Node, Node] = dict(values or {})
    taken: set[Axis] = set()
    for node in postorder(cast(Sequence[Node], roots), lambda node: () if node in done else node.children):
        if node in done:
            continue
        if isinstance(node, Axis):
            # Two axes stay two, even if they now have one name and size.
            done[node] = resized = fresh_axis(node.name, substitute_dim(node.size, sizes), taken)
            taken.add(resized)
        else:
            done[node] = _resized(node, done, sizes)
    return [cast(N, done[root]) for root in roots]


def _resized(node: Node, done: Mapping[Node, Node], sizes: Mapping[str, Dim]) -> Node:
    def shape(dims: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(substitute_dim(dim, sizes) for dim in dims)

    match rebuild(node, done):
        case Size(dim) if isinstance(node, Size):
            return as_expr(substitute_dim(dim, sizes))
        case Loop(name, length, serial):
            return Loop(name, substitute_dim(length, sizes), serial)
        case Input(name, dims, dtype, packed_axis):
            return Input(name, shape(dims), dtype, packed_axis)
        case Carry(loop, slot, dims, element, name):
            return Carry(loop, slot, shape(dims), element, name)
        case Scatter(dims, over, indices, body, note):
            return Scatter(shape(dims), over, indices, body, note)
        case rebuilt:
            return rebuilt
