"""What each scalar primitive means, on arrays of bool, int32 or float64."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from dragonc.ir.primitives import CASTS, MIX_STEPS
from dragonc.ir.types import DType, Kind

Array: TypeAlias = np.ndarray[Any, Any]

ELEMENT: dict[Kind, type] = {Kind.BOOL: np.bool_, Kind.INT: np.int32, Kind.FLOAT: np.float64}
_FLOATS = {DType.F64: np.float64, DType.F16: np.float16, DType.BF16: ml_dtypes.bfloat16}


def cast(dtype: DType, x: Array) -> Array:
    if dtype.kind is Kind.FLOAT:
        return x.astype(_FLOATS.get(dtype, np.float32)).astype(np.float64)
    return np.clip(np.nan_to_num(x.astype(np.float64)), *dtype.limits).astype(ELEMENT[dtype.kind])


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _mix(x: Array) -> Array:
    bits = x.astype(np.uint32)
    for shift, multiplier in MIX_STEPS:
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits.astype(np.int32)


_SAME_IN_NUMPY = ("abs", "sign", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "trunc")

RULES: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in (*_SAME_IN_NUMPY, "add", "mod", "maximum", "minimum", "where")},
    **{name: partial(cast, dtype) for name, dtype in CASTS.items()},
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "logsigmoid": lambda x: -np.logaddexp(-x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "round": np.rint,
    "round_away": _round_away,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "div": np.divide,
    "div_exact": np.divide,
    "pow": np.power,
    "int_pow": np.power,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "is_nan": np.isnan,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "to_int": lambda x: x.astype(np.int32),
    "to_float": lambda x: x.astype(np.float64),
    "bit_and": np.bitwise_and,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": lambda x, by: (x.astype(np.uint32) >> by.astype(np.uint32)).astype(np.int32),
    "mix": _mix,
    "stop_grad": lambda x: x,
    "ste": lambda value, proxy: value,
}
