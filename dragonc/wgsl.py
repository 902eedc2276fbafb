"""Adapters and device-resident arrays, for the target "wgsl"."""

from dragonc.runtime.wgsl import adapters, to_device, use_adapter
from dragonc.runtime.wgsl_array import DeviceArray

__all__ = ["DeviceArray", "adapters", "to_device", "use_adapter"]
