"""Estimates whether sorting the rows pays, and chooses the lengths that the sort uses."""

from dataclasses import dataclass

from dragonc.ir.analysis.products import MATRIX_SIDE
from dragonc.ir.dims import product
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.types import I32_MAX, DType
from dragonc.rewrite.grouping.keys import Key

_LONGEST_TILE = 128
_BLOCKS = (128, 256, 512, 1024)
# A slot finds its block by a sweep over this many, and among more by bisection.
FEW_BLOCKS = 512
_SORT_LAUNCHES = 5
# In multiply-adds.
_ATOMIC_ADD = 20
# Ahead of time, an unknown number of groups is taken to be no more than this.
_LIKELY_GROUPS = 64


def _counts(key: Key, sizes: SizeFacts) -> tuple[int, int]:
    """Return the number of rows, and of groups whose picks are in range."""
    groups = max(sizes.estimate(product(tuple(pick.size for pick in key.picks))), 1)
    return sizes.estimate(key.rows), groups if sizes.knows(key.groups) else min(groups, _LIKELY_GROUPS)


def tile_length(key: Key, sizes: SizeFacts) -> int:
    """One tile holds most small groups whole, so that their weights are read once."""
    rows, groups = _counts(key, sizes)
    return min(max(1 << (rows // groups).bit_length(), MATRIX_SIDE), _LONGEST_TILE)


def _sort_operations(rows: int, groups: int, block: int) -> float:
    blocks = rows / block
    return rows * (groups + 2 * block + min(blocks, FEW_BLOCKS)) + groups * (blocks**2 + groups)


def block_length(key: Key, sizes: SizeFacts) -> int:
    return min(_BLOCKS, key=lambda block: _sort_operations(*_counts(key, sizes), block))


@dataclass(frozen=True)
class GroupingCosts:
    sizes: SizeFacts
    precision: DType
    rates: ScanRates

    def pays(self, key: Key, terms: int, is_scatter: bool) -> bool:
        """`terms` is the number of multiply-adds for each row. Ungrouped, each loads a weight or adds atomically."""
        rates, length = self.rates, tile_length(key, self.sizes)
        rows, groups = _counts(key, self.sizes)
        if rows + groups * length > I32_MAX // 2 or (rows <= groups and not is_scatter):
            return False
        load = self.precision.bits / 8 / rates.memory_bytes
        plain = rows * terms * (_ATOMIC_ADD / rates.arithmetic if is_scatter else max(1 / rates.arithmetic, load))
        slots = rows + min(groups, rows) * length / 2
        rate = rates.narrow_products if self.precision.bits == 16 else rates.wide_products
        sort = _sort_operations(rows, groups, block_length(key, self.sizes)) / rates.arithmetic
        return _SORT_LAUNCHES * rates.launch_seconds + sort + terms * max(slots / rate, groups * load) < plain
