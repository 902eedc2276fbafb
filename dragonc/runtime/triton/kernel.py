"""Launches one Triton kernel, with less work on the host than Triton's own look-up takes."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from math import inf
from typing import Any

import torch
import triton
from torch import Tensor

from dragonc.backends.triton import Card
from dragonc.driver.cache import cached
from dragonc.errors import TargetError
from dragonc.ir.types import I32_MAX, I32_MIN
from dragonc.kernel_ir.plan import Launch
from dragonc.kernel_ir.target import Price

# Another setting is compiled only if it promises to be this many times as fast.
_TOLERATED = 1.2


class KernelLauncher:
    """Stands in for a kernel, the types of whose arguments never change. It takes its options from `launch`."""

    def __init__(self, kernel: Any, launch: Launch, card: Card, module: str = "") -> None:
        """`module` is a name that stands for the text of the kernel's module."""
        self._kernel, self._launch_step, self._card, self._module = kernel, launch, card, module
        self._compiled: dict[Hashable, Any] = {}
        # A launch has a place for each constant, whose value is compiled in.
        self._constants = (None,) * len(kernel.constexprs)
        self._unspecialised = [parameter.num for parameter in kernel.params if parameter.do_not_specialize]

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int], *arguments: Any, **options: int) -> None:
        # Given a tensor in place of its address, Triton would ask the driver about it.
        values = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
        # All that Triton compiles in about a value, and on AMD cards whether 32-bit offsets suffice.
        seen = list(values)
        for position in self._unspecialised:
            if type(seen[position]) is int and I32_MIN <= seen[position] <= I32_MAX:
                seen[position] = 0
        traits: list[object] = [(v == 1, v % 16 == 0, I32_MIN <= v <= I32_MAX) for v in seen if type(v) is int]
        if torch.version.hip:
            traits += [a.untyped_storage().size() > I32_MAX for a in arguments if isinstance(a, Tensor)]
        device = torch._C._cuda_getDevice()
        key = (device, *traits)
        if not (compiled := self._compiled.get(key)):
            compiled = self._compiled[key] = self._compile(arguments, traits)
        stream, no_hooks = torch._C._cuda_getCurrentRawStream(device), (None, None, None)
        values += self._constants
        compiled.run(grid[0], 1, 1, stream, compiled.function, compiled.packed_metadata, *no_hooks, *values)

    def _compile(self, arguments: tuple[Any, ...], traits: list[object]) -> Any:
        """The disk cache says which setting won before, so that Triton need not even load the others."""

        @cache
        def load(price: Price) -> Any:
            options = {"num_warps": self._card.launched_warps(price), "num_stages": price.stages}
            options |= {"maxnreg": price.most_registers} if price.most_registers else {}
            compiled = self._kernel.warmup(*arguments, grid=(1,), enable_fp_fusion=True, **options)
            compiled[1, 1, 1]  # Loads it.
            return compiled

        step, versions = self._launch_step, (triton.__version__, torch.version.hip)
        key = (self._module, self._kernel.__name__, step.report, step.is_alternative, self._card, traits, versions)
        try:
            return load(cached(("launch setting", *key), partial(self._best_setting, load)))
        except triton.OutOfResources:  # It fitted with another build of Triton's tools.
            return load(self._best_setting(load))

    def _best_setting(self, load: Callable[[Price], Any]) -> Price:
        """Only Triton's compiler knows what a kernel needs. If that makes it slower than planned, others are tried."""
        card, work = self._card, self._launch_step.report.work
        best, least, refusal = None, inf, None
        for price in card.settings_for(self._launch_step):
            if least <= price.seconds * _TOLERATED:
                break
            try:
                compiled = load(price)
            except triton.OutOfResources as error:
                refusal = error
                continue
            seconds = card.seconds_as_compiled(
                work, price, compiled.n_regs, compiled.n_spills, compiled.metadata.shared
            )
            if seconds < least:
                best, least = price, seconds
        if best is None:
            raise TargetError(f"the kernel {self._kernel.__name__} does not fit this GPU: {refusal}") from refusal
        return best
