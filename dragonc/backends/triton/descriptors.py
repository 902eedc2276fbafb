"""The loads and stores of a kernel that go through tensor descriptors, which Hopper's copy engine (TMA) serves."""

from typing import NamedTuple

from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import all_of, conjuncts, in_range
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import I32_MAX
from dragonc.schedule.boxes import box_axes, suits_copy
from dragonc.schedule.tile import Buffer, Kernel, Load, Store, all_statements, expressions_of


class Descriptor(NamedTuple):
    buffer: Buffer
    block: tuple[int, ...]


class Box(NamedTuple):
    """The tile over `lanes` whose first element is at `corner`."""

    descriptor: Descriptor
    lanes: tuple[Axis, Axis]
    corner: tuple[Expr, ...]


def find_boxes(kernel: Kernel) -> dict[Load | Store, Box]:
    if not kernel.copies_boxes:
        return {}
    statements = list(all_statements(kernel.body))
    parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
    accesses: list[Load | Store] = [part for part in parts if isinstance(part, Load)]
    accesses += [store for store in statements if isinstance(store, Store) and not store.accumulate]
    return {access: box for access in accesses if (box := _box_of(access, kernel))}


def _box_of(access: Load | Store, kernel: Kernel) -> Box | None:
    buffer, indices = access.buffer, access.indices
    lanes = box_axes(buffer, indices, set(kernel.lanes))
    if not lanes or any(isinstance(size, int) and size > I32_MAX for size in buffer.shape):
        return None
    # The engine skips what lies outside the buffer, and knows no other mask.
    inside = all_of(in_range(index, size) for index, size in zip(indices, buffer.shape, strict=True))
    if set(conjuncts(access.mask)) != set(conjuncts(inside)):
        return None
    sides = {lane: lane.size for lane in lanes if isinstance(lane.size, int)}
    block = tuple(next((side for lane, side in sides.items() if lane in index.free), 1) for index in indices)
    corner = tuple(substitute(index, dict.fromkeys(lanes, Const(0))) for index in indices)
    if not suits_copy(sides[lanes[0]], sides[lanes[1]], buffer.dtype.bits // 8):
        return None
    return Box(Descriptor(buffer, block), lanes, corner)
