"""Sizes: plain integers, or polynomials over named run-time sizes and their floored quotients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from math import prod
from typing import TypeAlias

MOST_ATOMS = 64


@dataclass(frozen=True)
class Quotient:
    numerator: Dim
    denominator: Dim

    @cached_property
    def _text(self) -> str:
        return format_dim(Poly((((self,), 1),)))

    def __str__(self) -> str:
        return self._text


Atom: TypeAlias = str | Quotient
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Poly:
    """A size that is not a constant, in canonical form, so that `==` compares sizes."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _symbols(self) -> tuple[str, ...]:
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        names = [[a] if isinstance(a, str) else symbols(a.numerator, a.denominator) for a in atoms]
        return tuple(dict.fromkeys(chain.from_iterable(names)))

    def __add__(self, other: Dim) -> Dim:
        return _added(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiplied(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def upper_bound(self, limits: Mapping[str, int]) -> int | None:
        """Return a value that it cannot exceed while each symbol lies between 0 and its limit."""
        total = 0
        for monomial, coefficient in self.terms:
            if not never_negative(Poly(((monomial, 1),))):
                return None
            if coefficient > 0 or not monomial:
                factors = [_atom_upper_bound(atom, limits) for atom in monomial]
                if None in factors:
                    return None
                total += coefficient * prod(factor or 0 for factor in factors)
        return total

    def __str__(self) -> str:
        return format_dim(self)

    __repr__ = __str__


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Poly) else (((), dim),)


@lru_cache(maxsize=2**12, typed=True)
def _added(left: Poly, right: Dim) -> Dim:
    return _from_terms([*left.terms, *_terms(right)])


@lru_cache(maxsize=2**12, typed=True)
def _multiplied(left: Poly, right: Dim) -> Dim:
    return _from_terms([(tuple(sorted(a + b, key=str)), c * d) for a, c in left.terms for b, d in _terms(right)])


def _atom_upper_bound(atom: Atom, limits: Mapping[str, int]) -> int | None:
    if isinstance(atom, str):
        return limits.get(atom)
    top = atom.numerator if isinstance(atom.numerator, int) else atom.numerator.upper_bound(limits)
    return top // atom.denominator if top is not None and isinstance(atom.denominator, int) else top


def _from_terms(terms: list[tuple[Monomial, int]]) -> Dim:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return merged.get((), 0)
    return Poly(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))))


def symbol(name: str) -> Poly:
    return Poly((((name,), 1),))


def symbol_name(dim: Dim) -> str | None:
    """Return the name of a size that is one bare symbol."""
    match dim:
        case Poly(terms=[([str(name)], 1)]):
            return name
    return None


def symbol_and_offset(dim: Dim) -> tuple[str, int] | None:
    """Return the parts of a size such as `N`, `N + 1` or `N - 2`. An axis of that size tells what `N` is."""
    match dim:
        case Poly(terms=[([str(name)], 1)]):
            return name, 0
        case Poly(terms=[([str(name)], 1), ([], offset)]):
            return name, offset
    return None


def floor_div(numerator: Dim, denominator: Dim) -> Dim:
    """Round down. As in the language, division by 0 gives 0."""
    if denominator == 0 or numerator == 0:
        return 0
    if isinstance(denominator, int):
        if isinstance(numerator, int):
            return numerator // denominator
        if all(coefficient % denominator == 0 for monomial, coefficient in numerator.terms if monomial):
            return _from_terms([(monomial, c // denominator) for monomial, c in numerator.terms])
    return Poly((((Quotient(numerator, denominator),), 1),))


def ceil_div(numerator: Dim, denominator: Dim) -> Dim:
    return floor_div(numerator + denominator - 1, denominator)


def power_of_two_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def is_zero(dim: Dim) -> Dim:
    """Return 1 where a size that is never negative is 0, and otherwise 0."""
    return floor_div(1, dim + 1)


def at_least_one(dim: Dim) -> Dim:
    if isinstance(dim, int):
        return max(dim, 1)
    # The last quotient is -1 where the size is below 1, and otherwise 0.
    return dim + (is_zero(dim) if never_negative(dim) else (dim - 1) * floor_div(dim - 1, 2**31 - 1))


def product(shape: Shape) -> Dim:
    total: Dim = 1
    for dim in shape:
        total = total * dim
    return total


def substitute_dim(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Replace the symbols that `sizes` names and keep the others."""
    if isinstance(dim, int):
        return dim

    def value(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return sizes[atom] if atom in sizes else symbol(atom)
        return floor_div(substitute_dim(atom.numerator, sizes), substitute_dim(atom.denominator, sizes))

    total: Dim = 0
    for monomial, coefficient in dim.terms:
        total = total + coefficient * product(tuple(map(value, monomial)))
    return total


def evaluate_dim(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, term in dim.terms:
        for atom in monomial:
            if isinstance(atom, str):
                term *= sizes[atom]
            else:
                denominator = evaluate_dim(atom.denominator, sizes)
                term *= evaluate_dim(atom.numerator, sizes) // denominator if denominator else 0
        total += term
    return total


def extent(dim: Dim, sizes: Mapping[str, int]) -> int:
    """Return how many entries an axis of this size has: a range such as `N - 1` is empty, not negative."""
    return max(evaluate_dim(dim, sizes), 0)


def symbols(*dims: Dim) -> list[str]:
    """Return the symbols that the sizes mention, in order of first use."""
    return list({name: None for dim in dims if isinstance(dim, Poly) for name in dim._symbols})


def never_negative(dim: Dim) -> bool:
    """Return whether the size is provably at least 0. Symbols are."""
    if isinstance(dim, int):
        return dim >= 0
    return all(
        coefficient > 0
        and all(isinstance(a, str) or (never_negative(a.numerator) and never_negative(a.denominator)) for a in monomial)
        for monomial, coefficient in dim.terms
    )


def is_unwieldy(dim: Dim | None) -> bool:
    """Return whether the size is too long to reason about. Nested quotients can double its length at every step."""
    return isinstance(dim, Poly) and _atom_count(dim) > MOST_ATOMS


def _atom_count(dim: Dim) -> int:
    atoms = [atom for monomial, _ in _terms(dim) for atom in monomial]
    return sum(1 if isinstance(a, str) else 1 + _atom_count(a.numerator) + _atom_count(a.denominator) for a in atoms)


def is_multiple(dim: Dim, factor: int) -> bool:
    return all(coefficient % factor == 0 for _, coefficient in _terms(dim))


def format_dim(
    dim: Dim, name: Callable[[str], str] = str, quotient: Callable[[str, str], str] = "({} // {})".format
) -> str:
    """Return infix text. `name` spells a symbol and `quotient` a floored division of two bracketed operands."""

    def operand(part: Dim) -> str:
        text = format_dim(part, name, quotient)
        return text if isinstance(part, int) or symbol_name(part) else f"({text})"

    text = ""
    for monomial, coefficient in _terms(dim):
        factors = [
            name(a) if isinstance(a, str) else quotient(operand(a.numerator), operand(a.denominator)) for a in monomial
        ]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if coefficient < 0 else " + ") if text else ("-" if coefficient < 0 else "")
        text += sign + " * ".join(factors)
    return text
