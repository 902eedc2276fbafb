"""Which sizes of a call are compiled in, and what a plan may assume of the others."""

from collections.abc import Iterable, Mapping
from math import isqrt

from dragonc.ir.dims import power_of_two_above
from dragonc.ir.program import SizeFacts

_SMALL = 256
# Kernels take it that arithmetic on a run-time size fits i32.
_HUGE = 2**30
# A round size is a power of two times at most this, as the widths 96, 768 and 5120 are.
_ROUND_ODD_PART = 7
# The typical and the greatest number of segments. With this limit, 32 heads of 128 by 128 states keep 32-bit offsets.
_FEW_SEGMENTS, _MANY_SEGMENTS = (16, 2048), (4096, _HUGE)


class SizePolicy:
    """Fixes each dimension's first size, and every size that is 0, a power of two, or huge.

    A size always gets the same answer, so a recomputed forward pass saves the same tensors as the original.
    """

    def __init__(self) -> None:
        self._first: dict[str, int] = {}

    def fixes(self, name: str, size: int) -> bool:
        return self._first.setdefault(name, size) == size or size & (size - 1) == 0 or size > _HUGE


def is_round(size: int) -> bool:
    """Return whether it is 0, a small multiple of a power of two, or huge."""
    return size == 0 or size // (size & -size) <= _ROUND_ODD_PART or size > _HUGE


def bucket(size: int) -> tuple[int, int]:
    """Return the typical and the greatest of the sizes that share a plan with this one."""
    if size <= _SMALL:
        top = power_of_two_above(size)
        return top, top
    # Buckets are centred on powers of two, so that lengths scattered around one share a plan.
    exponent = (size * size).bit_length() // 2
    return 1 << exponent, isqrt(1 << (2 * exponent + 1))


def is_huge(size: int) -> bool:
    return size > _HUGE


def with_segment_counts(facts: SizeFacts, counts: Iterable[str], sizes: Mapping[str, int]) -> SizeFacts:
    """Return facts that are the same for every usual number of segments. A count with no size yet has no limit."""
    typical, limit, varying = dict(facts.typical), dict(facts.limit), tuple(counts)
    for name in varying:
        typical[name] = _FEW_SEGMENTS[0]
        if type(sizes.get(name)) is int:
            typical[name], limit[name] = _FEW_SEGMENTS if sizes[name] <= _FEW_SEGMENTS[1] else _MANY_SEGMENTS
    return SizeFacts(typical, limit, varying)


def facts_for(sizes: Mapping[str, int]) -> SizeFacts:
    """A size that torch is tracing has no limit, since asking for one would tie its graph to that bucket."""
    typical, limit = {}, {}
    for name, size in sizes.items():
        if type(size) is int:
            typical[name], limit[name] = bucket(size)
        elif (hint := size.node.hint) is not None:  # type: ignore[attr-defined]
            typical[name] = bucket(int(hint))[0]
    return SizeFacts(typical, limit)
