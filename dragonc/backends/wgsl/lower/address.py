"""Flat addresses as linear forms, from which alignment and contiguity can be read off."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Axis, Const, Expr
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import as_expr, from_linear_form, linear_form
from dragonc.ir.types import wrap_i32
from dragonc.kernel_ir.kernel import Buffer

WORD_BYTES = 4
# A tile's elements share a few forms, which are slow to take apart and put together.
_REMEMBERED = 1024


def common_factor(dim: Dim) -> int:
    return abs(dim) if isinstance(dim, int) else gcd(*(coefficient for _, coefficient in dim.terms))


class Address(NamedTuple):
    """`offset` plus each term times its coefficient."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int

    @staticmethod
    @lru_cache(_REMEMBERED)
    def of(index: Expr, stride: Dim = 1) -> Address:
        terms, offset = linear_form(index)
        if isinstance(stride, int):
            factor = stride
        else:
            # A run-time stride is applied to the whole index, and only a factor that both have stays visible.
            own = gcd(offset, *terms.values()) or 1
            reduced = from_linear_form({term: c // own for term, c in terms.items()}, offset // own)
            terms, offset = linear_form(reduced * as_expr(stride // common_factor(stride)))
            factor = own * common_factor(stride)
        return Address(tuple((term, c * factor) for term, c in terms.items() if factor), offset * factor)

    @staticmethod
    def total(parts: Sequence[Address]) -> Address:
        terms: dict[Expr, int] = {}
        for part in parts:
            for term, coefficient in part.terms:
                terms[term] = terms.get(term, 0) + coefficient
        return Address(tuple(terms.items()), sum(part.offset for part in parts))

    def times(self, factor: int) -> Address:
        return Address(tuple((term, c * factor) for term, c in self.terms), self.offset * factor)

    def moved(self, by: int) -> Address:
        return Address(self.terms, self.offset + by)

    def is_aligned(self, unit: int) -> bool:
        """Return whether its remainder by `unit` is known."""
        return all(coefficient % unit == 0 for _, coefficient in self.terms)

    def split(self, unit: int) -> tuple[Address, Expr]:
        """Return the quotient and the remainder."""
        whole = Address(tuple((term, c // unit) for term, c in self.terms if c % unit == 0), self.offset // unit)
        if self.is_aligned(unit):
            return whole, Const(self.offset % unit)
        carry, remainder = _divide(Address(tuple(t for t in self.terms if t[1] % unit), self.offset % unit), unit)
        return Address.total([whole, carry]), remainder

    @property
    def expr(self) -> Expr:
        """Addresses that differ only in their offset share the rest."""
        return plus(_sum(self.terms), self.offset)


def plus(base: Expr, offset: int) -> Expr:
    return base - wrap_i32(-offset) if offset < 0 else base + wrap_i32(offset)


@lru_cache(_REMEMBERED)
def _sum(terms: tuple[tuple[Expr, int], ...]) -> Expr:
    return from_linear_form(dict(terms), 0)


@lru_cache(_REMEMBERED)
def _divide(address: Address, unit: int) -> tuple[Address, Expr]:
    factor = gcd(unit, *(coefficient for _, coefficient in address.terms))
    coarse, fine = address.split(factor)
    return Address.of(coarse.expr // (unit // factor)), coarse.expr % (unit // factor) * factor + fine


def are_adjacent(addresses: Sequence[Address]) -> bool:
    return all(address == addresses[0].moved(step) for step, address in enumerate(addresses))


def form_a_run(addresses: Sequence[Address]) -> bool:
    """Return whether they follow one another from a multiple of their number."""
    first, count = addresses[0], len(addresses)
    return are_adjacent(addresses) and first.is_aligned(count) and first.offset % count == 0


def lane_steps(buffer: Buffer, indices: Sequence[Expr]) -> list[tuple[Axis, int]]:
    """Return the bytes by which each term of one lane moves an access, shortest first.

    Run-time strides are estimated.
    """
    steps = [
        (next(iter(term.free)), abs(coefficient) * SizeFacts().estimate(stride) * buffer.dtype.bits // 8)
        for index, stride in zip(indices, buffer.strides, strict=True)
        for term, coefficient in linear_form(index)[0].items()
        if len(term.free) == 1
    ]
    return sorted((pair for pair in steps if pair[1]), key=lambda pair: pair[1])


def contiguous_lane(buffer: Buffer, indices: Sequence[Expr]) -> Axis | None:
    """Return the lane along which an access moves from word to word or, failing that, within a word."""
    return next((lane for lane, step in reversed(lane_steps(buffer, indices)) if step <= WORD_BYTES), None)
