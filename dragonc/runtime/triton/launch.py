"""Runs a plan through the Triton module that is generated for it."""

import hashlib
import linecache
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch.torch_version import TorchVersion

from dragonc.backends.triton import INTERPRETER, TARGETS, Card, emit_module
from dragonc.backends.triton.cost.cards import nearest_card, with_gluon
from dragonc.backends.triton.emit.module import launch_sizes
from dragonc.driver.cache import cached
from dragonc.ir.types import STORAGE_NAMES
from dragonc.kernel_ir.plan import Plan
from dragonc.kernel_ir.target import Target
from dragonc.runtime.triton.kernel import KernelLauncher

Launcher = Callable[..., tuple[torch.Tensor, ...]]

_SHAPES_KEPT = 4096
# Gluon is experimental, and each release of Triton has renamed parts of it.
_FIRST_UNTRIED_GLUON = "3.10.0a0"


@cache
def target_for(device: torch.device) -> Card:
    """Return the nearest known card, with this device's own limits."""
    if device.type != "cuda":
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    nearest = TARGETS["gfx942"] if torch.version.hip else nearest_card(found.name, (found.major, found.minor))
    index = torch.cuda.current_device() if device.index is None else device.index
    limits = triton.runtime.driver.active.utils.get_device_properties(index)
    own = replace(
        nearest, processors=found.multi_processor_count, shared_bytes=limits["max_shared_mem"], warp=found.warp_size
    )
    return with_gluon(own) if TorchVersion(triton.__version__) < _FIRST_UNTRIED_GLUON else own


def import_source(source: str) -> ModuleType:
    """Triton reads a kernel's source through `inspect`, which finds it in the line cache."""
    name = f"dragonc_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = filename = f"{name}.py"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), module.__dict__)
        sys.modules[name] = module
    return sys.modules[name]


@lru_cache(_SHAPES_KEPT)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate on the current device, in a third of the time that `torch.empty` takes."""
    allocate: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return allocate(shape, _strides(shape), dtype)  # type: ignore[no-any-return]


# All that a module's launcher uses of torch.
_QUICK_TORCH = SimpleNamespace(empty=_empty, **{name: getattr(torch, name) for name in STORAGE_NAMES.values()})


def kernels_in(module: ModuleType) -> dict[str, Any]:
    """Return the kernels by name, in the order of the plan's launches."""
    functions = {name: value for name, value in vars(module).items() if isinstance(value, triton.JITFunction)}
    return {name: function for name, function in functions.items() if name.rstrip("_0123456789").endswith("_kernel")}


def module_source(plan: Plan, card: Card) -> str:
    return cached(("Triton module", plan, card), lambda: emit_module(plan, card=card))


def load_plan(plan: Plan, target: Target) -> Launcher:
    """Return a function of (device, *arguments, sizes, spent), which may destroy the arguments at those positions."""
    assert isinstance(target, Card)
    module = import_source(module_source(plan, target))
    # There are none if the module was loaded before, or if Triton interprets.
    for (name, kernel), step in zip(kernels_in(module).items(), plan.launches, strict=False):
        vars(module).update({name: KernelLauncher(kernel, step, target, module.__name__), "torch": _QUICK_TORCH})
    launch, needed = module.launch, launch_sizes(plan)

    def run(
        device: torch.device, *arguments: Any, sizes: Mapping[str, int], spent: tuple[int, ...] = ()
    ) -> tuple[torch.Tensor, ...]:
        values = [*map(sizes.__getitem__, needed), spent]
        if device.type != "cuda":
            with np.errstate(all="ignore"):  # The interpreter computes padding lanes with NumPy.
                return launch(device, *arguments, *values)
        if device.index == torch.cuda.current_device():
            return launch(device, *arguments, *values)
        with torch.cuda.device(device):
            return launch(device, *arguments, *values)

    return run
