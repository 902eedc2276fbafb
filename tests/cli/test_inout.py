"""The commands on ops that write their arguments, or whose integer arguments have a meaning."""

import json

import numpy as np
import pytest

from tests.support.commands import command, succeeds

PROGRAM = """
op append(k: float[B, D], at: i32[B], inout cache: float[S, D], inout calls: i32) -> () {
    cache[at[b], d] = k[b, d]
    calls = calls + 1
}
op best(x: float[T], offsets: i32[N + 1]) -> (y: float[T], winner: i32) {
    s[n < N] = 0.0
    scan t < T by n in offsets {
        s[n] = s[n] + x[t]
        y[t] = s[n]
    }
    winner = argtop[n](s[n], 0)
}
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.dragon").write_text(PROGRAM)
    return "model.dragon"


def test_run_writes_the_new_contents_beside_the_results(program):
    np.savez("in.npz", k=np.float32([[7], [8]]), at=[1, -1], cache=np.ones((3, 1), np.float32), calls=np.int32(4))
    succeeds("run", program, "--op", "append", "--target", "wgsl", "--inputs", "in.npz", "-o", "out.npz")
    assert {name: x.tolist() for name, x in np.load("out.npz").items()} == {"cache": [[1], [7], [1]], "calls": 5}


def test_verify_compares_the_new_contents_and_skips_the_gradient(program):
    lines = succeeds("verify", program, "--op", "append", "--dim", "B=40,S=50").splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [["cache", "ok"], ["calls", "ok"]]


def test_explain_counts_only_the_rows_written(program):
    report = json.loads(succeeds("explain", program, "--op", "append", "--dim", "B=2,D=64,S=100000", "--json"))
    assert 0 < sum(kernel["bytes"] for kernel in report["kernels"]) < 2000


def test_a_gradient_is_refused(program):
    outcome = command("compile", program, "--op", "append", "--grad")
    assert outcome.status == 1 and "no `inout` parameter" in outcome.err


def test_the_ir_shows_updates_and_segments(program):
    text = succeeds("compile", program, "--target", "ir", "--no-rewrite")
    assert "update[b < B, d < D](cache[at[b], d] = f32(k[b, d]))" in text
    assert "inout calls: i32[] = calls_2" in text
    assert "scan t < T by offsets" in text
