"""What the model needs from a target: arrays that stay on the device, and calls that can be replayed."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

import ml_dtypes
import numpy as np
import torch

from dragonc import DragonError, wgsl

Target = Literal["triton", "wgsl"]
Result = TypeVar("Result")


class Device(Protocol):
    target: str

    def upload(self, values: np.ndarray) -> Any: ...

    def write(self, array: Any, values: np.ndarray) -> None: ...

    def read(self, array: Any) -> np.ndarray: ...

    def record(self, calls: Callable[[], Result]) -> Callable[[], Result]:
        """Return a function that repeats the calls in one submission. Recording may run them once."""


class Cuda:
    target = "triton"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise DragonError("the target triton needs a GPU that PyTorch can use; try --target wgsl")

    def upload(self, values: np.ndarray) -> torch.Tensor:
        if values.dtype == ml_dtypes.bfloat16:
            return self.upload(values.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(values, device="cuda")

    def write(self, array: torch.Tensor, values: np.ndarray) -> None:
        array.copy_(torch.tensor(values))

    def read(self, array: torch.Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def record(self, calls: Callable[[], Result]) -> Callable[[], Result]:
        # Kernels cannot be compiled during a capture.
        calls()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = calls()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


class WebGpu:
    target = "wgsl"

    def upload(self, values: np.ndarray) -> wgsl.DeviceArray:
        return wgsl.to_device(values)

    def write(self, array: wgsl.DeviceArray, values: np.ndarray) -> None:
        array.write(values)

    def read(self, array: wgsl.DeviceArray) -> np.ndarray:
        return array.numpy()

    def record(self, calls: Callable[[], Result]) -> Callable[[], Result]:
        return wgsl.record(calls).replay


def open_device(target: Target | None) -> Device:
    """Return the device of that target. The default is Triton where PyTorch has a GPU, and otherwise WGSL."""
    return Cuda() if target == "triton" or (target is None and torch.cuda.is_available()) else WebGpu()
