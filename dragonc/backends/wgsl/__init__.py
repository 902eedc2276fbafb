"""The WGSL back end. It imports no GPU library."""

from dragonc.backends.wgsl.manifest import emit_bundle
from dragonc.backends.wgsl.target import WEBGPU

__all__ = ["WEBGPU", "emit_bundle"]
