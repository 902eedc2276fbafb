"""The code blocks of the README and of docs/."""

import re
from typing import NamedTuple

from tests.support.formulas import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def blocks(page):
    """In order, without those that follow the line `<!-- not run -->`."""
    text = page.read_text()
    found = (match for match in _BLOCK.finditer(text) if not match[1])
    return [Block(match[2], match[3], text.count("\n", 0, match.start(3))) for match in found]
