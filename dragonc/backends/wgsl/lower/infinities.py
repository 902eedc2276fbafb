"""Keeps the infinities that stand for masks and empty maxima out of float arithmetic.

    before: where(s <= t, score, -inf) - m
    after:  sub_extended(where(s <= t, score, -inf), m)

WGSL lets a driver assume that there are none. So an operation that may meet one becomes its `_extended` twin in the
library, which handles them as bits. The results are IEEE's either way.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from dragonc.backends.wgsl.lower.thread_ir import LibraryCall
from dragonc.ir.nodes import Apply, Const, Expr
from dragonc.ir.primitives import COMPARISONS
from dragonc.ir.traverse import postorder, rebuild, subexpressions
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import (
    Buffer,
    For,
    Kernel,
    LaneReduce,
    LaneScan,
    Load,
    Relabel,
    Statement,
    Store,
    SwapPairs,
    all_statements,
    expressions_of,
    with_tiles,
)

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs")
_EXTREMES = ("maximum", "minimum")
_PASSES_INFINITY = {*_ARITHMETIC, *_EXTREMES, "where", "clamp", "relu", "f32", "f16", "bf16"}
# Each of these functions is constant in f32 beyond its limits, so its operand can be clamped to them.
_FAR = 200.0
_FLAT_BEYOND = {
    **dict.fromkeys(("sigmoid", "tanh", "erf", "sign"), (-_FAR, _FAR)),
    **dict.fromkeys(("relu", "softplus", "expm1"), (-_FAR, None)),
    "logsigmoid": (None, _FAR),
}


def score_buffers(kernels: Sequence[Kernel]) -> frozenset[Buffer]:
    """Return the buffers that these kernels read on the way to an exponential or an extreme."""
    scores: set[Buffer] = set()
    for kernel in reversed(kernels):
        scores |= {node.buffer for node in _Flow(kernel, scores).on_the_way if isinstance(node, Load)}
    return frozenset(scores)


def with_safe_infinities(kernel: Kernel, scores: Collection[Buffer]) -> Kernel:
    flow = _Flow(kernel, scores)
    nodes, at_risk = flow.nodes, flow.at_risk()
    done: dict[Expr, Expr] = {}
    for node in nodes:
        if isinstance(node, Apply):
            args = tuple(done[arg] for arg in node.args)
            done[node] = _safe(node, args) if node in at_risk else Apply(node.op, args)
        else:
            done[node] = rebuild(node, done)

    def changed(statement: Statement) -> Statement:
        statement = with_tiles(statement, done.__getitem__)
        if isinstance(statement, For):
            return replace(statement, body=tuple(map(changed, statement.body)))
        return statement

    labels = {done.get(node, node): label for node, label in kernel.labels.items()}
    return replace(kernel, body=tuple(map(changed, kernel.body)), labels=labels)


def with_any_infinity(expr: Expr) -> Expr:
    """Return one thread's element with every float sum and difference made safe."""
    done: dict[Expr, Expr] = {}
    for node in postorder([expr], lambda node: node.args if isinstance(node, Apply) else ()):
        done[node] = node
        if isinstance(node, Apply) and node.kind is Kind.FLOAT:
            args = tuple(done[arg] for arg in node.args)
            done[node] = _safe(node, args) if node.op in ("add", "sub") else Apply(node.op, args)
    return done[expr]


class _Flow:
    """Follows infinities through a kernel.

    One that the kernel names is followed wherever it goes. Any load or logarithm might give one too, so those are
    followed only on their way to an exponential, an extreme, the equality that finds an extreme's place, or `scores`.
    """

    def __init__(self, kernel: Kernel, scores: Collection[Buffer]) -> None:
        statements = list(all_statements(kernel.body))
        self.nodes = nodes = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
        sources = _sources(statements, nodes)
        self._users: dict[Expr, list[Expr]] = {}
        for node, given in sources.items():
            for source in given:
                self._users.setdefault(source, []).append(node)
        self._named = self._reached_from(lambda node: isinstance(node, Const) and math.isinf(node.value))
        ends = [node for node in nodes if _is(node, "exp", "eq") or (_is(node, *_EXTREMES) and node in self._named)]
        starts = [operand for end in ends for operand in end.operands]
        starts += [s.operand for s in statements if isinstance(s, LaneReduce) and s.op != "sum"]
        starts += [p for s in statements if isinstance(s, LaneScan) and s.step.op != "sum" for p in s.step.parts]
        starts += [s.value for s in statements if isinstance(s, Store) and s.buffer in scores]
        self.on_the_way = {*ends, *postorder(starts, lambda node: sources.get(node, ()))}

    def _reached_from(self, is_origin: Callable[[Expr], bool]) -> set[Expr]:
        return set(postorder(filter(is_origin, self.nodes), lambda node: self._users.get(node, ())))

    def at_risk(self) -> set[Expr]:
        """Return the nodes with an operand that may be infinite."""
        possible = self._reached_from(lambda n: n.kind is Kind.FLOAT and (isinstance(n, Load) or _is(n, "log")))
        return {
            node
            for node in self.nodes
            if not self._named.isdisjoint(node.operands)
            or (node in self.on_the_way and not possible.isdisjoint(node.operands))
        }


def _sources(statements: Sequence[Statement], nodes: Sequence[Expr]) -> dict[Expr, Sequence[Expr]]:
    """Return, for each tile, those whose infinities it may inherit."""
    sources: dict[Expr, Sequence[Expr]] = {
        node: [operand for operand in node.operands if operand.kind is Kind.FLOAT]
        for node in nodes
        if _is(node, *_PASSES_INFINITY)
    }
    for statement in statements:
        match statement:
            case LaneReduce(result, "max" | "min", source) | Relabel(result, source) | SwapPairs(result, source):
                sources[result] = [source]
            case LaneScan(result):
                sources[result] = expressions_of(statement)
            case For(carried=carried):
                for entry in carried:
                    sources[entry.inside] = sources[entry.final] = [entry.initial, entry.updated]
    return sources


def _is(node: Expr, *ops: str) -> bool:
    return isinstance(node, Apply) and node.op in ops


def _safe(node: Apply, args: tuple[Expr, ...]) -> Expr:
    """`where`, `exp`, `log`, `clamp` and the extremes need no change: they always look at the bits."""
    if node.op in _ARITHMETIC or node.op in COMPARISONS:
        return LibraryCall(f"{node.op}_extended", args, node.kind)
    for op, limit in zip(_EXTREMES, _FLAT_BEYOND.get(node.op, ()), strict=False):
        if limit is not None:
            args = (Apply(op, (*args, Const(limit))),)
    return Apply(node.op, args)
