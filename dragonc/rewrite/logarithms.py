"""Computes `log(sigmoid(x))` as `logsigmoid(x)`, and `log(1 + exp(x))` or `log1p(exp(x))` as `softplus(x)`.

    before: log(1 + exp(x[i]))
    after:  softplus(x[i])

Numerical condition: none. The results agree wherever the written form is in range, and stay finite beyond that.
The language promises this, so it also applies on the interpreter and without the other rewrites.
"""

from collections.abc import Sequence

from dragonc.ir.nodes import Apply, Const, Expr, Node, Tensor
from dragonc.ir.scalars import apply
from dragonc.ir.tensors import is_inlinable, unfold
from dragonc.ir.traverse import transform

_DEEPEST_NAME = 4


def stabilise_logarithms(roots: Sequence[Tensor]) -> list[Tensor]:
    return transform(roots, _stabilised)


def _stabilised(node: Node) -> Expr | None:
    if not (isinstance(node, Apply) and node.op in ("log", "log1p")):
        return None
    match node.op, _spelled_out(node.args[0]):
        case "log", Apply("sigmoid", (x,)):
            return apply("logsigmoid", x)
        case "log", Apply("add", (Const(1.0), power) | (power, Const(1.0))):
            return _softplus(_spelled_out(power))
        case "log1p", power:
            return _softplus(power)
    return None


def _softplus(power: Expr) -> Expr | None:
    return apply("softplus", *power.args) if isinstance(power, Apply) and power.op == "exp" else None


def _spelled_out(expr: Expr) -> Expr:
    for _ in range(_DEEPEST_NAME):
        expr = unfold(expr) if is_inlinable(expr) else expr
    return expr
