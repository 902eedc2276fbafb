"""Standard output that cannot be written."""

import os
import subprocess
import sys

import pytest


def run_into(stream, line, buffered=True):
    environment = os.environ | {"PYTHONUNBUFFERED": "" if buffered else "1"}
    command = [sys.executable, "-m", "dragonc.cli", *line.split()]
    outcome = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True, env=environment)
    return outcome.returncode, outcome.stderr


@pytest.mark.parametrize("buffered", [True, False])
@pytest.mark.parametrize("line", ["--help", "check", "compile --op absmean_scale"])
def test_a_full_disk_is_reported(line, buffered):
    with open("/dev/full", "w") as full:
        assert run_into(full, line, buffered) == (1, "cannot write to standard output: No space left on device\n")


def test_a_reader_that_has_had_enough_is_no_fault():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert run_into(pipe, "check") == (0, "")
