import json

import pytest
import torch

from dragonc.cli import devices
from tests.support.commands import command, succeeds

PRODUCT = ["--op", "relu_lowrank", "--dim", "B=1,H=2,T=4,E=8,N=8"]


@pytest.fixture
def known_ceilings(monkeypatch):
    """Measuring them takes a software adapter too long."""
    monkeypatch.setattr(devices._WebGpu, "copy_rate", lambda device: 1e12)
    monkeypatch.setattr(devices._WebGpu, "product_rate", lambda device, operands: 1e9)


def test_each_kernel_is_set_against_its_floor(known_ceilings, monkeypatch):
    monkeypatch.setattr(devices._WebGpu, "seconds", lambda device, plan, arguments: (3.0, [2.0]))
    large = ["--op", "relu_lowrank", "--dim", "B=2,H=4,T=512,E=256,N=1024", "--target", "wgsl", "--json"]
    (planned,) = json.loads(succeeds("explain", *large))["kernels"]
    (result,) = json.loads(succeeds("bench", *large))["ops"]
    (timed,) = result["kernels"]
    assert (result["seconds"], timed["seconds"], timed["bound_by"]) == (3.0, 2.0, "products")
    assert timed["floor_seconds"] == 2 * (2 * 4 * 512 * 256 * 1024) / 1e9
    assert timed["bytes_per_second"] == planned["bytes"] / 2


def test_the_table_has_a_line_for_each_kernel(known_ceilings):
    *_, heading, line = succeeds("bench", *PRODUCT, "--target", "wgsl").splitlines()
    assert heading.split()[:3] == ["kernel", "ms", "bandwidth"]
    assert line.split()[0] == "relu_lowrank_y"
    assert "B/s" in line


def test_triton_is_not_timed_on_its_interpreter(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = command("bench", *PRODUCT)
    assert outcome.status == 1
    assert "needs a CUDA device" in outcome.err


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["relu_lowrank", "int8_lowrank"])
def test_triton_kernels_are_timed(op):
    report = json.loads(
        succeeds("bench", "--op", op, "--dtype", "bf16", "--dim", "B=8,H=4,T=512,E=256,N=1024", "--json")
    )
    assert all(kernel["seconds"] > 0 for kernel in report["ops"][0]["kernels"])
