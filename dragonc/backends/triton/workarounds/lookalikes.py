"""Finds the reductions that Triton would mistake for something else, unless 0.0 is added to their terms.

before: tl.sum(a[:, :, None] * b[None, :, :], 1)
after:  tl.sum(a[:, :, None] * b[None, :, :] + 0.0, 1)
"""

from dragonc.ir.nodes import Apply, Axis, Expr
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Kernel, LaneReduce, Load, Relabel, all_statements

_SHORTEST_SIDE_OF_A_PRODUCT = 16


class Lookalikes:
    def __init__(self, kernel: Kernel) -> None:
        self._sources: dict[Expr, Expr] = {
            s.result: s.source for s in all_statements(kernel.body) if isinstance(s, Relabel)
        }

    def is_mistaken(self, reduction: LaneReduce, order: tuple[Axis, ...], in_loop: bool) -> bool:
        terms = self._possible_terms(reduction.operand)
        # A loop that reduces the rows of a load becomes a running total, whatever its update is.
        if in_loop and len(order) > 1 and order[-1] not in reduction.result.lanes and any(map(_is_f32_load, terms)):
            return True
        # A sum of `a[:, :, None] * b[None]`, along any axis, becomes a matrix product in TF32.
        sides = [lane for lane in order if isinstance(lane.size, int) and lane.size >= _SHORTEST_SIDE_OF_A_PRODUCT]
        return reduction.op == "sum" and len(order) > 2 and len(sides) > 1 and any(map(_is_outer_product, terms))

    def _possible_terms(self, operand: Expr) -> set[Expr]:
        """Return what may be left of the operand once Triton has folded its choices."""
        found, pending = set(), [operand]
        while pending:
            if (expr := pending.pop()) not in found:
                found.add(expr)
                pending += expr.args[1:] if isinstance(expr, Apply) and expr.op == "where" else ()
                pending += [self._sources[expr]] if expr in self._sources else ()
        return found


def _is_f32_load(expr: Expr) -> bool:
    return isinstance(expr, Load) and expr.buffer.dtype is DType.F32


def _is_outer_product(expr: Expr) -> bool:
    is_product = isinstance(expr, Apply) and expr.op == "mul" and expr.kind is Kind.FLOAT
    return is_product and all(factor.free < expr.free for factor in expr.operands)
