"""Checks `require` statements, and lowers them to conditions for the host."""

from collections.abc import Callable
from functools import reduce
from itertools import islice, pairwise

from dragonc.frontend import limits, syntax
from dragonc.frontend.diagnostics import Position, SourceError
from dragonc.frontend.expressions import lower_expression
from dragonc.frontend.scope import Scope
from dragonc.frontend.sizes import hidden_const
from dragonc.frontend.unparse import format_expression
from dragonc.ir.conditions import Condition, Term, dim_term, subterms
from dragonc.ir.nodes import Apply, Const, Expr, Size
from dragonc.ir.traverse import postorder
from dragonc.ir.types import Kind

ONLY_SIZES = "a `require` sees only dimensions and consts"
# Every power beyond this one is further from 0 than any size, and would only take time to compute.
_LARGEST_EXPONENT = 64


def _named(name: str) -> Callable[..., Term]:
    return lambda *operands: (name, *operands)


_PRIMITIVES: dict[str, Callable[..., Term]] = {
    **{name: _named(name) for name in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "and", "or")},
    "where": _named("where"),
    "minimum": _named("min"),
    "maximum": _named("max"),
    "to_int": lambda a: a,
    "i32": lambda a: a,
    "not": lambda a: ("eq", a, 0),
    "neg": lambda a: ("sub", 0, a),
    "abs": lambda a: ("max", a, ("sub", 0, a)),
    "clamp": lambda a, low, high: ("min", ("max", a, low), high),
    "int_pow": lambda a, b: ("pow", a, ("min", ("max", b, 0), _LARGEST_EXPONENT)),
}
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod", "**": "int_pow",
    "<": "lt", "<=": "le", "==": "eq", "!=": "ne", "and": "and", "or": "or",
}  # fmt: skip


def lower_require(node: syntax.Require, scope: Scope) -> None:
    parts = list(islice(syntax.walk(node.condition), limits.CONDITION_SIZE + 1))
    if len(parts) > limits.CONDITION_SIZE:
        raise _too_long(node.at)
    for part in parts:
        _check_is_size(part, scope)
    if lower_expression(node.condition, scope).kind is not Kind.BOOL:
        raise SourceError(node.condition.at, "a `require` needs a condition, not a number", "compare it, as in `N > 0`")
    shown = {part.name: _lower(part, scope) for part in parts if isinstance(part, syntax.Name)}
    term, text = _lower(node.condition, scope), format_expression(node.condition)
    add_condition(scope, Condition(term, text, node.at.file, node.at.line, tuple(shown.items())), node.at)


def add_condition(scope: Scope, condition: Condition, at: Position) -> None:
    """Settle a condition now if it can, and otherwise leave it for the call."""
    if any(True for _ in islice(subterms(condition.term), limits.CONDITION_SIZE, None)):
        raise _too_long(at)
    condition = condition.substitute({})
    if condition.is_decided:
        if not condition.term:
            raise SourceError(at, condition.fault({}))
    elif condition not in scope.conditions:
        scope.conditions.append(condition)


def term_of(expr: Expr, at: Position) -> Term:
    """Return a value that is computed from dimensions and consts."""
    found: dict[Expr, Term] = {}
    lengths: dict[Expr, int] = {}
    for part in postorder([expr], lambda part: part.operands if hidden_const(part) is None else ()):
        size = part.dim if isinstance(part, Size) else hidden_const(part)
        operands = part.operands if size is None else ()
        if part.kind is Kind.FLOAT:
            raise SourceError(at, "a `require` computes with integers, not floats", "divide with `//`, or multiply out")
        if size is not None:
            found[part] = dim_term(size)
        elif isinstance(part, Const):
            found[part] = int(part.value)
        elif isinstance(part, Apply) and part.op in _PRIMITIVES:
            found[part] = _PRIMITIVES[part.op](*(found[operand] for operand in operands))
        else:
            fix = "use operators, `abs`, `minimum`, `maximum`, `clamp` and `where`"
            raise SourceError(at, "a `require` cannot compute this", fix)
        lengths[part] = 1 + sum(lengths[operand] for operand in operands)
        if lengths[part] > limits.CONDITION_SIZE:
            raise _too_long(at)
    return found[expr]


def _too_long(at: Position) -> SourceError:
    message = f"a condition has more than the limit of {limits.CONDITION_SIZE} terms"
    return SourceError(at, message, "split it into several `require` statements")


def _check_is_size(node: syntax.SyntaxNode, scope: Scope) -> None:
    if isinstance(node, syntax.ReductionExpression):
        raise SourceError(node.at, f"`{node.name}` runs over an index, but {ONLY_SIZES}")
    if not isinstance(node, syntax.Name | syntax.Subscript):
        return
    found = scope.lookup(node)
    if node.name in scope.indices:
        raise SourceError(node.at, f"`{node.name}` is an index, but {ONLY_SIZES}", "state it of the index's range")
    if not isinstance(found, Expr) and found not in scope.plain_integers:
        fix = "name its dimensions instead" if found.shape else "only a `const` is known before the op runs"
        raise SourceError(node.at, f"`{node.name}` is a tensor, but {ONLY_SIZES}", fix)


def _binary(operator: str, left: Term, right: Term) -> Term:
    if operator in (">", ">="):
        return _binary(operator.replace(">", "<"), right, left)
    return _PRIMITIVES[_OPERATORS[operator]](left, right)


def _lower(node: syntax.Expression, scope: Scope) -> Term:
    """Operators bypass the IR, whose constants wrap, so that `N * M < 2 ** 31` means what it says."""
    match node:
        case syntax.Unary(_, operator, operand):
            return _PRIMITIVES[{"not": "not", "-": "neg", "+": "to_int"}[operator]](_lower(operand, scope))
        case syntax.Binary(_, operator, left, right) if lower_expression(node, scope).kind is not Kind.FLOAT:
            return _binary(operator, _lower(left, scope), _lower(right, scope))
        case syntax.Comparison(_, operators, operands):
            pairs = pairwise(_lower(operand, scope) for operand in operands)
            links = [_binary(operator, *pair) for operator, pair in zip(operators, pairs, strict=True)]
            return reduce(_PRIMITIVES["and"], links)
    return term_of(lower_expression(node, scope), node.at)
