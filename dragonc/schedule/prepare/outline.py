"""Gives a tensor of its own to each subexpression that may be worth storing, since only tensors can be stored.

before: y[m, n] = sum[k](relu(a[m, k]) * b[k, n])
after:  operand[m, k] = relu(a[m, k]);  y[m, n] = sum[k](operand[m, k] * b[k, n])
"""

from collections.abc import Sequence

from dragonc.ir.analysis.products import operands_of
from dragonc.ir.analysis.zeros import support, zero_rule
from dragonc.ir.nodes import Apply, Axis, Compute, Expr, Input, Node, Note, Read, Reduce, Tensor
from dragonc.ir.primitives import FLOAT_FUNCTIONS
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import all_of, guarded, product_of
from dragonc.ir.tensors import outline
from dragonc.ir.traverse import postorder, subexpressions, substitute, transform
from dragonc.ir.types import Kind
from dragonc.schedule.nest.masks import LONGEST_UNLISTED, length_limits

_COSTLY = {*FLOAT_FUNCTIONS, "pow", "mix"}
# More parts than this could not all be inlined again, and pricing each would take the square of their number.
_MOST_PARTS = 32
# A mask is followed through this many tensors.
_DEEPEST_MASK = 3


def outline_candidates(roots: Sequence[Tensor]) -> list[Tensor]:
    def rule(node: Node) -> Node | None:
        if not isinstance(node, Compute | Reduce) or node.loops:
            return None
        scope = node.axes + node.over if isinstance(node, Reduce) else node.axes
        node = node.with_children([_outline_parts(node.body, scope), *node.children[1:]])
        return _outline_operands(node, scope) if isinstance(node, Reduce) else node

    return transform(roots, rule)


@any_depth
def _outline_parts(body: Expr, scope: tuple[Axis, ...]) -> Expr:
    """A table is costly work over fewer axes than its tensor. A mask is a byte that stands in for wider or costly
    values. A term is one side of a sum, which stands in for several tensors."""
    costly: set[Expr] = set()
    computed: dict[Expr, frozenset[Tensor]] = {}
    terms: set[Expr] = set()
    for part in subexpressions(body):
        computed[part] = frozenset[Tensor]().union(*(computed[operand] for operand in part.operands))
        if isinstance(part, Read) and not isinstance(part.tensor, Input) and part.free == body.free:
            computed[part] |= {part.tensor}
        if isinstance(part, Apply) and (part.op in _COSTLY or not costly.isdisjoint(part.args)):
            costly.add(part)
        if isinstance(part, Apply) and part.op == "add" and all(computed[arg] for arg in part.args):
            terms.update(arg for arg in part.args if len(computed[arg]) > 2 and arg.kind is Kind.FLOAT)

    def name(part: Expr) -> str | None:
        if part is body or not isinstance(part, Apply):
            return None
        if part in costly and part.kind is Kind.FLOAT and 0 < len(part.free) < len(body.free):
            return "table"
        # Among integers, each test of a bisection would be a part of all later ones.
        if part.kind is Kind.BOOL and body.kind is Kind.FLOAT and len(part.free) > 1:
            return "mask" if part in costly or computed[part] else None
        return "term" if part in terms else None

    parts = postorder([body], lambda part: () if name(part) else part.operands)
    # Without source lines, equal parts of different statements are one tensor.
    notes = {part: Note(name_hint) for part in parts if (name_hint := name(part))}
    if len(notes) > _MOST_PARTS:
        return body
    outlined = {part: outline(_outline_parts(part, scope), _layout(part, scope), note) for part, note in notes.items()}
    return substitute(body, outlined)


def _layout(expr: Expr, scope: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Return the axes of `expr` in the order of its widest read, so that storing it transposes nothing."""
    indices = [part.indices for part in subexpressions(expr) if isinstance(part, Read)]
    widest = max(indices, key=lambda at: len(frozenset().union(*(index.free for index in at))), default=())
    ordered = [axis for index in widest for axis in scope if axis in index.free]
    return tuple(dict.fromkeys([*(axis for axis in scope if axis not in ordered), *ordered]))


def _outline_operands(tensor: Reduce, scope: tuple[Axis, ...]) -> Reduce:
    if not (product := operands_of(tensor)):
        return tensor
    groups, guards = product
    operands: list[Expr] = []
    absorbed: list[Expr] = []
    for group, other in zip(groups, reversed(groups), strict=True):
        own = [guard for guard in guards if guard.free <= group[0].free and not guard.free <= other[0].free]
        own = [guard for guard in own if not _ties_by_data(guard, tensor.over)]
        own = [guard for guard in own if not length_limits([guard])]  # In a stored operand it could end no loop.
        if len(group) == 1:  # A read is 0 outside its tensor without a guard.
            own = [guard for guard in own if guard not in zero_rule(group[0]).checks]
        operand = guarded(all_of(own), product_of(group))
        absorbed += own
        if not isinstance(operand, Read):
            operand = outline(operand, _layout(operand, scope), tensor.note.renamed("operand"))
        operands.append(operand)
    outside = [guard for guard in guards if guard not in absorbed]
    # A stored operand would hide a mask on data, by which the product must skip tiles.
    masks = (c for operand in operands for c in support(operand, _DEEPEST_MASK) if _ties_by_data(c, tensor.over))
    body = guarded(all_of([*outside, *masks]), product_of(operands))
    return tensor.with_children([body, *tensor.children[1:]])


def _ties_by_data(condition: Expr, over: Sequence[Axis]) -> bool:
    """Return whether integer data decides which values of a long summed axis meet which of another axis."""
    parts = subexpressions(condition)
    reads = [part for part in parts if isinstance(part, Read) and part.free]
    is_long = any(not isinstance(a.size, int) or a.size > LONGEST_UNLISTED for a in over if a in condition.free)
    is_random = any(isinstance(part, Apply) and part.op == "mix" for part in parts)
    is_dense = any(read.free == condition.free and set(read.indices) >= read.free for read in reads)
    is_on_integers = bool(reads) and all(part.kind is not Kind.FLOAT for part in parts)
    return is_long and is_on_integers and len(condition.free) > 1 and not is_random and not is_dense
