"""Adapters, device-resident arrays and recordings, for the target "wgsl"."""

from dragonc.runtime.wgsl.array import DeviceArray, to_device
from dragonc.runtime.wgsl.launch import adapters, use_adapter
from dragonc.runtime.wgsl.recording import Recording, record

__all__ = ["DeviceArray", "Recording", "adapters", "record", "to_device", "use_adapter"]
