"""Finds the sums along short rows that are faster by halves, in the kernels that replay a scan.

before: tl.sum(x, axis=2), which passes every element between threads, and waits for each
after:  x goes through shared memory once, so that each thread has whole rows to add up
"""

from collections.abc import Sequence
from math import prod

from dragonc.kernel_ir.kernel import Barrier, Kernel, LaneScan, all_statements

# Beyond this, Triton lays the scans that make the rows out like the sums, and they become slow.
LONGEST_ROW_BESIDE_SCANS = 16
_LONGEST_ROW = 128


def sums_by_halves(kernel: Kernel, shape: Sequence[int]) -> bool:
    """Return whether the sum along the last axis of such a tile should be."""
    *rows, length = shape
    statements = list(all_statements(kernel.body))
    if any(isinstance(statement, LaneScan) and statement.reverse for statement in statements):
        return len(rows) > 1 and length <= LONGEST_ROW_BESIDE_SCANS and prod(rows) >= kernel.threads
    is_replay = any(isinstance(statement, Barrier) for statement in statements)
    return is_replay and length <= _LONGEST_ROW and 2 * prod(rows) >= kernel.threads
