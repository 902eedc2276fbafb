"""The data that tuning runs on, and the comparison of a candidate's results with the default's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dragonc.ir.argument_roles import offset_limits, written_dims
from dragonc.ir.dims import evaluate_dim, extent
from dragonc.ir.indexing import indexed_dims
from dragonc.ir.program import Program
from dragonc.ir.types import STORAGE_NAMES, DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Role

# Each buffer as a flat tensor, or as a Python number if it is passed by value.
Memory = dict[Buffer, Any]

# Tried in turn: a sum may overflow, a logarithm needs positive arguments, and a log-decay negative ones.
_RANGES = ((-1.0, 1.0), (-0.1, 0.1), (0.05, 1.0), (0.001, 0.05), (-0.1, -0.001))
_SMALL_INTEGERS = 64
_INTEGER_POISON = 85
# Larger values are compared one by one, since they would hide all others in a norm.
_LARGE = 1e8
# Norms are taken block by block, so that one wrong tile shows in a large tensor.
_BLOCK = 4096
_ELEMENTS_AT_ONCE = 2**24


def storage(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, str]:
    """Return how many elements the buffer spans, and torch's name for their type."""
    shape = [extent(dim, sizes) for dim in buffer.shape]
    last = sum((size - 1) * evaluate_dim(stride, sizes) for size, stride in zip(shape, buffer.strides, strict=True))
    return 0 if 0 in shape else last + 1, STORAGE_NAMES[buffer.dtype]


def number_for(buffer: Buffer) -> float:
    return {Kind.FLOAT: 0.25, Kind.INT: 1, Kind.BOOL: True}[buffer.dtype.kind]


def _empty(buffer: Buffer, sizes: Mapping[str, int], device: torch.device) -> Tensor:
    span, dtype = storage(buffer, sizes)
    return torch.empty(span, dtype=getattr(torch, dtype), device=device)


def samples(
    program: Program, arguments: Sequence[Buffer], sizes: Mapping[str, int], device: torch.device
) -> Iterator[Memory]:
    """Yield random arguments from a generator of their own, with the floats of each set in another range."""
    generator = torch.Generator(device).manual_seed(0)
    indexed, offsets, written = indexed_dims(program), offset_limits(program), written_dims(program)
    packed = {node.name for node in program.inputs if node.packed_axis is not None}

    def draw(buffer: Buffer, low: float, high: float) -> Tensor | float:
        if buffer.role is Role.NUMBER:
            return number_for(buffer)
        flat = _empty(buffer, sizes, device)
        if buffer.dtype.kind is Kind.FLOAT:
            return flat.uniform_(low, high, generator=generator) if buffer.shape else flat.fill_(number_for(buffer))
        if buffer.dtype is DType.BOOL:
            return flat.random_(2, generator=generator) if buffer.shape else flat.fill_(True)
        least, greatest = buffer.dtype.limits
        if buffer.name in offsets and len(flat):
            steps = min(extent(offsets[buffer.name], sizes), greatest)
            flat = flat.random_(steps + 1, generator=generator).sort().values
            flat[0], flat[-1] = 0, steps
            return flat
        if buffer.name in written and buffer.name not in packed:
            # Of several writes to one element any may be kept, so no position comes twice.
            count = max(min(extent(written[buffer.name], sizes), greatest + 1), len(flat))
            return flat.copy_(torch.randperm(count, generator=generator, device=device)[: len(flat)])
        if buffer.name not in packed and (buffer.name in indexed or buffer.dtype is DType.I32):
            count = extent(indexed.get(buffer.name, _SMALL_INTEGERS), sizes)
            least, greatest = 0, min(max(count - 1, 0), greatest)
        return flat.random_(least, greatest + 1, generator=generator)

    for low, high in _RANGES:
        yield {buffer: draw(buffer, low, high) for buffer in arguments}


def poisoned(buffers: Iterable[Buffer], sizes: Mapping[str, int], device: torch.device) -> Memory:
    """Return memory in which an element that no kernel writes stands out."""
    return {
        buffer: _empty(buffer, sizes, device).fill_(torch.nan if buffer.dtype.kind is Kind.FLOAT else _INTEGER_POISON)
        for buffer in buffers
    }


def is_telling(tensor: Tensor) -> bool:
    """Return whether to agree with this tensor means anything: it is neither mostly overflow or NaN, nor all zero."""
    if not tensor.is_floating_point():
        return bool(tensor.any()) or not tensor.numel()
    count, any_value = 0, False
    for part in tensor.split(_ELEMENTS_AT_ONCE):
        ordinary = part.float().abs() < _LARGE
        count += int(ordinary.sum())
        any_value = any_value or bool((ordinary & (part != 0)).any())
    return 2 * count >= tensor.numel() and (any_value or not tensor.numel())


def agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    return all(
        _close(*parts, tolerance) if want.is_floating_point() else torch.equal(*parts)
        for got, want in zip(actual, expected, strict=True)
        if want.numel()
        for parts in zip(got.split(_ELEMENTS_AT_ONCE), want.split(_ELEMENTS_AT_ONCE), strict=True)
    )


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    got, want = actual.float(), expected.float()
    ordinary = want.abs() < _LARGE
    if not ordinary.all() and not (ordinary | torch.isclose(got, want, tolerance, 0, equal_nan=True)).all():
        return False
    error, size = (_block_norms(torch.where(ordinary, values, 0)) for values in (got - want, want))
    # The mean is for blocks that cancel to zero.
    return bool((error <= tolerance * torch.maximum(size, size.mean())).all())


def _block_norms(values: Tensor) -> Tensor:
    blocks = pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    return torch.linalg.vector_norm(blocks, dim=1, dtype=torch.float64)  # type: ignore[no-any-return]
