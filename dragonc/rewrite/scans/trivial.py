"""Takes out of a scan what does not need one: no steps or one step, and carries that are constant or unused.

Numerical condition: none. What remains is computed as written.
"""

from collections.abc import Sequence
from typing import Any

from dragonc.ir.lifting import Lifting
from dragonc.ir.nodes import Const, Final, Scan, Stack, Step, Tensor
from dragonc.ir.scalars import zero
from dragonc.ir.scopes import Scopes
from dragonc.ir.segments import starting_state
from dragonc.ir.tensors import filled, note_of
from dragonc.ir.traverse import postorder, replace_in_body
from dragonc.rewrite.scans.body import Result, carries_in, moved, restricted, rewrite_scans


def simplify_scans(roots: Sequence[Tensor]) -> list[Tensor]:
    return rewrite_scans(roots, _simplified)


def _simplified(scan: Scan, results: list[Result]) -> Sequence[Tensor]:
    length = scan.loop.length
    if isinstance(length, int) and length <= 0:
        return [
            scan.inits[r.position] if isinstance(r, Final) else filled(r.shape, zero(r.kind), note_of(r))
            for r in results
        ]
    if length == 1 and not scan.segments:
        return _single_step(scan, results)
    return _without_idle_carries(scan, results)


def _single_step(scan: Scan, results: list[Result]) -> list[Tensor]:
    start: dict[Any, Any] = {Step(scan.loop): Const(0), **dict(zip(scan.carries, scan.inits, strict=True))}
    values = [scan.updates[result.position] if isinstance(result, Final) else result.value for result in results]
    lifting = Lifting(scan, Scopes())
    return [
        value if isinstance(result, Final) else lifting.lift(value)
        for result, value in zip(results, replace_in_body(values, scan.loop, start), strict=True)
    ]


def _without_idle_carries(scan: Scan, results: list[Result]) -> list[Tensor]:
    loop = scan.loop
    states = zip(scan.carries, scan.inits, scan.updates, strict=True)
    constant: dict[Any, Any] = {carry: starting_state(scan, init) for carry, init, update in states if update is carry}
    updates = dict(zip(scan.carries, replace_in_body(scan.updates, loop, constant), strict=True))
    values = [scan.carries[result.position] if isinstance(result, Final) else result.value for result in results]
    values = replace_in_body(values, loop, constant)
    live = postorder(carries_in(loop, values), lambda carry: carries_in(loop, [updates[carry]]))
    whole = Scan(
        loop, scan.reverse, scan.carries, scan.inits, tuple(updates.values()), scan.note, scan.form, scan.segments
    )
    pruned = restricted(whole, live, scan.form)
    lifting = Lifting(pruned, Scopes())

    def replacement(result: Result, value: Tensor) -> Tensor:
        if isinstance(result, Final):
            return scan.inits[result.position] if scan.carries[result.position] in constant else moved(result, pruned)
        return Stack(pruned, value) if carries_in(loop, [value]) else lifting.lift(value)

    return [replacement(result, value) for result, value in zip(results, values, strict=True)]
