"""Gives a tensor of its own to each subexpression that may be worth storing, since only tensors can be stored."""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Node, Read, Reduce, Tensor
from dragonc.ir.primitives import COMPARISONS, FLOAT_FUNCTIONS
from dragonc.ir.scalars import all_of, conjuncts, guarded, is_const, product_of
from dragonc.ir.tensors import outline
from dragonc.ir.traverse import postorder, subexpressions, substitute, transform
from dragonc.ir.types import Kind

_COSTLY = {*FLOAT_FUNCTIONS, "pow"}


def outline_candidates(roots: Sequence[Tensor]) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        if not isinstance(node, Compute | Reduce) or node.loops:
            return None
        scope = node.axes + node.over if isinstance(node, Reduce) else node.axes
        body = _outline_tables_and_masks(node, scope)
        node = node.with_children([body, *node.children[1:]])
        return _outline_operands(node, scope) if isinstance(node, Reduce) else node

    return transform(roots, rule)


def _outline_tables_and_masks(tensor: Compute | Reduce, scope: tuple[Axis, ...]) -> Expr:
    """A table is costly work over fewer axes than its tensor. A mask is a byte that stands in for a float."""
    costly: set[Expr] = set()
    for part in subexpressions(tensor.body):
        if isinstance(part, Apply) and (part.op in _COSTLY or not costly.isdisjoint(part.args)):
            costly.add(part)

    def name(part: Expr) -> str | None:
        if part in costly and 0 < len(part.free) < len(tensor.body.free):
            return "table"
        if isinstance(part, Apply) and part.op in COMPARISONS and part.args[0].kind is Kind.FLOAT:
            computed = any(isinstance(p, Read) and not isinstance(p.tensor, Input) for p in subexpressions(part))
            return "mask" if computed and part is not tensor.body and len(part.free) > 1 else None
        return None

    parts = postorder([tensor.body], lambda part: () if name(part) else part.operands)
    notes = {part: tensor.note.renamed(wish) for part in parts if (wish := name(part))}
    return substitute(tensor.body, {part: outline(part, _layout(part, scope), note) for part, note in notes.items()})


def _layout(expr: Expr, scope: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The axes of `expr` in the order of its widest read, so that storing it transposes nothing."""
    indices = [part.indices for part in subexpressions(expr) if isinstance(part, Read)]
    widest = max(indices, key=lambda at: len(frozenset().union(*(index.free for index in at))), default=())
    ordered = [axis for index in widest for axis in scope if axis in index.free]
    return tuple(dict.fromkeys([*(axis for axis in scope if axis not in ordered), *ordered]))


def _factors(tensor: Reduce) -> tuple[list[Expr], list[Expr]]:
    """The body as (factors, guards), opened only as far as needed to separate the axes."""
    factors: list[Expr] = []
    guards: list[Expr] = []
    pending = [tensor.body]
    while pending:
        match part := pending.pop():
            case Apply("mul", (a, b)) if part.free == tensor.body.free and a is not b:
                pending += [b, a]
            case Apply("where", (condition, a, b)) if part.free == tensor.body.free and is_const(b, 0):
                guards += conjuncts(condition)
                pending.append(a)
            case _:
                factors.append(part)
    return factors, guards


def operand_factors(tensor: Tensor) -> list[list[Expr]]:
    """The factors of each of the two operands, if the tensor is a matrix product."""
    if not isinstance(tensor, Reduce) or tensor.op != "sum":
        return []
    groups: list[list[Expr]] = []
    for factor in sorted(_factors(tensor)[0], key=lambda factor: -len(factor.free)):
        group = next((group for group in groups if factor.free <= group[0].free), None)
        if group is None:
            groups.append([factor])
        else:
            group.append(factor)
    is_product = len(groups) == 2 and not (groups[0][0].free & groups[1][0].free).isdisjoint(tensor.over)
    return groups if is_product else []


def _outline_operands(tensor: Reduce, scope: tuple[Axis, ...]) -> Reduce:
    groups = operand_factors(tensor)
    if not groups:
        return tensor
    guards = _factors(tensor)[1]
    operands: list[Expr] = []
    absorbed: list[Expr] = []
    for group, other in zip(groups, reversed(groups), strict=True):
        own = [guard for guard in guards if guard.free <= group[0].free and not guard.free <= other[0].free]
        operand = guarded(all_of(own), product_of(group))
        absorbed += own
        if not isinstance(operand, Read):
            operand = outline(operand, _layout(operand, scope), tensor.note.renamed("operand"))
        operands.append(operand)
    body = guarded(all_of(guard for guard in guards if guard not in absorbed), product_of(operands))
    return tensor.with_children([body, *tensor.children[1:]])


def with_summed_axis_last(tensor: Tensor) -> Tensor | None:
    """An integer product whose operands can be stored anew as the int8 instruction wants them."""
    if not isinstance(tensor, Reduce) or tensor.kind is not Kind.INT or tensor.loops:
        return None
    copies: dict[Expr, Expr] = {}
    for operand, *others in operand_factors(tensor):
        if isinstance(operand, Read) and not others and operand.indices[-1].free.isdisjoint(tensor.over):
            layout = [axis for axis in _layout(operand, tensor.axes + tensor.over) if axis in operand.free]
            last = next(axis for axis in reversed(layout) if axis in tensor.over)
            axes = (*(axis for axis in layout if axis is not last), last)
            # Built directly: the constructors would see through a transpose.
            copy = Compute(axes, operand, tensor.note.renamed(f"{operand.tensor.label}_transposed"), False)
            copies[operand] = Read(copy, axes)
    return tensor.with_children([substitute(tensor.body, copies), *tensor.children[1:]]) if copies else None
