"""Tells which factors can be moved without taking a product out of f32's range.

In `(a / largest) * b` the divisor may be all that keeps the product in range, so `a * b` must not be formed.
"""

import math

from dragonc.ir.nodes import Apply, Const, Expr, Read, Reduce, Size
from dragonc.ir.tensors import is_inlinable, unfold
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain, flatten, reads_within

_LARGEST_MILD_CONSTANT = 2.0**16
_MILD_OPERATIONS = ("to_float", "sqrt", "rsqrt", "neg", "mul", "div", "maximum")


def is_mild(expr: Expr) -> bool:
    """Return whether it is made of sizes and of constants between 2^-16 and 2^16, as `0.5 / sqrt(N)` is."""

    def is_mild_part(part: Expr) -> bool:
        if isinstance(part, Const):
            return (
                part.kind is not Kind.FLOAT or 1 / _LARGEST_MILD_CONSTANT <= abs(part.value) <= _LARGEST_MILD_CONSTANT
            )
        return isinstance(part, Size) or (isinstance(part, Apply) and part.op in _MILD_OPERATIONS)

    return all(map(is_mild_part, subexpressions(expr)))


def has_unit_scale(expr: Expr) -> bool:
    """Return whether its largest values are near 1 whatever the data: a small integer, or a softmax's weight."""
    return all(map(_is_unit_factor, _operands(flatten(expr, is_inlinable))))


def is_small_integer(expr: Expr) -> bool:
    """Return whether it is an integer of at most 8 bits, or a float that was converted from one."""
    integer = expr.args[0] if isinstance(expr, Apply) and expr.op == "to_float" else expr
    return integer.kind is Kind.INT and integer.bounds.within(-128, 255)


def marks_empty_rows(expr: Expr) -> bool:
    """Return whether it is the factor of 1 or NaN by which a wholly masked row is kept NaN."""
    match expr:
        case Apply("where", (_, Const(1.0), Const(other))):
            return math.isnan(other)
        case Apply("where", (_, mark, Const(1.0))):  # It has been taken out of a sum that may be empty.
            return marks_empty_rows(mark)
    return False


def has_one_scale(product: ProductChain) -> bool:
    """Return whether at most one of its operands has an unknown magnitude, so that it is in range if that one is."""
    return sum(not has_unit_scale(operand) for operand in _operands(product)) <= 1


def stays_in_range(rest: ProductChain, whole: ProductChain) -> bool:
    """Return whether `rest`, a part of `whole`, can be formed alone: the source forms it, or it has one scale."""
    return has_one_scale(rest) or rest.unguarded.value in subexpressions(whole.unguarded.value)


def _operands(product: ProductChain) -> tuple[Expr, ...]:
    return product.factors + product.divisors


def _is_unit_factor(expr: Expr) -> bool:
    match expr:
        case Apply("exp", (exponent,)):
            return _subtracts_maximum(unfold(exponent) if is_inlinable(exponent) else exponent)
        case Apply("where", (_, Const(1.0), Const())):  # This is how a wholly masked row is kept NaN.
            return True
    return is_mild(expr) or is_small_integer(expr)


def _subtracts_maximum(exponent: Expr) -> bool:
    shifts = [part.args[1] for part in subexpressions(exponent) if isinstance(part, Apply) and part.op == "sub"]
    return any(_is_maximum(node) for shift in shifts for node in reads_within(shift, depth=1))


def _is_maximum(node: Read) -> bool:
    return isinstance(node.tensor, Reduce) and node.tensor.op == "max"
