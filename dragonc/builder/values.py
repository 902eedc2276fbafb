"""Python objects that stand for expressions."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable
from types import EllipsisType
from typing import NoReturn, Protocol, TypeAlias

from dragonc.builder.callers import here
from dragonc.frontend import syntax
from dragonc.frontend.builtins import usage
from dragonc.frontend.diagnostics import SourceError


class Recorder(Protocol):
    def note_read(self, node: syntax.Name | syntax.Subscript) -> None: ...

    def assign(self, targets: tuple[syntax.AssignmentTarget, ...], value: syntax.Expression) -> None: ...


def _binary(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: Value(syntax.Binary(here(), operator, expression(self), expression(other)))


def _reflected(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: Value(syntax.Binary(here(), operator, expression(other), expression(self)))


def _comparison(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: Value(syntax.Comparison(here(), (operator,), (expression(self), expression(other))))


def _unary(operator: str) -> Callable[[Value], Value]:
    return lambda self: Value(syntax.Unary(here(), operator, expression(self)))


class Value:
    """An expression. `&`, `|` and `~` stand for `and`, `or` and `not`. A name can also be indexed and assigned."""

    def __init__(self, node: syntax.Expression, recorder: Recorder | None = None) -> None:
        self._node, self._recorder = node, recorder

    __add__, __radd__ = _binary("+"), _reflected("+")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __mul__, __rmul__ = _binary("*"), _reflected("*")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _binary("//"), _reflected("//")
    __mod__, __rmod__ = _binary("%"), _reflected("%")
    __pow__, __rpow__ = _binary("**"), _reflected("**")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __neg__, __pos__, __invert__ = _unary("-"), _unary("+"), _unary("not")
    # Makes a NumPy scalar on the left hand over to the reflected operator.
    __array_ufunc__ = None

    def __abs__(self) -> Value:
        return Function("abs")(self)

    def __getitem__(self, indices: Subscript) -> Value:
        name, recorder = named(self, "indexed")
        at, given = here(), subscripts(indices)
        node = syntax.Subscript(at, name, given) if given else syntax.Name(at, name)
        recorder.note_read(node)
        return Value(node)

    def __setitem__(self, indices: Subscript, value: Operand) -> None:
        name, recorder = named(self, "assigned")
        target = syntax.AssignmentTarget(here(), name, tuple(map(syntax.as_index, subscripts(indices))))
        recorder.assign((target,), expression(value))

    def __bool__(self) -> NoReturn:
        fix = "use `where`, `maximum`, `minimum`, and `&`, `|`, `~` around bracketed comparisons: `(0 < i) & (i < N)`"
        raise SourceError(here(), "Python cannot decide by a value that is not computed yet", fix)

    def __index__(self) -> NoReturn:
        fix = "use the builder's functions, reductions and `scan`"
        raise SourceError(here(), "Python cannot use a value that is not computed yet as a number or a sequence", fix)

    __iter__ = __float__ = __index__


Operand: TypeAlias = Value | float
Subscript: TypeAlias = Operand | tuple[Operand, ...] | EllipsisType


class Function:
    """A built-in function, a `fn` or an op."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, /, *args: Operand, **kwargs: Operand) -> Value:
        at = here()
        given = [*((None, value) for value in args), *((identifier(name), value) for name, value in kwargs.items())]
        arguments = tuple(syntax.CallArgument(at, keyword, expression(value)) for keyword, value in given)
        return Value(syntax.CallExpression(at, self._name, arguments))


class Reduction:
    """Used as `sum[i, k < 4](body)`, or as `argtop[i](body, rank)`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, indices: Value | tuple[Value, ...]) -> Callable[..., Value]:
        at, binders = here(), syntax.as_binders(subscripts(indices))

        def reduce(body: Operand, rank: Operand | None = None) -> Value:
            arguments = expression(body), None if rank is None else expression(rank)
            return Value(syntax.ReductionExpression(at, self._name, binders, *arguments))

        return reduce

    def __call__(self, *operands: Operand) -> NoReturn:
        raise SourceError(here(), f"`{self._name}` needs indices to run over", f"write `{usage(self._name)}`")


def identifier(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
        raise SourceError(here(), f"{name!r} is not a name", "use letters, digits and `_`, and start with no digit")
    if name in syntax.RESERVED_WORDS:
        raise SourceError(here(), f"`{name}` is a reserved word", "choose another name")
    return name


def named(value: Value, verb: str) -> tuple[str, Recorder]:
    if not isinstance(value, Value) or not isinstance(value._node, syntax.Name) or value._recorder is None:
        raise SourceError(here(), f"only a name can be {verb}", "make one with `name`, and assign the value to it")
    return value._node.name, value._recorder


def subscripts(indices: Subscript) -> tuple[syntax.Expression, ...]:
    return () if indices is ... else tuple(map(expression, indices if isinstance(indices, tuple) else [indices]))


def expression(operand: object) -> syntax.Expression:
    if isinstance(operand, Value):
        # Each use of a name is a node of its own, so that an error points at the use.
        return operand[...]._node if operand._recorder else operand._node
    if isinstance(operand, numbers.Integral):
        return _number(operand if isinstance(operand, bool) else int(operand))
    if isinstance(operand, numbers.Real):
        return _number(float(operand))
    fix = "name an index for every axis" if isinstance(operand, slice) else "use a number, or declare it as a parameter"
    raise SourceError(here(), f"a Python `{type(operand).__name__}` cannot be part of an expression", fix)


def _number(value: float) -> syntax.Expression:
    """Spell a number as the text would, which has no literal for NaN or for a negative number."""
    at = here()
    if isinstance(value, float) and math.isnan(value):
        return syntax.Binary(at, "-", _number(math.inf), _number(math.inf))
    is_negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    return syntax.Unary(at, "-", syntax.Literal(at, -value)) if is_negative else syntax.Literal(at, value)
