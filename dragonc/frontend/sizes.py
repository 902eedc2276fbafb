"""Values that are known before any tensor is read: consts, and the sizes computed from them and from dimensions."""

import operator
from collections.abc import Callable, Iterable

from dragonc.frontend.diagnostics import Position, SourceError
from dragonc.ir.dims import MOST_ATOMS, Dim, Poly, Quotient, Shape, floor_div, is_unwieldy, symbol
from dragonc.ir.nodes import Apply, Const, Expr, Size
from dragonc.ir.scalars import apply, as_dim, truth
from dragonc.ir.signature import Requirement
from dragonc.ir.traverse import postorder
from dragonc.ir.types import DType

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": floor_div,
}


def const_value(name: str, dtype: DType) -> Expr:
    """Return a const as an operand.

    The IR takes sizes to be non-negative, so `^ 0` hides an integer until it has a value.
    """
    size = Size(symbol(name))
    return truth(size) if dtype is DType.BOOL else apply("bit_xor", size, 0)


def hidden_const(expr: Expr) -> Dim | None:
    match expr:
        case Apply("bit_xor", (Size(dim), Const(0))):
            return dim
    return None


def is_compile_time(expr: Expr, consts: Iterable[Expr]) -> bool:
    known = set(consts)
    parts = postorder([expr], lambda part: () if part in known else part.operands)
    return all(isinstance(part, Const | Apply) for part in parts)


def size_of(expr: Expr, at: Position) -> Dim | None:
    """Return the size that an expression computes, if it is made of dimensions, consts and integers with `+ - * //`."""
    found: dict[Expr, Dim] = {}
    for part in postorder([expr], lambda part: part.operands if hidden_const(part) is None else ()):
        size = hidden_const(part) or as_dim(part)
        if size is None and isinstance(part, Apply) and part.op in _ARITHMETIC:
            size = _ARITHMETIC[part.op](*(found[operand] for operand in part.args))
        if size is None:
            return None
        found[part] = manageable(size, at)
    return found[expr]


def manageable(size: Dim, at: Position) -> Dim:
    if is_unwieldy(size):
        raise SourceError(at, f"a size has more than the limit of {MOST_ATOMS} terms", "pass it in as a const")
    return size


def same_size(a: Dim, b: Dim, exact: Iterable[Requirement]) -> bool:
    """Return whether two sizes are equal by name once exact divisions cancel: `I // group * group` is `I`."""
    if a == b:
        return True
    quotients = {Quotient(requirement.dividend, requirement.divisor) for requirement in exact}
    (a_top, a_bottom), (b_top, b_bottom) = _fraction(a, quotients), _fraction(b, quotients)
    return a_top * b_bottom == b_top * a_bottom


def _fraction(size: Dim, exact: set[Quotient]) -> tuple[Dim, Dim]:
    if isinstance(size, int):
        return size, 1
    top: Dim = 0
    bottom: Dim = 1
    for monomial, coefficient in size.terms:
        term_top: Dim = coefficient
        term_bottom: Dim = 1
        for atom in monomial:
            if isinstance(atom, Quotient) and atom in exact:
                (a, b), (c, d) = _fraction(atom.numerator, exact), _fraction(atom.denominator, exact)
                term_top, term_bottom = term_top * a * d, term_bottom * b * c
            else:
                term_top = term_top * Poly((((atom,), 1),))
        top, bottom = top * term_bottom + term_top * bottom, bottom * term_bottom
    return top, bottom


def same_shape(a: Shape, b: Shape, exact: Iterable[Requirement]) -> bool:
    return len(a) == len(b) and all(same_size(x, y, exact) for x, y in zip(a, b, strict=True))


def format_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def require_multiple(found: list[Requirement], requirement: Requirement, at: Position) -> None:
    """Settle a requirement now if it can, and otherwise leave it in `found` for the call."""
    dividend, divisor = requirement.dividend, requirement.divisor
    if divisor == 0 or (isinstance(dividend, int) and isinstance(divisor, int) and dividend % divisor):
        message = f"`{requirement.text}` must divide exactly, but {dividend} is not a multiple of {divisor}"
        raise SourceError(at, message)
    always_holds = isinstance(divisor, int) and floor_div(dividend, divisor) * divisor == dividend
    if not always_holds and all((other.dividend, other.divisor) != (dividend, divisor) for other in found):
        found.append(requirement)
