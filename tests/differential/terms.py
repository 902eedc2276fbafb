"""Source text that knows how large its value is, and whether f32 holds it exactly.

Programs are kept well conditioned by construction: whatever has a jump or a kink is applied only to exact terms, on
which every target must agree, ties included.
"""

import math
from dataclasses import dataclass, replace

INEXACT = math.inf


@dataclass(frozen=True)
class Term:
    """Its magnitude is at most `bound`. It is a multiple of 2 ** -`grain`."""

    text: str
    bound: float
    grain: float = INEXACT

    @property
    def bits(self):
        return self.grain + math.log2(max(self.bound, 2**-20))

    def spelled(self, pattern):
        """Other text, with values no larger and no finer."""
        return replace(self, text=pattern.format(self.text))

    def plus(self, other, sign="+"):
        return Term(f"({self.text} {sign} {other.text})", self.bound + other.bound, max(self.grain, other.grain))

    def times(self, other):
        return Term(f"({self.text} * {other.text})", self.bound * other.bound, self.grain + other.grain)

    def within(self, limit):
        """Scaled down by a power of two, which keeps it exact."""
        if self.bound <= limit:
            return self
        shift = math.ceil(math.log2(self.bound / limit))
        return Term(f"({self.text} * {2.0**-shift!r})", self.bound * 2.0**-shift, self.grain + shift)


def one_of(pattern, *terms):
    """Text whose value is always that of one of the terms."""
    text = pattern.format(*(term.text for term in terms))
    return Term(text, max(term.bound for term in terms), max(term.grain for term in terms))


@dataclass(frozen=True)
class Tensor:
    """`entry` is its name, with what holds of each element. `kind` is "float", "int" or "bool"."""

    entry: Term
    dims: tuple[str, ...]
    kind: str

    def at(self, indices):
        return self.entry.spelled("{}" + subscript(indices))


def subscript(parts):
    return f"[{', '.join(parts)}]" if parts else ""


def binders(axes):
    return subscript([f"{name} < {dim}" for name, dim in axes.items()])
