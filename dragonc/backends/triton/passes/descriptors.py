"""Finds the loads and stores that go through tensor descriptors, which Hopper's copy engine (TMA) serves.

before: tl.load(x + rows[:, None] * N + columns[None, :], mask=...)
after:  x_descriptor.load([first_row, first_column])
"""

from typing import NamedTuple

from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.scalars import all_of, conjuncts, in_range
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import I32_MAX
from dragonc.kernel_ir.kernel import Buffer, Kernel, Load, Store, all_statements, expressions_of
from dragonc.kernel_ir.tma import suits_tma, tma_axes


class Descriptor(NamedTuple):
    buffer: Buffer
    block: tuple[int, ...]


class TmaTile(NamedTuple):
    """The tile over `lanes` whose first element is at `corner`."""

    descriptor: Descriptor
    lanes: tuple[Axis, Axis]
    corner: tuple[Expr, ...]


def find_tma_tiles(kernel: Kernel) -> dict[Load | Store, TmaTile]:
    if not kernel.uses_tma:
        return {}
    statements = list(all_statements(kernel.body))
    parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
    accesses: list[Load | Store] = [part for part in parts if isinstance(part, Load)]
    accesses += [store for store in statements if isinstance(store, Store) and not store.accumulate]
    return {access: tma_tile for access in accesses if (tma_tile := _tma_tile_of(access, kernel))}


def _tma_tile_of(access: Load | Store, kernel: Kernel) -> TmaTile | None:
    buffer, indices = access.buffer, access.indices
    lanes = tma_axes(buffer, indices, set(kernel.lanes))
    if not lanes or any(isinstance(size, int) and size > I32_MAX for size in buffer.shape):
        return None
    # The engine skips what lies outside the buffer, and knows no other mask.
    inside = all_of(in_range(index, size) for index, size in zip(indices, buffer.shape, strict=True))
    if set(conjuncts(access.mask)) != set(conjuncts(inside)):
        return None
    sides = {lane: lane.size for lane in lanes if isinstance(lane.size, int)}
    block = tuple(next((side for lane, side in sides.items() if lane in index.free), 1) for index in indices)
    corner = tuple(substitute(index, dict.fromkeys(lanes, Const(0))) for index in indices)
    if not suits_tma(sides[lanes[0]], sides[lanes[1]], buffer.dtype.bits // 8):
        return None
    return TmaTile(Descriptor(buffer, block), lanes, corner)
