"""The text that a definition came from, which is enough to check it again without the files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dragonc.frontend import syntax
from dragonc.frontend.diagnostics import Position
from dragonc.ir.signature import Definition

# The file, line and column of some Python, and the text of that line.
Place: TypeAlias = tuple[str, int, int, str]


@dataclass(frozen=True)
class SourceFile:
    """`imports` gives, for each import statement, the position of its file among those that were loaded before.

    The builder's text was never in a file, so `places` says where the user's Python made each node, by kind of node
    and in the order of the text.
    """

    name: str
    text: str
    imports: tuple[int, ...]
    places: Mapping[str, Sequence[Place]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class WrittenDefinition(Definition):
    """The last of `files` defines the op, and follows all that it imports. A standard op has none."""

    files: tuple[SourceFile, ...] = field(default=(), compare=False, repr=False)


def places_of(items: Sequence[syntax.Item]) -> dict[str, list[Place]]:
    places = defaultdict(list)
    for item in items:
        for node in syntax.walk(item):
            at = node.at
            text = "".join(at.file_lines[at.line - 1 : at.line])
            places[type(node).__name__].append((at.file, at.line, at.column, text))
    return dict(places)


def move_to_places(items: Sequence[syntax.Item], places: Mapping[str, Sequence[Place]]) -> None:
    """Undo `places_of` on the items' parsed text. A kind of node that it did not know takes the place before it."""
    lines: dict[str, list[str]] = defaultdict(list)
    remaining = {kind: iter(found) for kind, found in places.items()}
    at = None
    for item in items:
        for node in syntax.walk(item):
            if place := next(remaining.get(type(node).__name__, iter(())), None):
                file, line, column, text = place
                lines[file] += [""] * (line - len(lines[file]))
                lines[file][line - 1 : line] = [text]
                at = Position(file, line, column, lines[file])
            node.at = at or node.at
