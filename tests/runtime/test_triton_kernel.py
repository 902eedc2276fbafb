from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from dragonc.backends.triton import H100
from dragonc.backends.triton.cost.resources import SharedMemory
from dragonc.errors import TargetError
from dragonc.runtime.triton.kernel import KernelLauncher
from tests.support.plans import forward_plan

PROJECTION = forward_plan("relu_lowrank", {"B": 8, "H": 4, "T": 512, "E": 256, "N": 8192}).launches[0]


class Kernel:
    """Stands in for Triton. It fits with at most `fitting` stages, and `spills` words under a limit on registers."""

    __name__, constexprs, params = "kernel", (), ()

    def __init__(self, launch=PROJECTION, fitting=4, spills=0):
        self.launch, self.fitting, self.spills = launch, fitting, spills
        self.compiled, self.launched = [], []

    def warmup(self, *arguments, grid, num_warps, num_stages, enable_fp_fusion, maxnreg=0):
        self.compiled.append((num_stages, maxnreg))
        return Compiled(self, num_stages, maxnreg)

    def call(self, *calls):
        launcher = KernelLauncher(self, self.launch, H100)
        for arguments in calls or [()]:
            launcher[1,](*arguments)
        return self


class Compiled:
    function = packed_metadata = None

    def __init__(self, kernel, stages, limit):
        self.kernel, self.stages, self.limit = kernel, stages, limit
        self.n_regs, self.n_spills = limit or 200, kernel.spills if limit else 0
        self.metadata = SimpleNamespace(shared=SharedMemory(kernel.launch.report.work, True).bytes_for(stages))

    def __getitem__(self, grid):
        if self.stages > self.kernel.fitting:
            raise triton.OutOfResources(2, 1, "shared memory")

    def run(self, *given):
        self.kernel.launched.append((self.stages, self.limit, *given[9:]))


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        monkeypatch.setattr(torch._C, name, lambda *device: 0, raising=False)


def test_only_values_that_triton_compiles_alike_share_a_kernel():
    x = torch.ones(32)
    kernel = Kernel().call((x, 32), (x[1:], 32), (x, 33), (x, 1), (x, 2**31), (x[4:], 48), (x[2:], 16), (x, 7))
    assert kernel.compiled == [(PROJECTION.kernel.stages, PROJECTION.kernel.most_registers)] * 5
    addresses = [(x.data_ptr() + 16, 48), (x.data_ptr() + 8, 16), (x.data_ptr(), 7)]
    assert [launch[2:] for launch in kernel.launched[5:]] == addresses


def test_a_value_that_triton_does_not_specialise_counts_only_by_its_width():
    kernel = Kernel()
    kernel.params = [SimpleNamespace(num=0, do_not_specialize=True)]
    assert len(kernel.call((1,), (7,), (16,), (2**31,)).compiled) == 2
    assert [launch[2] for launch in kernel.launched] == [1, 7, 16, 2**31]


def test_a_limit_on_registers_goes_if_it_makes_the_kernel_spill():
    assert PROJECTION.kernel.most_registers
    assert [limit for _, limit in Kernel(spills=300).call().launched] == [0]


def test_the_next_process_loads_only_the_setting_that_won(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONC_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DRAGONC_CACHE_MB")
    first, second = Kernel(spills=300).call(), Kernel(spills=300).call()
    assert len(first.compiled) > 1 and second.compiled == second.launched == first.launched
    assert [stages for stages, _ in Kernel(fitting=1).call().launched] == [1]


def test_a_tiling_that_tuning_chose_is_left_as_it_is():
    assert len(Kernel(replace(PROJECTION, is_alternative=True), spills=300).call().compiled) == 1


def test_stages_are_given_up_until_the_kernel_fits():
    assert [stages for stages, _ in Kernel(fitting=1).call().launched] == [1]


def test_narrow_operands_that_need_a_pipeline_never_lose_it():
    sizes = {"B": 8, "H": 16, "T": 8192, "N": 32, "D": 32}
    (launch,) = forward_plan("softmax_attention:causal_attention", sizes).launches
    assert [stages for stages, _ in Kernel(launch, fitting=2).call().launched] == [2]
    with pytest.raises(TargetError, match="does not fit this GPU"):
        Kernel(launch, fitting=1).call()
