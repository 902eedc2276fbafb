"""Finds the sums along short rows that are faster by halves, in the kernels that replay a tile of steps.

before: tl.sum(x, axis=2), which passes every element between threads, and waits for each
after:  x goes through shared memory once, so that each thread has whole rows to add up
"""

from collections.abc import Sequence
from math import prod

from dragonc.kernel_ir.kernel import Kernel, LaneScan, all_statements

# Beyond this, Triton lays the scans that make the rows out like the sums, and they become many times slower.
LONGEST_ROW_BESIDE_SCANS = 16


def sums_by_halves(kernel: Kernel, shape: Sequence[int]) -> bool:
    """Return whether the sum along the last axis of such a tile should be."""
    *rows, length = shape
    replays = any(isinstance(statement, LaneScan) and statement.reverse for statement in all_statements(kernel.body))
    return replays and len(rows) > 1 and length <= LONGEST_ROW_BESIDE_SCANS and prod(rows) >= kernel.threads
