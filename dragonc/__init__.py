"""A compiler from tensor mathematics to fused Triton and WGSL kernels, forward and backward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dragonc.errors import DragonError

if TYPE_CHECKING:
    from dragonc import ops, wgsl
    from dragonc.builder import Builder
    from dragonc.op import Op, load, parse
    from dragonc.packing import pack, quantize_affine, unpack

__all__ = ["Builder", "DragonError", "Op", "load", "ops", "pack", "parse", "quantize_affine", "unpack", "wgsl"]

# Imported on first use, so that the command line starts quickly.
_MODULES = {
    "Builder": "dragonc.builder",
    **dict.fromkeys(("Op", "load", "parse"), "dragonc.op"),
    **dict.fromkeys(("pack", "quantize_affine", "unpack"), "dragonc.packing"),
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "wgsl"):
        return import_module(f"dragonc.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'dragonc' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
