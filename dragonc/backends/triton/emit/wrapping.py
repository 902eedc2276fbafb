"""Breaks the long lines of generated Python inside brackets, which leaves its syntax tree as it was.

For example, if it did not fit:

    y = tl.dot(left, right, total)      ->      y = tl.dot(
                                                    left, right, total
                                                )
"""

import ast
import re
import textwrap
from typing import NamedTuple

LINE_WIDTH = 120

_INDENT = " " * 4
# The places where a line may break, from the loosest binding to the tightest.
_SEPARATORS = (
    (", ",), (" if ", " else "), (" or ",), (" and ",), (" < ", " <= ", " == ", " != "), (" | ",), (" ^ ",), (" & ",),
    (" << ", " >> "), (" + ", " - "), (" * ", " / ", " // ", " % "),
)  # fmt: skip
_RANKS = {separator: rank for rank, alike in enumerate(_SEPARATORS) for separator in alike}
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = re.compile("|".join([_STRING, r"[()\[\]{}]", *map(re.escape, _RANKS)]))
_STATEMENT = re.compile(r"(return |if |[\w, ]+ = |)(.*?)(:?)")
# Moving less than this to a line of its own gains nothing.
_SHORTEST_CONTENTS = 12


class _Outline(NamedTuple):
    """What lies outside all brackets: the separators, and the span of each bracket's contents."""

    separators: list[re.Match[str]]
    contents: list[tuple[int, int]]


def wrap_lines(source: str) -> str:
    """Wrap each long line of code, which must be a whole statement without a comment at its end."""
    return "\n".join(line if len(line) <= LINE_WIDTH else "\n".join(_statement(line)) for line in source.split("\n"))


def _statement(line: str) -> list[str]:
    text = line.lstrip()
    parts = _STATEMENT.fullmatch(text)
    if not parts or text.startswith(("#", '"""')):
        return [line]
    head, value, colon = parts.groups()
    if "," in head and len(head) > LINE_WIDTH // 2:
        head = f"({head.removesuffix(' = ')}) = "
    if head and _outline(value).separators:
        value = f"({value})"
    return _with_open_brackets(head + value + colon, line.removesuffix(text))


def _outline(text: str) -> _Outline:
    """Find the outermost structure, passing over a bracket whose partner is on another line."""
    found, depth, start = _Outline([], []), 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in "([{":
            depth, start = depth + 1, start if depth else token.end()
        elif token[0] in ")]}" and depth:
            depth -= 1
            if not depth:
                found.contents.append((start, token.start()))
        elif not depth and token[0] in _RANKS:
            found.separators.append(token)
    return found


def _with_open_brackets(text: str, indent: str) -> list[str]:
    """Move the contents of the longest brackets to lines of their own, until the rest fits."""
    if len(indent + text) <= LINE_WIDTH:
        return [indent + text]
    start, stop = max(_outline(text).contents, key=lambda span: span[1] - span[0], default=(0, 0))
    if stop - start < _SHORTEST_CONTENTS:
        return [indent + text]
    before, after = (_with_open_brackets(part, indent) for part in (text[:start], text[stop:]))
    return [*before, *_bracketed(text[start:stop], indent + _INDENT), *after]


def _bracketed(text: str, indent: str) -> list[str]:
    """Fill lines with the text, which stands inside brackets, breaking it at its loosest separators."""
    if len(indent + text) <= LINE_WIDTH:
        return [indent + text]
    if re.fullmatch(_STRING, literal := text.removesuffix(",")):
        return _string(literal, indent, text.removeprefix(literal))
    separators = _outline(text).separators
    if not separators:
        return _with_open_brackets(text, indent)
    loosest = min(_RANKS[separator[0]] for separator in separators)
    # A comma ends a line, and an operator starts one.
    spaces = [found.start() + (found[0] == ", ") for found in separators if _RANKS[found[0]] == loosest]
    lines: list[str] = []
    has_room = False
    for before, after in zip([-1, *spaces], [*spaces, len(text)], strict=True):
        piece = text[before + 1 : after]
        if has_room and len(lines[-1]) + 1 + len(piece) <= LINE_WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines += (own := _bracketed(piece, indent))
            has_room = len(own) == 1
    return lines


def _string(literal: str, indent: str, comma: str) -> list[str]:
    """Cut a string into adjacent literals, with room for quotes and a few escapes."""
    width = max(LINE_WIDTH - len(indent) - 20, 20)
    text = ast.literal_eval(literal)
    parts = textwrap.wrap(text, width, expand_tabs=False, replace_whitespace=False, drop_whitespace=False)
    *lines, last = (indent + ascii(part) for part in parts)
    return [*lines, last + comma]
