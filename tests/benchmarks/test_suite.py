"""The benchmark suite at tiny sizes, so that it is known to compare like with like before it meets a GPU."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from examples.benchmarks import batch_inputs, dense_formulas, formulas, peers, report
from examples.benchmarks.measure import Measurement, Trial, measure
from examples.benchmarks.rows import GROUPS, OURS, ROWS

TINY = {"B": 2, "H": 2, "E": 32, "N": 16, "D": 8, "K": 2, "X": 3, "O": 8, "I": 128, "C": 3, "S": 9, "V": 50, "W": 6}
TINY |= {"G": 1, "count": 2, "width": 40}
ONE_ROW_PER_FORMULA = {(row.op_name, row.formula): row for row in reversed(ROWS.values())}.values()


def tiny_trial(row):
    torch.manual_seed(1)  # The cotangent is drawn from seed 0.
    row = row.resized("tiny", T=min(row.sizes.get("T", 1), 131), M=min(row.sizes.get("M", 1), 7), **TINY)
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


def test_the_dense_rows_take_the_gradient_of_every_floating_argument():
    for row in GROUPS["dense"]:
        arguments = row.arguments("meta")
        assert row.wrt == tuple(name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point())


def test_a_sample_of_grouped_heads_is_one_whole_group():
    torch.manual_seed(1)
    row = ROWS["gqa"].resized("tiny", T=19, N=8)
    trial = Trial.draw(row, "fwd+bwd", "cpu")
    reference = trial.reference()
    assert (reference["d_q"].shape, reference["d_k"].shape) == ((1, 4, 19, 8), (1, 1, 19, 8))
    # The two peers differ only in their backend, and the CPU has flash attention.
    for contender in (peers.Contender(OURS, row.op.compile("interp")), row.peers[1]):
        assert trial.error(contender, contender.function, reference) <= row.tolerance, contender.name


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", ["windowed", "documents"])
def test_flex_attention_is_given_the_same_problem(name, monkeypatch):
    monkeypatch.setattr(batch_inputs, "_MEAN_DOCUMENT", 30)
    trial = replace(tiny_trial(ROWS[name]), wrt=())  # It has no backward pass on the CPU.
    (peer,) = trial.row.peers
    with torch.compiler.set_stance("force_eager"):
        arranged = peer.arrange(**trial.arguments)
    peer = replace(peer, arrange=lambda **arguments: arranged)
    assert trial.error(peer, peer.function, trial.reference()) <= trial.row.tolerance


def test_the_inputs_of_windowed_show_a_missing_soft_cap(monkeypatch):
    torch.manual_seed(1)
    trial = Trial.draw(ROWS["windowed"].resized("short", H=1, T=2048), "fwd", "cpu")
    reference = trial.reference()
    monkeypatch.setattr(dense_formulas, "soft_capped", lambda score: score)
    uncapped = trial.reference()
    assert (uncapped["y"] - reference["y"]).norm() > 3 * trial.row.tolerance * reference["y"].norm()


def test_the_rnn_is_given_the_same_problem():
    trial = tiny_trial(ROWS["elman"])
    (peer,) = trial.row.peers
    assert trial.error(peer, peer.function, trial.reference()) <= trial.row.tolerance
    assert [(d.shape, d.dtype) for d in trial.step(peer, peer.function)()] == [
        ((131, 2, 16), torch.float16),
        ((16, 16), torch.float16),
    ]


@pytest.mark.parametrize(("time", "mib", "verdict"), [(1.0, 90, "met"), (1.0, 91, "MISSED"), (3.0, 9, "MISSED")])
def test_a_target_may_also_bound_the_memory(time, mib, verdict):
    result = {"row": "loss", "pass": "fwd", "target": 1.0, "in_no_more_memory": True, "neighbour": None}
    result["contenders"] = {OURS: asdict(Measurement(time, mib)), "peer": asdict(Measurement(2.0, 90))}
    (line,) = report.summary([result])
    assert line.endswith(f"target 1.00x within 90 MiB {verdict}")


def test_a_sample_is_checked_in_float64_and_the_rest_for_finite_values():
    trial = tiny_trial(ROWS["rwkv6"])
    reference = trial.reference()
    assert (reference["y"].shape, reference["y"].dtype) == ((1, 131, 1, 50), torch.float64)
    assert reference["d_bonus"].shape == (1, 2)

    def errors(trial, factor, where):
        def spoiled(**arguments):
            y = trial.row.formula(**{name: x.double() for name, x in arguments.items()}).clone()
            y[where] *= factor
            return y

        return trial.errors(peers.Contender("spoiled", spoiled), spoiled, reference)

    assert errors(trial, 1.5, -1) == pytest.approx(dict.fromkeys(reference, 0.5), abs=0.01)
    assert errors(replace(trial, wrt=()), torch.nan, 0) == {"y": torch.inf}


def test_the_report_gives_each_error_beside_flas(tmp_path, capsys):
    ours = Measurement(1.0, 50, 0.03, errors={"y": 0.01, "d_g": 0.03})
    theirs = Measurement(2.0, 100, 0.1, "wrong result", errors={"y": 0.005, "d_g": 0.1})
    result = {"row": "gla", "group": "", "pass": "fwd+bwd", "sizes": {}, "target": None, "neighbour": None}
    result["contenders"] = {OURS: asdict(ours), "fla chunk_gla": asdict(theirs)}
    lines = list(report.details(result))
    assert lines[2].endswith("errors: y 1.00e-02, d_g 3.00e-02")
    assert lines[-1].endswith("2.00x its speed, 0.50x its memory, and of its errors: y 2.00x, d_g 0.30x")
    for version, lifted in [("3.6.0", True), ("3.7.1", False)]:
        (tmp_path / "run.json").write_text(json.dumps({"machine": {"triton": version}, "results": [result]}))
        report.publish(tmp_path / "run.json")
        assert ("That check was lifted" in capsys.readouterr().out) == lifted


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

    ours, slow = Measurement(1.0, 8, 0.0, device_milliseconds=0.5), Measurement(2.0, 9, 0.0, device_milliseconds=1.5)
    wrong = Measurement(0.1, 1, 0.9, "wrong result", device_milliseconds=0.1)
    results = [
        result("round", 512, None, dragonc=ours, slow=slow, quick=wrong),
        result("ragged", 256, "round", dragonc=Measurement(0.6, 4, 0.0)),
    ]
    machine = {"device": "a card", "torch": "2", "triton": "3"}
    (tmp_path / "run.json").write_text(json.dumps({"machine": machine, "results": results}))
    report.publish(tmp_path / "run.json")
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("2.00x slow (2.0000 ms), target 2.50x MISSED, quick failed")
    assert second.endswith("1.20x the time per unit of work")
    assert "FAILED: wrong result" in list(report.details(results[0]))[-1]
    assert report.speedup(results[0], "device_milliseconds") == 3
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
