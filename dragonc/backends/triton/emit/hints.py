"""Says what to call each tile of a kernel: the user's name, or else one that tells what it is part of.

For example:

    t < T                       t_mask          the mask of an index
    s <= t                      s_le_t          a comparison of two named tiles
    s_tile * 64                 s_start         where a tile starts
    exp(gate - top)             exp_gate        a function, and what it is chiefly of
    where(t_mask, x, 0.0)       x_masked
    x * 0.125                   x_scaled
    a * b, within `score`       score_product   any other operation, and the user's tensor that it is part of
"""

from collections.abc import Iterator, Sequence

from dragonc.backends.triton.passes.peephole import Intrinsic
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Size
from dragonc.ir.primitives import COMPARISONS
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import as_dim
from dragonc.ir.traverse import postorder
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import (
    Barrier,
    For,
    Kernel,
    LaneReduce,
    Load,
    Statement,
    Store,
    TileValue,
    all_statements,
    expressions_of,
)

_NOUNS = {
    "add": "sum", "sub": "difference", "mul": "product", "div": "quotient", "div_exact": "quotient", "neg": "negated",
    "where": "choice", "maximum": "max", "minimum": "min", "to_float": "float", "small_to_float": "float",
    "to_int": "int", "times_sign": "signed", "tl.exp2": "exp",
}  # fmt: skip
_ON_BITS = ("bit_and", "bit_xor", "shift_left", "shift_right", "mix")
_LONGEST_SUBJECT = 16


class NameHints:
    def __init__(self, kernel: Kernel) -> None:
        self._labels = kernel.labels
        self._roles: dict[Expr, str] = {}
        self._owners: dict[Expr, str] = {}  # The nearest named tile that each one goes into.
        self._subjects: dict[Expr, tuple[str, ...]] = {}  # The nearest named tiles that each one is made of.
        self._bounds: set[Expr] = set()
        for root, owner, is_bound in _roots(kernel.body):
            self._describe(root, owner, is_bound)
        self._find_roles(kernel)

    def is_named_by_user(self, expr: Expr) -> bool:
        return expr in self._labels

    def of(self, expr: Expr) -> str:
        if name := self._roles.get(expr):
            return name
        if isinstance(expr, Axis):
            return self._labels.get(expr, f"{expr.name}_lanes")
        if name := self._own_name(expr):
            return name
        op = expr.function if isinstance(expr, Intrinsic) else expr.op if isinstance(expr, Apply) else "part"
        if expr.kind is Kind.FLOAT:
            return self._of_float(expr, _NOUNS.get(op, op))
        owner = self._owners.get(expr, "tile")
        subject = _joined(self._subjects.get(expr, ())) or owner
        if expr.kind is Kind.BOOL:
            sides = [None if isinstance(side, Size) else self._own_name(side) for side in expr.operands]
            return f"{sides[0]}_{op}_{sides[1]}" if op in COMPARISONS and all(sides) else f"{subject}_mask"
        match expr:
            case Apply("mul", (TileValue(), Const())):
                return f"{subject}_start"
            case Apply("sub", (last, TileValue(name) as counter)) if as_dim(last) == counter.bounds.high is not None:
                return f"{name}_reversed"
        if any(isinstance(part, Apply) and part.op in _ON_BITS for part in (expr, *expr.operands)):
            return f"{owner}_bits"
        return f"{owner}_bound" if expr in self._bounds else f"{subject}_index"

    def _of_float(self, expr: Expr, noun: str) -> str:
        match expr:
            case Apply("where", (_, part, Const()) | (_, Const(), part)) if not isinstance(part, Const):
                return f"{self._stem(part)}_masked"
            case Apply("mul" | "div", (part, Const()) | (Const(), part)):
                return f"{self._stem(part)}_scaled"
        if len(expr.operands) == 1:
            (operand,) = expr.operands
            if name := self._own_name(operand) or _joined(self._subjects.get(operand, ())[:1]):
                return f"{noun}_{name}"
        return f"{self._owners.get(expr, 'tile')}_{noun}"

    @any_depth
    def _stem(self, expr: Expr) -> str:
        return self._own_name(expr) or self.of(expr).removesuffix("_masked").removesuffix("_scaled")

    def _own_name(self, expr: Expr) -> str | None:
        match expr:
            case TileValue(name) | Axis(name):
                return name
            case Load(buffer):
                return buffer.name
            case Size(dim):
                return str(dim) if str(dim).isidentifier() else None
        return None if isinstance(expr, Const) else self._labels.get(expr)

    def _describe(self, root: Expr, owner: str, is_bound: bool) -> None:
        known = self._subjects
        parts = [p for p in postorder([root], lambda part: () if part in known else part.operands) if p not in known]
        for part in parts:
            if not isinstance(part, Size) and (name := self._own_name(part)):
                known[part] = (name.removesuffix("_tile"),)
            else:
                known[part] = tuple(dict.fromkeys(name for operand in part.operands for name in known[operand]))[:3]
        self._owners.setdefault(root, owner)
        for part in reversed(parts):
            for operand in part.operands:
                self._owners.setdefault(operand, self._own_name(part) or self._owners[part])
        self._bounds.update(parts if is_bound else ())

    def _find_roles(self, kernel: Kernel) -> None:
        """Tell apart the tiles that stand for one tensor or index at different stages."""
        statements = list(all_statements(kernel.body))
        loops = [statement for statement in statements if isinstance(statement, For)]
        indices = {label for expr, label in self._labels.items() if isinstance(expr, Apply) and expr.kind is Kind.INT}
        for counter in (*(coordinate for coordinate, _ in kernel.grid), *(loop.counter for loop in loops)):
            if counter.name in indices:
                self._roles[counter] = f"{counter.name}_counter"
        for reduction in (statement for statement in statements if isinstance(statement, LaneReduce)):
            if isinstance(reduction.operand, TileValue) and reduction.operand.name == reduction.result.name:
                self._roles[reduction.operand] = f"{reduction.result.name}_by_lane"
        for loop in reversed(loops):
            for end, role in ((loop.stop, "stop"), (loop.start, "start")):
                if end not in self._labels and not isinstance(end, TileValue | Load):
                    # One loop may stop where the next one starts.
                    is_split = role == "stop" and self._roles.get(end) == f"{loop.counter.name}_start"
                    self._roles[end] = f"{loop.counter.name}_{'split' if is_split else role}"
            carried = {entry.inside.name for entry in loop.carried}
            for reduction in (statement for statement in loop.body if isinstance(statement, LaneReduce)):
                if reduction.result.name in carried:
                    self._roles[reduction.result] = f"{reduction.result.name}_of_tile"
            for entry in loop.carried:
                if self._own_name(entry.updated) in (None, entry.inside.name) or isinstance(entry.updated, Load):
                    self._roles.setdefault(entry.updated, f"{entry.inside.name.removesuffix('_now')}_next")


def _roots(body: Sequence[Statement]) -> Iterator[tuple[Expr, str, bool]]:
    """Yield each expression that a statement uses, the name of what it goes into, and whether it bounds a loop."""
    for statement in body:
        if isinstance(statement, For):
            yield from ((end, statement.counter.name, True) for end in (statement.start, statement.stop))
            yield from ((entry.initial, entry.inside.name, False) for entry in statement.carried)
            yield from _roots(statement.body)
            yield from ((entry.updated, entry.inside.name, False) for entry in statement.carried)
        elif not isinstance(statement, Barrier):
            owner = statement.buffer.name if isinstance(statement, Store) else statement.result.name
            yield from ((expr, owner, False) for expr in expressions_of(statement))


def _joined(names: Sequence[str]) -> str:
    """Join the names, or only their last words if that is long."""
    whole = "_".join(names)
    is_long = len(names) > 1 and len(whole) > _LONGEST_SUBJECT
    return (
        "_".join(dict.fromkeys(name.rstrip("_0123456789").rpartition("_")[2] for name in names)) if is_long else whole
    )
