"""Finds the loops whose products Triton 3.6 to 3.8 would run out of order on cards with tensor memory.

Triton may put off the readers of a product until the next iteration. If another product needs that accumulator, it then
gets a stale one. `disallow_acc_multi_buffer` forbids the delay, keeps the loads pipelined, and means nothing to other
cards, so a module is right whichever card it was planned for.
"""

from collections.abc import Sequence

from dragonc.backends.triton.passes.descriptors import find_tma_tiles
from dragonc.ir.nodes import Expr
from dragonc.ir.traverse import postorder
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import Barrier, For, Kernel, MatMul, Statement, Store, all_statements, expressions_of


def shares_an_accumulator(loop: For) -> bool:
    """Return whether a product is added into a carried matrix that another product is added into, or depends on."""
    makers: dict[Expr, Statement] = {s.result: s for s in loop.body if not isinstance(s, For | Store | Barrier)}
    products: set[Expr] = {s.result for s in loop.body if isinstance(s, MatMul) and s.operand_type is not DType.F32}
    if len(products) < 2:
        return False

    def sources(expr: Expr) -> Sequence[Expr]:
        return expressions_of(makers[expr]) if expr in makers else expr.operands

    def addends(expr: Expr) -> Sequence[Expr]:
        return (maker.addend,) if isinstance(maker := makers.get(expr), MatMul) else sources(expr)

    needs = {product: set(postorder([product], sources)) for product in products}
    for entry in loop.carried:
        writers = products.intersection(postorder([entry.updated], addends))
        readers = {product for product in products if entry.inside in needs[product]}
        if len(entry.inside.lanes) > 1 and writers and len(writers | readers) > 1:
            return True
    return False


def stores_by_tma_in_a_loop(kernel: Kernel) -> bool:
    """The wait for a product can add a stage after such a store, and Triton's pipeliner then gives up."""
    tma_tiles = find_tma_tiles(kernel)
    loops = [statement for statement in all_statements(kernel.body) if isinstance(statement, For)]
    return any(isinstance(statement, Store) and statement in tma_tiles for loop in loops for statement in loop.body)
