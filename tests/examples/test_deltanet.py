from itertools import islice

import pytest
import torch

from examples.deltanet import kernels
from examples.deltanet.__main__ import train
from examples.deltanet.model import Config, DeltaNet
from examples.deltanet.text import batches, read_documents

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = Config(layers=1, width=32, heads=2, hidden=16)


def tiny_model(library=kernels.of_dragonc):
    torch.manual_seed(0)
    return DeltaNet(TINY, library()).to(DEVICE)


def test_the_default_model_has_the_size_that_it_states():
    with torch.device("meta"):
        model = DeltaNet(Config(), kernels.of_dragonc())
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == 404


def test_no_document_crosses_a_sequence_however_the_file_was_saved(tmp_path):
    (tmp_path / "plain.txt").write_bytes("abcdé\n\n\nxyz".encode())
    (tmp_path / "windows.txt").write_bytes("abcdé\r\n\r\n\r\nxyz".encode("utf-8-sig"))
    documents = read_documents([tmp_path / "windows.txt"])
    assert documents == read_documents([tmp_path / "plain.txt"]) == ["abcdé".encode(), b"xyz"]
    tokens, labels, offsets = next(batches(documents, 3, 8))
    assert {0, 8, 16, 24} <= set(offsets.tolist()) and len(tokens) == len(labels) == 24
    assert set(tokens[offsets[:-1]].tolist()) <= set(b"ax")


def test_it_learns():
    run = train(tiny_model(), list(islice(batches([b"a dragon ", b"hatches"], 2, 12), 25)), rate=0.05)
    assert run.losses[-1] < run.losses[0] / 4


@pytest.mark.gpu
def test_its_losses_follow_those_on_the_kernels_of_fla():
    data = list(islice(batches(read_documents([]), 2, 256), 10))
    ours, theirs = (train(tiny_model(library), data, 0.01).losses for library in (kernels.of_dragonc, kernels.of_fla))
    assert ours == pytest.approx(theirs, rel=0.01)
