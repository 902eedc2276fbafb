"""Pieces of Python text: expressions that know their precedence, and the lines of a block."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

# Python's precedence, from loose to tight.
COMPARISON, BIT_OR, BIT_XOR, BIT_AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)

# It passes over comments, attributes, keywords of calls, and the one-word strings that kernels hold.
_VARIABLE = re.compile(r'#.*|(?<![\w.])([A-Za-z_]\w*)\b(?![="])')


class Code(NamedTuple):
    """An expression. With `may_be_number`, Triton may find a Python number here, which follows Python's rules."""

    text: str
    precedence: int = ATOM
    may_be_number: bool = False

    def inside(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class Placement(Enum):
    """Where an assignment ends up. Order matters: a use of a load that precedes another load delays that one."""

    HERE = auto()
    AT_FIRST_USE = auto()
    ONLY_IF_SHARED = auto()  # At its first use too, but a single use takes the text itself, which is an atom.


@dataclass(eq=False)
class Line:
    """A statement, or an assignment of the pure expression `text` to `target`."""

    text: str
    target: str | None = None
    placement: Placement = Placement.HERE

    def __str__(self) -> str:
        return f"{self.target} = {self.text}" if self.target else self.text


def variables_in(text: str) -> list[str]:
    return [name for name in _VARIABLE.findall(text) if name]


def _replaced(text: str, variable: str, new: str) -> str:
    return _VARIABLE.sub(lambda found: new if found[1] == variable else found[0], text) if variable in text else text


def without_needless_names(lines: Sequence[Line], updates: Sequence[Line] = ()) -> list[Line]:
    """Drop the assignments that neither a later line nor one of a loop's `updates` needs, and place the others."""
    readers: defaultdict[str, list[Line]] = defaultdict(list)

    def record(text: str, reader: Line) -> None:
        for name in variables_in(text):
            readers[name].append(reader)

    for update in updates:
        record(update.text, update)
    places = dict.fromkeys(updates, len(lines))
    kept = []
    for position, line in reversed(list(enumerate(lines))):
        own = readers.pop(line.target, []) if line.target else []
        if line.target and line.placement is Placement.ONLY_IF_SHARED and len(own) == 1:
            own[0].text = _replaced(own[0].text, line.target, line.text)
            record(line.text, own[0])
        elif own or not line.target:
            places[line] = position if line.placement is Placement.HERE else min(map(places.__getitem__, own))
            kept.append(line)
            record(line.text, line)
    return sorted(reversed(kept), key=places.__getitem__)


def loop_body(lines: Sequence[Line], updates: Sequence[Line]) -> list[Line]:
    """Return the lines, followed by `updates` as if those all happened at once.

    A variable whose old value is no longer needed is assigned in place:

        y_next = tl.dot(a, b, y)      ->      y = tl.dot(a, b, y)
        y = y_next
    """
    body = without_needless_names(lines, updates)
    carried = {update.target for update in updates}
    for update in updates:
        old, new = str(update.target), update.text
        position = next((n for n, line in enumerate(body) if line.target == new and new not in carried), None)
        if position is not None:
            later = [*body[position + 1 :], *updates]
            if not any(old in line.text and old in variables_in(line.text) for line in later):
                body[position].target = old
                for line in later:
                    line.text = _replaced(line.text, new, old)
    pending = [update for update in updates if update.target != update.text]
    assigned: set[str | None] = set()
    for update in pending:
        if not assigned.isdisjoint(variables_in(update.text)):
            pending = [Line(", ".join(u.text for u in pending), ", ".join(str(u.target) for u in pending))]
            break
        assigned.add(update.target)
    return [line for line in (*body, *pending) if line.target != line.text]


def block_text(lines: Sequence[Line]) -> str:
    return "\n".join(map(str, lines)) or "pass"
