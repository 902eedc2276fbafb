import io
import sys
import time

import pytest

from dragonc.driver import progress as progress_module
from dragonc.driver.progress import progress

ERASE_LINE = "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stderr_as(monkeypatch):
    def use(stream, patience):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress_module, "_PATIENCE_SECONDS", patience)
        monkeypatch.setattr(progress_module, "_last_stage_ended", -100.0)
        return stream

    return use


def wait_for(text, stream):
    deadline = time.monotonic() + 20
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_long_stage_is_named_and_then_erased_even_after_an_error(stderr_as):
    terminal = stderr_as(Terminal(), 0.0)
    with pytest.raises(KeyboardInterrupt), progress("layer", "planning kernels"):
        wait_for("compiling layer: planning kernels", terminal)
        raise KeyboardInterrupt
    assert terminal.getvalue().endswith(ERASE_LINE) and sys.stderr is terminal


def test_short_stages_in_a_row_are_one_wait(stderr_as):
    terminal, deadline = stderr_as(Terminal(), 0.3), time.monotonic() + 20
    while "rewriting" not in terminal.getvalue():
        assert time.monotonic() < deadline
        with progress("layer", "rewriting"):
            time.sleep(0.05)


@pytest.mark.parametrize("stream, patience", [(Terminal, 100.0), (io.StringIO, 0.0)])
def test_nothing_shows_for_a_short_stage_or_in_a_file(stderr_as, stream, patience):
    written = stderr_as(stream(), patience)
    with progress("layer", "rewriting"):
        time.sleep(0.05)
    assert written.getvalue() == ""
