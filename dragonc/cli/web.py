"""What the ES module of a WGSL bundle needs beside it: the runtime, and type declarations."""

from functools import cache

from jinja2 import Environment

from dragonc.backends.templates import templates
from dragonc.ir.signature import Parameter, Signature
from dragonc.ir.types import DType
from dragonc.runtime.binding import format_type

_TYPED_ARRAYS = {
    DType.F32: "Float32Array",
    DType.F16: "Uint16Array",
    DType.BF16: "Uint16Array",
    DType.I32: "Int32Array",
    DType.I8: "Int8Array",
    DType.U8: "Uint8Array",
    DType.BOOL: "Uint8Array",
}


def runtime_files() -> dict[str, str]:
    """Return the runtime's files by name. They are the same for every op, so bundles can share a folder."""
    sources = {"dragonc-runtime.js": "dragonc-runtime.js.jinja", "dragonc-runtime.d.ts": "dragonc-runtime.d.ts"}
    return {name: _environment().get_template(source).render() for name, source in sources.items()}


def emit_es_module(forward: Signature, gradient: Signature | None = None) -> dict[str, str]:
    """Return the runtime and the op's declarations, by file name."""
    parameters = (*forward.parameters, *(gradient.parameters if gradient else ()))
    takes_halves = any(parameter.dtype is DType.F16 for parameter in parameters)
    template = _environment().get_template("op.d.ts.jinja")
    declarations = template.render(forward=forward, gradient=gradient, takes_halves=takes_halves)
    return runtime_files() | {f"{forward.name}.d.ts": declarations}


def _stored(tensor: Parameter) -> DType:
    return tensor.dtype if tensor.packed_axis is None else DType.I32


def _arrays(tensor: Parameter) -> list[str]:
    """Results come as the first."""
    dtype = _stored(tensor)
    return [_TYPED_ARRAYS[dtype], *{DType.I32: ["Uint32Array"], DType.F16: ["HalfArray"]}.get(dtype, [])]


def _accepted(parameter: Parameter) -> str:
    dtype = _stored(parameter)
    # A Uint32Array would be saturated into a copy.
    arrays = ["Int32Array"] if parameter.is_inout and parameter.dtype is DType.I32 else _arrays(parameter)
    is_ambiguous = [*_TYPED_ARRAYS.values()].count(_TYPED_ARRAYS[dtype]) > 1
    tensor = f"Tensor<{' | '.join(arrays)}" + (f', "{dtype}">' if is_ambiguous else ">")
    number = "boolean" if parameter.dtype is DType.BOOL else "number"
    return tensor if parameter.shape or parameter.is_inout else f"{number} | {tensor}"


@cache
def _environment() -> Environment:
    environment = templates("web", strip_indents=False)
    environment.globals.update(declared=format_type, accepted=_accepted, arrays=_arrays, stored=_stored)
    return environment
