"""Keeps a scan sequential, but does the contractions that need no carried state for all steps at once.

Numerical condition: none. Each sum keeps its terms.
"""

from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import Carry, Final, Node, Reduce, Scan, Stack, Step, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanForm
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import compute, read
from dragonc.rewrite.products import flatten, points
from dragonc.rewrite.redirect import redirect
from dragonc.rewrite.scans.body import Result, nodes_in, stacked_values

_SHORTEST_BATCHED_SUM = 16


def keep_sequential(scan: Scan, results: list[Result], form: ScanForm, sizes: SizeFacts) -> list[Tensor]:
    loop = scan.loop
    body = [*scan.updates, *stacked_values(results)]
    carried: set[Node] = set()
    batched = []
    for node in nodes_in(loop, body):
        if isinstance(node, Carry) or any(child in carried for child in node.children):
            carried.add(node)
        elif isinstance(node, Reduce) and _is_worth_batching(node, scan, sizes):
            batched.append(node)
    lift = Lifting(scan, Scopes()).lift
    slices = {old: compute(old.axes, read(lift(old), (Step(loop), *old.axes)), old.note) for old in batched}
    new = dict(zip(body, redirect(body, slices, lambda node: loop in node.loops), strict=True))
    settled = Scan(
        loop,
        scan.reverse,
        scan.carries,
        scan.inits,
        tuple(new[u] for u in scan.updates),
        scan.note,
        form,
        scan.segments,
    )
    return [Final(settled, r.position) if isinstance(r, Final) else Stack(settled, new[r.value]) for r in results]


def _is_worth_batching(node: Reduce, scan: Scan, sizes: SizeFacts) -> bool:
    """A sum of outer products is not: for all steps it would be as large as every state together."""
    has_weights = any(scan.loop not in part.loops and part.free for part in flatten(node.body).factors)
    is_small = sizes.elements(node.shape) < max(sizes.elements(carry.shape) for carry in scan.carries)
    return points(node.over, sizes) >= _SHORTEST_BATCHED_SUM and (has_weights or is_small)
