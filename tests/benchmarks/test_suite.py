"""The benchmark suite at tiny sizes, so that it is known to compare like with like before it meets a GPU."""

import json
from dataclasses import asdict

import pytest
import torch

from examples.benchmarks import formulas, peers, report
from examples.benchmarks.measure import Measurement, Trial, measure
from examples.benchmarks.rows import GROUPS, OURS, ROWS

TINY = {"B": 2, "H": 2, "E": 32, "N": 16, "D": 8, "K": 2, "X": 3, "O": 8, "I": 128, "C": 3, "S": 9, "V": 50, "W": 6}
ONE_ROW_PER_FORMULA = {row.formula: row for row in reversed(ROWS.values())}.values()


def tiny_trial(row):
    torch.manual_seed(1)  # The cotangent is drawn from seed 0.
    row = row.resized("tiny", T=min(row.sizes.get("T", 1), 131), **TINY)
    return Trial.draw(row, row.passes[-1], "cpu")


@pytest.mark.parametrize("row", ONE_ROW_PER_FORMULA, ids=lambda row: row.name)
def test_the_op_and_its_pytorch_peers_match_the_reference(row):
    trial = tiny_trial(row)
    reference = trial.reference()
    on_cpu = [peer for peer in row.peers if peer.name.startswith(("PyTorch", "torch"))]
    for contender in (peers.Contender(OURS, row.op.compile("interp")), *on_cpu[-1:]):
        assert trial.error(contender, contender.function, reference) <= row.tolerance, contender.name
        assert trial.step(contender, contender.function)() is not None


@pytest.mark.parametrize("name", ["recurrent_attention", "gated_linear_attention"])
def test_fla_is_given_the_same_problem(name):
    def time_major_gla(q, v, k=None, g=None, g_gamma=None):
        gate = g_gamma.expand(q.shape[:3]) if g is None else g
        given = (x.transpose(1, 2).float() for x in (q, q if k is None else k, v, gate))
        y, state = formulas.gated_linear_attention(*given)
        return y.transpose(1, 2), state

    trial = tiny_trial(ROWS[name])
    assert trial.error(ROWS[name].peers[0], time_major_gla, trial.reference()) < 1e-2


def test_a_peer_that_raises_is_reported():
    def broken(**arguments):
        raise RuntimeError("no kernel\nfor this card")

    trial = tiny_trial(GROUPS["main"][0])
    found = measure(trial, peers.Contender("broken", broken), trial.reference(), kernels=False)
    assert found == Measurement(failure="RuntimeError: no kernel for this card")


def test_the_report_ranks_only_correct_peers(tmp_path, capsys):
    def result(row, work, neighbour, **contenders):
        measured = {name: asdict(found) for name, found in contenders.items()}
        about = {"row": row, "group": "main", "pass": "fwd", "sizes": {"T": work}, "target": 2.5}
        return about | {"work": work, "neighbour": neighbour, "contenders": measured}

    wrong = Measurement(0.1, 1, 0.9, "wrong result")
    results = [
        result("round", 512, None, dragonc=Measurement(1.0, 8, 0.0), slow=Measurement(2.0, 9, 0.0), quick=wrong),
        result("ragged", 256, "round", dragonc=Measurement(0.6, 4, 0.0)),
    ]
    machine = {"device": "a card", "torch": "2", "triton": "3"}
    (tmp_path / "run.json").write_text(json.dumps({"machine": machine, "results": results}))
    report.publish(tmp_path / "run.json")
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("2.00x slow (2.0000 ms), target 2.50x MISSED, quick failed")
    assert second.endswith("1.20x the time per unit of work")
    assert "FAILED: wrong result" in list(report.details(results[0]))[-1]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
