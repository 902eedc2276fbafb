"""The WGSL back end. It imports no GPU library."""

from dragonc.backends.wgsl.cost.target import WEBGPU
from dragonc.backends.wgsl.emit.manifest import emit_bundle

__all__ = ["WEBGPU", "emit_bundle"]
