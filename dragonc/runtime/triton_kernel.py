"""Launches one Triton kernel, with less work on the host than Triton's own look-up takes."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from dragonc.errors import TargetError
from dragonc.ir.types import I32_MAX, I32_MIN


class KernelLauncher:
    """Stands in for a kernel whose options, and the types of whose arguments, never change."""

    def __init__(self, kernel: Any, least_stages: int) -> None:
        self._kernel, self._least_stages, self._most_stages = kernel, least_stages, sys.maxsize
        self._compiled: dict[Hashable, Any] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int], *arguments: Any, **options: int) -> None:
        # Given a tensor in place of its address, Triton would ask the driver about it.
        values = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
        # All that Triton compiles in about a value, and on AMD cards whether 32-bit offsets suffice.
        traits: list[object] = [(v == 1, v % 16 == 0, I32_MIN <= v <= I32_MAX) for v in values if type(v) is int]
        if torch.version.hip:
            traits += [a.untyped_storage().size() > I32_MAX for a in arguments if isinstance(a, Tensor)]
        device = torch._C._cuda_getDevice()
        key = (device, *traits)
        if compiled := self._compiled.get(key):
            stream, no_hooks = torch._C._cuda_getCurrentRawStream(device), (None, None, None)
            compiled.run(grid[0], 1, 1, stream, compiled.function, compiled.packed_metadata, *no_hooks, *values)
        else:
            self._compiled[key] = self._first_launch(grid, arguments, options)

    def _first_launch(self, grid: tuple[int], arguments: tuple[Any, ...], options: dict[str, int]) -> Any:
        """It gives up pipeline stages if they need more shared memory than the cost model expected."""
        stages = min(options["num_stages"], self._most_stages)
        try:
            return self._kernel.run(*arguments, grid=grid, warmup=False, **options | {"num_stages": stages})
        except triton.OutOfResources as error:
            if stages <= self._least_stages:
                raise TargetError(f"the kernel {self._kernel.__name__} does not fit this GPU: {error}") from error
            self._most_stages = stages - 1
            return self._first_launch(grid, arguments, options)
