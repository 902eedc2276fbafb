"""What version 0.1.0 (commit 7b273e7) wrote still opens. Never write the files in released/ again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import dragonc
from dragonc.ir.nodes import Loop, Note, Scan
from dragonc.ir.traverse import all_nodes
from tests.support.formulas import EXAMPLES, as_tuple

RELEASED = Path(__file__).with_name("released")
OPS = dragonc.load(RELEASED / "model.dragon")


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def opened(name):
    return pickle.loads((RELEASED / f"{name}.pickle").read_bytes())


def nodes_of(op, kind):
    return [node for node in all_nodes(op._runtime.source.definition.program.roots) if type(node) is kind]


PLAIN = {"x": floats(3, 1, 5), "w": floats(2, 5), "times": 3}
SCAN = {"x": floats(7, 3), "gate": floats(7)}
CASES = {
    "plain": (OPS["plain"], PLAIN),
    "scan": (OPS["decayed"], SCAN),
    "packed": (OPS["pairs"], {"x": floats(2, 8), "codes": np.int32([0x76543210]), "ids": np.int32([1, 0])}),
    "vjp": (OPS["decayed"].vjp(["gate"]).vjp(["x"]), {**SCAN, "d_y": floats(7, 3), "d_grad_gate": floats(7)}),
    "builder": (
        dragonc.parse("op norm(x: float[N]) -> (y: float) { y = sqrt(sum[i](x[i] ** 2)) }")["norm"],
        {"x": floats(5)},
    ),
}


def assert_same(found, expected):
    for a, b in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert np.any(b)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_pickled_op_opens_and_can_be_pickled_again(name):
    op, (written, arguments) = opened(name), CASES[name]
    again = pickle.dumps(op)
    assert b"dragonc.ir" not in again
    for each in (op, pickle.loads(again)):
        assert repr(each) == repr(written)
        assert_same(each(**arguments), written(**arguments))


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_a_pickled_scan_compiles_with_its_gradient(target):
    arguments = {**SCAN, "d_y": floats(7, 3)}
    assert_same(opened("scan").compile(target).vjp()(**arguments), OPS["decayed"].vjp()(**arguments))


def test_a_pickled_op_keeps_its_target_and_tuning():
    assert repr(opened("compiled")).endswith(" on wgsl>")
    assert_same(opened("compiled")(**PLAIN), OPS["plain"](**PLAIN))
    assert repr(opened("tuned")).endswith(" on triton>") and opened("tuned")._runtime.tunes


def test_a_pickled_standard_op_opens():
    x, w = floats(1, 1, 3, 4), floats(2, 4, 5)
    assert_same(opened("standard")(x, w), dragonc.ops.relu_lowrank(x, w))


def test_its_ir_is_as_the_front_end_makes_it_today():
    op = opened("scan")
    (scan,), (written,) = nodes_of(op, Scan), nodes_of(OPS["decayed"], Scan)
    assert scan.form == written.form and type(scan.form) is type(written.form)
    assert scan.note.lines == (("model.dragon", 10),) and vars(scan.note).keys() == vars(Note()).keys()
    assert nodes_of(op, Loop) != nodes_of(opened("scan"), Loop)
    # The pickle also holds each size's hash in the process that wrote it.
    assert hash(op._runtime.signature) == hash(OPS["decayed"]._runtime.signature)


def test_a_saved_module_opens_and_trains():
    module, x = torch.load(RELEASED / "module.pt", weights_only=False), torch.from_numpy(floats(7, 2))
    assert module.weight.tolist() == [[1, 2], [3, 4]]
    losses = [op(module(x), x[:, 0])[0].sum() for op in (module.op, OPS["decayed"])]
    assert_same(*(torch.autograd.grad(loss, module.weight)[0].numpy() for loss in losses))


@pytest.fixture
def bdh(monkeypatch):
    """The released checkpoint, and a model and an optimiser for it."""
    monkeypatch.syspath_prepend(EXAMPLES / "bdh")
    import checkpoint
    import model
    import training

    saved = checkpoint.read(RELEASED / "bdh.safetensors")
    network = model.BDH(saved.config)
    return saved, network, training.make_optimizer(network, 0.3)


def test_a_bdh_checkpoint_gives_the_same_logits(bdh):
    saved, network, _ = bdh
    saved.load_weights(network)
    logits = network.eval()(torch.tensor([list(b"dra")]))
    assert_same(logits.detach().numpy(), np.load(RELEASED / "bdh_logits.npy"))


def test_a_resumed_bdh_checkpoint_is_written_back_the_same(bdh, tmp_path):
    import checkpoint

    saved, network, optimizer = bdh
    checkpoint.write(tmp_path / "new", network, optimizer, saved.resume(network, optimizer), saved.settings)
    with safe_open(saved.path, "pt") as old, safe_open(tmp_path / "new", "pt") as new:
        assert json.loads(new.metadata()["bdh"]) == json.loads(old.metadata()["bdh"])
    torch.testing.assert_close(checkpoint.read(tmp_path / "new").tensors, saved.tensors)
