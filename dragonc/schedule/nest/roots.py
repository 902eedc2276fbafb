"""The tensors that a kernel stores, and the ways in which its variables may go through their axes."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonc.ir.checkpoints import as_checkpoints
from dragonc.ir.nodes import Axis, Scatter, Tensor, Update
from dragonc.ir.scalars import fresh_axis
from dragonc.ir.tensors import axes_of
from dragonc.schedule.nest.nodes import CutAxis, TileSum


class ChunkedAxis(NamedTuple):
    """The kernel steps through its variable `rows`, `length` at a time for each value of `chunk`."""

    rows: Axis
    chunk: Axis
    length: int


@dataclass(frozen=True)
class Root:
    """A tensor that a kernel stores, with the kernel's variable for each of its axes."""

    tensor: Tensor
    variables: tuple[Axis, ...]
    chunks: ChunkedAxis | None = None
    cuts: tuple[CutAxis, ...] = ()


def root_axes(tensor: Tensor) -> tuple[Axis, ...]:
    if isinstance(tensor, TileSum):
        return (*tensor.over, *tensor.axes)
    if checkpoints := as_checkpoints(tensor):
        _, *axes = axes_of(tensor)
        return (fresh_axis(checkpoints[0].scan.loop.name, checkpoints[0].shape[0], axes), *axes)
    return tensor.over if isinstance(tensor, Scatter | Update) else axes_of(tensor)
