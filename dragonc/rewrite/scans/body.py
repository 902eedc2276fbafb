"""Walks over the user's scans and their bodies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from dragonc.ir.nodes import Carry, Final, Loop, Node, Scan, Stack, Tensor
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.traverse import all_nodes, postorder, rebuild

Result: TypeAlias = Final | Stack
ScanRule: TypeAlias = Callable[[Scan, list[Result]], Sequence[Tensor]]


def _is_as_written(scan: Scan) -> bool:
    return scan.form.kind is ScanKind.AS_WRITTEN


def rewrite_scans(
    roots: Sequence[Tensor], rule: ScanRule, applies: Callable[[Scan], bool] = _is_as_written
) -> list[Tensor]:
    """Replaces all the results of each scan together. By default it leaves settled scans alone."""
    results: dict[Node, list[Result]] = {}
    for node in all_nodes(roots):
        if isinstance(node, Final | Stack) and applies(node.scan):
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
    """Return the nodes that change from step to step, each after its children."""
    inside = [root for root in roots if loop in root.loops]
    return postorder(inside, lambda node: [child for child in node.children if loop in child.loops])


def carries_in(loop: Loop, roots: Iterable[Node]) -> list[Carry]:
    return [node for node in nodes_in(loop, roots) if isinstance(node, Carry) and node.loop is loop]


def stacked_values(results: Iterable[Result]) -> list[Tensor]:
    return [result.value for result in results if isinstance(result, Stack)]


def restricted(scan: Scan, carries: Sequence[Carry], form: ScanForm) -> Scan:
    """Return the scan with only these of its carries."""
    kept = [position for position, carry in enumerate(scan.carries) if carry in carries]
    inits, updates = (tuple(group[position] for position in kept) for group in (scan.inits, scan.updates))
    return Scan(
        scan.loop, scan.reverse, tuple(scan.carries[p] for p in kept), inits, updates, scan.note, form, scan.segments
    )


def moved(result: Result, scan: Scan) -> Result:
    """Return the same result of another scan over the same loop."""
    if isinstance(result, Stack):
        return Stack(scan, result.value)
    return Final(scan, scan.carries.index(result.scan.carries[result.position]))
