"""Walks over the bodies of the user's scans, and the body's tensors at every step at once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dragonc.ir.nodes import (
    Axis,
    Carry,
    Compute,
    Final,
    Loop,
    Node,
    Read,
    Reduce,
    Scan,
    Scatter,
    Stack,
    Step,
    Tensor,
)
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.tensors import axes_of, compute, note_of, read
from dragonc.ir.traverse import all_nodes, postorder, rebuild

Result: TypeAlias = Final | Stack
ScanRule: TypeAlias = Callable[[Scan, list[Result]], Sequence[Tensor]]

_AS_WRITTEN = "sequential"


def rewrite_scans(roots: Sequence[Tensor], rule: ScanRule) -> list[Tensor]:
    """Replaces all the results of each scan together. It leaves settled scans, and the compiler's own, alone."""
    results: dict[Node, list[Result]] = {}
    for node in all_nodes(roots):
        if isinstance(node, Final | Stack) and node.scan.form == _AS_WRITTEN:
            results.setdefault(node.scan, []).append(node)
    if not results:
        return list(roots)

    def successors(node: Node) -> list[Node]:
        return [*node.children, *(result.value for result in results.get(node, ()) if isinstance(result, Stack))]

    done: dict[Node, Any] = {}
    start: Sequence[Node] = roots
    for node in postorder(start, successors):
        if node not in done:
            done[node] = rebuild(node, done)
        if node in results:
            done.update(zip(results[node], rule(done[node], [rebuild(r, done) for r in results[node]]), strict=True))
    return [done[root] for root in roots]


def nodes_in(loop: Loop, roots: Iterable[Node]) -> list[Node]:
    """The nodes that change from step to step, each after its children."""
    inside = [root for root in roots if loop in root.loops]
    return postorder(inside, lambda node: [child for child in node.children if loop in child.loops])


def carries_in(loop: Loop, roots: Iterable[Node]) -> list[Carry]:
    return [node for node in nodes_in(loop, roots) if isinstance(node, Carry) and node.loop is loop]


def stacked_values(results: Iterable[Result]) -> list[Tensor]:
    return [result.value for result in results if isinstance(result, Stack)]


def restricted(scan: Scan, carries: Sequence[Carry], form: str) -> Scan:
    """The scan with only these of its carries."""
    kept = [position for position, carry in enumerate(scan.carries) if carry in carries]
    inits, updates = (tuple(group[position] for position in kept) for group in (scan.inits, scan.updates))
    return Scan(scan.loop, scan.reverse, tuple(scan.carries[p] for p in kept), inits, updates, scan.note, form)


def moved(result: Result, scan: Scan) -> Result:
    """The same result of another scan over the same loop."""
    if isinstance(result, Stack):
        return Stack(scan, result.value)
    return Final(scan, scan.carries.index(result.scan.carries[result.position]))


def time_axis(loop: Loop, roots: Sequence[Tensor]) -> Axis:
    """An axis for the step, distinct from every axis of the body."""
    taken = {axis for node in [*roots, *nodes_in(loop, roots)] for axis in node.children if isinstance(axis, Axis)}
    return fresh_axis(loop.name, loop.length, taken)


def over_all_steps(values: Sequence[Tensor], loop: Loop, t: Axis, history: Mapping[Carry, Tensor]) -> list[Tensor]:
    """Each of `values` with `t` as a new first axis. `history` gives that for the carries."""
    done: dict[Node, Any] = {}
    for node in nodes_in(loop, values):
        match node:
            case Step():
                done[node] = t
            case Carry():
                done[node] = history[node]
            case Read(tensor, indices) if tensor in done:
                done[node] = read(done[tensor], [t, *(done.get(index, index) for index in indices)])
            case Compute(axes, body, note, keep):
                done[node] = compute((t, *axes), done[body], note, keep)
            case Reduce(op, axes, over, body, note):
                done[node] = Reduce(op, (t, *axes), over, done[body], note)
            case Scatter(dims, over, indices, body, note):
                at = (t, *(done.get(index, index) for index in indices))
                done[node] = Scatter((t.size, *dims), (t, *over), at, done.get(body, body), note)
            case _:
                done[node] = rebuild(node, done)
    return [done.get(value) or repeated(value, t) for value in values]


def repeated(value: Tensor, t: Axis) -> Tensor:
    axes = axes_of(value)
    return compute((fresh_axis(t.name, t.size, axes), *axes), read(value, axes), note_of(value))
