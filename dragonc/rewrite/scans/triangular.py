"""Inverts `I - A` for a strictly triangular `A`, with masked matrix products alone.

Let `A_b` keep the pairs of steps whose highest differing bit is `b`. Starting from `X = I + A_0`, each further bit sets
`X += X A_b X`, which doubles the blocks on the diagonal that are inverted.

Numerical condition: none. This is block substitution, so it is as stable as the recurrence that `A` stands for.
"""

from collections.abc import Sequence

from dragonc.ir.nodes import Axis, Expr, Final, Loop, Note, Scan, Step
from dragonc.ir.scalars import apply, guarded, promote
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import carry_like, compute, fresh_axes, read, reduction
from dragonc.ir.types import Kind

_FORM = ScanForm(ScanKind.WITHIN_CHUNK, "the triangular system of a chunk, inverted by doubling blocks")


def inverse(matrix: Expr, batch: Sequence[Axis], row: Axis, column: Axis, note: Note, serial: int) -> Expr:
    """Return the inverse over the same axes as `matrix`. Its side is a power of two. `serial` is for the new loop."""
    assert isinstance(row.size, int)
    axes, (middle,) = (*batch, row, column), fresh_axes([column], (*batch, row, column))
    loop = Loop(f"{note.name}_bit", max(row.size.bit_length() - 2, 0), serial)

    def at_bit(bit: Expr | int, first: Axis, second: Axis, entry: Expr) -> Expr:
        return guarded(apply("eq", apply("shift_right", apply("bit_xor", first, second), bit), 1), entry)

    identity = promote(apply("eq", row, column), Kind.FLOAT)
    # The matrix is carried too, so that a kernel computes it once and holds it beside the inverse.
    inits = compute(axes, identity + at_bit(0, row, column, matrix), note), compute(axes, matrix, note)
    so_far, whole = (carry_like(init, loop, slot, note.name) for slot, init in enumerate(inits))
    joining = at_bit(Step(loop) + 1, middle, column, read(whole, (*batch, middle, column)))
    half = reduction("sum", [middle], read(so_far, (*batch, row, middle)) * joining, axes, note)
    left = read(compute(axes, half, note), (*batch, row, middle))
    added = reduction("sum", [middle], left * read(so_far, (*batch, middle, column)), axes, note)
    updates = compute(axes, read(so_far, axes) + added, note), whole
    return read(Final(Scan(loop, False, (so_far, whole), inits, updates, note, _FORM, None), 0), axes)
