"""A whole computation, and what is known of its run-time sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dragonc.ir.dims import Dim, Shape, extent, symbols
from dragonc.ir.nodes import Input, Tensor
from dragonc.ir.types import DType

# What cost models assume of a size when compiling ahead of time.
UNKNOWN_SIZE = 1024


@dataclass(frozen=True)
class Output:
    """Storing rounds a float to `dtype` and saturates an integer. The tensor has the kind of `dtype`.

    With `in_place` it is the last contents of the `inout` argument of this name. Such outputs follow the results.
    """

    name: str
    tensor: Tensor
    dtype: DType
    packed_axis: int | None = None
    in_place: bool = False


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    precision: DType = DType.FLOAT

    @property
    def roots(self) -> list[Tensor]:
        return [output.tensor for output in self.outputs]

    def with_roots(self, roots: Sequence[Tensor]) -> Program:
        outputs = (replace(output, tensor=root) for output, root in zip(self.outputs, roots, strict=True))
        return replace(self, outputs=tuple(outputs))


@dataclass(frozen=True)
class SizeFacts:
    """For each size left to run time: a `typical` value, which only steers costs, and a `limit` that callers keep.

    Sizes that are `varying` change from call to call, so a kernel is not compiled for anything about their values.
    """

    typical: Mapping[str, int] = field(default_factory=dict)
    limit: Mapping[str, int] = field(default_factory=dict)
    varying: tuple[str, ...] = ()

    def estimate(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return max(dim, 0)
        return extent(dim, {name: self.typical.get(name, UNKNOWN_SIZE) for name in symbols(dim)})

    def knows(self, *dims: Dim) -> bool:
        """Return whether the estimates of these sizes are more than a guess."""
        return all(name in self.typical or name in self.limit for name in symbols(*dims))

    def elements(self, shape: Shape) -> int:
        total = 1
        for dim in shape:
            total *= self.estimate(dim)
        return total

    def upper_bound(self, dim: Dim) -> int | None:
        return dim if isinstance(dim, int) else dim.upper_bound(self.limit)
