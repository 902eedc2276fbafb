"""Chooses how to find the first ranks of a row, by estimated time."""

from dataclasses import dataclass
from enum import Enum, auto
from math import isqrt, log2
from typing import NamedTuple

from dragonc.ir.dims import Dim, ceil_div
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.types import I32_MAX

# The first pass of a merge sort joins single entries, and each later one sorted runs.
FIRST_RUN, MERGED_RUNS = 256, 16
# A scan's step cannot hold a loop over ranks without leaving its kernel, so this many are written out.
MOST_UNROLLED = 16
_SHORTEST_BLOCK = 8
# Work that grows with the square of a size needs a limit on it: this one, or a few times the typical value.
_SHORT, _SLACK = 4096, 4
# In multiply-adds.
_COMPARISON, _PROBE = 1, 4
# What one program compares in the time of a step that holds a sum.
_LANES = 2048


class Method(Enum):
    ONE_BY_ONE = auto()
    PAIRWISE = auto()
    BEST_BLOCKS = auto()
    MERGE_SORT = auto()


class Choice(NamedTuple):
    seconds: float
    method: Method
    block: int = 0


@dataclass(frozen=True)
class MethodChooser:
    sizes: SizeFacts
    rates: ScanRates
    rows: int
    in_scan: bool

    def bound(self, size: Dim) -> int:
        bound = self.sizes.upper_bound(size)
        return I32_MAX if bound is None else bound

    def is_limited(self, size: Dim) -> bool:
        return self.bound(size) <= max(_SHORT, _SLACK * self.sizes.estimate(size))

    def choose(self, length: Dim, count: Dim, in_order: bool) -> Choice:
        """Blocks need entries `in_order` of their positions, since those break the ties between blocks too."""
        rates, entries = self.rates, max(self.sizes.estimate(length), 1)
        ranks = min(self.sizes.estimate(count), entries)
        sweep = self.rows * entries * _COMPARISON / rates.arithmetic
        launch = rates.launch_seconds
        passes = max(log2(entries / FIRST_RUN) / log2(MERGED_RUNS), 0) + 1
        probes = (passes - 1) * MERGED_RUNS * log2(entries) * _PROBE
        choices = [Choice(3 * (passes + 1) * launch + sweep * (FIRST_RUN + probes), Method.MERGE_SORT)]
        if self.is_limited(length):
            choices.append(Choice(2 * launch + sweep * (entries + ranks), Method.PAIRWISE))
        if (isinstance(count, int) and count <= MOST_UNROLLED) if self.in_scan else self.is_limited(count):
            step = max(2 * sweep, rates.summing_step_seconds * (1 + entries / _LANES))
            choices.append(Choice(launch + 2 * ranks * step, Method.ONE_BY_ONE))
        block = 1 << isqrt(entries // max(ranks, 1)).bit_length()
        if in_order and block >= _SHORTEST_BLOCK:
            # What is left of a length with no limit has none either, so it is not cut again.
            blocks = self.choose(ceil_div(length, block), count, in_order=self.is_limited(length))
            seconds = launch + sweep + blocks.seconds + self.choose(count * block, count, in_order=False).seconds
            choices.append(Choice(seconds, Method.BEST_BLOCKS, block))
        return min(choices, key=lambda choice: choice.seconds)
