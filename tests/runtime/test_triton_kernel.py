from types import SimpleNamespace

import pytest
import torch
import triton

from dragonc.backends.triton import H100
from dragonc.errors import TargetError
from dragonc.runtime.triton_kernel import KernelLauncher
from tests.support.plans import forward_plan


class Kernel:
    """It fits with at most `fitting` stages."""

    __name__ = "kernel"

    def __init__(self, fitting=4):
        self.fitting, self.compiled, self.launched = fitting, [], []

    def run(self, *arguments, grid, warmup, num_stages):
        if num_stages > self.fitting:
            raise triton.OutOfResources(2, 1, "shared memory")
        self.compiled.append(num_stages)
        return SimpleNamespace(function=0, packed_metadata=0, run=lambda *given: self.launched.append(given[9:]))


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        monkeypatch.setattr(torch._C, name, lambda *device: 0, raising=False)


def test_only_values_that_triton_compiles_alike_share_a_kernel():
    kernel, x = Kernel(), torch.ones(32)
    launcher = KernelLauncher(kernel, 1)
    for arguments in [(x, 32), (x[1:], 32), (x, 33), (x, 1), (x, 2**31), (x[4:], 48), (x[2:], 16), (x, 7)]:
        launcher[1,](*arguments, num_stages=1)
    assert len(kernel.compiled) == 5
    assert kernel.launched == [(x.data_ptr() + 16, 48), (x.data_ptr() + 8, 16), (x.data_ptr(), 7)]


def test_stages_are_given_up_only_down_to_the_least():
    kernel = Kernel(fitting=2)
    KernelLauncher(kernel, 2)[1,](num_stages=4)
    assert kernel.compiled == [2]
    with pytest.raises(TargetError, match="does not fit this GPU"):
        KernelLauncher(Kernel(fitting=1), 2)[1,](num_stages=4)


def test_narrow_operands_that_need_a_pipeline_keep_it():
    def least(op, sizes):
        report = forward_plan(op, sizes).launches[-1].report
        return H100.least_stages(report.work, report.price)

    assert least("softmax_attention:causal_attention", {"B": 8, "H": 16, "T": 8192, "N": 32, "D": 32}) == 2
    assert least("relu_lowrank", {"B": 8, "H": 4, "T": 512, "E": 256, "N": 8192}) == 1
