"""The small tables that are computed just before a kernel, and tell its programs what to leave out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dragonc.ir.nodes import Axis, Expr, Note, Reduce, Segments, Tensor
from dragonc.ir.scalars import TRUE, all_of, apply, fresh_axis, guarded, promote, where
from dragonc.ir.tensors import outline, reduction
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Kind
from dragonc.schedule.lower.sources import Sources
from dragonc.schedule.lower.tile_lists import TileList, tile_lists
from dragonc.schedule.nest.loops import SharedLoop
from dragonc.schedule.nest.nodes import Fetch, SharedTargets
from dragonc.schedule.tiling.search import Tiling


@dataclass(frozen=True)
class Guides:
    """A program runs `only_where` that holds, and leaves out the write at the position `skip`.

    `segment_order` lists the values of the nest's segment variable, in the order in which their programs start.
    """

    tables: tuple[Tensor, ...] = ()
    tile_lists: Mapping[SharedLoop, TileList] = field(default_factory=dict)
    only_where: Expr = TRUE
    skip: int | None = None
    segment_order: Tensor | None = None

    def suit(self, other: Tiling, own: Tiling) -> bool:
        """Return whether they guide another tiling too than the one that they were made for."""
        if not self.tables:
            return other.workloads is own.workloads or other.pattern.summary.nest.shared_targets is None
        listed = [variable for each in self.tile_lists.values() for variable in (each.variable, *each.rows)]
        return other.workloads is own.workloads and all(other.blocks.get(v) == own.blocks.get(v) for v in listed)


NO_GUIDES = Guides()


def guides_of(tiling: Tiling, sources: Sources) -> list[Guides]:
    """Return those of each launch that the kernel needs."""
    lists, nest = tile_lists(tiling, sources), tiling.pattern.summary.nest
    tables = tuple(dict.fromkeys(table for each in lists.values() for table in each.tables))
    if nest.segments and nest.segment and tiling.pattern.products:
        order = _longest_first(nest.segment, nest.segments, sources)
        return [Guides((*tables, order), lists, segment_order=order)]
    if not (shared := nest.shared_targets):
        return [Guides(tables, lists)]
    later = _later_writes(shared, sources)
    tables, is_replaced = (*tables, later), apply("lt", 0, Fetch(later, (shared.row,), TRUE))
    last = Guides(tables, lists, apply("not", is_replaced))
    return [Guides(tables, lists, is_replaced, shared.position), last] if nest.writes[1:] else [last]


def _longest_first(segment: Axis, segments: Segments, sources: Sources) -> Tensor:
    """A long segment that started last would leave the device idle until it was done."""
    other, note = fresh_axis(segment.name, segment.size, [segment]), Note("segment_order")
    first, end = (sources.expression(Fetch(segments.offsets, (at,), TRUE)) for at in (segment - 1, segment))
    length = where(apply("le", segment, segments.count), end, segments.numbers.shape[0]) - first
    precedes = apply("lt", length, substitute(length, {segment: other}) + apply("lt", other, segment))
    rank = outline(reduction("sum", [other], precedes, [segment], note), [segment], note.renamed("segment_rank"), True)
    return Reduce("sum", (other,), (segment,), guarded(apply("eq", rank, other), segment), note)


def _later_writes(shared: SharedTargets, sources: Sources) -> Tensor:
    """Return how many later rows write the elements that each row does."""
    row, other = shared.row, fresh_axis(shared.row.name, shared.row.size, [shared.row])
    keys = map(sources.expression, shared.keys)
    follows = all_of([apply("lt", row, other), *(apply("eq", key, substitute(key, {row: other})) for key in keys)])
    return Reduce("sum", (row,), (other,), promote(follows, Kind.INT), Note("later_writes"))
