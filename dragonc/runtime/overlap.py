"""Refuses `inout` arguments that share memory with another argument or with themselves. It never reads that memory."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from dragonc.errors import ArgumentError

_ADDRESSES_KEPT = 256
_LAYOUTS_KEPT = 1024
# Far enough from 0 that no view reaches it.
_ORIGIN = 2**48


class OverlapError(ArgumentError):
    """An `inout` argument shares memory with another argument."""


class Layout(NamedTuple):
    """Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class OverlapCheck:
    """For arguments with these layouts. `check` takes their addresses, in order, and knows those that it has passed."""

    def __init__(self, op: str, layouts: Mapping[str, Layout], inout: Collection[str]) -> None:
        self._op = op
        for name in inout:
            if _overlaps_itself(layouts[name]):
                problem = "several of its elements share memory, as after `expand` or `broadcast_to`; pass a copy"
                raise ArgumentError(f"{op}: argument '{name}' is `inout`, but {problem}")
        # Each pair has an `inout` argument first.
        spans = [(name, at, layout, *_span(layout)) for at, (name, layout) in enumerate(layouts.items())]
        spans = sorted((span for span in spans if 0 not in span[2].shape), key=lambda span: span[0] not in inout)
        self._pairs = [(first, second) for first, second in combinations(spans, 2) if first[0] in inout]
        self.check = lru_cache(_ADDRESSES_KEPT)(self._check)

    def _check(self, *addresses: int) -> None:
        for (name, at, layout, low, high), (other, other_at, other_layout, other_low, other_high) in self._pairs:
            distance = addresses[other_at] - addresses[at]
            if low - other_high < distance < high - other_low and _share(layout, other_layout, distance):
                raise overlap_error(self._op, name, other)


@lru_cache(_LAYOUTS_KEPT)
def overlap_check(op: str, layouts: tuple[tuple[str, Layout], ...], inout: tuple[str, ...]) -> OverlapCheck:
    return OverlapCheck(op, dict(layouts), inout)


def overlap_error(op: str, name: str, other: str) -> OverlapError:
    return OverlapError(f"{op}: argument '{name}' is `inout`, but overlaps '{other}'; pass a copy of one of them")


def _span(layout: Layout) -> tuple[int, int]:
    """Return the first byte and the one past the last, counted from the address."""
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + layout.itemsize


def _phantom(layout: Layout, address: int) -> np.ndarray:
    """Return an array that has no memory, for NumPy to solve where it lies."""
    interface = {"shape": layout.shape, "strides": layout.strides, "typestr": f"|V{layout.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (_ORIGIN + address, True)}))


@lru_cache(_LAYOUTS_KEPT)
def _share(first: Layout, second: Layout, distance: int) -> bool:
    return bool(np.shares_memory(_phantom(first, 0), _phantom(second, distance)))


@lru_cache(_LAYOUTS_KEPT)
def _overlaps_itself(layout: Layout) -> bool:
    """Two elements in one place differ first on some axis, and stay together when shifted to start there at 0."""
    shape, strides, itemsize = layout
    for axis, size in enumerate(shape if 0 not in shape else ()):
        first, rest = (Layout((count, *shape[axis + 1 :]), strides[axis:], itemsize) for count in (1, size - 1))
        if size > 1 and _share(first, rest, strides[axis]):
            return True
    return False
