"""Reads the scalars and arrays of other libraries as Python's and NumPy's."""

import sys
from typing import Any

import numpy as np


def plain_value(value: Any) -> Any:
    """Return NumPy's scalars as Python's, and MLX's arrays as NumPy's, which share their memory."""
    if isinstance(value, np.generic):
        return value.item()
    # No argument can be MLX's unless the caller has imported it.
    mlx: Any = sys.modules.get("mlx.core")
    return _from_mlx(mlx, value) if isinstance(value, getattr(mlx, "array", ())) else value


def _from_mlx(mlx: Any, array: Any) -> np.ndarray:
    from ml_dtypes import bfloat16  # The buffer protocol has no code for it.

    return np.asarray(array.view(mlx.uint16)).view(bfloat16) if array.dtype == mlx.bfloat16 else np.asarray(array)
