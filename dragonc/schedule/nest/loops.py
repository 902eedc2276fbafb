"""Decides which reductions of a kernel share a loop.

before: for e: a += x[t, e];  for e: b += x[t, e] * x[t, e]
after:  for e: a += x[t, e], b += x[t, e] * x[t, e]
"""

from dataclasses import dataclass, field
from functools import lru_cache

from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.schedule.nest.masks import is_on_data, loop_conditions
from dragonc.schedule.nest.nodes import Fetch, Fold, Nest, RunningMax, ScanState
from dragonc.schedule.nest.steps import states_in


@dataclass(eq=False)
class SharedLoop:
    """Folds over the same variables, in the same enclosing loops, with operands in common. Maxima come first."""

    over: tuple[Axis, ...]
    enclosing: frozenset[Axis]
    after_scan: bool
    states: frozenset[Expr]  # Those that it reads, where the kernel makes them one after another.
    folds: list[Fold] = field(default_factory=list)
    operands: set[Expr] = field(default_factory=set)
    needs: set["SharedLoop"] = field(default_factory=set)
    conditions: list[Expr] = field(default_factory=list)


def share_loops(nest: Nest) -> dict[Fold, SharedLoop]:
    nodes = subexpressions(*nest.goals)
    looped = {v for node in nodes if isinstance(node, Fold) for v in node.over if v not in nest.whole}
    looped |= {nest.serial} if nest.serial else set()
    in_turn = nest.serial in nest.limits or any(entry.period for entry in nest.recurrences)
    loop_of: dict[Fold, SharedLoop] = {}
    for fold in nodes:
        if isinstance(fold, Fold):
            operands, inner_folds, after_scan = _contents(fold)
            needs = {loop_of[inner] for inner in inner_folds}
            states = frozenset(states_in(fold) if in_turn else ())
            loop = SharedLoop(fold.over, fold.free & looped, after_scan, states)
            waits_for = set(postorder(needs, lambda other: list(other.needs)))
            peers = (
                [loop_of[fold.running_max]]
                if fold.running_max
                else [p for p in loop_of.values() if p.operands & operands and not _lie_apart(p.folds[-1], fold)]
            )
            loop_of[fold] = loop = next((p for p in peers if _same_place(p, loop) and p not in waits_for), loop)
            if fold.running_max and fold.running_max not in loop.folds:
                loop.folds.append(fold.running_max)
                needs |= loop_of[fold.running_max].needs
            loop.folds.append(fold)
            loop.operands |= operands
            loop.needs |= needs
    for loop in dict.fromkeys(loop_of.values()):
        loop.conditions = _conditions(tuple(loop.folds))
    return loop_of


_conditions = lru_cache(maxsize=2**12)(loop_conditions)


@lru_cache(maxsize=2**12)
def _contents(fold: Fold) -> tuple[frozenset[Expr], list[Fold], bool]:
    """Return the operands that change along the fold, the folds in it, and whether it reads a scan's last state."""
    parts = postorder([fold.body], lambda part: () if isinstance(part, RunningMax) else part.operands)
    operands = frozenset([p for p in parts if isinstance(p, Fetch | Fold) and not p.free.isdisjoint(fold.over)])
    after_scan = any(isinstance(part, ScanState) and part.serial is None for part in parts)
    return operands, [part for part in parts if isinstance(part, Fold)], after_scan


def _lie_apart(a: Fold, b: Fold) -> bool:
    """Return whether data bounds each in its own way, so that a loop for both would have no bounds."""
    first, second = ({c for c in _conditions((f,)) if is_on_data(c) and not c.free.isdisjoint(f.over)} for f in (a, b))
    return bool(first - second and second - first)


def _same_place(a: SharedLoop, b: SharedLoop) -> bool:
    return (a.over, a.enclosing, a.after_scan, a.states) == (b.over, b.enclosing, b.after_scan, b.states)
