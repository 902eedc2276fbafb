import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

DIRECTORY = Path(__file__).parents[2] / "examples" / "bdh"
sys.path.insert(0, str(DIRECTORY))

import checkpoint  # noqa: E402
from generate import generate, sample  # noqa: E402
from model import BDH, OPS  # noqa: E402
from reference import FastReference, Reference  # noqa: E402
from train import train  # noqa: E402
from weights import Config  # noqa: E402

TINY = Config(layers=2, width=16, heads=2, neurons=32, dropout=0.0)
RUN = {"layers": 1, "width": 16, "heads": 2, "neurons": 16, "batch": 4, "length": 8}
TOKENS = torch.tensor([list(b"The dragon"), list(b"hatchlings")])


def models(**options):
    torch.manual_seed(0)
    model, reference = BDH(TINY, **options), Reference(TINY)
    reference.load_state_dict(model.state_dict())
    return model, reference.double()


def logits_and_gradients(model):
    logits = model(TOKENS)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), TOKENS.roll(-1, 1).flatten())
    return logits, *torch.autograd.grad(loss, list(model.parameters()))


def relative_errors(model, reference):
    pairs = zip(logits_and_gradients(model), logits_and_gradients(reference), strict=True)
    return [((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs]


@pytest.mark.parametrize("target", ["interp", "triton"])
def test_logits_and_gradients_match_pytorch(target):
    assert all(error < 1e-4 for error in relative_errors(*models(target=target)))


def test_the_fast_reference_only_renumbers_the_neurons():
    _, reference = models()
    fast = FastReference(reference, length=TOKENS.shape[1] + 3)

    def by_name(model):
        return dict(zip(["logits", *dict(model.named_parameters())], logits_and_gradients(model), strict=True))

    def interleaved(x, axis):
        return torch.stack(x.chunk(2, axis), axis + 1).flatten(axis, axis + 1)

    found = by_name(fast)
    found |= {name: interleaved(found[name], 2) for name in ("encoder", "encoder_v")}
    found["decoder"] = interleaved(found["decoder"].unflatten(0, (TINY.heads, -1)), 1).flatten(0, 1)
    assert_close(found, by_name(reference), rtol=1e-10, atol=1e-12)


def test_under_autocast_the_fast_reference_rounds_its_table_but_not_its_angles():
    model, reference = models()
    exact = FastReference(reference, length=512)
    with torch.autocast("cpu", torch.bfloat16):
        fast = FastReference(model, length=512)
        assert fast.turned(fast.embedded(TOKENS) @ fast.encoder).dtype == torch.bfloat16
    assert fast.encoder.dtype == torch.float32
    assert_close((fast.cos.double(), fast.sin.double()), (exact.cos, exact.sin), rtol=0, atol=2**-8)


def test_int8_follows_the_same_gradients():
    model, reference = models(int8=True)
    for ours, theirs in zip(logits_and_gradients(model), logits_and_gradients(reference), strict=True):
        assert 0.5 < torch.cosine_similarity(ours.flatten().double(), theirs.flatten(), 0) < 1


def test_dropout_keeps_the_mean_and_depends_on_the_seed():
    ones = torch.ones(2, 2, 16, 256)
    first, again, other = (OPS["gate"](ones, ones, 0.25, torch.tensor(seed)) for seed in (1, 1, 2))
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs(first.mean() - 1) < 0.02 and torch.equal(first, again) and not torch.equal(first, other)


@torch.no_grad()
def test_a_prompt_may_be_split_anywhere():
    model, reference = models()
    whole = reference(TOKENS).float()
    for pieces in (1, *([split, 10 - split] for split in range(11))):
        state, parts = None, []
        for piece in TOKENS.split(pieces, dim=1):
            logits, state = model.extend(piece, state)
            parts.append(logits)
        assert_close(torch.cat(parts, 1), whole, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_generation_matches_the_full_forward_pass(target):
    model, reference = models(target=target)
    generated = list(sample(model, b"The ", 3, temperature=0))
    assert reference(torch.tensor([[*b"The ", *generated]]))[0, 3:-1].argmax(-1).tolist() == generated


def test_a_resumed_run_is_the_same_as_an_unbroken_one(tmp_path, capsys):
    broken, unbroken = tmp_path / "broken.safetensors", tmp_path / "unbroken.safetensors"
    train(output=broken, steps=2, rate=0.02, **RUN)
    train(output=broken, steps=12)
    train(output=unbroken, steps=12, rate=0.02, **RUN)
    assert_close(load_file(broken), load_file(unbroken))
    losses = load_file(broken)["training.losses"]
    assert losses[-1] < losses[0] - 1 and broken.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    generate(broken, prompt="Dragon", count=5)
    assert "Dragon" in capsys.readouterr().out


def test_a_published_checkpoint_loads_and_is_never_overwritten(tmp_path):
    shapes = {"embed.weight": (256, 16), "encoder": (2, 16, 8), "encoder_v": (2, 16, 8), "decoder": (16, 16)}
    tensors = {name: torch.randn(shape) for name, shape in {**shapes, "lm_head": (16, 256)}.items()}
    save_file({**tensors, "attn.freqs": torch.ones(1, 1, 1, 8)}, path := tmp_path / "published.safetensors")
    saved = checkpoint.read(path)
    saved.load_weights(model := BDH(saved.config))
    assert saved.config == Config(width=16, heads=2, neurons=8)
    assert_close(dict(model.state_dict()), tensors)
    with pytest.raises(typer.BadParameter, match="--init"):
        train(output=path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(checkpoint.CheckpointError, match=r"published\.safetensors"):
        checkpoint.read(path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="each process would need a GPU of its own")
def test_two_processes_find_the_same_gradients_as_one(tmp_path):
    one, two = tmp_path / "one.safetensors", tmp_path / "two.safetensors"
    options = {**RUN, "steps": 1, "dropout": 0}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [f"--{name}={value}" for name, value in {**options, "output": two}.items()]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, *torchrun, DIRECTORY / "train.py", *flags], env=environment, check=True, timeout=240
    )
    train(output=one, **options)
    # After one step, AdamW's first moment is a tenth of the gradient.
    moments = [{k: v for k, v in load_file(path).items() if k.endswith("exp_avg")} for path in (one, two)]
    assert len(moments[0]) == 5 and all(moment.any() for moment in moments[0].values())
    assert_close(*moments, rtol=1e-4, atol=1e-7)
