"""Adapters and device-resident arrays, for the target "wgsl"."""

from dragonc.runtime.wgsl.array import DeviceArray, to_device
from dragonc.runtime.wgsl.launch import adapters, use_adapter

__all__ = ["DeviceArray", "adapters", "to_device", "use_adapter"]
