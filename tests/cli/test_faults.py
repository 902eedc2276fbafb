from pathlib import Path

import pytest

from tests.support.commands import command, succeeds


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compile absent.dragon", 1, "cannot read absent.dragon"),
        ("compile .", 1, "cannot read ."),
        ("compile model.dragon --op scale", 1, "no op 'scale'; it has scaled, rounded"),
        ("compile model.dragon --dim Q=4", 1, "no dimension 'Q'; it has B, H, N"),
        ("compile model.dragon --set scale=4", 1, "no const 'scale'; it has times"),
        ("compile model.dragon --set times=9999999999", 1, "i32 holds"),
        ("compile model.dragon --shared w", 1, "no H|1 parameter 'w'; it has x"),
        ("compile model.dragon --without w", 1, "no optional parameter 'w'; it has bias"),
        ("compile model.dragon --grad --wrt times", 1, "no floating parameter 'times'"),
        ("compile model.dragon --op rounded --grad", 1, "rounded has no gradient"),
        ("compile model.dragon --target ir -o model.dragon", 1, "it is a file, not a folder"),
        ("compile --op selected_affine --dim I=100", 1, "100 // 64"),
        ("compile lengths.dragon --without m", 1, "no argument is left to give the size of K"),
        ("compile model.dragon --dim N", 2, "NAME=SIZE"),
        ("compile model.dragon --dim N=-1", 2, "between 0 and"),
        ("compile model.dragon --dim N=1 --dim N=2", 2, "two values"),
        ("compile model.dragon --set times=1.5", 2, "NAME=INTEGER"),
        ("compile model.dragon --wrt x", 2, "without --grad"),
        ("compile model.dragon --target cuda", 2, "invalid choice: 'cuda'"),
        ("compile model.dragon --arch sm_1", 2, "sm_90"),
        ("explain model.dragon --op scaled --dim N=4", 2, "needs a size for B, H"),
        ("run model.dragon --inputs in.npz -o out.npz", 2, "choose one of scaled, rounded"),
        ("frobnicate", 2, "invalid choice: 'frobnicate'"),
    ],
)
def test_a_mistake_gets_its_cause_and_status(program, line, status, message):
    Path("lengths.dragon").write_text("op total(x: float, m: float[K] = 1.0) -> (y: float) { y = x + sum[k](m[k]) }")
    outcome = command(*line.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_check_names_the_ops_that_it_passed(program):
    assert succeeds("check", program) == "model.dragon: no faults in scaled, rounded\n"


def test_check_points_at_the_fault(program):
    Path(program).write_text(Path(program).read_text().replace("bias[n])", "bais[n])"))
    outcome = command("check", program)
    assert outcome.status == 1
    assert outcome.err.startswith("model.dragon:2:53")
    assert "^" in outcome.err
    assert "bias" in outcome.err


def test_sizes_beyond_any_memory_are_refused():
    outcome = command("verify", "--op", "decoder_tail", "--target", "interp", "--dim", "B=2000000000,T=2000000000")
    assert outcome.status == 1
    assert outcome.err.startswith("out of memory. 'x' would have the shape")
