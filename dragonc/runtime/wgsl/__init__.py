"""This package runs plans on a WebGPU device, through wgpu."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Arrays that version 0.1.0 pickled name `to_device` by this path."""
    if name != "to_device":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("dragonc.wgsl").to_device
