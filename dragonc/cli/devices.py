"""The devices that `dragonc bench` times plans on, with their ceilings as measured."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np

from dragonc.cli.timing import kernel_milliseconds, median_milliseconds
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.frontend import parse_definitions
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.plan import Plan
from dragonc.kernel_ir.target import Target
from dragonc.naming import Names
from dragonc.runtime import targets


class Device(ABC):
    name: str
    target: Target
    ceilings: str
    """What the two rates are measured with."""

    @abstractmethod
    def seconds(self, plan: Plan, arguments: Sequence[np.ndarray]) -> tuple[float, list[float]]:
        """Return the time of a whole call, and of each of the plan's launches."""

    @abstractmethod
    def copy_rate(self) -> float:
        """Return bytes a second in a large copy, counting those read and those written."""

    @abstractmethod
    def product_rate(self, operands: DType) -> float:
        """Return operations a second in a large matrix product."""


def open_device(target: str) -> Device:
    return _Cuda() if target == "triton" else _WebGpu()


class _Cuda(Device):
    ceilings = "PyTorch's copy and matrix product"

    def __init__(self) -> None:
        targets.require_triton()
        import torch

        if not torch.cuda.is_available() or targets.triton_is_interpreted():
            raise TargetError("timing Triton kernels needs a CUDA device, and TRITON_INTERPRET unset; try `explain`")
        self.name, self.target = torch.cuda.get_device_name(), targets.machine("triton", "cuda")

    def seconds(self, plan: Plan, arguments: Sequence[np.ndarray]) -> tuple[float, list[float]]:
        import torch

        from dragonc.runtime.triton.launch import load_plan

        device = torch.device("cuda", torch.cuda.current_device())
        # torch cannot take bf16 from NumPy, but f32 holds it exactly.
        tensors = [
            torch.tensor(a.astype(np.float32) if a.dtype.name == "bfloat16" else a, dtype=getattr(torch, a.dtype.name))
            for a in arguments
        ]
        call = partial(load_plan(plan, self.target), device, *(tensor.to(device) for tensor in tensors), sizes={})
        whole, each = median_milliseconds(call), dict(kernel_milliseconds(call))
        names = [Names().fresh(f"{launch.kernel.name}_kernel") for launch in plan.launches]
        # A kernel with an empty grid is never launched.
        return whole / 1e3, [each.get(name, 0.0) / 1e3 for name in names]

    def copy_rate(self) -> float:
        import torch

        source, destination = torch.rand(2, 2**26, device="cuda")
        return 2 * source.nbytes / median_milliseconds(lambda: destination.copy_(source)) * 1e3

    def product_rate(self, operands: DType) -> float:
        import torch

        size, stored = 4096, DType.BF16 if operands is DType.TF32 else operands  # That bounds TF32's rate too.
        left, right = (torch.randn(2, size, size, device="cuda") * 8).to(getattr(torch, STORAGE_NAMES[stored]))
        multiply = torch._int_mm if operands is DType.I8 else torch.mm
        return 2 * size**3 / median_milliseconds(lambda: multiply(left, right.T)) * 1e3


class _WebGpu(Device):
    ceilings = "dragonc's own copy and matrix product"

    def __init__(self) -> None:
        from dragonc.runtime.wgsl.device import current_device

        self.name, self.target = current_device().name, targets.machine("wgsl", "cpu")

    def seconds(self, plan: Plan, arguments: Sequence[np.ndarray]) -> tuple[float, list[float]]:
        from dragonc.runtime.wgsl.launch import LoadedPlan

        each = LoadedPlan(plan).launch_seconds(*arguments, sizes={})
        return sum(each), each

    def copy_rate(self) -> float:
        data = np.random.default_rng().random(2**25, np.float32)
        copy = "op copy(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] }"
        return 2 * data.nbytes / self._seconds_of(copy, len(data), data)

    def product_rate(self, operands: DType) -> float:
        size, element = 2048, DType.I8 if operands is DType.I8 else DType.F32
        matrix = np.random.default_rng().normal(0, 8, (size, size)).astype(STORAGE_NAMES[element])
        product = f"op product(a: {element}[N, N]) -> (y: f32[N, N]) {{ y[m, n] = sum[k](a[m, k] * a[n, k]) }}"
        return 2 * size**3 / self._seconds_of(product, size, matrix)

    def _seconds_of(self, program: str, size: int, argument: np.ndarray) -> float:
        (definition,) = parse_definitions(program).values()
        return self.seconds(pipeline.plan(Source.of(definition), Variant(fixed={"N": size}), self.target), [argument])[
            0
        ]
