from pathlib import Path

import numpy as np
import pytest

from dragonc.cli import verify
from dragonc.driver import pipeline
from dragonc.ir.nodes import Note
from dragonc.ir.tensors import axes_of, compute, read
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
    def spoiled(job, target, arguments, typical=None):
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


def spoil_programs(monkeypatch, when):
    """Stands in for a bad rewrite, which doubles the first result of the variants that `when` picks."""

    def optimised(source, variant):
        program = honest(source, variant)
        first, *others = program.roots
        axes = axes_of(first)
        return (
            program.with_roots([compute(axes, read(first, axes) * 2.0, Note()), *others]) if when(variant) else program
        )

    honest = pipeline.optimised
    monkeypatch.setattr(pipeline, "optimised", optimised)


def verdicts(outcome):
    return [line.split()[:2] for line in outcome.out.splitlines() if line.startswith(" ")]


def test_a_rewrite_that_only_large_sizes_get_is_checked(program, monkeypatch):
    Path(program).write_text("op total(x: i32[N, D]) -> (y: f32[N]) { y[n] = sum[d](f32(x[n, d])) }")
    spoil_programs(monkeypatch, lambda variant: variant.facts.typical.get("D", 0) > variant.facts.typical.get("N", 0))
    outcome = command("verify", program, "--target", "wgsl")
    assert outcome.status == 1 and "as rewritten for N=64,D=4096" in outcome.out


def test_chunked_scans_are_checked_at_fixed_sizes_too(program, monkeypatch):
    Path(program).write_text("op run(x: i32[T]) -> (y: f32[T]) { s = 0.0\n scan t < T { s = s + x[t]\n y[t] = s } }")
    assert verdicts(command("verify", program, "--target", "wgsl", "--dim", "T=70")) == [["y", "ok"]]
    spoil_programs(monkeypatch, lambda variant: variant.options.scans == "chunked")
    outcome = command("verify", program, "--target", "wgsl", "--dim", "T=70")
    assert outcome.status == 1 and "with chunked scans" in outcome.out


SPREAD = "op spread(x: float[N]) -> (y: float) { y = sum[n](x[n] ** 2) / N - (sum[n](x[n]) / N) ** 2 }"


def test_inputs_tell_an_ill_conditioned_formula_from_a_bad_rewrite(program, monkeypatch):
    Path(program).write_text(SPREAD)
    x = np.random.default_rng(0).normal(size=50).astype(np.float32)
    np.savez("offset.npz", x=x + 1000)
    np.savez("tiny.npz", x=x * 1e-12)
    rough = command("verify", program, "--target", "wgsl", "--inputs", "offset.npz")
    assert (rough.status, verdicts(rough)[0]) == (0, ["y", "rough"])
    spoil_programs(monkeypatch, lambda variant: variant.options.rewrite)
    wrong = command("verify", program, "--target", "wgsl", "--inputs", "tiny.npz")
    assert (wrong.status, verdicts(wrong)) == (1, [["y", "WRONG"], ["grad_x", "WRONG"]])


def test_a_fault_of_the_back_end_does_not_pass_for_ill_conditioning(program, monkeypatch):
    Path(program).write_text(SPREAD)
    np.savez("in.npz", x=np.float32([1, 2, 4]))
    spoil_programs(monkeypatch, lambda variant: True)
    assert command("verify", program, "--target", "wgsl", "--inputs", "in.npz").status == 1


def test_inputs_may_hold_nan_and_lack_cotangents(program):
    Path(program).write_text("op squares(x: float[N], gain: f32 = 2.0) -> (y: float[N]) { y[n] = gain * x[n] * x[n] }")
    np.savez("in.npz", x=np.float32([1, np.nan, 3]))
    outcome = command("verify", program, "--target", "triton", "--inputs", "in.npz")
    assert (outcome.status, verdicts(outcome)) == (0, [["y", "ok"], ["grad_x", "ok"], ["grad_gain", "ok"]])
    assert "1 NaN in both" in outcome.out


def test_inputs_that_do_not_fit_are_refused(program):
    np.savez("in.npz", scale=1.0)
    options = ("verify", program, "--target", "interp", "--inputs", "in.npz")
    assert "--op: choose one" in command(*options).err
    assert "leave out --dim" in command(*options, "--op", "rounded", "--dim", "N=3").err
    lacking = command(*options, "--op", "rounded")
    assert lacking.status == 1 and "in.npz" in lacking.err and "'x'" in lacking.err


def test_a_dimension_may_come_from_an_offset_size(program):
    Path(program).write_text("op gaps(at: i32[N + 1]) -> (y: i32[N]) { y[n < N] = at[n + 1] - at[n] }")
    assert verdicts(command("verify", program, "--target", "wgsl")) == [["y", "ok"]]
