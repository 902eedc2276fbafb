"""Finds the loads of every second element, which Triton would make one element at a time.

before: load x[2 * j + q], for 64 lanes of j and a q that is 0 or 1
after:  load 128 neighbours, and pick the even or the odd ones in registers
"""

from typing import NamedTuple

from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.scalars import all_of, as_expr, conjuncts, in_range, linear_form
from dragonc.kernel_ir.kernel import Load

_FEWEST_PAIRS = 4


class Pairs(NamedTuple):
    """`both` has the lane `doubled` in place of `lane`. Each pair's `member` is wanted, where `mask` holds."""

    lane: Axis
    doubled: Axis
    both: Load
    member: Expr
    mask: Expr


def pairs_of(load: Load) -> Pairs | None:
    if not load.indices or load.buffer.strides[-1] != 1:
        return None
    *others, last = load.indices
    terms, constant = linear_form(last)
    lane = next((term for term in terms if isinstance(term, Axis) and terms[term] == 2), None)
    if lane is None or not isinstance(lane.size, int) or lane.size < _FEWEST_PAIRS:
        return None
    del terms[lane]
    if any(term.free for term in terms) or any(lane in index.free for index in others):
        return None
    start = sum((term * step for term, step in terms.items() if step % 2 == 0), as_expr(constant - constant % 2))
    member = sum((term * step for term, step in terms.items() if step % 2), as_expr(constant % 2))
    if not member.bounds.within(0, 1):
        return None
    doubled, length = Axis(f"{lane.name}_pairs", 2 * lane.size, lane.tag), load.buffer.shape[-1]
    own = [condition for condition in conjuncts(load.mask) if lane in condition.free]
    shared = [condition for condition in conjuncts(load.mask) if condition not in own]
    both = Load(load.buffer, (*others, start + doubled), all_of([*shared, in_range(start + doubled, length)]))
    # The other indices must be known to lie inside without any condition on this lane.
    is_safe = all(
        set(conjuncts(in_range(*pair))) <= set(shared) for pair in zip(others, load.buffer.shape[:-1], strict=True)
    )
    left = all_of(condition for condition in own if condition not in conjuncts(in_range(last, length)))
    return Pairs(lane, doubled, both, member, left) if is_safe else None
