"""The ES module, with type declarations, that runs a WGSL bundle in a browser."""

from functools import cache

from jinja2 import Environment

from dragonc.backends.templates import templates
from dragonc.ir.signature import Parameter, Signature
from dragonc.ir.types import DType
from dragonc.resources import TEMPLATES
from dragonc.runtime.binding import format_type

_FOLDER = TEMPLATES / "web"
_RUNTIME_FILES = ("dragonc-runtime.js", "dragonc-runtime.d.ts")
_TYPED_ARRAYS = {
    DType.F32: "Float32Array",
    DType.F16: "Uint16Array",
    DType.BF16: "Uint16Array",
    DType.I32: "Int32Array",
    DType.I8: "Int8Array",
    DType.U8: "Uint8Array",
    DType.BOOL: "Uint8Array",
}


def emit_es_module(forward: Signature, gradient: Signature | None = None) -> dict[str, str]:
    """Return files by name. The runtime's are the same for every op, so bundles can share a folder."""
    files = {name: (_FOLDER / name).read_text(encoding="utf-8") for name in _RUNTIME_FILES}
    for suffix in ("js", "d.ts"):
        template = _environment().get_template(f"op.{suffix}.jinja")
        files[f"{forward.name}.{suffix}"] = template.render(forward=forward, gradient=gradient)
    return files


def _arrays(tensor: Parameter) -> list[str]:
    is_words = tensor.dtype is DType.I32 or tensor.packed_axis is not None
    return ["Int32Array", "Uint32Array"] if is_words else [_TYPED_ARRAYS[tensor.dtype]]


def _accepted(parameter: Parameter) -> str:
    tensor = f"Tensor<{' | '.join(_arrays(parameter))}>"
    return tensor if parameter.shape else f"{'boolean' if parameter.dtype is DType.BOOL else 'number'} | {tensor}"


@cache
def _environment() -> Environment:
    environment = templates("web", strip_indents=False)
    environment.globals.update(declared=format_type, accepted=_accepted, arrays=_arrays)
    return environment
