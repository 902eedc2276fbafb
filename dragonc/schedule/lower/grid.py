"""Orders a kernel's programs so that those which run at the same time find each other's operands in the cache.

before: a wave of programs covers 4 rows of a product's tiles, and so reads all of the right operand
after:  the programs go down and then along a band of 16 rows, and a wave covers a square
"""

from collections.abc import Container, Mapping
from math import log2, sqrt

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.scalars import apply, as_expr
from dragonc.schedule.tiling.pattern import NestSummary

# Operands above this size do not stay in the cache while the whole grid passes.
_CACHED_BYTES = 24 * 2**20
# Bands must leave at most this share of what a wave reads.
_WORTHWHILE = 0.75


def grid_order(summary: NestSummary, uneven: Container[Axis]) -> list[Axis]:
    """Programs that share a large operand run at the same time, so that it is read from memory once."""
    setting, nest = summary.setting, summary.nest

    def shared_bytes(variable: Axis) -> float:
        sizes = [setting.bytes_of(fetch.tensor) for fetch in summary.fetches if variable not in fetch.free]
        return sum(size for size in sizes if size > _CACHED_BYTES) - (variable in uneven)

    return sorted(nest.grid, key=lambda variable: (variable is not nest.segment, shared_bytes(variable)))


def band_height(summary: NestSummary, blocks: Mapping[Axis, int], row: Axis, column: Axis) -> int:
    """Return the rows of tiles in a band of the two fastest grid variables, or 1 if they need no bands."""
    extent, wave = summary.extent, summary.setting.target.processors
    rows, columns = (-(-extent[variable] // blocks.get(variable, 1)) for variable in (row, column))
    row_bytes = summary.bytes_shared_along(column, blocks, varying=row)
    column_bytes = summary.bytes_shared_along(row, blocks, varying=column)
    if not (summary.knows_sizes and row_bytes and column_bytes * columns > _CACHED_BYTES):
        return 1

    def read_by_wave(height: int) -> float:
        return max(height, wave / columns) * row_bytes + min(wave / height, columns) * column_bytes

    height = min(2 ** max(round(log2(sqrt(wave * column_bytes / row_bytes))), 0), rows, wave)
    return height if read_by_wave(height) <= _WORTHWHILE * read_by_wave(1) else 1


def in_bands(program: Expr, rows: Dim, columns: Dim, height: int) -> tuple[Expr, Expr]:
    """Return the row and the column of a program's tile. The last band may have fewer rows."""
    size = as_expr(columns * height)
    first, place = apply("floordiv", program, size) * height, apply("mod", program, size)
    own_height = apply("maximum", apply("minimum", as_expr(rows) - first, height), 1)
    return first + apply("mod", place, own_height), apply("floordiv", place, own_height)
