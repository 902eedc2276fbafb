"""Places in a source file, and the errors that point at them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dragonc.errors import DragonError

_EXCERPT_MARGIN = 100


@dataclass(frozen=True)
class Position:
    """Lines and columns count from 1, and a tab is one column."""

    file: str
    line: int
    column: int
    file_lines: Sequence[str] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        """Return the line, cut short if it is very long, above a caret."""
        if not 0 < self.line <= len(self.file_lines):
            return []
        text = self.file_lines[self.line - 1].rstrip("\n").expandtabs(4)
        offset = len(self.file_lines[self.line - 1][: self.column - 1].expandtabs(4))
        start = max(offset - _EXCERPT_MARGIN, 0)
        shown = "".join(c if c.isprintable() else "?" for c in text[start : offset + _EXCERPT_MARGIN])
        return [f"    {shown}".rstrip(), f"    {' ' * (offset - start)}^"]


class SourceError(DragonError):
    """A fault in a program, at `file`, `line` and `column`."""

    def __init__(self, at: Position, message: str, fix: str | None = None) -> None:
        super().__init__(at, message, fix)
        self.file, self.line, self.column = at.file, at.line, at.column
        self.message, self.fix = message, fix
        self._at = at

    def __str__(self) -> str:
        fix = [f"  fix: {self.fix}"] if self.fix else []
        return "\n".join([f"{self._at}: {self.message}", *self._at.excerpt(), *fix])


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches  # Only a faulty program pays for the import.

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    return f"did you mean `{by_lower_case[close[0]]}`?" if close else None


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"
