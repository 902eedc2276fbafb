"""Checks an op's parameters and results, and puts them in scope."""

from collections.abc import Container
from dataclasses import replace

from dragonc.frontend import limits, syntax
from dragonc.frontend.diagnostics import SourceError, did_you_mean
from dragonc.frontend.expressions import check_distinct, lower_expression, lower_size
from dragonc.frontend.scope import Scope
from dragonc.frontend.sizes import const_value, require_multiple
from dragonc.frontend.unparse import format_expression
from dragonc.ir.dims import Dim, symbol
from dragonc.ir.nodes import Const, Expr, Note, Size, Tensor
from dragonc.ir.scalars import apply
from dragonc.ir.signature import Parameter, Requirement, Signature
from dragonc.ir.tensors import axes_for, compute, read
from dragonc.ir.types import DType, Kind

TYPES = {dtype.value: dtype for dtype in DType if dtype not in (DType.F64, DType.TF32)}
_PACKABLE = [name for name, dtype in TYPES.items() if dtype.kind is Kind.INT and dtype is not DType.I32]
_OTHER_SPELLINGS = {"int": "i32", "int32": "i32", "i64": "i32", "int8": "i8", "uint8": "u8", "float32": "f32"}


def declare(op: syntax.OpDeclaration, scope: Scope) -> Signature:
    """Add the op's consts, dimensions and parameters to `scope.names`, and what they imply to its requirements."""
    check_distinct([*op.parameters, *op.results], "name")
    if not op.results and not any(node.is_inout for node in op.parameters):
        fix = "name one, as in `-> (y: float[N])`, or mark a parameter `inout`"
        raise SourceError(op.at, f"`{op.name}` has no results", fix)
    for node in op.parameters:
        if node.is_inout:
            _check_inout(node)
    consts = {node.name: _const(node, scope) for node in op.parameters if node.type.name == "const"}
    scope.consts.extend(const_value(name, const.dtype) for name, const in consts.items())
    scope.names.update(zip(consts, scope.consts, strict=True))
    scope.names.update({name: Size(symbol(name)) for name in _dimension_names(op, consts)})
    advice = "a dimension must stand alone or with a constant offset, as in `N + 1`, in the type of some parameter"
    in_types = replace(scope, advice=f"{advice}, or be a const")
    parameters = tuple(consts.get(node.name) or _parameter(node, in_types) for node in op.parameters)
    results = tuple(_result(node, in_types) for node in op.results)
    for node, parameter in zip(op.parameters, parameters, strict=True):
        if not parameter.is_const:
            note = Note(node.name, ((node.at.file, node.at.line),), ((op.name, 0),))
            scope.names[node.name] = _as_seen_by_body(parameter, note)
    return Signature(op.name, parameters, results)


def _check_inout(node: syntax.ParameterDeclaration) -> None:
    if node.type.name == "const":
        raise SourceError(node.type.at, "a const cannot be `inout`", "declare it as `i32` or `bool`")
    if node.default is not None:
        message = "an `inout` parameter is the caller's memory, so it cannot have a default"
        raise SourceError(node.default.at, message, "drop the `= ...`")
    for dimension in node.dimensions:
        if dimension.packed:
            message = "an `inout` parameter cannot be packed, since several of its elements would share a word"
            raise SourceError(dimension.at, message, "declare it as `i8` or `u8`, without `packed`")
        if dimension.or_one:
            raise SourceError(dimension.at, "an `inout` parameter's axis has one size", "drop the `|1`")


def _dimension_names(op: syntax.OpDeclaration, consts: Container[str]) -> list[str]:
    tensors = {node.name for node in (*op.parameters, *op.results) if node.type.name != "const"}
    given = [name for node in op.parameters for d in node.dimensions if (name := _dimension_given(d.size, consts))]
    for name in given:
        if name.name in tensors:
            fix = f"rename one of them, or declare `{name.name}: const`"
            raise SourceError(name.at, f"`{name.name}` is both a tensor and a dimension", fix)
    return [name.name for name in given]


def _dimension_given(size: syntax.Expression, consts: Container[str]) -> syntax.Name | None:
    """Return the one name in `size` that is no const, if the rest is only added to it or taken from it."""
    names = [part for part in syntax.walk(size) if isinstance(part, syntax.Name) and part.name not in consts]
    added = [size] if len(names) == 1 else []
    while added:
        match added.pop():
            case syntax.Name() as name if name is names[0]:
                return name
            case syntax.Binary(_, "+", left, right):
                added += [left, right]
            case syntax.Binary(_, "-", left, _):
                added.append(left)
    return None


def _const(node: syntax.ParameterDeclaration, scope: Scope) -> Parameter:
    if node.dimensions:
        raise SourceError(node.dimensions[0].at, "a const has no axes", "drop the `[ ]`")
    default = _default(node, scope)
    if isinstance(default, float):
        fix = f"declare it as `{node.name}: f32 = {default}`"
        raise SourceError(node.at, f"the const `{node.name}` must be an integer or a boolean", fix)
    return Parameter(node.name, DType.BOOL if isinstance(default, bool) else DType.I32, default=default, is_const=True)


def _default(node: syntax.ParameterDeclaration, scope: Scope) -> bool | int | float | None:
    if node.default is None:
        return None
    value = lower_expression(node.default, Scope(scope.module, advice="a default is a plain number, such as `0.0`"))
    if not isinstance(value, Const):
        raise SourceError(node.default.at, "a default must be a plain number", "write out its value")
    return value.value


def _typed_default(node: syntax.ParameterDeclaration, dtype: DType, scope: Scope) -> bool | int | float | None:
    default = _default(node, scope)
    if default is None or dtype.kind is Kind.FLOAT:
        return None if default is None else float(default)
    low, high = dtype.limits
    if isinstance(default, float) or not low <= default <= high:
        fix = "write `true` or `false`" if dtype is DType.BOOL else f"write an integer from {low} to {high}"
        raise SourceError((node.default or node).at, f"the default {default} does not fit {dtype}", fix)
    return bool(default) if dtype is DType.BOOL else int(default)


def _parameter(node: syntax.ParameterDeclaration, scope: Scope) -> Parameter:
    dtype = TYPES.get(node.type.name)
    if dtype is None:
        fix = did_you_mean(_OTHER_SPELLINGS.get(node.type.name, node.type.name), [*TYPES, "const"])
        raise SourceError(node.type.at, f"`{node.type.name}` is not a type", fix or f"use {', '.join(TYPES)}")
    check_rank_limit(node, len(node.dimensions))
    shape = tuple(_dimension(dimension.size, scope) for dimension in node.dimensions)
    broadcast: dict[int, str] = {}
    for axis, dimension in enumerate(node.dimensions):
        if dimension.or_one:
            is_plain = isinstance(dimension.size, syntax.Name) and shape.count(shape[axis]) == 1
            broadcast[axis] = f"{node.name}.{shape[axis] if is_plain else axis}"
    default = _typed_default(node, dtype, scope)
    packed_axis = _packed_axis(node, dtype)
    return Parameter(node.name, dtype, shape, packed_axis, tuple(broadcast.items()), default, is_inout=node.is_inout)


def check_rank_limit(node: syntax.ParameterDeclaration | syntax.AssignmentTarget, rank: int) -> None:
    if rank > limits.RANK:
        raise SourceError(node.at, f"`{node.name}` has {rank} axes, more than the limit of {limits.RANK}")


def _result(node: syntax.ParameterDeclaration, scope: Scope) -> Parameter:
    if node.type.name == "const":
        raise SourceError(node.type.at, "a result cannot be a const", "declare it as `i32` or `bool`")
    if node.is_inout:
        raise SourceError(node.at, "a result cannot be `inout`", "move it to the parameters")
    if node.default is not None:
        raise SourceError(node.default.at, "a result cannot have a default", "assign to it in the body")
    for dimension in node.dimensions:
        if dimension.or_one:
            raise SourceError(dimension.at, "a result's axis has one size", "drop the `|1`")
    return _parameter(node, scope)


def _dimension(node: syntax.Expression, scope: Scope) -> Dim:
    size = lower_size(node, scope)
    if isinstance(size, int) and size < 0:
        raise SourceError(node.at, f"a dimension cannot be negative, but this one is {size}")
    for part in syntax.walk(node):
        if isinstance(part, syntax.Binary) and part.operator == "//":
            requirement = Requirement(
                lower_size(part.left, scope), lower_size(part.right, scope), format_expression(part)
            )
            require_multiple(scope.requirements, requirement, part.at)
    return size


def _packed_axis(node: syntax.ParameterDeclaration, dtype: DType) -> int | None:
    axes = [axis for axis, dimension in enumerate(node.dimensions) if dimension.packed]
    if not axes:
        if dtype.bits < 8:
            raise SourceError(
                node.type.at, f"{dtype} exists only packed", f"mark one axis, as in `{dtype}[O, packed I]`"
            )
        return None
    dimension = node.dimensions[axes[-1]]
    if len(axes) > 1:
        raise SourceError(dimension.at, "only one axis can be packed", "drop this `packed`")
    if dtype.value not in _PACKABLE:
        raise SourceError(dimension.at, f"{dtype} cannot be packed", f"the packed types are {', '.join(_PACKABLE)}")
    if dimension.or_one:
        raise SourceError(dimension.at, "a packed axis cannot be broadcast", "drop the `|1`")
    return axes[0]


def _as_seen_by_body(parameter: Parameter, note: Note) -> Tensor:
    axes = axes_for(parameter.shape)
    indices: list[Expr] = list(axes)
    for axis, own_size in parameter.broadcast:
        indices[axis] = apply("minimum", axes[axis], symbol(own_size) - 1)
    return compute(axes, read(parameter.input, indices), note) if parameter.broadcast else parameter.input
