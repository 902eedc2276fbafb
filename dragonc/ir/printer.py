"""The IR as text, close to the source language."""

from dragonc.ir.conditions import Term
from dragonc.ir.dims import Shape
from dragonc.ir.nodes import (
    Apply,
    Axis,
    Carry,
    Compute,
    Const,
    Expr,
    Final,
    Input,
    Loop,
    Node,
    Ranking,
    Read,
    Reduce,
    Scan,
    Scatter,
    Size,
    Stack,
    Step,
    Tensor,
    Update,
)
from dragonc.ir.program import Program
from dragonc.ir.signature import Signature
from dragonc.ir.traverse import all_nodes, subexpressions
from dragonc.ir.types import DType
from dragonc.naming import Names

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or",
}  # fmt: skip
# A shared subexpression longer than this is printed once, under a name, so the text grows linearly.
_LONGEST_REPEAT = 60


def _type(dtype: DType, shape: Shape, packed_axis: int | None) -> str:
    dims = [f"packed {dim}" if axis == packed_axis else str(dim) for axis, dim in enumerate(shape)]
    return f"{dtype}[{', '.join(dims)}]"


class _Printer:
    def __init__(self) -> None:
        self.names = Names()
        self.axis_names = Names()

    def name(self, node: Tensor | Loop | Scan) -> str:
        name_hint = node.name if isinstance(node, Loop) else "scan" if isinstance(node, Scan) else node.label
        return self.names.of(node, name_hint)

    def binders(self, axes: tuple[Axis, ...]) -> str:
        return ", ".join(f"{self.axis_names.of(axis, axis.name)} < {axis.size}" for axis in axes)

    def expressions(self, *roots: Expr) -> tuple[list[str], str]:
        """Return the text of each root, and a `with` clause for the long subexpressions that they repeat."""
        order = subexpressions(*roots)
        uses = dict.fromkeys(order, 0)
        for node in order:
            for operand in node.operands:
                uses[operand] += 1
        texts: dict[Expr, str] = {}
        shared: list[str] = []
        for node in order:
            texts[node] = self.term(node, [texts[operand] for operand in node.operands])
            if uses[node] > 1 and len(texts[node]) > _LONGEST_REPEAT:
                shared.append(f"\n    with ${len(shared)} = {texts[node]}")
                texts[node] = f"${len(shared) - 1}"
        return [texts[root] for root in roots], "".join(shared)

    def term(self, node: Expr, operands: list[str]) -> str:
        match node:
            case Const(value):
                return str(value).lower()
            case Size(dim):
                return f"size({dim})"
            case Axis(name):
                return self.axis_names.of(node, name)
            case Step(loop):
                return f"step({self.name(loop)})"
            case Read(tensor):
                return f"{self.name(tensor)}[{', '.join(operands)}]"
            case Apply(op) if op in INFIX:
                return f"({operands[0]} {INFIX[op]} {operands[1]})"
        return f"{node.op if isinstance(node, Apply) else type(node).__name__}({', '.join(operands)})"

    def definition(self, node: Tensor | Scan) -> str:
        self.axis_names = Names()
        name = self.name(node)
        match node:
            case Input(_, dims, dtype, packed_axis):
                return f"input {name}: {_type(dtype, dims, packed_axis)}"
            case Compute(axes, body, _, keep):
                left = f"{'keep ' if keep else ''}{name}[{self.binders(axes)}]"
                (text,), shared = self.expressions(body)
                return f"{left} = {text}{shared}"
            case Reduce(op, axes, over, body):
                left = f"{name}[{self.binders(axes)}] = {op}[{self.binders(over)}]"
                (text,), shared = self.expressions(body)
                return f"{left}({text}){shared}"
            case Scatter(dims, over, indices, body):
                left = f"{name}[{', '.join(map(str, dims))}] = scatter[{self.binders(over)}]"
                (text, *at), shared = self.expressions(body, *indices)
                return f"{left}({text} at [{', '.join(at)}]){shared}"
            case Update(base, over, indices, body):
                (text, *at), shared = self.expressions(body, *indices)
                return f"{name} = update[{self.binders(over)}]({self.name(base)}[{', '.join(at)}] = {text}){shared}"
            case Ranking(axes, along, body):
                left = f"{name}[{self.binders(axes)}] = ranking[{self.binders((along,))}]"
                (text,), shared = self.expressions(body)
                return f"{left}({text}){shared}"
            case Carry(loop, _, dims):
                return f"{name}[{', '.join(map(str, dims))}] = carry({self.name(loop)})"
            case Scan(loop, reverse, carries, inits, updates):
                states = zip(carries, inits, updates, strict=True)
                text = "; ".join(f"{self.name(c)}: {self.name(i)} then {self.name(u)}" for c, i, u in states)
                steps = f"{self.name(loop)} < {loop.length}"
                steps += f" by {self.name(node.segments.offsets)}" if node.segments else ""
                return f"{name} = scan {steps}{' reverse' if reverse else ''} {{ {text} }}"
            case Final(scan, position):
                return f"{name} = final({self.name(scan)}, {self.name(scan.carries[position])})"
            case Stack(scan, value):
                return f"{name} = stack({self.name(scan)}, {self.name(value)})"
        raise AssertionError(type(node))


def format_program(program: Program) -> str:
    printer = _Printer()
    nodes = all_nodes([*program.inputs, *program.roots])
    lines = [printer.definition(node) for node in nodes if isinstance(node, Tensor | Scan)]
    for output in program.outputs:
        declared = _type(output.dtype, output.tensor.shape, output.packed_axis)
        lines.append(
            f"{'inout' if output.in_place else 'output'} {output.name}: {declared} = {printer.name(output.tensor)}"
        )
    return "\n".join(lines) + "\n"


def format_term(term: Term) -> str:
    if not isinstance(term, tuple):
        return str(term)
    operands = [format_term(operand) for operand in term[1:]]
    return f"({f' {INFIX[term[0]]} '.join(operands)})" if term[0] in INFIX else f"{term[0]}({', '.join(operands)})"


def format_conditions(signature: Signature) -> list[str]:
    """Return the `require` statements, in this op's own dimensions even where a callee wrote them."""
    texts = (format_term(condition.term) for condition in signature.conditions)
    return list(dict.fromkeys(f"require {text[1:-1] if text[0] == '(' else text}" for text in texts))


def describe(node: Node) -> str:
    """Return one node, without what it reads."""
    if isinstance(node, Expr):
        (text,), shared = _Printer().expressions(node)
        return text + shared
    return _Printer().definition(node) if isinstance(node, Tensor | Scan) else type(node).__name__
