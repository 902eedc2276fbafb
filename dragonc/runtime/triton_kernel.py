"""Launches one Triton kernel, with less work on the host than Triton's own look-up takes."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton

from dragonc.errors import TargetError
from dragonc.ir.types import I32_MAX, I32_MIN


class KernelLauncher:
    """Stands in for a kernel whose options, and the types of whose arguments, never change."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._most_stages = sys.maxsize
        self._compiled: dict[Hashable, Any] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int], *arguments: Any, **options: int) -> None:
        key = (torch.cuda.current_device(), *map(_specialisation, arguments))
        if compiled := self._compiled.get(key):
            compiled[grid[0], 1, 1](*arguments)
        else:
            self._compiled[key] = self._first_launch(grid, arguments, options)

    def _first_launch(self, grid: tuple[int], arguments: tuple[Any, ...], options: dict[str, int]) -> Any:
        """It gives up pipeline stages if they need more shared memory than the cost model expected."""
        stages = min(options["num_stages"], self._most_stages)
        try:
            return self._kernel.run(*arguments, grid=grid, warmup=False, **options | {"num_stages": stages})
        except triton.OutOfResources as error:
            if stages == 1:
                raise TargetError(f"the kernel {self._kernel.__name__} does not fit this GPU: {error}") from error
            self._most_stages = stages - 1
            return self._first_launch(grid, arguments, options)


def _specialisation(argument: Any) -> object:
    """All that Triton compiles in about a value: alignment, and on AMD cards whether 32-bit offsets suffice."""
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr() % 16, bool(torch.version.hip) and argument.untyped_storage().size() > I32_MAX
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, I32_MIN <= argument <= I32_MAX
    return type(argument)
