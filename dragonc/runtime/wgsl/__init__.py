"""This package runs plans on a WebGPU device, through wgpu."""

# Arrays that version 0.1.0 pickled name this function by this path.
from dragonc.runtime.wgsl.array import to_device

__all__ = ["to_device"]
