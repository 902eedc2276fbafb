"""The targets by name: what each needs of this machine, and how a program becomes a function on it."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from dragonc.driver import pipeline
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir.program import Program
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Target

NAMES = ("interp", "triton", "wgsl")


def require_triton() -> None:
    missing = [package for package in ("torch", "triton") if find_spec(package) is None]
    if "triton" in missing and sys.platform != "linux":
        raise TargetError(
            "the target 'triton' needs Triton, which is released only for Linux: use the target 'wgsl', "
            "or write the kernels for a Linux machine with `dragonc compile`"
        )
    if missing:
        raise TargetError(
            f"the target 'triton' needs {' and '.join(missing)}: run `pip install torch triton`, "
            'or `pip install ".[triton]"` in a checkout of dragonc'
        )


def triton_is_interpreted() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def machine(target: str, device: str) -> Target:
    """Return what the scheduler plans for."""
    if target == "wgsl":
        from dragonc.backends.wgsl import WEBGPU

        return WEBGPU
    import torch

    from dragonc.runtime.triton.launch import target_for

    return target_for(torch.device(device))


def load(name: str, program: Program, variant: Variant, target: str, device: str) -> Callable[..., Any]:
    """Schedule the program, and return the function that launches its kernels."""
    if target == "triton":
        _refuse_interpreted_bf16(name, program)
    limits = machine(target, device)
    plan = pipeline.scheduled(name, program, variant, limits)
    if target == "wgsl":
        from dragonc.runtime.wgsl import launch as wgsl

        return wgsl.load_plan(plan)
    from dragonc.runtime.triton import launch as triton_launch

    return triton_launch.load_plan(plan, limits)


def load_tuned(name: str, program: Program, variant: Variant) -> Callable[..., Any]:
    """Work like `load` for Triton, with the kernels that timing chose."""
    from dragonc.runtime.tuning import tuner as tuning

    _refuse_interpreted_bf16(name, program)
    return tuning.load_tuned(name, program, variant)


def _refuse_interpreted_bf16(name: str, program: Program) -> None:
    stored = [program.precision, *(node.dtype for node in program.inputs), *(out.dtype for out in program.outputs)]
    if DType.BF16 in stored and triton_is_interpreted():
        raise TargetError(
            f"{name}: Triton's interpreter (TRITON_INTERPRET=1) computes bf16 wrongly; "
            "use float16 or float32, a GPU, or the target 'interp'"
        )
