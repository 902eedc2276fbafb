"""What `require` states: conditions on dimensions and consts, which the host decides in integers that never wrap."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import PurePath
from typing import Any, TypeAlias

from dragonc.ir.dims import Atom, Dim

# An integer, the name of a size, or (operator, operand, ...). A truth is 1 or 0.
Term: TypeAlias = int | str | tuple[Any, ...]

# As in the language, division by 0 gives 0. The Triton entry and the JavaScript runtime spell the same operators.
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "lt": lambda a, b: 1 if a < b else 0,
    "le": lambda a, b: 1 if a <= b else 0,
    "eq": lambda a, b: 1 if a == b else 0,
    "ne": lambda a, b: 1 if a != b else 0,
    "and": lambda a, b: 1 if a and b else 0,
    "or": lambda a, b: 1 if a or b else 0,
    "where": lambda condition, a, b: a if condition else b,
}


@dataclass(frozen=True)
class Condition:
    """A `require` statement, here or in a callee. `shown` pairs each name in its `text` with that name's value."""

    term: Term
    text: str
    file: str
    line: int
    shown: tuple[tuple[str, Term], ...]

    @property
    def names(self) -> list[str]:
        return term_names(self.term, *(value for _, value in self.shown))

    @property
    def is_decided(self) -> bool:
        return isinstance(self.term, int)

    @property
    def place(self) -> str:
        """Return the place without the folder, which compiled output should not reveal."""
        return f"{PurePath(self.file).name}:{self.line}"

    def substitute(self, values: Mapping[str, Term]) -> "Condition":
        shown = tuple((name, substitute_term(value, values)) for name, value in self.shown)
        return replace(self, term=substitute_term(self.term, values), shown=shown)

    def fault(self, sizes: Mapping[str, int]) -> str:
        known = [(name, value) for name, value in self.shown if all(size in sizes for size in term_names(value))]
        values = ", ".join(f"{name} = {int(evaluate_term(value, sizes))}" for name, value in known)
        return f"{self.file}:{self.line} requires {self.text}, but {values or 'that is false'}"


def evaluate_term(term: Term, sizes: Mapping[str, int]) -> int:
    """Sizes may be torch's symbols. Each decision about one becomes a guard of the traced graph."""
    if isinstance(term, tuple):
        return _OPERATORS[term[0]](*[evaluate_term(operand, sizes) for operand in term[1:]])  # type: ignore[no-any-return]
    return sizes[term] if isinstance(term, str) else term


def substitute_term(term: Term, values: Mapping[str, Term]) -> Term:
    """Replace the names that `values` has, and work out whatever is then constant."""
    if not isinstance(term, tuple):
        return values.get(term, term) if isinstance(term, str) else term
    operands = [substitute_term(operand, values) for operand in term[1:]]
    constants = [operand for operand in operands if isinstance(operand, int)]
    if (term[0] == "and" and not all(constants)) or (term[0] == "or" and any(constants)):
        return int(term[0] == "or")
    return evaluate_term((term[0], *operands), {}) if constants == operands else (term[0], *operands)


def subterms(*terms: Term) -> Iterator[Term]:
    """Yield each term before its operands, from left to right."""
    pending = list(reversed(terms))
    while pending:
        yield (term := pending.pop())
        if isinstance(term, tuple):
            pending += reversed(term[1:])


def term_names(*terms: Term) -> list[str]:
    return list(dict.fromkeys(part for part in subterms(*terms) if isinstance(part, str)))


def dim_term(dim: Dim) -> Term:
    def atom(part: Atom) -> Term:
        return part if isinstance(part, str) else ("floordiv", dim_term(part.numerator), dim_term(part.denominator))

    def chain(name: str, operands: list[Term]) -> Term:
        return reduce(lambda a, b: (name, a, b), operands)

    if isinstance(dim, int):
        return dim
    products = [[*map(atom, monomial), *[factor] * (factor != 1 or not monomial)] for monomial, factor in dim.terms]
    return chain("add", [chain("mul", factors) for factors in products])
