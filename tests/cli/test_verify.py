from pathlib import Path

import numpy as np
import pytest

from dragonc.cli import verify
from tests.support.commands import command, succeeds


def test_covers_values_and_gradients(program, target):
    lines = succeeds("verify", program, "--target", target, "--dim", "N=33").splitlines()
    assert [line.split()[:2] for line in lines if line.startswith(" ")] == [
        [name, "ok"] for name in ("y", "grad_x", "grad_w", "grad_bias", "file")
    ]


def test_chooses_sizes_that_divide():
    assert "I=64" in succeeds("verify", "--op", "selected_pair_u4", "--target", "interp", "--set", "group=32")


def test_chooses_arguments_within_the_ops_domain(program):
    Path(program).write_text("op logs(x: float[N]) -> (y: float[N]) { y[n] = log(x[n]) }")
    assert "WRONG" not in succeeds("verify", program, "--target", "wgsl", "--dim", "N=50")


def test_one_wrong_element_fails(program, monkeypatch):
    def spoiled(job, target, arguments):
        results = honest(job, "interp", arguments)
        if target == "wgsl" and "grad_w" in results:
            results["grad_w"][0, 0] += 0.1
        return results

    honest = verify.call
    monkeypatch.setattr(verify, "call", spoiled)
    outcome = command("verify", program, "--target", "wgsl")
    assert (outcome.status, outcome.err) == (1, "wgsl and the interpreter disagree on scaled\n")
    assert [line.split()[0] for line in outcome.out.splitlines() if "WRONG" in line] == ["grad_w"]


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([1, np.nan], [1, np.nan], False),
        ([1, np.nan], [1, 2.0], False),
        ([1, np.inf], [1, -np.inf], False),
        ([1, -np.inf], [1, -np.inf], True),
        ([1e-9], [0.0], True),
        ([], [], True),
        ([100_000], [100_001], False),
    ],
)
def test_comparison(actual, expected, agree):
    assert verify.compare(np.array(actual), np.array(expected), 1e-4)[0] is agree
