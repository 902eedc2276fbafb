"""Sizes and random arguments for an op about which nothing is known but its program."""

import sys
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from math import prod

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from dragonc.cli.selection import Job
from dragonc.ir.dims import evaluate_dim, extent, substitute_dim, symbol_name, symbols
from dragonc.ir.indexing import indexed_dims
from dragonc.ir.nodes import Loop
from dragonc.ir.signature import Parameter, Requirement
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType, Kind
from dragonc.runtime.binding import storage_name, storage_shape
from dragonc.variant import open_requirements

# No size is a multiple of a tile, and neighbours differ, so that mixed-up axes and bad masks show.
_SIZES = (3, 5, 19, 7, 11, 6)
_SCAN_LENGTH = 70
_SEARCHED_SIZES = 4096


def with_sample_sizes(job: Job) -> Job:
    """Gives each open dimension a small, ragged size that divides as the op requires."""
    signature, open_dims = job.source.signature, job.open_dims
    lengths = {
        symbol_name(node.length) for node in all_nodes(job.source.definition.program.roots) if type(node) is Loop
    }
    wishes = {name: _SCAN_LENGTH if name in lengths else size for name, size in zip(open_dims, cycle(_SIZES))}
    requirements = open_requirements(signature, job.variant().sizes(signature))
    divisors = symbols(*(requirement.divisor for requirement in requirements))
    sizes: dict[str, int] = {}
    for name in sorted(open_dims, key=lambda name: name not in divisors):
        fitting = list(islice(_fitting_sizes(name, wishes[name], sizes, requirements), 2)) or [wishes[name]]
        # A dimension that had to grow gets two groups, not one.
        sizes[name] = fitting[0 if fitting[0] == wishes[name] else -1]
    return job.with_dims(sizes)


def _fitting_sizes(
    name: str, least: int, known: Mapping[str, int], requirements: tuple[Requirement, ...]
) -> Iterator[int]:
    decided = [r for r in requirements if set(symbols(r.dividend, r.divisor)) <= {name, *known}]
    for size in range(least, least + _SEARCHED_SIZES):
        sizes = {**known, name: size}
        pairs = [(evaluate_dim(r.dividend, sizes), evaluate_dim(r.divisor, sizes)) for r in decided]
        if all(divisor and dividend % divisor == 0 for dividend, divisor in pairs):
            yield size


def sample_arguments(job: Job, rng: np.random.Generator, low: float = -1, high: float = 1) -> dict[str, np.ndarray]:
    """Floating tensors lie between `low` and `high`. Floating scalars, which tend to be scales, are positive."""
    variant = job.variant(every_size_known=True)
    sizes = variant.sizes(job.source.signature)
    dims = indexed_dims(job.source.definition.program)
    indexed = {name: extent(substitute_dim(dim, sizes), {}) for name, dim in dims.items()}

    def values(parameter: Parameter, shape: list[int]) -> np.ndarray:
        if prod(shape) > sys.maxsize // 8:
            raise MemoryError(f"'{parameter.name}' would have the shape {shape}")
        if parameter.packed_axis is not None:
            return rng.integers(*DType.I32.limits, shape, np.int32)
        if parameter.dtype.kind is Kind.FLOAT:
            return rng.uniform(low, high, shape) if shape else np.asarray(rng.uniform(high / 16, high / 4))
        if parameter.name in indexed or parameter.dtype is DType.I32:
            return rng.integers(0, max(indexed.get(parameter.name, 8), 1), shape)
        return rng.integers(*parameter.dtype.limits, shape, endpoint=True)

    return {
        p.name: values(p, storage_shape(p.shape, p.dtype, p.packed_axis, {})).astype(
            storage_name(p.dtype, p.packed_axis)
        )
        for p in variant.signature(job.source.signature).parameters
    }
