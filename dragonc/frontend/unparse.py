"""Syntax tree to text that parses back to the same tree."""

import math
from collections.abc import Iterable

from dragonc.frontend import syntax
from dragonc.frontend.trampoline import Task, gather, run

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(9)
_LEVELS = {"or": _OR, "and": _AND, "+": _SUM, "-": _SUM, "**": _POWER} | dict.fromkeys(("*", "/", "//", "%"), _PRODUCT)
_INDENT = "    "
_LINE_WIDTH = 120


def format_items(items: Iterable[syntax.Item]) -> str:
    return "\n\n".join(map(_item, items)) + "\n"


def format_expression(node: syntax.Expression) -> str:
    return run(_operand(node, _OR))


def _item(item: syntax.Item) -> str:
    if isinstance(item, syntax.Import):
        return f'import "{item.path}"'
    if isinstance(item, syntax.FunctionDeclaration):
        return f"fn {item.name}({', '.join(name.name for name in item.parameters)}) = {format_expression(item.body)}"
    parameters = [_parameter(parameter) for parameter in item.parameters]
    ending = f") -> ({', '.join(map(_parameter, item.results))}) {{"
    header = f"op {item.name}({', '.join(parameters)}{ending}"
    if len(header) > _LINE_WIDTH:
        header = "\n".join([f"op {item.name}(", *(f"{_INDENT}{parameter}," for parameter in parameters), ending])
    return "\n".join([header, *_block(item.body), "}"])


def _subscripted(name: str, parts: list[str]) -> str:
    return f"{name}[{', '.join(parts)}]" if parts else name


def _parameter(node: syntax.ParameterDeclaration) -> str:
    dimensions = ["packed " * d.packed + run(_operand(d.size, _SUM)) + "|1" * d.or_one for d in node.dimensions]
    default = "" if node.default is None else f" = {format_expression(node.default)}"
    return f"{'inout ' * node.is_inout}{node.name}: {_subscripted(node.type.name, dimensions)}{default}"


def _block(statements: Iterable[syntax.Statement]) -> list[str]:
    lines = []
    for node in statements:
        if isinstance(node, syntax.ScanStatement):
            by = f" by {node.segments.counter} in {node.segments.offsets.name}" if node.segments else ""
            header = f"scan {node.counter} < {run(_operand(node.length, _SUM))}{by}{' reverse' * node.reverse} {{"
            lines += [header, *_block(node.body), "}"]
        elif isinstance(node, syntax.Require):
            lines.append(f"require {format_expression(node.condition)}")
        else:
            targets = [_subscripted(target.name, run(gather(map(_index, target.indices)))) for target in node.targets]
            lines.append(f"{', '.join(targets)} = " * bool(targets) + format_expression(node.value))
    return [_INDENT + line for line in lines]


def _index(node: syntax.Binder | syntax.Expression) -> Task[str]:
    if not isinstance(node, syntax.Binder):
        return (yield _operand(node, _OR))
    return node.name if node.limit is None else f"{node.name} < {(yield _operand(node.limit, _SUM))}"


def _argument(node: syntax.CallArgument) -> Task[str]:
    return (f"{node.keyword}=" if node.keyword else "") + (yield _operand(node.value, _OR))


def _operand(node: syntax.Expression, least_level: int) -> Task[str]:
    level, text = yield _expression(node)
    return text if level >= least_level else f"({text})"


def _expression(node: syntax.Expression) -> Task[tuple[int, str]]:
    """Return how tightly the text binds, and the text."""
    match node:
        case syntax.Literal(_, value):
            # The name `inf` can be shadowed.
            return _ATOM, "1e999" if value == math.inf else repr(value).lower()
        case syntax.Name(_, name):
            return _ATOM, name
        case syntax.Unary(_, "not", operand):
            return _NOT, f"not {(yield _operand(operand, _NOT))}"
        case syntax.Unary(_, operator, operand):
            return _SIGN, operator + (yield _operand(operand, _SIGN))
        case syntax.Binary(_, operator, left, right):
            level = _LEVELS[operator]
            left_level, right_level = (_ATOM, _SIGN) if operator == "**" else (level, level + 1)
            return level, f"{(yield _operand(left, left_level))} {operator} {(yield _operand(right, right_level))}"
        case syntax.Comparison(_, operators, operands):
            first, *others = yield gather(_operand(operand, _SUM) for operand in operands)
            return _COMPARISON, first + "".join(f" {o} {text}" for o, text in zip(operators, others, strict=True))
        case syntax.Subscript(_, name, indices):
            return _ATOM, _subscripted(name, (yield gather(_operand(index, _OR) for index in indices)))
        case syntax.CallExpression(_, name, arguments):
            return _ATOM, f"{name}({', '.join((yield gather(map(_argument, arguments))))})"
        case syntax.ReductionExpression(_, name, binders, body, rank):
            texts = yield gather(_operand(argument, _OR) for argument in (body, rank) if argument)
            return _ATOM, f"{_subscripted(name, (yield gather(map(_index, binders))))}({', '.join(texts)})"
