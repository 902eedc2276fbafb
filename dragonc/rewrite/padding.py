"""Drops the range checks that a read makes anyway, so that a matrix operand can go straight from memory.

    before: where(i + 1 < N, x[i + 1], 0)
    after:  x[i + 1]

Numerical condition: none. A check goes only if every factor that varies with it is 0 without it, so a NaN or an
infinity outside the range never meets a 0.
"""

from collections.abc import Sequence

from dragonc.ir.analysis.products import is_matrix_product
from dragonc.ir.analysis.zeros import vanishes, without_implied
from dragonc.ir.nodes import Apply, Const, Expr, Node, Reduce, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, as_dim, promote
from dragonc.ir.traverse import transform
from dragonc.rewrite.products import flatten, is_sum


def drop_range_checks(roots: Sequence[Tensor], sizes: SizeFacts) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        match node:
            case Apply("where", (condition, value, Const(0))):
                return without_implied(condition, value, _is_range_check)
            case Reduce() if is_sum(node):
                return _with_checked_operands(node, sizes)
        return None

    return transform(roots, rule)


def _is_range_check(condition: Expr) -> bool:
    """Other guards stay where they are written, since they bound loops."""
    return isinstance(condition, Apply) and condition.op == "lt" and as_dim(condition.args[1]) is not None


def _with_checked_operands(total: Reduce, sizes: SizeFacts) -> Reduce | None:
    """A check that one operand makes itself moves from the product to the other operands that span it."""
    product = flatten(total.body)
    checks = (c for c in product.guards if _is_range_check(c) and not c.free.isdisjoint(total.over))
    moved = [c for c in checks if any(vanishes(f, c) for f in product.factors)]
    if not moved or product.divisors or not is_matrix_product(product.parts, total.axes, total.over, sizes):
        return None
    checked = product.changed(
        lambda factor: without_implied(all_of(c for c in moved if c.free <= factor.free), factor),
        guard=lambda c: None if c in moved else c,
    )
    return Reduce("sum", total.axes, total.over, promote(checked.value, total.kind), total.note)
