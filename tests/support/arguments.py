"""Random arguments for any op, from its signature, and all that a call with them gives."""

import numpy as np
import torch

import dragonc
from dragonc.ir.dims import extent
from dragonc.ir.types import DType, Kind
from tests.support.formulas import as_tuple

TORCH_TYPES = {
    DType.F32: torch.float32,
    DType.F16: torch.float16,
    DType.BF16: torch.bfloat16,
    DType.I32: torch.int32,
    DType.I8: torch.int8,
    DType.U8: torch.uint8,
    DType.BOOL: torch.bool,
}


def random_arguments(signature, sizes, precision=torch.float32, shared=False):
    """Tensors on the CPU, by name. With `shared`, each `H|1` axis has one entry."""
    rng, arguments = np.random.default_rng(0), {}
    for parameter in signature.parameters:
        if not parameter.is_const:
            ones = dict(parameter.broadcast) if shared else {}
            shape = [1 if axis in ones else extent(dim, sizes) for axis, dim in enumerate(parameter.shape)]
            values, dtype = _draw(parameter, shape, rng), TORCH_TYPES.get(parameter.dtype, precision)
            if parameter.packed_axis is not None:
                values, dtype = dragonc.pack(values, parameter.dtype.value, parameter.packed_axis), torch.int32
            arguments[parameter.name] = torch.as_tensor(values).to(dtype)
    return arguments


def _draw(parameter, shape, rng):
    """Floats are multiples of 1/64, which every type holds. A scalar is a scale, and an i32 a small index."""
    if parameter.dtype.kind is Kind.FLOAT:
        return rng.integers(-63, 64, shape) / 64 if shape else np.array(rng.integers(1, 8) / 64)
    if parameter.dtype.kind is Kind.BOOL:
        return rng.random(shape) < 0.5
    low, high = (-1, 5) if parameter.dtype is DType.I32 else parameter.dtype.limits
    return rng.integers(low, high + 1, shape)


def results_and_gradients(run, arguments, gradients=True):
    """The gradients are those of the floating tensors, scalars aside, for cotangents that every type holds."""
    wrt = [
        name for name, x in arguments.items() if gradients and torch.is_tensor(x) and x.is_floating_point() and x.ndim
    ]
    leaves = {name: arguments[name].detach().requires_grad_() for name in wrt}
    results = as_tuple(run(**arguments | leaves))
    if not (tracked := [y for y in results if y.requires_grad]):
        return results
    rng = np.random.default_rng(1)
    cotangents = [torch.tensor(rng.integers(-8, 9, y.shape) / 8).to(y) for y in tracked]
    return (*results, *torch.autograd.grad(tracked, list(leaves.values()), cotangents, materialize_grads=True))
