"""A line on the terminal that says what the compiler is doing, once that has taken long enough to wonder."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread

_PATIENCE_SECONDS = 2.0
# Stages with a shorter pause between them are one wait to the user.
_PAUSE_SECONDS = 1.0

# There is one line, which the first thread to compile gets.
_LINE = Lock()
_wait_began = _last_stage_ended = -_PAUSE_SECONDS


@contextmanager
def progress(op: str, stage: str) -> Iterator[None]:
    """Name the op and the stage on standard error, if that is a terminal, and erase them afterwards."""
    global _wait_began, _last_stage_ended
    if not (sys.stderr and sys.stderr.isatty() and _LINE.acquire(blocking=False)):
        yield
        return
    if time.monotonic() - _last_stage_ended >= _PAUSE_SECONDS:
        _wait_began = time.monotonic()
    done = Event()
    painter = Thread(target=_paint, args=(f"compiling {op}: {stage}", _wait_began, done), daemon=True)
    try:
        painter.start()
        yield
    finally:
        done.set()
        _last_stage_ended = time.monotonic()
        _LINE.release()
        painter.join()


def _paint(text: str, began: float, done: Event) -> None:
    if done.wait(began + _PATIENCE_SECONDS - time.monotonic()):
        return
    from rich.console import Console  # Only a long wait pays for the import.
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    console = Console(stderr=True)
    spinner = Spinner("line")
    with Live(spinner, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as line:
        while not done.is_set():
            spinner.update(text=Text(f"{text} ({time.monotonic() - began:.0f} s)"))
            line.refresh()
            done.wait(0.25)
