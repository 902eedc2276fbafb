"""Finds the products that a loop must wait for, which Triton would leave running while their operands change."""

from itertools import takewhile

from dragonc.ir.nodes import Expr
from dragonc.ir.scalars import is_const
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import For, Load, MatMul, TileValue, expressions_of

# A product with fewer rows reads both operands into registers first.
_ROWS_OF_A_WARP_GROUP = 64


def awaited_results(loop: For) -> set[TileValue]:
    products = [s for s in loop.body if isinstance(s, MatMul) and s.operand_type is not DType.F32]
    # ptxas before 13.3 reuses the registers of a left operand too soon, unless another product's wait protects them.
    only_accumulates = not any(isinstance(s, MatMul) and is_const(s.addend, 0) for s in loop.body)
    # Triton gives a tile that is also read into registers one buffer too few, and the next load overwrites it.
    in_registers = {load.buffer for load in _register_loads(loop)}
    awaited = {p.result for p in products if only_accumulates and not _is_direct(p.left, p)}
    # Whether an operand in TF32 goes through registers depends on how it lies, so either fault may apply.
    awaited |= {product.result for product in products if product.operand_type is DType.TF32}
    # This is for speed alone: an operand's registers would stay taken while the next product's is computed.
    awaited |= {p.result for p in _left_running(products, loop)[1:] if not _is_direct(p.left, p)}
    return awaited | {
        product.result
        for product in _left_running(products, loop)
        if any(_streams(side, loop) and side.buffer in in_registers for side in _direct_sides(product))
    }


def _left_running(products: list[MatMul], loop: For) -> list[MatMul]:
    """Return the products after the last one that a statement needs, since it waits for all before that one."""
    roots = [expr for s in loop.body for expr in ((s.left, s.right) if isinstance(s, MatMul) else expressions_of(s))]
    needed = set(subexpressions(*roots))
    return list(takewhile(lambda product: product.result not in needed, reversed(products)))


def _register_loads(loop: For) -> list[Load]:
    roots = [entry.updated for entry in loop.carried]
    for statement in loop.body:
        grouped = isinstance(statement, MatMul) and _has_rows_of_a_warp_group(statement)
        direct = _direct_sides(statement) if isinstance(statement, MatMul) and grouped else []
        roots += [expr for expr in expressions_of(statement) if expr not in direct]
    return [part for part in subexpressions(*roots) if isinstance(part, Load) and _streams(part, loop)]


def _has_rows_of_a_warp_group(product: MatMul) -> bool:
    rows = product.result.lanes[0].size
    return product.operand_type is not DType.F32 and isinstance(rows, int) and rows >= _ROWS_OF_A_WARP_GROUP


def _direct_sides(product: MatMul) -> list[Load]:
    """Return the operands that the product reads straight from shared memory."""
    return [side for side in (product.left, product.right) if isinstance(side, Load) and _is_direct(side, product)]


def _is_direct(side: Expr, product: MatMul) -> bool:
    return isinstance(side, Load) and side.buffer.dtype is product.operand_type


def _streams(load: Load, loop: For) -> bool:
    changing = {loop.counter, *(entry.inside for entry in loop.carried)}
    return not changing.isdisjoint(subexpressions(load))
