"""Finds the place in the user's Python that called the builder."""

import contextlib
import inspect
import linecache
from functools import lru_cache
from types import CodeType

from dragonc.frontend.diagnostics import Position


def here() -> Position:
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and _is_internal(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    lines = linecache.getlines(file, frame.f_globals)
    offset = _byte_offsets(frame.f_code)[frame.f_lasti // 2]
    before = "".join(lines[line - 1 : line]).encode()[:offset]
    return Position(file, line, len(before.decode(errors="ignore")) + 1, lines)


def _is_internal(module: str) -> bool:
    return module.startswith(f"{__package__}.") or module == contextlib.__name__


@lru_cache(maxsize=64)
def _byte_offsets(code: CodeType) -> list[int]:
    """Return where in its line each two-byte instruction starts."""
    return [offset or 0 for _, _, offset, _ in code.co_positions()]
