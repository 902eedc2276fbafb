"""Runs one stage on torch tensors of exactly its types, directly or as the operator `dragonc::launch`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dragonc.ir.types import I32_MAX
from dragonc.kernel_ir.target import ArgumentLayouts, stride_symbol
from dragonc.runtime.binding import storage_name, storage_shape
from dragonc.runtime.stages import Request, Runtime
from dragonc.runtime.torch import keys as torch_keys

_PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_PLAIN_NUMBERS = frozenset([type(None), bool, int, float])
_LAYOUTS_KEPT = 64
_LAUNCHERS_KEPT = 4096


class Launcher:
    """A stage at known sizes."""

    def __init__(self, runtime: Runtime, request: Request, sizes: Mapping[str, int]) -> None:
        self.runtime, self.stage, self.sizes = runtime, runtime.stage(request), sizes
        self._device = torch.device(request.device)
        self._tensor_positions = [
            p for p in range(len(self.stage.program.inputs)) if p not in self.stage.number_positions
        ]
        self._for_strides = lru_cache(_LAYOUTS_KEPT)(self._load)
        self.run = self._on_triton if request.target == "triton" else self._on_host

    def dispatch(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Work like `run`, but in sight of tracers, modes and tensor subclasses."""
        tensors = [values[position] for position in self._tensor_positions]
        numbers = [values[position] for position in self.stage.number_positions]
        return LAUNCH(self._key, tensors, numbers, [self.sizes[name] for name in sorted(self.sizes)])  # type: ignore[no-any-return]

    @cached_property
    def _key(self) -> str:
        return torch_keys.encode(self.runtime, self.stage.request, sorted(self.sizes))

    def _on_host(self, values: Sequence[Any]) -> Sequence[Tensor]:
        from dragonc.runtime import arrays

        host = [to_numpy(value) if isinstance(value, Tensor) else value for value in values]
        return [from_numpy(result) for result in arrays.run(self.stage, host, self.sizes)]

    def _on_triton(self, values: Sequence[Any]) -> Sequence[Tensor]:
        determinism = (
            torch._C._get_deterministic_algorithms() and 1 + torch._C._get_deterministic_algorithms_warn_only()
        )
        kernels, sizes = self._for_strides(determinism, *[values[at].stride() for at in self._tensor_positions])
        if self.stage.number_positions:
            values = self.stage.with_typed_numbers(values)
        return kernels(self._device, *values, sizes=sizes)  # type: ignore[no-any-return]

    def _load(self, determinism: int, *all_strides: tuple[int, ...]) -> tuple[Callable[..., Any], dict[str, int]]:
        """`determinism` only keys the cache: the stage reads torch's setting for itself."""
        sizes, far = dict(self.sizes), False
        classes: dict[str, tuple[int | None, ...]] = {}
        for position, strides in zip(self._tensor_positions, all_strides, strict=True):
            node = self.stage.program.inputs[position]
            shape = storage_shape(node.shape, node.dtype, node.packed_axis, self.sizes)
            if _is_dense(shape, strides):
                continue
            steps = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
            classes[node.name] = tuple(step if step <= 1 else None for step in steps)
            sizes |= {stride_symbol(node.name, axis): step for axis, step in enumerate(steps) if step > 1}
            # Packed words may be read as bytes.
            scale = 1 if node.packed_axis is None else 4
            far |= scale * (1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))) > I32_MAX
        layouts = ArgumentLayouts(self.stage.request.variant.layouts.numbers, classes, far)
        return self.stage.kernels(self.sizes, layouts), sizes


def needs_dispatcher(values: Iterable[Any]) -> bool:
    """Return whether anything beyond autograd could be watching, or some value is not a plain tensor or number."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled() or torch._C._is_tracing():
        return True
    for value in values:
        if type(value) in _PLAIN_TENSORS:
            if value.layout is not torch.strided or value.is_neg() or value.is_meta or value.is_nested:
                return True
        elif type(value) not in _PLAIN_NUMBERS:
            return True
    return False


def to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        import ml_dtypes  # It takes a second, which a call on Triton does not wait for.

        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> Tensor:
    """Share the array's memory, unless torch cannot express how it lies."""
    array = np.require(array, array.dtype.newbyteorder("="), ["ALIGNED", "WRITEABLE", "ENSUREARRAY"])
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


@lru_cache(_LAUNCHERS_KEPT)
def _launcher(key: str, *sizes: int) -> Launcher:
    runtime, request, names = torch_keys.decode(key)
    return Launcher(runtime, request, dict(zip(names, sizes, strict=True)))


def _launch(key: str, tensors: list[Tensor], numbers: list[Any], sizes: list[int]) -> list[Tensor]:
    launcher = _launcher(key, *sizes)
    values = list(tensors)
    for position, number in zip(launcher.stage.number_positions, numbers, strict=True):
        values.insert(position, number)
    return list(launcher.run(values))


def _launch_fake(key: str, tensors: list[Tensor], numbers: list[Any], sizes: list[int]) -> list[Tensor]:
    runtime, request, names = torch_keys.decode(key)
    known = dict(zip(names, sizes, strict=True))
    return [
        torch.empty(
            storage_shape(output.tensor.shape, output.dtype, output.packed_axis, known),
            dtype=getattr(torch, storage_name(output.dtype, output.packed_axis)),
            device=request.device,
        )
        for output in runtime.stage(request).program.outputs
    ]


torch.library.define("dragonc::launch", "(str stage, Tensor[] tensors, Scalar[] numbers, SymInt[] sizes) -> Tensor[]")
torch.library.impl("dragonc::launch", "CompositeExplicitAutograd", _launch)
torch.library.register_fake("dragonc::launch", _launch_fake)
LAUNCH = torch.ops.dragonc.launch.default
