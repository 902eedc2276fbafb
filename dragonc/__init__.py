"""A compiler from tensor mathematics to fused Triton and WGSL kernels, forward and backward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dragonc.after_import import import_after
from dragonc.errors import DragonError

if TYPE_CHECKING:
    from dragonc import fla, layers, ops, wgsl
    from dragonc.builder import Builder
    from dragonc.debugging.report import Fault
    from dragonc.op import Op, load, parse
    from dragonc.packing import pack, quantize_affine, unpack
    from dragonc.patching import patch

__all__ = [
    "Builder",
    "DragonError",
    "Fault",
    "Op",
    "fla",
    "layers",
    "load",
    "ops",
    "pack",
    "parse",
    "patch",
    "quantize_affine",
    "unpack",
    "wgsl",
]

# Imported on first use, so that the command line starts quickly.
_MODULES = {
    "Builder": "dragonc.builder",
    "Fault": "dragonc.debugging.report",
    "patch": "dragonc.patching",
    **dict.fromkeys(("Op", "load", "parse"), "dragonc.op"),
    **dict.fromkeys(("pack", "quantize_affine", "unpack"), "dragonc.packing"),
}

# torch must know these before any op has run: to load an exported program, and to make a counter of operations.
import_after("torch", "dragonc.runtime.torch.stored_operators")
import_after("torch.utils.flop_counter", "dragonc.runtime.torch.flop_counter")


def __getattr__(name: str) -> Any:
    if name in ("fla", "layers", "ops", "wgsl"):
        return import_module(f"dragonc.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'dragonc' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
