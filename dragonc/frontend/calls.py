"""Inlines a call of one op in another: binds the callee's sizes, consts and inputs to the caller's."""

from collections.abc import Mapping

from dragonc.errors import ArgumentError
from dragonc.frontend import syntax
from dragonc.frontend.conditions import add_condition, term_of
from dragonc.frontend.diagnostics import SourceError
from dragonc.frontend.expressions import lower_expression, match_arguments
from dragonc.frontend.scope import Scope
from dragonc.frontend.sizes import (
    const_value,
    format_shape,
    is_compile_time,
    manageable,
    require_multiple,
    same_shape,
    size_of,
)
from dragonc.frontend.storing import KIND_NAMES, check_fits, conform, convert
from dragonc.ir.conditions import Condition, Term, dim_term
from dragonc.ir.dims import Dim, Shape, never_negative, substitute_dim, symbol, symbols
from dragonc.ir.nodes import Axis, Const, Expr, Loop, Node, Tensor
from dragonc.ir.scalars import promote, truth
from dragonc.ir.signature import Definition, Parameter, Requirement
from dragonc.ir.tensors import filled
from dragonc.ir.traverse import all_nodes, resize
from dragonc.ir.types import DType, Kind


def inline_call(
    call: syntax.CallExpression, callee: Definition, scope: Scope, writable: Mapping[str, DType]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the callee's results, and the new contents of what it writes of the caller's `inout` parameters.

    `writable` gives the types of those.
    """
    inliner = _Inliner(call, callee, scope)
    passed = {p.name: inliner.inout_argument(p, writable) for p in callee.signature.parameters if p.is_inout}
    outputs = list(zip(callee.program.outputs, inliner.inline(), strict=True))
    written = {passed[output.name]: tensor for output, tensor in outputs if output.in_place}
    return [tensor for output, tensor in outputs if not output.in_place], written


class _Inliner:
    def __init__(self, call: syntax.CallExpression, callee: Definition, scope: Scope) -> None:
        self.call, self.callee, self.scope = call, callee, scope
        parameters = callee.signature.parameters
        optional = [parameter.name for parameter in parameters if parameter.default is not None]
        self.given = match_arguments(call, [parameter.name for parameter in parameters], optional)
        self.sizes: dict[str, Dim] = {}
        self.consts: dict[str, Expr] = {}
        self.replacements: dict[Node, Node] = {}

    def inline(self) -> list[Tensor]:
        parameters = self.callee.signature.parameters
        for parameter in parameters:
            if parameter.is_const:
                self._bind_const(parameter)
        arguments = {parameter: self._argument(parameter) for parameter in parameters if not parameter.is_const}
        self._bind_dimensions({p: value.shape for p, value in arguments.items() if isinstance(value, Tensor)})
        self._pass_on_requirements()
        for parameter, value in arguments.items():
            self.replacements[parameter.input] = self._input(parameter, value)
        roots = self.callee.program.roots
        for node in all_nodes(roots):
            if isinstance(node, Loop):
                self.replacements[node] = Loop.fresh(node.name, self._size(node.length))
            elif isinstance(node, Axis):
                self._size(node.size)
        try:
            return resize(roots, self.sizes, self.replacements)
        except ArgumentError as error:
            raise SourceError(self.call.at, f"in `{self.call.name}`, {error}") from None

    def inout_argument(self, parameter: Parameter, writable: Mapping[str, DType]) -> str:
        node, place = self.given[parameter.name], self._place(parameter)
        if not isinstance(node, syntax.Name) or node.name not in writable:
            message = f"{place} is `inout`, so it must be given one of this op's own `inout` parameters"
            raise SourceError(node.at, message, "declare one, and pass its bare name")
        if writable[node.name] is not parameter.dtype:
            message = f"{place} is {parameter.dtype}, but `{node.name}` is {writable[node.name]}"
            raise SourceError(node.at, message, "declare both with one type, since nothing is converted in place")
        for other in self.given.values():
            if other is not node and isinstance(other, syntax.Name) and other.name == node.name:
                message = f"`{node.name}` is passed twice, but {place} is `inout` and may not overlap another argument"
                raise SourceError(other.at, message, "give its old contents another name, and pass that to be read")
        return node.name

    def _place(self, parameter: Parameter) -> str:
        return f"`{parameter.name}` of `{self.call.name}`"

    def _scalar(self, parameter: Parameter) -> Expr:
        if parameter.name in self.given:
            return lower_expression(self.given[parameter.name], self.scope)
        assert parameter.default is not None
        return Const(parameter.default)

    def _bind_const(self, parameter: Parameter) -> None:
        value, at = self._scalar(parameter), self.given.get(parameter.name, self.call).at
        if value.kind is Kind.FLOAT or not is_compile_time(value, self.scope.consts):
            message = f"{self._place(parameter)} must be an integer or a boolean that is known at compile time"
            raise SourceError(at, message, "pass a literal, or a const of this op")
        value = truth(value) if parameter.dtype is DType.BOOL else promote(value, Kind.INT)
        self.replacements[const_value(parameter.name, parameter.dtype)] = self.consts[parameter.name] = value
        if (size := size_of(value, at)) is not None:
            self.sizes[parameter.name] = size

    def _argument(self, parameter: Parameter) -> Tensor | Expr:
        """Return a whole tensor, or a scalar that fills the parameter."""
        node = self.given.get(parameter.name, self.call)
        tensor = self.scope.lookup(node) if isinstance(node, syntax.Name) else None
        if isinstance(tensor, Tensor) and (tensor.shape or parameter.is_inout):
            self._check_tensor(parameter, tensor)
            return tensor
        value = self._scalar(parameter)
        if parameter.shape and parameter.default is None:
            message = f"{self._place(parameter)} has the shape {format_shape(parameter.shape)}, but is given a scalar"
            raise SourceError(node.at, message, "pass the name of a tensor")
        check_fits(value.kind, parameter.dtype, self._place(parameter), node.at)
        return value

    def _check_tensor(self, parameter: Parameter, tensor: Tensor) -> None:
        if len(tensor.shape) != len(parameter.shape):
            raise self._wrong_shape(parameter, parameter.shape, tensor.shape)
        dtype = parameter.dtype
        if tensor.kind is not dtype.kind and (tensor.kind, dtype.kind) != (Kind.BOOL, Kind.INT):
            message = f"{self._place(parameter)} is {dtype}, but is given {KIND_NAMES[tensor.kind]} tensor"
            raise SourceError(
                self.given[parameter.name].at, message, f"cast it with `{dtype}(...)` in a statement first"
            )

    def _wrong_shape(self, parameter: Parameter, wanted: Shape, given: Shape) -> SourceError:
        message = f"{self._place(parameter)} needs the shape {format_shape(wanted)}, but is given {format_shape(given)}"
        fix = (
            "dimensions are equal by name; use the same names, in the same order" if len(wanted) == len(given) else None
        )
        return SourceError(self.given[parameter.name].at, message, fix)

    def _bind_dimensions(self, shapes: dict[Parameter, Shape]) -> None:
        """A 1 given for `H|1` says the least about `H`, so it is heard last. `N + 1` is heard after a plain `N`."""
        heard = []
        for parameter, shape in shapes.items():
            for axis, (declared, size) in enumerate(zip(parameter.shape, shape, strict=True)):
                names = [name for name in symbols(declared) if name not in self.consts]
                if len(names) == 1 and names[0] not in symbols(offset := declared - symbol(names[0])):
                    is_single = size == 1 and axis in dict(parameter.broadcast)
                    heard.append(((is_single, offset != 0), names[0], offset, size, parameter))
        for (is_single, _), name, offset, size, parameter in sorted(heard, key=lambda entry: entry[0]):
            if name in self.sizes:
                continue
            found = size - self._size(offset)
            self.sizes[name] = max(found, 0) if is_single and isinstance(found, int) else found
            if offset != 0 and not never_negative(self.sizes[name]):
                self._require_not_negative(name, parameter)

    def _require_not_negative(self, name: str, parameter: Parameter) -> None:
        size, at = dim_term(self.sizes[name]), self.given[parameter.name].at
        text = f"{name} >= 0 in the shape {format_shape(parameter.shape)} of {self.call.name}'s '{parameter.name}'"
        add_condition(self.scope, Condition(("le", 0, size), text, at.file, at.line, ((name, size),)), at)

    def _size(self, size: Dim) -> Dim:
        for name in symbols(size):
            if name not in self.sizes:
                fix = "pass a tensor that has it, or a const made with `+ - * //` only"
                raise SourceError(self.call.at, f"the size `{name}` of `{self.call.name}` is unknown here", fix)
        return manageable(substitute_dim(size, self.sizes), self.call.at)

    def _pass_on_requirements(self) -> None:
        for requirement in self.callee.signature.requirements:
            here = Requirement(self._size(requirement.dividend), self._size(requirement.divisor), requirement.text)
            require_multiple(self.scope.requirements, here, self.call.at)
        for condition in self.callee.signature.conditions:
            values = {name: self._term(name) for name in condition.names}
            add_condition(self.scope, condition.substitute(values), self.call.at)

    def _term(self, name: str) -> Term:
        return term_of(self.consts[name], self.call.at) if name in self.consts else dim_term(self._size(symbol(name)))

    def _input(self, parameter: Parameter, value: Tensor | Expr) -> Tensor:
        note = self.scope.note.renamed(parameter.name)
        shape = [self._size(size) for size in parameter.shape]
        for axis, own_size in parameter.broadcast:
            if isinstance(value, Tensor) and value.shape[axis] == 1:
                shape[axis] = 1
            self.sizes[own_size] = shape[axis]
        if isinstance(value, Expr):
            return filled(tuple(shape), convert(value, parameter.dtype), note)
        if not same_shape(value.shape, tuple(shape), self.scope.requirements):
            raise self._wrong_shape(parameter, tuple(shape), value.shape)
        return value if parameter.is_inout else conform(value, tuple(shape), parameter.dtype, note)
