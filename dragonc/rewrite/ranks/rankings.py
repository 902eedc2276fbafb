"""Replaces each ranking by tensors that find the ranks that are read, in the way that is estimated to be fastest.

    before: chosen[t, c < 2] = argtop[e](logit[t, e], c)
    after:  scan c < 2: the largest logit[t, e] of those after the last one found, and then its first position

Numerical condition: none. The ranked values are stored, so every comparison sees the same bits.
"""

from collections import defaultdict
from collections.abc import Sequence

from dragonc.ir.bounds import at_most
from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Input, Node, Ranking, Read, Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import apply
from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.sorting import SeriesBuilder
from dragonc.ir.tensors import compute, filled, outline, shape_of
from dragonc.ir.traverse import all_nodes, rebuild, substitute
from dragonc.rewrite.ranks.methods import MethodChooser
from dragonc.rewrite.ranks.rows import Row


def expand_rankings(roots: Sequence[Tensor], sizes: SizeFacts, rates: ScanRates) -> list[Tensor]:
    nodes = all_nodes(roots)
    highest: dict[Node, list[Dim | None]] = defaultdict(list, {root: [None] for root in roots})
    for node in nodes:
        for child in node.children:
            if isinstance(child, Ranking):
                highest[child].append(node.indices[-1].bounds.high if isinstance(node, Read) else None)
    done: dict[Node, Tensor] = {}
    for node in nodes:
        done[node] = rebuild(node, done)  # type: ignore[assignment]
        if isinstance(ranking := done[node], Ranking):
            done[node] = _expanded(ranking, _ranks_read(highest[node], ranking.along.size), sizes, rates)
    return [done[root] for root in roots]


def _ranks_read(highest: list[Dim | None], length: Dim) -> Dim:
    top = next((high for high in highest if all(at_most(other, high) for other in highest)), None)
    return length if top is None or at_most(length, top) or at_most(top, -1) else top + 1


def _expanded(ranking: Ranking, count: Dim, sizes: SizeFacts, rates: ScanRates) -> Tensor:
    axes, along, body, note = ranking.axes, ranking.along, ranking.body, ranking.note
    if along.size == 0 or count == 0:
        return filled(ranking.shape, 0, note)
    builder = SeriesBuilder(axes, {*axes, along}, note, sizes)
    rank = builder.axis("rank", count)
    if along not in body.free:
        return compute((*axes, rank), rank, note)
    if not (isinstance(body, Read) and isinstance(body.tensor, Input)):
        body = outline(body, (*axes, along), builder.named("values"), keep=True)
    chooser = MethodChooser(sizes, rates, sizes.elements(shape_of(axes)), bool(ranking.loops))
    positions = Row(builder, chooser, lambda at: substitute(body, {along: at}), along.size, count).ranked()
    # The limits change no position. They prove that reads at the result are in range.
    return compute((*axes, rank), apply("clamp", positions(rank), 0, along.size - 1), note)
