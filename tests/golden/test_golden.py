"""Generated code, forward and backward. After a deliberate change: pytest tests/golden --update-golden"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import succeeds

HERE = Path(__file__).parent
SUFFIXES = {"ir": "ir", "triton": "py", "wgsl": "wgsl"}


@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("op", ["project", "normalise", "recur"])
def test_code_is_as_recorded(op, target, request, monkeypatch):
    monkeypatch.chdir(HERE)
    code = succeeds("compile", "programs.dragon", "--op", op, "--target", target, "--grad")
    recorded = HERE / "expected" / f"{op}.{SUFFIXES[target]}"
    if request.config.getoption("--update-golden"):
        recorded.write_text(code)
    assert code == recorded.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "programs.dragon --target wgsl",
        "programs.dragon --target triton",
        "--op recurrent_attention --target ir",
        "--op recurrent_attention --target triton --dim B=2,H=2,T=1024,N=32,D=32 --without decay",
    ],
)
def test_code_does_not_depend_on_the_hash_seed(line):
    command = [sys.executable, "-m", "dragonc.cli", "compile", "--grad", *line.split()]
    first, second = (
        subprocess.check_output(command, cwd=HERE, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in ("1", "2")
    )
    assert first
    assert first == second
