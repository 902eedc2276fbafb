"""Calls on NumPy arrays, and the two targets that run on them: the interpreter and WGSL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from dragonc.interpreter import interpret
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Input
from dragonc.ir.program import Output
from dragonc.ir.types import I32_MAX, I32_MIN
from dragonc.packing import pack, unpack
from dragonc.runtime.binding import ArrayInfo, Description, bind, storage_name
from dragonc.runtime.stages import Request, Runtime, Stage
from dragonc.runtime.values import plain_value
from dragonc.runtime.wgsl.array import DeviceArray, to_device

_ARRAYS = (np.ndarray, DeviceArray)


def call(runtime: Runtime, target: str | None, values: Sequence[Any]) -> Sequence[Any]:
    target = target or ("wgsl" if any(isinstance(value, DeviceArray) for value in values) else "interp")
    if target != "wgsl":
        values = [value.numpy() if isinstance(value, DeviceArray) else value for value in values]
    values = [plain_value(value) for value in values]
    return runtime.prepared(_prepare, target, describe(values), runtime.consts(values))(values)


def describe(values: Sequence[Any]) -> tuple[Description, ...]:
    return tuple([ArrayInfo(v.shape, v.dtype.name) if isinstance(v, _ARRAYS) else type(v) for v in values])


def run(stage: Stage, values: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
    """`values` are the stage's inputs, each in exactly its stored type."""
    values = stage.with_typed_numbers(values)
    if stage.request.target == "wgsl":
        return stage.kernels(sizes)(*values, sizes=sizes)  # type: ignore[no-any-return]
    program = stage.program
    logical = {node.name: _logical(node, value, sizes) for node, value in zip(program.inputs, values, strict=True)}
    results = interpret(program, logical, sizes)
    return [_stored(output, result) for output, result in zip(program.outputs, results, strict=True)]


def _prepare(
    runtime: Runtime, target: str, described: tuple[Description, ...], consts: tuple[int, ...]
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    variant, sizes = runtime.variant(target, bind(runtime.signature, described, consts))
    stage = runtime.stage(Request(target, variant))
    inputs = [(node, runtime.names.index(node.name)) for node in stage.program.inputs]
    return lambda values: run(stage, [_conformed(node, values[position]) for node, position in inputs], sizes)


def _conformed(node: Input, value: Any) -> Any:
    if isinstance(value, DeviceArray) and value.dtype.name == "uint32" and node.packed_axis is None:
        return to_device(_conformed(node, value.numpy()))
    if not isinstance(value, np.ndarray):
        return value
    array = np.asarray(value) if node.shape else np.asarray(value).reshape(())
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
