"""Matches a call's arguments with a signature. It sees only shapes and type names, and sizes may be torch's symbols."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

from dragonc.driver.source import dimensions_given, size_names
from dragonc.driver.variant import check_condition, check_division, check_not_negative, round_float
from dragonc.errors import ArgumentError
from dragonc.ir.dims import Shape, evaluate_dim, extent, substitute_dim, symbol_and_offset, symbols
from dragonc.ir.nodes import Input
from dragonc.ir.signature import Parameter, Signature
from dragonc.ir.types import STORAGE_NAMES, DType, Kind

ARRAY_TYPES = (*STORAGE_NAMES.values(), "int64", "uint32")
_PRECISIONS = {STORAGE_NAMES[dtype]: dtype for dtype in (DType.F32, DType.F16, DType.BF16)}
_TRACED_NUMBERS = ("SymBool", "SymInt", "SymFloat")


class ArrayInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


# Anything but an array is described by its Python type, so that numbers are no part of a cache's key.
Description: TypeAlias = ArrayInfo | type


@dataclass(frozen=True)
class Binding:
    """`sizes` holds the dimensions. The own symbol of each `H|1` axis is in `full` or, as 1, in `consts`."""

    precision: DType
    sizes: Mapping[str, int]
    consts: Mapping[str, int]
    full: frozenset[str]
    absent: frozenset[str]
    numbers: frozenset[str]


def storage_name(dtype: DType, packed_axis: int | None) -> str:
    return STORAGE_NAMES[dtype if packed_axis is None else DType.I32]


def storage_shape(shape: Shape, dtype: DType, packed_axis: int | None, sizes: Mapping[str, int]) -> list[int]:
    stored = [extent(dim, sizes) for dim in shape]
    if packed_axis is not None:
        stored[packed_axis] = (stored[packed_axis] + dtype.lanes - 1) // dtype.lanes
    return stored


def in_order(op: str, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return one value for each parameter, with None for those left out."""
    if len(args) > len(names):
        raise ArgumentError(f"{op} takes at most {len(names)} arguments ({', '.join(names)}), but got {len(args)}")
    rest = names[len(args) :]
    for name in kwargs:
        if name not in rest:
            fault = "is given twice" if name in names else f"is not one of its parameters ({', '.join(names)})"
            raise ArgumentError(f"{op}: argument '{name}' {fault}")
    return [*args, *[kwargs.get(name) for name in rest]] if kwargs else [*args] + [None] * len(rest)


def const_value(op: str, const: Parameter, value: Any) -> int:
    if value is None:
        if const.default is None:
            raise ArgumentError(f"{op}: argument '{const.name}' is missing")
        return int(const.default)
    return int(_integer(op, const.name, const.dtype, value))


def number_value(op: str, parameter: Input, value: Any) -> bool | int | float:
    """Return a Python number as the parameter's type holds it."""
    if parameter.kind is not Kind.FLOAT:
        return _integer(op, parameter.name, parameter.dtype, value)
    try:
        return round_float(float(value), parameter.dtype)
    except OverflowError:
        raise ArgumentError(f"{op}: argument '{parameter.name}' is too large for a float") from None


def _integer(op: str, name: str, dtype: DType, value: Any) -> bool | int:
    if not isinstance(value, int | Integral):
        wanted = "a boolean" if dtype is DType.BOOL else "an integer"
        raise ArgumentError(f"{op}: argument '{name}' must be {wanted}, not {type(value).__name__}")
    low, high = dtype.limits
    if not low <= int(value) <= high:
        raise ArgumentError(f"{op}: argument '{name}' is {value}, but {dtype} holds {low} to {high}")
    return bool(value) if dtype is DType.BOOL else int(value)


def bind(
    signature: Signature, arguments: Sequence[Description], consts: Sequence[int], precision: DType | None = None
) -> Binding:
    """`consts` has a value for each const. A given `precision` says that floating arrays will be cast to fit."""
    arrays: dict[Parameter, ArrayInfo] = {}
    absent, numbers = set(), set()
    for parameter, argument in zip(signature.parameters, arguments, strict=True):
        if parameter.is_const:
            continue
        if isinstance(argument, ArrayInfo):
            arrays[parameter] = argument
        elif argument is type(None) and parameter.default is not None:
            absent.add(parameter.name)
        else:
            _check_number(signature, parameter, argument)
            numbers.add(parameter.name)
    precision = _precision(signature, arrays, precision)
    fixed = dict(zip((p.name for p in signature.parameters if p.is_const), consts, strict=True))
    check_not_negative(signature, fixed)
    solver = _Sizes(signature, arrays, fixed)
    single, full = solver.broadcasts()
    sizes = {name: size for name, size in solver.sizes.items() if name not in fixed}
    return Binding(precision, sizes, fixed | dict.fromkeys(single, 1), full, frozenset(absent), frozenset(numbers))


def format_type(parameter: Parameter) -> str:
    """Return the type as the language writes it."""
    broadcast = dict(parameter.broadcast)
    axes = [
        f"{'packed ' * (axis == parameter.packed_axis)}{_unbracketed(str(dim))}{'|1' * (axis in broadcast)}"
        for axis, dim in enumerate(parameter.shape)
    ]
    return "const" if parameter.is_const else f"{parameter.dtype}[{', '.join(axes)}]" if axes else str(parameter.dtype)


def _unbracketed(text: str) -> str:
    return text[1:-1] if text.rfind("(") == 0 and text.endswith(")") else text


def _fault(signature: Signature, parameter: Parameter, problem: str) -> ArgumentError:
    return ArgumentError(f"{signature.name}: argument '{parameter.name}' {problem}")


def _check_number(signature: Signature, parameter: Parameter, given: type) -> None:
    if given is type(None):
        raise _fault(signature, parameter, f"is missing; expected {format_type(parameter)}")
    if parameter.is_inout:
        problem = (
            f"is a {given.__name__}; expected {format_type(parameter)} as an array or a tensor that can be written"
        )
        raise _fault(signature, parameter, problem)
    if parameter.shape or not (issubclass(given, Real) or given.__name__ in _TRACED_NUMBERS):
        wanted = "a NumPy array or a torch tensor" if parameter.shape else "a number or a one-element array"
        raise _fault(signature, parameter, f"is a {given.__name__}; expected {format_type(parameter)} as {wanted}")


def _precision(signature: Signature, arrays: Mapping[Parameter, ArrayInfo], cast_to: DType | None) -> DType:
    first: Parameter | None = None
    for parameter, array in arrays.items():
        accepted = _accepted_types(parameter, cast_to is not None)
        if array.dtype not in accepted:
            names = " or ".join(name for name in accepted if name != "float64")
            raise _fault(signature, parameter, f"has type {array.dtype}; expected {names} for {format_type(parameter)}")
        if parameter.dtype is DType.FLOAT and array.dtype != "float64" and cast_to is None:
            first = first or parameter
            if array.dtype != arrays[first].dtype:
                other = f"'{first.name}' has {arrays[first].dtype}"
                raise _fault(signature, parameter, f"has type {array.dtype} and {other}; `float` arguments must agree")
    if any(array.dtype == "float64" for array in arrays.values()):
        cast_to = DType.F64
    return _inout_precision(signature, arrays, cast_to or (_PRECISIONS[arrays[first].dtype] if first else DType.F32))


def _inout_precision(signature: Signature, arrays: Mapping[Parameter, ArrayInfo], precision: DType) -> DType:
    """An `inout` argument is never cast, so under autocast one of type `float` sets the precision for the rest."""
    written = [parameter for parameter in arrays if parameter.is_inout and parameter.dtype is DType.FLOAT]
    if written and precision is not DType.F64:
        precision = _PRECISIONS[arrays[written[0]].dtype]
    for parameter in written:
        if arrays[parameter].dtype != STORAGE_NAMES[precision]:
            problem = f"has type {arrays[parameter].dtype}, but the call works in {STORAGE_NAMES[precision]}"
            raise _fault(signature, parameter, f"{problem}; an `inout` argument is never converted")
    return precision


def _accepted_types(parameter: Parameter, casts: bool) -> list[str]:
    if parameter.packed_axis is not None:
        return ["int32", "uint32"]
    if parameter.is_inout and parameter.dtype is not DType.FLOAT:
        return [STORAGE_NAMES[parameter.dtype]]
    if parameter.dtype.kind is Kind.FLOAT:
        any_width = casts or parameter.dtype is DType.FLOAT
        return [*(_PRECISIONS if any_width else [STORAGE_NAMES[parameter.dtype]]), "float64"]
    return ["int32", "int64", "uint32"] if parameter.dtype is DType.I32 else [STORAGE_NAMES[parameter.dtype]]


class _Evidence(IntEnum):
    """What an axis says about its dimension, the surest first. Compiled output ranks them in the same way."""

    PLAIN = auto()
    OFFSET = auto()
    BROADCAST = auto()
    PACKED = auto()
    SINGLE = auto()
    # An empty `N - 2`, or a 1 given for `N + 2|1`, fits several sizes.
    VAGUE = auto()


class _Sizes:
    """Finds each dimension's size, then checks every shape against them."""

    def __init__(self, signature: Signature, arrays: Mapping[Parameter, ArrayInfo], consts: Mapping[str, int]) -> None:
        self._signature, self._arrays, self._consts = signature, arrays, consts
        self.sizes = dict(consts)
        self._origins: dict[str, str] = {}
        for parameter, array in arrays.items():
            self._check_rank(parameter, array)
        self._solve()
        for name in size_names(signature):
            if name not in self.sizes:
                holders = [f"'{p.name}'" for p in signature.parameters if name in dimensions_given([p], consts)]
                raise ArgumentError(f"{signature.name}: the size of {name} is unknown; pass {' or '.join(holders)}")
        for condition in signature.conditions:
            check_condition(signature, condition, self.sizes)
        for needed in signature.requirements:
            dividend, divisor = evaluate_dim(needed.dividend, self.sizes), evaluate_dim(needed.divisor, self.sizes)
            check_division(signature, needed, dividend, divisor)
        for parameter, array in arrays.items():
            self._check_shape(parameter, array)

    def broadcasts(self) -> tuple[list[str], frozenset[str]]:
        """Return the own symbols of the `H|1` axes that are 1, and of those that are `H`."""
        seen: dict[str, Parameter] = {}
        for parameter, array in self._arrays.items():
            for axis, own in parameter.broadcast:
                # A gradient's cotangent shares the axis of its parameter.
                first = seen.setdefault(own, parameter)
                if array.shape[axis] != self._arrays[first].shape[axis]:
                    expected = f"{list(self._arrays[first].shape)}, like '{first.name}'"
                    raise _fault(self._signature, parameter, f"has shape {list(array.shape)}; expected {expected}")
        single = [own for p, array in self._arrays.items() for axis, own in p.broadcast if array.shape[axis] == 1]
        owns = (own for parameter in self._signature.parameters for _, own in parameter.broadcast)
        return single, frozenset(own for own in owns if own not in single)

    def _solve(self) -> None:
        best: dict[str, tuple[_Evidence, int, Parameter]] = {}
        for parameter in self._signature.parameters:
            for axis, dim in enumerate(parameter.shape):
                parts = symbol_and_offset(substitute_dim(dim, self._consts))
                if parts is None or (offer := self._offer(parameter, axis, parts[1])) is None:
                    continue
                (evidence, size), held = offer, best.get(parts[0])
                # Bounds, such as the capacities of words of different types, can only agree on the least.
                is_bound = evidence in (_Evidence.PACKED, _Evidence.VAGUE)
                if held is None or evidence < held[0] or (evidence == held[0] and is_bound and size < held[1]):
                    best[parts[0]] = evidence, size, parameter
        for name, (evidence, size, parameter) in best.items():
            if size < 0:
                problem = f"is too short for {format_type(parameter)}: {name} would be {int(size)}"
                shape = list(map(int, self._arrays[parameter].shape))
                raise _fault(self._signature, parameter, f"has shape {shape}, which {problem}")
            self.sizes[name] = size
            if evidence is not _Evidence.SINGLE and parameter in self._arrays:
                self._origins[name] = parameter.name

    def _offer(self, parameter: Parameter, axis: int, offset: int) -> tuple[_Evidence, int] | None:
        """Return the size of `N`, by an axis that is declared as `N + offset`."""
        array, broadcasts = self._arrays.get(parameter), axis in dict(parameter.broadcast)
        if broadcasts and (array is None or array.shape[axis] == 1):
            return _Evidence.VAGUE if offset else _Evidence.SINGLE, max(1 - offset, 0)
        if array is None:
            return None
        length = array.shape[axis]
        if axis == parameter.packed_axis:
            return _Evidence.PACKED, length * parameter.dtype.lanes - offset
        if offset < 0 and length == 0:
            return _Evidence.VAGUE, -offset
        return _Evidence.BROADCAST if broadcasts else _Evidence.OFFSET if offset else _Evidence.PLAIN, length - offset

    def _check_rank(self, parameter: Parameter, array: ArrayInfo) -> None:
        if len(array.shape) != len(parameter.shape) if parameter.shape else any(size != 1 for size in array.shape):
            count = f"{len(parameter.shape)} axes" if len(parameter.shape) > 1 else "1 axis"
            expected = f"{format_type(parameter)}, which has {count if parameter.shape else 'one element'}"
            raise _fault(self._signature, parameter, f"has shape {list(array.shape)}; expected {expected}")

    def _check_shape(self, parameter: Parameter, array: ArrayInfo) -> None:
        expected = storage_shape(parameter.shape, parameter.dtype, parameter.packed_axis, self.sizes)
        broadcast = dict(parameter.broadcast)
        for axis, size in enumerate(expected):
            if (axis in broadcast and array.shape[axis] == 1) or array.shape[axis] == size:
                continue
            shown = ", ".join(f"{size}{'|1' * (axis in broadcast)}" for axis, size in enumerate(expected))
            reasons = [
                f"{name} = {self.sizes[name]}" + (f" from '{self._origins[name]}'" if name in self._origins else "")
                for name in symbols(parameter.shape[axis])
            ]
            why = f", with {' and '.join(reasons)}" if reasons else ""
            problem = f"has shape {list(array.shape)}; expected [{shown}] for {format_type(parameter)}{why}"
            raise _fault(self._signature, parameter, problem)
