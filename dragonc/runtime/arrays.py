"""Calls on NumPy arrays, and the two targets that run on them: the interpreter and WGSL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from dragonc.errors import ArgumentError
from dragonc.interpreter import interpret
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Input
from dragonc.ir.program import Output
from dragonc.ir.types import I32_MAX, I32_MIN
from dragonc.packing import pack, unpack
from dragonc.runtime.binding import ArrayInfo, Description, bind, storage_name
from dragonc.runtime.overlap import Layout, overlap_check, overlap_error
from dragonc.runtime.stages import Request, Runtime, Stage
from dragonc.runtime.values import plain_value
from dragonc.runtime.wgsl.array import DeviceArray, to_device

_ARRAYS = (np.ndarray, DeviceArray)


def call(runtime: Runtime, target: str | None, values: Sequence[Any]) -> Sequence[Any]:
    target = target or ("wgsl" if any(isinstance(value, DeviceArray) for value in values) else "interp")
    if runtime.inout:
        check_inout(runtime, target, values)
    if target != "wgsl":
        values = [value.numpy() if isinstance(value, DeviceArray) else value for value in values]
    values = [plain_value(value) for value in values]
    return runtime.prepared(_prepare, target, describe(values), runtime.consts(values))(values)


def check_inout(runtime: Runtime, target: str, values: Sequence[Any]) -> None:
    """Refuse `inout` arguments that cannot be written where they lie. Their types and shapes are left to `bind`."""
    given = dict(zip(runtime.names, values, strict=True))
    for name in runtime.inout:
        if problem := why_unwritable(given[name], target):
            raise ArgumentError(f"{runtime.name}: argument '{name}' is `inout`, but {problem}")
        if isinstance(given[name], DeviceArray):
            for other, value in given.items():
                if value is given[name] and other != name:
                    raise overlap_error(runtime.name, name, other)
    if on_host := tuple(name for name in runtime.inout if isinstance(given[name], np.ndarray)):
        arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        layouts = tuple((name, Layout(array.shape, array.strides, array.itemsize)) for name, array in arrays.items())
        overlap_check(runtime.name, layouts, on_host).check(*(array.ctypes.data for array in arrays.values()))


def why_unwritable(value: Any, target: str | None) -> str | None:
    if isinstance(value, DeviceArray):
        return None if target == "wgsl" else "is a DeviceArray, which only the target 'wgsl' writes"
    if isinstance(value, np.ndarray):
        return "is read-only" if not value.flags.writeable else None if value.dtype.isnative else "has swapped bytes"
    return "is an MLX array, which cannot be written" if isinstance(plain_value(value), np.ndarray) else None


def describe(values: Sequence[Any]) -> tuple[Description, ...]:
    return tuple([ArrayInfo(v.shape, v.dtype.name) if isinstance(v, _ARRAYS) else type(v) for v in values])


def run(stage: Stage, values: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
    """`values` are the stage's inputs, each in exactly its stored type. Those that are `inout` are written."""
    values = stage.with_typed_numbers(values)
    if stage.request.target == "wgsl":
        return stage.kernels(sizes)(*values, sizes=sizes)  # type: ignore[no-any-return]
    program = stage.program
    logical = {node.name: _logical(node, value, sizes) for node, value in zip(program.inputs, values, strict=True)}
    results = interpret(program, logical, sizes)
    stored = [(output, _stored(output, result)) for output, result in zip(program.outputs, results, strict=True)]
    for output, contents in stored:
        if output.in_place:
            logical[output.name][...] = contents
    return [result for output, result in stored if not output.in_place]


def as_interpreted(node: Input, value: Any, sizes: Mapping[str, int]) -> np.ndarray:
    """Return an array argument as the interpreter reads it: in its stored type, and unpacked."""
    return _logical(node, _conformed(node, value), sizes)


def _prepare(
    runtime: Runtime, target: str, described: tuple[Description, ...], consts: tuple[int, ...]
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    variant, sizes = runtime.variant(target, bind(runtime.signature, described, consts))
    stage = runtime.stage(Request(target, variant))
    inputs = [
        (_as_viewed if node.name in runtime.inout else _conformed, node, runtime.names.index(node.name))
        for node in stage.program.inputs
    ]
    return lambda values: run(stage, [conform(node, values[position]) for conform, node, position in inputs], sizes)


def _as_viewed(node: Input, value: Any) -> Any:
    """Return the same memory, with no axes if it is a scalar."""
    if not isinstance(value, np.ndarray):
        return value
    return np.asarray(value) if node.shape else np.asarray(value).reshape(())


def _conformed(node: Input, value: Any) -> Any:
    if isinstance(value, DeviceArray) and value.dtype.name == "uint32" and node.packed_axis is None:
        return to_device(_conformed(node, value.numpy()))
    if not isinstance(value, np.ndarray):
        return value
    array: np.ndarray = _as_viewed(node, value)
    if array.dtype.name == "int64":
        array = np.asarray(np.clip(array, I32_MIN, I32_MAX))
    elif array.dtype.name == "uint32" and node.packed_axis is None:
        array = np.asarray(np.minimum(array, I32_MAX))
    return array.astype(storage_name(node.dtype, node.packed_axis), copy=False)


def _logical(node: Input, value: Any, sizes: Mapping[str, int]) -> np.ndarray:
    if node.packed_axis is None:
        return np.asarray(value)
    return unpack(value, node.dtype.value, node.packed_axis, extent(node.shape[node.packed_axis], sizes))


def _stored(output: Output, result: np.ndarray) -> np.ndarray:
    if output.packed_axis is not None:
        return pack(result, output.dtype.value, output.packed_axis)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(result, storage_name(output.dtype, None), order="C")
