"""Carries a cotangent from the root of an expression down to its reads.

before: d_y[i] at the root of sin(a[i]) * b[i]
after:  d_y[i] * b[i] * cos(a[i]) at a[i], and d_y[i] * sin(a[i]) at b[i]
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dragonc.autodiff.rules import PICKED, RULES, differentiable_operands
from dragonc.ir.analysis.zeros import masked
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Note, Read, Tensor
from dragonc.ir.scalars import FALSE, TRUE, all_of, any_of, apply, common_part, conjuncts, guarded, is_const, sum_of
from dragonc.ir.tensors import axes_of, note_of, outline, read, reduction
from dragonc.ir.traverse import postorder, subexpressions, substitute


@dataclass(frozen=True)
class Flow:
    """At every point of `axes` where `guard` holds, `value` is added to the cotangent of `target`.

    Elsewhere `value` may be anything. `note` is that of the tensor in whose body `target` stands.
    `inherited` is the part of the guard that came from other statements.
    """

    target: Expr
    axes: tuple[Axis, ...]
    guard: Expr
    value: Expr
    note: Note
    inherited: Expr = TRUE

    @property
    def read(self) -> Read:
        assert isinstance(self.target, Read)
        return self.target

    def without(self, conditions: Sequence[Expr]) -> "Flow":
        return replace(self, guard=all_of(part for part in conjuncts(self.guard) if part not in conditions))


def seed(tensor: Tensor, cotangent: Tensor, *leading: Expr) -> Flow:
    """Return the flow that hands `tensor` the whole of `cotangent[*leading]`."""
    axes = axes_of(tensor)
    return Flow(Read(tensor, axes), axes, TRUE, read(cotangent, [*leading, *axes]), note_of(tensor))


def by_tensor(flows: Iterable[Flow]) -> dict[Tensor, list[Flow]]:
    grouped: dict[Tensor, list[Flow]] = {}
    for flow in flows:
        grouped.setdefault(flow.read.tensor, []).append(flow)
    return grouped


def axes_in(node: Read) -> tuple[Axis, ...]:
    """Return the axes that the read uses, in the order of its indices."""
    return tuple(part for part in subexpressions(*node.indices) if isinstance(part, Axis))


def gradient_note(note: Note) -> Note:
    return note.renamed(f"d_{note.name}")


def summed(over: Sequence[Axis], guard: Expr, value: Expr, scope: Sequence[Axis], note: Note) -> Expr:
    """Return the sum of `value` under `guard`. Along an axis that neither uses, that is a multiple."""
    used = [axis for axis in over if axis in guard.free | value.free]
    total = reduction("sum", used, masked(guard, value), scope, note)
    for axis in over:
        total = total if axis in used else total * apply("maximum", axis.size, 0)
    return total


def spread(flow: Flow, is_active: Callable[[Tensor], bool], result: Expr | None = None) -> list[Flow]:
    """Return the flows that reach the reads of active tensors in `flow.target`.

    `result` reads the target's value, if a tensor holds it. Otherwise the target is the body of a reduction.
    """
    live: dict[Expr, None] = {}
    for node in postorder([flow.target], differentiable_operands):
        if is_active(node.tensor) if isinstance(node, Read) else any(a in live for a in differentiable_operands(node)):
            live[node] = None
    arriving = {flow.target: [flow]}
    reached: list[Flow] = []
    for node in reversed(live):
        flows = [flow for flow in arriving.pop(node, []) if flow.guard is not FALSE and not is_const(flow.value, 0)]
        if isinstance(node, Apply):
            for merged in _merged(map(_narrowed, _merged(flows))):
                for onward in _through(node, merged, result if result and node is flow.target else node, live):
                    arriving.setdefault(onward.target, []).append(onward)
        else:
            # The terms from a reduction stay apart, so that each is a plain product.
            reached += _merged(flows) if result else flows
    return reached


def _merged(flows: Iterable[Flow]) -> Iterator[Flow]:
    """Yield one flow in place of all those over the same axes."""
    groups: dict[tuple[Axis, ...], list[Flow]] = {}
    for flow in flows:
        groups.setdefault(flow.axes, []).append(flow)
    for group in groups.values():
        guards = [flow.guard for flow in group]
        terms = (guarded(rest, flow.value) for rest, flow in zip(common_part(guards)[1], group, strict=True))
        yield replace(group[0], guard=any_of(guards), value=sum_of(terms)) if group[1:] else group[0]


def _narrowed(flow: Flow) -> Flow:
    """Sum at once over the axes that the target lacks, which leaves a contraction that all its operands share.

    The guard's axes wait, as the factors still to come must stay under it.
    """
    kept = tuple(axis for axis in flow.axes if axis in flow.target.free | flow.guard.free)
    if kept == flow.axes:
        return flow
    over = [axis for axis in flow.axes if axis not in kept]
    # Should the sum be stored, it is laid out like the widest tensor that it will meet.
    reads = [node for node in subexpressions(flow.target) if isinstance(node, Read)]
    leading = axes_in(max(reads, key=lambda node: len(node.free)))
    layout = (*(axis for axis in kept if axis not in leading), *leading)
    return replace(flow, axes=kept, value=summed(over, flow.guard, flow.value, layout, gradient_note(flow.note)))


def _through(node: Apply, flow: Flow, result: Expr, live: dict[Expr, None]) -> Iterator[Flow]:
    value, operands = flow.value, [operand for operand in differentiable_operands(node) if operand in live]
    if operands[1:] and any(operand.free < node.free for operand in operands) and not _is_product_of_reads(value):
        # It is about to be copied into a sum. As a tensor of its own, it can be computed once.
        own_guard = all_of(part for part in conjuncts(flow.guard) if part.free <= value.free)
        value = outline(masked(own_guard, value), flow.axes, gradient_note(flow.note))
    value = guarded(_sides_differ(node), value)
    for position, (operand, rule) in enumerate(zip(node.args, RULES[node.op], strict=True)):
        if rule and operand in live:
            guard = all_of([flow.guard, PICKED[node.op](*node.args)[position]]) if node.op in PICKED else flow.guard
            yield replace(flow, target=operand, guard=guard, value=rule(value, result, *node.args))


def _sides_differ(node: Apply) -> Expr:
    """Return where a pairwise difference, `u[i] - u[j]`, is not an entry less itself.

    There its two flows would cancel, but only after each had swallowed the smaller terms of its own sum.
    """
    match node:
        case Apply("sub", (a, b)) | Apply("add", (a, Apply("neg", (b,))) | (Apply("neg", (b,)), a)):
            match [*a.free - b.free], [*b.free - a.free]:
                case [i], [j] if substitute(b, {j: i}) is a:
                    return apply("ne", i, j)
    return TRUE


def _factors(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Apply) and expr.op in ("mul", "neg") else ()


def _is_product_of_reads(expr: Expr) -> bool:
    return all(isinstance(node, Read | Const) or _factors(node) for node in postorder([expr], _factors))
