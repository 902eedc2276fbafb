"""Runs the `dragonc` command in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from dragonc.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    """Any exception but an exit would be a traceback for the user, and fails the test."""
    out, err = io.StringIO(), io.StringIO()
    argv = mock.patch.object(sys, "argv", ["dragonc", *map(str, arguments)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main()
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def succeeds(*arguments):
    outcome = command(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out
