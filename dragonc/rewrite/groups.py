"""Applies a scale that is shared by a group, `scale[i // g]`, once for each group's sum and not once for each entry.

    before: sum[i](x[i] * code[o, i] * scale[o, i // 64])
    after:  sum[g](scale[o, g] * sum[j](x[64 * g + j] * code[o, 64 * g + j]))

Numerical condition: what stays in a group's sum must be in range without the scale, as `magnitudes` decides.
The only sum that is multiplied out is `code * scale + bias` with a code of at most 8 bits. The source rounds that
product already, so the error stays far below one step of the code. `x[i] - centre[i // g]` stays whole.
"""

from collections.abc import Sequence

from dragonc.ir.analysis.products import is_matrix_product
from dragonc.ir.dims import ceil_div
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Node, Read, Reduce, Tensor
from dragonc.ir.scalars import apply, promote, sum_of
from dragonc.ir.tensors import compute, fresh_axes, is_inlinable, reduction, unfold
from dragonc.ir.traverse import postorder, substitute, transform
from dragonc.ir.types import Kind
from dragonc.rewrite.grouping.cost import GroupingCosts
from dragonc.rewrite.grouping.products import will_be_grouped
from dragonc.rewrite.magnitudes import is_small_integer, stays_in_range
from dragonc.rewrite.products import ProductChain, expand, flatten, is_float_sum

_SMALLEST_GROUP = 8
_MOST_TERMS = 4
_DEEPEST_SCALE = 3


def sum_by_groups(roots: Sequence[Tensor], costs: GroupingCosts) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        # Weights that many rows reuse are better scaled once, as an operand of a matrix instruction.
        if not is_float_sum(node) or is_matrix_product(flatten(node.body).parts, node.axes, node.over, costs.sizes):
            return None
        grouped = next(filter(None, (_grouped(node, axis) for axis in node.over)), None)
        return None if grouped and will_be_grouped(node, costs) else grouped

    return transform(roots, rule) if costs.rates.sums_groups_cheaply else list(roots)


def _group_size(expr: Expr, axis: Axis, depth: int = _DEEPEST_SCALE) -> int | None:
    """Return the g of a read at `axis // g`. A mask on blocks is no scale: its loop skips them as it stands."""
    for node in postorder([expr], lambda part: () if part.kind is Kind.BOOL else part.operands):
        if not isinstance(node, Read) or axis not in node.free or node.kind is Kind.BOOL:
            continue
        for index in node.indices:
            match index:
                case Apply("floordiv", (dividend, Const(size))) if dividend is axis and size >= _SMALLEST_GROUP:
                    return int(size)
        if depth and is_inlinable(node) and (inner := _group_size(unfold(node), axis, depth - 1)):
            return inner
    return None


def _grouped(total: Reduce, axis: Axis) -> Tensor | None:
    size = _group_size(total.body, axis)
    if size is None:
        return None
    wanted = [Axis(f"{axis.name}_group", ceil_div(axis.size, size), 0), Axis(axis.name, size, 0)]
    group, member = fresh_axes(wanted, total.axes + total.over)
    position = group * size + member
    inside = ProductChain(guards=(apply("lt", position, axis.size),))

    def is_shared(expr: Expr) -> bool:
        return member not in substitute(expr, {axis: position}).free

    def is_scaled_code(expr: Expr) -> bool:
        scale, codes = flatten(expr, is_inlinable).partition(is_shared)
        return bool(scale.chain) and len(codes.parts) == 1 and is_small_integer(codes.parts[0])

    def opens(expr: Expr) -> bool:
        if isinstance(expr, Apply) and expr.op in ("add", "sub"):
            return any(is_scaled_code(a) and is_shared(b) for a, b in (expr.args, expr.args[::-1]))
        return bool(_group_size(expr, axis))

    terms = expand(total.body, opens)
    scope = (*total.axes, *total.over, group)
    sums = []
    for term in terms:
        grouped = term.at({axis: position}) * inside
        members, shared = grouped.partition(lambda part: member in part.free)
        if group not in shared.free or not stays_in_range(members, grouped):
            return None
        partial = reduction(
            "sum", [member], promote(members.value, Kind.FLOAT), scope, total.note.renamed(f"{total.label}_group")
        )
        sums.append((ProductChain((partial,)) * shared).value)
    if not 0 < len(terms) <= _MOST_TERMS:
        return None
    over = [group if other is axis else other for other in total.over]
    return compute(total.axes, reduction("sum", over, sum_of(sums), total.axes, total.note), total.note)
