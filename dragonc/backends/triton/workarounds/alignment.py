"""Finds the integer tiles whose alignment Triton is sure to infer rightly.

Triton knows what the first number of a rising run is a multiple of. Where `n - i`, `i + 4 * i` or a choice breaks the
run, Triton 3.6 takes that to hold for every element. Along a new axis, it then shares one comparison among neighbours
that differ, or makes a wide load from an odd address.
"""

from dragonc.backends.triton.emit.operations import infix
from dragonc.ir.nodes import Apply, Axis, Expr
from dragonc.ir.recursion import any_depth
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Load

# Triton's rules for these allow for runs, or infer nothing.
_SOUND = frozenset(("mul", "floordiv", "shift_right", "bit_and", "bit_xor", "maximum", "minimum", "relu", "clamp"))


class Alignments:
    def __init__(self) -> None:
        self._known: dict[Expr, bool] = {}

    def is_sound(self, expr: Expr) -> bool:
        if expr not in self._known:
            self._known[expr] = self._infer(expr)
        return self._known[expr]

    @any_depth
    def _infer(self, expr: Expr) -> bool:
        if expr.kind is not Kind.INT or not expr.free or isinstance(expr, Axis | Load):
            return True
        if not (isinstance(expr, Apply) and all(map(self.is_sound, expr.args))):
            return False
        first, last = expr.args[0], expr.args[-1]
        match expr.op:
            case "add":
                return first.free.isdisjoint(last.free)
            case "sub":
                return not last.free
            case "mod":
                return infix(expr) is not None and not last.free and _is_one_run(first)
        return expr.op in _SOUND or all(arg.kind is not Kind.INT or not arg.free for arg in expr.args)


def _is_one_run(expr: Expr) -> bool:
    while isinstance(expr, Apply) and expr.op in ("add", "sub"):
        first, last = expr.args
        if last.free and (first.free or expr.op == "sub"):
            return False
        expr = last if last.free else first
    return isinstance(expr, Axis)
