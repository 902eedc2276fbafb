"""Adapters and device-resident arrays, for the target "wgsl"."""

from dragonc.runtime.wgsl.array import DeviceArray
from dragonc.runtime.wgsl.launch import adapters, to_device, use_adapter

__all__ = ["DeviceArray", "adapters", "to_device", "use_adapter"]
