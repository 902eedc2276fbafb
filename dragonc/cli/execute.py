"""`dragonc run`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from dragonc.cli.real_sizes import AssumingRuntime
from dragonc.cli.selection import Job
from dragonc.cli.tensor_files import check_format, read_tensors, write_tensors
from dragonc.errors import ArgumentError, DragonError
from dragonc.ir.signature import Parameter
from dragonc.ir.types import STORAGE_NAMES, DType, Kind
from dragonc.op import Op
from dragonc.runtime.stages import Runtime


def call(
    job: Job, target: str, arguments: Mapping[str, Any], typical: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """Return the results by name, and after them the `inout` arguments, of which it writes copies.

    With `typical`, the op is rewritten for those sizes.
    """
    choices = job.choices
    runtime = AssumingRuntime(job, typical) if typical else Runtime(job.source, choices.tune, choices.options)
    written = {name: np.array(arguments[name]) for name in runtime.inout if name in arguments}
    results = Op(runtime, target)(**{**arguments, **written, **job.consts})
    names = [result.name for result in job.source.signature.results]
    return dict(zip(names, (results,) if len(names) == 1 else results or (), strict=True)) | written


def run_on_file(
    job: Job, target: str, inputs: Path, output: Path | None, converts: bool, names: Sequence[str], searches: bool
) -> None:
    """With `names`, those intermediates are written. If it `searches` and finds a fault, nothing is."""
    job = job.parts[-1]
    if output:
        check_format(output)
    tensors = read_tensors(inputs)
    parameters = {parameter.name: parameter for parameter in job.source.signature.parameters}
    for name, parameter in parameters.items():
        if name not in tensors and parameter.default is None and not parameter.is_const:
            raise ArgumentError(
                f"{inputs} lacks '{name}', which {job.name} needs; it holds {', '.join(tensors) or 'nothing'}"
            )
    if unused := [name for name in tensors if name not in parameters]:
        print(f"warning: {job.name} has no parameter for {', '.join(unused)} in {inputs}", file=sys.stderr)
    given = {name: tensors[name] for name in parameters if name in tensors}
    op = Op(Runtime(job.source, options=job.choices.options), target)
    try:
        arguments = {name: as_argument(job, parameters[name], array, converts) for name, array in given.items()}
        if searches:
            if faults := op.find_faults(**arguments | job.consts):
                raise DragonError("\n".join(map(str, faults)))
            print(f"{job.name}: no faults on {inputs}")
        if output is None:
            return
        results = op.intermediates(names, **arguments | job.consts) if names else call(job, target, arguments)
    except ArgumentError as error:
        raise ArgumentError(f"{inputs}: {error}") from None
    write_tensors(output, results)
    for name, array in results.items():
        print(f"{output}: {name} {array.dtype}{list(array.shape)}")


def as_argument(job: Job, parameter: Parameter, array: np.ndarray, converts: bool) -> Any:
    # NumPy saves a Python float as float64, which would otherwise set the precision of the whole call.
    is_number = not parameter.shape and not parameter.is_inout and array.size == 1
    if is_number and (parameter.is_const or array.dtype == np.float64):
        return array.item()
    if converts and parameter.dtype.kind is Kind.FLOAT and "float" in array.dtype.name:
        return _converted(parameter.name, array, job.variant().concrete(parameter.dtype))
    return array


def _converted(name: str, array: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(STORAGE_NAMES[dtype])
        overflowed = array[np.isinf(converted) & np.isfinite(array)]
    if overflowed.size:
        largest = float(ml_dtypes.finfo(converted.dtype).max)
        raise ArgumentError(
            f"'{name}' holds {float(overflowed[0]):g}, but {dtype.value} reaches only {largest:g}; "
            "scale the tensor, or choose a wider --dtype"
        )
    return converted
