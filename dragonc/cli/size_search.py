"""Finds sizes that meet an op's requirements, close to the ones that are preferred."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from dragonc.errors import ArgumentError
from dragonc.ir.conditions import Term, dim_term, evaluate_term, subterms, term_names
from dragonc.ir.signature import Signature

_REACH = 4096
# How many of a dimension's fitting sizes each round tries, before it goes back to an earlier dimension.
_BREADTHS = (2, 8, 64, _REACH)
_MOST_TRIALS = 1_000_000


def fitting_sizes(signature: Signature, preferred: Mapping[str, int]) -> dict[str, int]:
    """Return a positive size for each dimension in `preferred`, which must name all that `signature` leaves open."""
    tests = [part for condition in signature.conditions for part in _conjuncts(condition.term)]
    for needed in signature.requirements:
        dividend, divisor = dim_term(needed.dividend), dim_term(needed.divisor)
        tests += [("ne", divisor, 0), ("eq", ("mod", dividend, divisor), 0)]
    search = _SizeSearch(tests, preferred)
    for breadth in _BREADTHS:
        if search.extend(sizes := dict[str, int](), breadth) is None:
            return sizes
    texts = [f"{c.text} ({c.place})" for c in signature.conditions]
    texts += [f"an exact {needed.text}" for needed in signature.requirements]
    raise ArgumentError(f"{signature.name}: found no sample sizes with {' and '.join(texts)}; give sizes with --dim")


def _conjuncts(term: Term) -> list[Term]:
    return [*_conjuncts(term[1]), *_conjuncts(term[2])] if isinstance(term, tuple) and term[0] == "and" else [term]


class _SizeSearch:
    """Depth first, one dimension at a time. A dead end goes straight back to a dimension that had a part in it."""

    def __init__(self, tests: list[Term], preferred: Mapping[str, int]) -> None:
        self._tests, self._preferred = [(test, set(term_names(test))) for test in tests], preferred
        self._trials = 0
        nodes = [part for part in subterms(*tests) if isinstance(part, tuple)]
        divisors = term_names(*(node[2] for node in nodes if node[0] in ("mod", "floordiv")))
        # In `E == H * D`, any H and D have an E.
        derived = [side for node in nodes if node[0] == "eq" for side in node[1:] if isinstance(side, str)]
        self._order = sorted(preferred, key=lambda name: (name not in divisors, name in derived))

    def extend(self, sizes: dict[str, int], breadth: int) -> set[str] | None:
        """Complete `sizes`, or return the dimensions whose sizes stand in the way."""
        if len(sizes) == len(self._order):
            return None
        name = self._order[len(sizes)]
        decided = [(test, names) for test, names in self._tests if name in names and names <= {name, *sizes}]
        blamed = {other for _, names in decided for other in names}
        for size in islice(self._candidates(name, [test for test, _ in decided], dict(sizes)), breadth):
            sizes[name] = size
            if (obstacles := self.extend(sizes, breadth)) is None:
                return None
            del sizes[name]
            if name not in obstacles:
                return obstacles
            blamed |= obstacles
        return blamed - {name}

    def _candidates(self, name: str, tests: list[Term], sizes: dict[str, int]) -> Iterator[int]:
        def fits(size: int) -> bool:
            self._trials += 1
            sizes[name] = size
            return self._trials < _MOST_TRIALS and all(evaluate_term(test, sizes) for test in tests)

        if self._trials >= _MOST_TRIALS:
            return
        preferred = self._preferred[name]
        upwards = filter(fits, range(preferred, preferred + _REACH))
        first = list(islice(upwards, 2))
        # A dimension that had to grow gets two groups, not one.
        yield from first if preferred in first else reversed(first)
        # A bound or a value beyond the reach is some part of a test that does not depend on this dimension.
        parts = {evaluate_term(part, sizes) for part in subterms(*tests) if name not in term_names(part)}
        far = sorted({size for part in parts for size in (part, part + 1) if preferred + _REACH <= size < 2**31})
        yield from chain(filter(fits, range(preferred - 1, 0, -1)), upwards, filter(fits, far))
