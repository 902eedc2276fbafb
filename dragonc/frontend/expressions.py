"""Checks expressions and lowers them to the IR, inlining each `fn`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from dragonc.frontend import builtins, limits, syntax
from dragonc.frontend.diagnostics import SourceError, counted, did_you_mean
from dragonc.frontend.ranges import RangeEvidence, infer_range
from dragonc.frontend.scope import Scope, check_rank
from dragonc.frontend.sizes import is_compile_time, size_of
from dragonc.frontend.steps import Slice
from dragonc.frontend.trampoline import Task, gather, run
from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Const, Expr, Tensor
from dragonc.ir.scalars import all_of, apply, fresh_axis, promote
from dragonc.ir.tensors import read
from dragonc.ir.types import I32_MAX, I32_MIN, Kind


def lower_expression(node: syntax.Expression, scope: Scope) -> Expr:
    """A reduction that is the whole expression takes the name of the scope's note."""
    return run(
        _reduction(node, scope, scope.note.name)
        if isinstance(node, syntax.ReductionExpression)
        else _lower(node, scope)
    )


def lower_size(node: syntax.Expression, scope: Scope) -> Dim:
    return run(_size(node, scope))


def lower_index(node: syntax.Expression, scope: Scope) -> Expr:
    return promote(run(_integer(node, scope, "an index")), Kind.INT)


def free_names(root: syntax.Expression) -> Iterator[syntax.Name]:
    """Yield the bare names that no reduction inside it binds, from left to right."""
    pending: list[tuple[syntax.SyntaxNode, frozenset[str]]] = [(root, frozenset())]
    while pending:
        node, bound = pending.pop()
        if isinstance(node, syntax.Name) and node.name not in bound:
            yield node
        elif isinstance(node, syntax.ReductionExpression):
            bound |= {binder.name for binder in node.binders}
        pending += [(child, bound) for child in reversed(syntax.children(node))]


def bind_indices(
    binders: Sequence[syntax.Binder], body: syntax.Expression, scope: Scope, declared: Mapping[str, RangeEvidence]
) -> Scope:
    """Return the scope of `body`, with one more axis for each binder."""
    return run(_bind(binders, body, scope, declared))


def check_distinct(
    nodes: Iterable[syntax.Binder | syntax.Name | syntax.ParameterDeclaration | syntax.AssignmentTarget], what: str
) -> None:
    seen = set()
    for node in nodes:
        if node.name in seen:
            raise SourceError(node.at, f"the {what} `{node.name}` appears twice", "rename one of them")
        seen.add(node.name)


def match_arguments(
    call: syntax.CallExpression, parameters: Sequence[str], optional: Iterable[str]
) -> dict[str, syntax.Expression]:
    """Return the arguments by parameter name, matched as in Python."""
    usage = f"the parameters are ({', '.join(parameters)})"
    given: dict[str, syntax.Expression] = {}
    for position, argument in enumerate(call.arguments):
        if argument.keyword is None and position and call.arguments[position - 1].keyword:
            raise SourceError(argument.at, "a positional argument follows a named one", "name it too")
        if argument.keyword is None and position >= len(parameters):
            raise SourceError(argument.at, f"too many arguments for `{call.name}`", usage)
        name = argument.keyword or parameters[position]
        if name not in parameters:
            fix = did_you_mean(name, parameters) or usage
            raise SourceError(argument.at, f"`{call.name}` has no parameter `{name}`", fix)
        if name in given:
            raise SourceError(argument.at, f"`{name}` is given twice", usage)
        given[name] = argument.value
    supplied = {*given, *optional}
    for name in parameters:
        if name not in supplied:
            raise SourceError(call.at, f"`{call.name}` needs an argument for `{name}`", usage)
    return given


def _lower(node: syntax.Expression, scope: Scope) -> Task[Expr]:
    match node:
        case syntax.Literal(_, value):
            return _literal(node, value)
        case syntax.Unary(_, "-", syntax.Literal(_, value)):
            return _literal(node, -value)
        case syntax.Name():
            return _name(node, scope)
        case syntax.Unary(_, operator, operand):
            return builtins.unary(operator, (yield _lower(operand, scope)))
        case syntax.Binary(_, operator, left, right):
            return _binary(operator, (yield _lower(left, scope)), (yield _lower(right, scope)), scope)
        case syntax.Comparison(_, operators, operands):
            pairs = pairwise((yield gather(_lower(operand, scope) for operand in operands)))
            return all_of(builtins.binary(operator, *pair) for operator, pair in zip(operators, pairs, strict=True))
        case syntax.Subscript():
            return (yield _read(node, scope))
        case syntax.CallExpression():
            return (yield _call(node, scope))
        case syntax.ReductionExpression():
            return (yield _reduction(node, scope, scope.note.name + "_" + node.name))


def _literal(node: syntax.SyntaxNode, value: bool | int | float) -> Expr:
    if isinstance(value, int) and not I32_MIN <= value <= I32_MAX:
        raise SourceError(node.at, "this integer does not fit i32", "end it with `.0` to make it a float")
    return Const(value)


def _name(node: syntax.Name, scope: Scope) -> Expr:
    found = scope.lookup(node)
    if isinstance(found, Expr):
        return found
    check_rank(node, found.shape, 0)
    assert isinstance(found, Tensor)
    return scope.plain_integers.get(found) or read(found, ())


def _binary(operator: str, left: Expr, right: Expr, scope: Scope) -> Expr:
    if operator == "**" and Kind.FLOAT not in (left.kind, right.kind):
        is_negative = isinstance(right, Const) and right.value < 0
        if not is_negative and is_compile_time(right, scope.consts):
            return apply("int_pow", left, right)
    return builtins.binary(operator, left, right)


def _integer(node: syntax.Expression, scope: Scope, what: str) -> Task[Expr]:
    value = yield _lower(node, scope)
    if value.kind is Kind.FLOAT:
        raise SourceError(
            node.at, f"{what} must be an integer, not a float", "divide with `//`, or cast with `i32(...)`"
        )
    return value


def _read(node: syntax.Subscript, scope: Scope) -> Task[Expr]:
    tensor = scope.tensor(node)
    indices = yield gather(_integer(index, scope, "an index") for index in node.indices)
    return tensor.read(node, indices) if isinstance(tensor, Slice) else read(tensor, indices)


def _call(node: syntax.CallExpression, scope: Scope) -> Task[Expr]:
    callee = scope.module.resolve(node)
    if callee is None:
        return (yield _call_builtin(node, scope))
    function = callee.item
    if isinstance(function, syntax.OpDeclaration):
        fix = f"call it in a statement of its own, with no indices: `result = {node.name}(...)`"
        raise SourceError(node.at, f"`{node.name}` is an op, which works on whole tensors", fix)
    given = match_arguments(node, [parameter.name for parameter in function.parameters], ())
    values = yield gather(_lower(argument, scope) for argument in given.values())
    if not scope.inlines_functions:
        return Const(1)
    parameters = dict(zip(given, values, strict=True))
    inner = Scope(callee.module, scope.note, indices=parameters, axes=scope.axes, consts=scope.consts)
    return (yield _lower(function.body, inner))


def _call_builtin(node: syntax.CallExpression, scope: Scope) -> Task[Expr]:
    arity, lower = builtins.FUNCTIONS[node.name]
    for argument in node.arguments:
        if argument.keyword:
            raise SourceError(argument.at, f"`{node.name}` takes no named arguments", f"drop `{argument.keyword}=`")
    operands = [argument.value for argument in node.arguments]
    if arity is None and operands:
        return lower(*(yield gather(_integer(o, scope, f"an argument of `{node.name}`") for o in operands)))
    if len(operands) != arity:
        wanted = counted(arity, "argument") if arity else "at least 1 argument"
        raise SourceError(node.at, f"`{node.name}` takes {wanted}, but is given {len(operands)}")
    return lower(*(yield gather(_lower(operand, scope) for operand in operands)))


def _reduction(node: syntax.ReductionExpression, scope: Scope, label: str) -> Task[Expr]:
    if node.name not in builtins.REDUCTIONS:
        is_tensor = node.name in scope.names
        fix = "write `*` before the `(` to multiply" if is_tensor else did_you_mean(node.name, builtins.REDUCTIONS)
        raise SourceError(node.at, f"`{node.name}` is not a reduction", fix or f"use {', '.join(builtins.REDUCTIONS)}")
    gives_position, usage = node.name in ("argmax", "argtop"), f"write `{builtins.usage(node.name)}`"
    if not node.binders or (gives_position and len(node.binders) > 1):
        raise SourceError(
            node.at, f"`{node.name}` takes {'exactly' if gives_position else 'at least'} one index", usage
        )
    if (node.rank is None) == (node.name == "argtop"):
        wanted = "one argument" if node.rank else "a rank as its second argument"
        raise SourceError((node.rank or node).at, f"`{node.name}` takes {wanted}", usage)
    inner = yield _bind(node.binders, node.body, scope, {})
    body = yield _lower(node.body, inner)
    over, note = inner.axes[len(scope.axes) :], scope.note.renamed(label)
    if node.rank is None:
        return builtins.reduce(node.name, over, body, scope.axes, note)
    for name in free_names(node.rank):
        if name.name == node.binders[0].name:
            message = f"the rank cannot use `{name.name}`, which `argtop` runs over"
            raise SourceError(name.at, message, "use another index, as in `y[c < 8] = argtop[i](x[i], c)`")
    return builtins.argtop(over[0], body, (yield _integer(node.rank, scope, "a rank")), scope.axes, note)


def _bind(
    binders: Sequence[syntax.Binder], body: syntax.Expression, scope: Scope, declared: Mapping[str, RangeEvidence]
) -> Task[Scope]:
    check_distinct(binders, "index")
    if len(scope.axes) + len(binders) > limits.INDICES_IN_SCOPE:
        message = f"more than the limit of {limits.INDICES_IN_SCOPE} indices are in scope"
        raise SourceError(binders[-1].at, message, "give inner reductions statements of their own")
    indices, axes = dict(scope.indices), list(scope.axes)
    for binder in binders:
        if binder.limit is None:
            size = infer_range(binder, body, scope, [declared[binder.name]] if binder.name in declared else [])
        else:
            size = yield _size(binder.limit, replace(scope, indices=indices))
        axes.append(fresh_axis(binder.name, size, axes))
        indices[binder.name] = axes[-1]
    return replace(scope, indices=indices, axes=tuple(axes))


def _size(node: syntax.Expression, scope: Scope) -> Task[Dim]:
    value = yield _integer(node, scope, "a size")
    size = size_of(value, node.at)
    if size is None:
        varies = value.free or value.loops
        fix = "run over the whole axis and mask it, as in `sum[s](where(s < t, x[s], 0.0))`" if varies else None
        raise SourceError(node.at, "a size must be made of dimensions, consts and integers with `+ - * //`", fix)
    return size
