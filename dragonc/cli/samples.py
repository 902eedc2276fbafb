"""Sizes and random arguments for an op about which nothing is known but its program."""

import sys
from itertools import cycle
from math import prod

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from dragonc.cli.selection import Job
from dragonc.cli.size_search import fitting_sizes
from dragonc.ir.argument_roles import offset_limits, written_dims
from dragonc.ir.dims import extent, substitute_dim, symbol_name
from dragonc.ir.indexing import indexed_dims
from dragonc.ir.nodes import Loop
from dragonc.ir.signature import Parameter
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType, Kind
from dragonc.runtime.binding import storage_name, storage_shape

# No size is a multiple of a tile, and neighbours differ, so that mixed-up axes and bad masks show.
_SIZES = (3, 5, 19, 7, 11, 6)
_SCAN_LENGTH = 70


def with_sample_sizes(job: Job) -> Job:
    """Give each open dimension a small, ragged size that meets the op's requirements."""
    lengths = {
        symbol_name(node.length) for node in all_nodes(job.source.definition.program.roots) if type(node) is Loop
    }
    preferred = {name: _SCAN_LENGTH if name in lengths else size for name, size in zip(job.open_dims, cycle(_SIZES))}
    return job.with_dims(fitting_sizes(job.variant().signature(job.source.signature), preferred))


def sample_arguments(job: Job, rng: np.random.Generator, low: float = -1, high: float = 1) -> dict[str, np.ndarray]:
    """Floating tensors lie between `low` and `high`. Floating scalars, which tend to be scales, are positive."""
    variant = job.variant(every_size_known=True)
    sizes = variant.sizes(job.source.signature)
    indexed, offsets, written = (
        {name: extent(substitute_dim(dim, sizes), {}) for name, dim in find(job.source.definition.program).items()}
        for find in (indexed_dims, offset_limits, written_dims)
    )

    def values(parameter: Parameter, shape: list[int]) -> np.ndarray:
        if prod(shape) > sys.maxsize // 8:
            raise MemoryError(f"'{parameter.name}' would have the shape {shape}")
        if parameter.packed_axis is not None:
            return rng.integers(*DType.I32.limits, shape, np.int32)
        if parameter.dtype.kind is Kind.FLOAT:
            return rng.uniform(low, high, shape) if shape else np.asarray(rng.uniform(high / 16, high / 4))
        if parameter.name in offsets:
            steps = min(offsets[parameter.name], parameter.dtype.limits[1])
            return np.r_[0, np.sort(rng.integers(0, steps + 1, max(shape[0] - 2, 0))), steps][: shape[0]]
        if parameter.name in written:
            # Of several writes to one element any may be kept, so no position comes twice.
            count = max(min(written[parameter.name], parameter.dtype.limits[1] + 1), prod(shape))
            return rng.choice(count, shape, replace=False)
        if parameter.name in indexed or parameter.dtype is DType.I32:
            return rng.integers(0, max(indexed.get(parameter.name, 8), 1), shape)
        return rng.integers(*parameter.dtype.limits, shape, endpoint=True)

    return {
        p.name: values(p, storage_shape(p.shape, p.dtype, p.packed_axis, {})).astype(
            storage_name(p.dtype, p.packed_axis)
        )
        for p in variant.signature(job.source.signature).parameters
    }
