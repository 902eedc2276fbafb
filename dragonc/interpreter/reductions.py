"""Tensors that are not element-wise. Reductions and scatters run without ever holding a large body whole."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from dragonc.interpreter.expressions import Frame, Grid, lengths
from dragonc.interpreter.primitives import ELEMENT, Array
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Ranking, Reduce, Scatter, Update
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import guarded, identity, is_const
from dragonc.ir.scatters import as_scatter
from dragonc.ir.types import Kind

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}
BLOCK_POINTS = 2**22
# Below this many points, planning a contraction costs more than building the product.
FEW_POINTS = 2**14
_MOST_PARTS = 12
_EINSUM_MEMORY = 2**26


def reduce(tensor: Reduce, frame: Frame) -> Array:
    grid = frame.grid(tensor.axes + tensor.over)
    if tensor.op == "sum" and prod(lengths(grid)) > FEW_POINTS:
        if spelled := as_scatter(tensor):
            return scatter(spelled, frame)
        if (total := _sum_of_products(tensor, grid, frame)) is not None:
            return total
    combine, rank = _COMBINE[tensor.op], len(tensor.axes)
    total = np.full(frame.extents(tensor.shape), identity(tensor.op, tensor.kind).value, ELEMENT[tensor.kind])
    for block in blocks(grid, tensor.over):
        body = np.broadcast_to(frame.evaluate(block, tensor.body)[0], lengths(block))
        total = combine(total, combine.reduce(body, axis=tuple(range(rank, len(grid))), dtype=total.dtype))
    return total


def scatter(tensor: Scatter, frame: Frame) -> Array:
    shape = frame.extents(tensor.shape)
    total: Array = np.zeros(prod(shape), ELEMENT[tensor.kind])
    for positions, values in _writes(tensor, frame):
        np.add.at(total, positions, values)
    return total.reshape(shape)


def update(tensor: Update, frame: Frame) -> Array:
    contents: Array = np.array(frame.tensors[tensor.base], order="C")
    for positions, values in _writes(tensor, frame):
        contents.put(positions, values)
    return contents


def _writes(tensor: Scatter | Update, frame: Frame) -> Iterator[tuple[Array, Array]]:
    """Yield the flat positions that are in range, with their values."""
    for block in blocks(frame.grid(tensor.over), tensor.over):
        body, *indices = frame.evaluate(block, tensor.body, *tensor.indices)
        inside, position = destinations(indices, frame.extents(tensor.shape), block)
        yield position[inside], np.broadcast_to(body, inside.shape)[inside]


def destinations(indices: Sequence[Array], shape: tuple[int, ...], block: Grid) -> tuple[Array, Array]:
    """Return, at every point of the block, whether the indices are in range, and their flat position."""
    inside, position = np.ones(lengths(block), bool), np.zeros(lengths(block), np.int64)
    for index, size in zip(indices, shape, strict=True):
        inside &= (index >= 0) & (index < size)
        position = np.asarray(position * size + index)
    return inside, position


def ranking(tensor: Ranking, frame: Frame) -> Array:
    grid = frame.grid((*tensor.axes, tensor.along))
    values = np.broadcast_to(frame.evaluate(grid, tensor.body)[0], lengths(grid))
    # NumPy sorts upwards, with NaN last. Reversing both its input and its result keeps ties in order.
    return (values.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1]).astype(np.int32)


def blocks(grid: Grid, over: tuple[Axis, ...]) -> Iterator[Grid]:
    """Cut the axes `over` until each piece of the grid is small. An empty grid has no pieces."""
    points = prod(lengths(grid))
    longest = max(over, key=lambda axis: len(grid[axis]), default=None)
    if points > BLOCK_POINTS and longest and len(grid[longest]) > 1:
        middle = len(grid[longest]) // 2
        for half in (grid[longest][:middle], grid[longest][middle:]):
            yield from blocks({**grid, longest: half}, over)
    elif points:
        yield grid


def _parts(expr: Expr, split: Callable[[Expr], list[Expr] | None]) -> list[Expr]:
    found, pending = [], [expr]
    for _ in range(_MOST_PARTS):
        while pending and not (pieces := split(pending[-1])):
            found.append(pending.pop())
        if pending and pieces:
            pending[-1:] = pieces
    return found + pending


@any_depth
def _terms(expr: Expr) -> list[Expr] | None:
    match expr:
        case Apply("add", (a, b)):
            return [a, b]
        case Apply("sub", (a, b)):
            return [a, -b]
        case Apply("where", (condition, value, otherwise)) if is_const(otherwise, 0) and (terms := _terms(value)):
            return [guarded(condition, term) for term in terms]
    return None


@any_depth
def _factors(expr: Expr) -> list[Expr] | None:
    match expr:
        case Apply("mul" | "and", (a, b)):
            return [a, b]
        case Apply("neg", (a,)):
            return [Const(-1), a]
        case Apply("div", (a, b)) if a.free:
            return [a, 1.0 / b]
        case Apply("where", (condition, value, otherwise)) if is_const(otherwise, 0) and (factors := _factors(value)):
            # The guard stays on the factors that it covers, since they may not be finite where it fails.
            return [condition, *(guarded(condition, f) if condition.free <= f.free else f for f in factors)]
    return None


def _sum_of_products(tensor: Reduce, grid: Grid, frame: Frame) -> Array | None:
    """Return the sum by `einsum`, or None where that is no smaller than the body or might change the result."""
    products = [_parts(term, _factors) for term in _parts(tensor.body, _terms)]
    if any(len(factor.free) == len(grid) for factors in products for factor in factors):
        return None
    total: Array = np.zeros(frame.extents(tensor.shape), ELEMENT[tensor.kind])
    for factors in products:
        term = _contract(frame.evaluate(grid, *factors), lengths(grid), len(tensor.axes), tensor.kind)
        total = total + term.astype(total.dtype)
    # Reassociation, and a guard turned into a factor, are only right for finite values.
    return total if np.isfinite(total).all() else None


def _contract(factors: list[Array], shape: tuple[int, ...], rank: int, kind: Kind) -> Array:
    """Multiply the factors and sum over all but the first `rank` dimensions of `shape`."""
    labels = {dim: label for label, dim in enumerate(dim for dim, size in enumerate(shape) if size > 1)}
    # Floats are faster, and exact for small integers. Otherwise i64 wraps in a way that agrees with i32.
    fits = kind is Kind.FLOAT or prod(float(np.abs(f, dtype=float).max()) for f in factors) * prod(shape[rank:]) < 2**53
    element = np.float64 if fits else np.int64
    unused = [dim for dim in labels if all(factor.shape[dim] == 1 for factor in factors)]
    operands: list[object] = []
    for factor in factors:
        operands += [factor.squeeze().astype(element, copy=False), [labels[d] for d in labels if factor.shape[d] > 1]]
    for dim in unused:
        operands += [np.ones(shape[dim], element), [labels[dim]]]
    kept = [label for dim, label in labels.items() if dim < rank]
    total = np.einsum(*operands, kept, optimize=("greedy", _EINSUM_MEMORY)).reshape(shape[:rank])  # type: ignore[call-overload]
    return total if kind is Kind.FLOAT else total.astype(np.int64)
