"""Runs one stage on torch tensors of exactly its types, directly or as the operator `dragonc::launch`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from dragonc.driver.flops import backward_flops, forward_flops
from dragonc.errors import ArgumentError
from dragonc.ir.types import I32_MAX
from dragonc.kernel_ir.target import ArgumentLayouts, stride_symbol
from dragonc.runtime.binding import storage_name, storage_shape
from dragonc.runtime.overlap import Layout, OverlapCheck, OverlapError, overlap_check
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
        self.tensor_positions = [
            p for p in range(len(self.stage.program.inputs)) if p not in self.stage.number_positions
        ]
        self._for_strides = lru_cache(_LAYOUTS_KEPT)(self._load)
        self._run = self._on_triton if request.target == "triton" else self._on_host
        self.run = self._in_place if runtime.inout else self._run
        self.inout_positions = [p for p, node in enumerate(self.stage.program.inputs) if node.name in runtime.inout]
        self._overlap_checks: dict[tuple[tuple[int, ...], ...], OverlapCheck] = {}

    def dispatch(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Work like `run`, but in sight of tracers, modes and tensor subclasses."""
        # That module is imported along with torch's counter. Importing either here would import Triton.
        if counter := sys.modules.get("dragonc.runtime.torch.flop_counter"):
            counter.report(lambda: self._flops)
        tensors = [values[position] for position in self.tensor_positions if position not in self.inout_positions]
        numbers = [values[position] for position in self.stage.number_positions]
        sizes = [self.sizes[name] for name in sorted(self.sizes)]
        if not self.inout_positions:
            return LAUNCH(self._key, tensors, numbers, sizes)  # type: ignore[no-any-return]
        count, inout = len(self.runtime.signature.results), [values[position] for position in self.inout_positions]
        results = _launch_in_place(count)(self._key, tensors, numbers, sizes, inout)
        return [results] if count == 1 else list(results or ())

    def run_last(self, values: Sequence[Any], spent: tuple[int, ...]) -> Sequence[Tensor]:
        """Work like `run`, given that nothing will read the values at the positions `spent` again."""
        return self._run(values, spent)

    def _in_place(self, values: Sequence[Any]) -> Sequence[Tensor]:
        tensors = [values[position] for position in self.tensor_positions]
        strides = tuple([tensor.stride() for tensor in tensors])
        if (overlap := self._overlap_checks.get(strides)) is None:
            if len(self._overlap_checks) >= _LAYOUTS_KEPT:
                self._overlap_checks.clear()
            named = {self.stage.program.inputs[at].name: values[at] for at in self.tensor_positions}
            overlap = self._overlap_checks[strides] = _overlap_check(self.runtime, named)
        overlap.check(*[tensor.data_ptr() for tensor in tensors])
        inout = [values[position] for position in self.inout_positions]
        for name, tensor in zip(self.runtime.inout, inout, strict=True):
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                problem = "was made in inference mode, and is read-only outside it"
                raise ArgumentError(f"{self.runtime.name}: argument '{name}' is `inout`, but {problem}")
        results = self._run(values)
        torch._C._increment_version(inout)
        return results

    @cached_property
    def _flops(self) -> int:
        source, request = self.runtime.source, self.stage.request
        if request.used is None:
            return forward_flops(source, request.variant, self.sizes)
        return backward_flops(source, request.variant, self.sizes, request.wrt, request.used)

    @cached_property
    def _key(self) -> str:
        return torch_keys.encode(self.runtime, self.stage.request, sorted(self.sizes))

    def _on_host(self, values: Sequence[Any], spent: tuple[int, ...] = ()) -> Sequence[Tensor]:
        from dragonc.runtime import arrays

        host = [to_numpy(value) if isinstance(value, Tensor) else value for value in values]
        return [from_numpy(result) for result in arrays.run(self.stage, host, self.sizes)]

    def _on_triton(self, values: Sequence[Any], spent: tuple[int, ...] = ()) -> Sequence[Tensor]:
        determinism = (
            torch._C._get_deterministic_algorithms() and 1 + torch._C._get_deterministic_algorithms_warn_only()
        )
        kernels, sizes = self._for_strides(determinism, *[values[at].stride() for at in self.tensor_positions])
        if self.stage.number_positions:
            values = self.stage.with_typed_numbers(values)
        return kernels(self._device, *values, sizes=sizes, spent=spent)  # type: ignore[no-any-return]

    def _load(self, determinism: int, *all_strides: tuple[int, ...]) -> tuple[Callable[..., Any], dict[str, int]]:
        """`determinism` only keys the cache: the stage reads torch's setting for itself."""
        sizes, far = dict(self.sizes), False
        classes: dict[str, tuple[int | None, ...]] = {}
        for position, strides in zip(self.tensor_positions, all_strides, strict=True):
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


def refuse_overlaps(runtime: Runtime, values: Sequence[Any]) -> None:
    """Check the arguments as the caller gave them, in a trace too. A tensor whose place is not known passes."""
    given = {name: value for name, value in zip(runtime.names, values, strict=True) if isinstance(value, Tensor)}
    addresses = {name: address for name, tensor in given.items() if (address := _address(tensor)) is not None}
    _overlap_check(runtime, {name: given[name] for name in addresses}).check(*addresses.values())


def _address(tensor: Tensor) -> int | None:
    """A fake tensor has no memory, so each of its storages is given a range of its own."""
    if type(tensor) in _PLAIN_TENSORS and not tensor.is_meta:
        return tensor.data_ptr()
    if not isinstance(tensor, FakeTensor):
        return None
    offset, *others = map(_traced_value, (tensor.storage_offset(), *tensor.shape, *tensor.stride()))
    return None if None in (offset, *others) else (tensor.untyped_storage()._cdata << 64) + offset * tensor.itemsize


def _traced_value(size: Any) -> Any:
    """Return a symbol's value in the call being traced, without tying the graph to it, or None if data decides it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _overlap_check(runtime: Runtime, tensors: Mapping[str, Tensor]) -> OverlapCheck:
    def layout(tensor: Tensor) -> Layout:
        strides = tuple(_traced_value(step) * tensor.itemsize for step in tensor.stride())
        return Layout(tuple(map(_traced_value, tensor.shape)), strides, tensor.itemsize)

    layouts = tuple((name, layout(tensor)) for name, tensor in tensors.items())
    return overlap_check(runtime.name, layouts, tuple(name for name in runtime.inout if name in tensors))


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


def _launch(
    key: str, tensors: list[Tensor], numbers: list[Any], sizes: list[int], inout: Sequence[Tensor] = ()
) -> list[Tensor]:
    launcher = _launcher(key, *sizes)
    values = list(tensors)
    others = zip([*launcher.stage.number_positions, *launcher.inout_positions], [*numbers, *inout], strict=True)
    for position, value in sorted(others):
        values.insert(position, value)
    try:
        return list(launcher.run(values))
    except OverlapError:
        # Inductor drops a `clone` that kept two arguments apart, so it is made again here.
        for position in set(launcher.tensor_positions) - set(launcher.inout_positions):
            if any(values[position].untyped_storage() is written.untyped_storage() for written in inout):
                values[position] = values[position].clone()
        return list(launcher.run(values))


def _launch_fake(
    key: str, tensors: list[Tensor], numbers: list[Any], sizes: list[int], inout: Sequence[Tensor] = ()
) -> list[Tensor]:
    runtime, request, names = torch_keys.decode(key)
    known = dict(zip(names, sizes, strict=True))
    return [
        torch.empty(
            storage_shape(output.tensor.shape, output.dtype, output.packed_axis, known),
            dtype=getattr(torch, storage_name(output.dtype, output.packed_axis)),
            device=request.device,
        )
        for output in runtime.stage(request).program.outputs
        if not output.in_place
    ]


@cache
def _launch_in_place(count: int) -> Any:
    """torch.compile cannot trace an operator that mutates and returns a list, so each number of results has its own."""

    def unlisted(function: Callable[..., list[Tensor]]) -> Callable[..., Any]:
        return lambda *arguments: function(*arguments)[0] if count == 1 else tuple(function(*arguments)) or None

    name, results = f"launch_in_place_{count}", ", ".join(["Tensor"] * count)
    torch.library.define(f"dragonc::{name}", f"({_PARAMETERS}, Tensor(a!)[] inout) -> ({results})")
    torch.library.impl(f"dragonc::{name}", "CompositeExplicitAutograd", unlisted(_launch))
    torch.library.register_fake(f"dragonc::{name}", unlisted(_launch_fake))
    return getattr(torch.ops.dragonc, name).default


_PARAMETERS = "str stage, Tensor[] tensors, Scalar[] numbers, SymInt[] sizes"
torch.library.define("dragonc::launch", f"({_PARAMETERS}) -> Tensor[]")
torch.library.impl("dragonc::launch", "CompositeExplicitAutograd", _launch)
torch.library.register_fake("dragonc::launch", _launch_fake)
LAUNCH = torch.ops.dragonc.launch.default
