"""Finds what the earlier steps of a chunk give to a later one: a query meets each write's key, and weighs its value.

before: sum[n](q[i, n] * sum[j <= i](decay[i, j] * k[j, n] * v[j, d]))
after:  sum[j <= i](sum[n](q[i, n] * k[j, n]) * decay[i, j] * v[j, d])
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonc.ir.nodes import Axis, Expr, Note
from dragonc.ir.scalars import all_of, apply, guarded, product_of, sum_of, where
from dragonc.ir.tensors import fresh_axes, outline, reduction
from dragonc.ir.traverse import substitute
from dragonc.ir.types import Digits
from dragonc.rewrite.products import free_in
from dragonc.rewrite.scans.chunks import Chunks
from dragonc.rewrite.scans.decays import Decay, Split
from dragonc.rewrite.scans.operands import (
    ONE,
    ChunkQuery,
    ChunkWrite,
    Summer,
    by_dependence,
    named,
    plain_sum,
    suffixed,
    with_decay,
)


@dataclass(frozen=True)
class Pairs:
    """The sum over `over` of `weights` times `values`, with the `splits` of any decay along the values' axes.

    The last of `over` runs through the columns. With `own_row`, the pairs on the diagonal bypass the splits.
    """

    weights: Expr
    values: tuple[Expr, ...]
    over: tuple[Axis, ...]
    splits: tuple[Split, ...]
    own_row: Axis | None = None

    def mixed(self, scope: Sequence[Axis], note: Note, summer: Summer = plain_sum) -> Expr:
        whole = product_of([self.weights, *self.values])
        if not self.splits:
            return summer(self.over, whole, scope, note)
        *repeats, column = self.over
        weights = guarded(apply("ne", self.own_row, column), self.weights) if self.own_row else self.weights
        parts = [summer(repeats, substitute(whole, {column: self.own_row}), scope, note)] if self.own_row else []
        for split in self.splits:
            values = named(product_of([*self.values, split.column]), suffixed(note, "decayed"), summer)
            level = summer(self.over, guarded(split.pairs, weights) * values, (*split.levels, *scope), note)
            parts.append(summer(split.levels, guarded(split.used, level * split.row), scope, suffixed(note, "levels")))
        return sum_of(parts)


class Meeting:
    """One query and one write. With `splits_values`, a decay along the values' axes may stay out of the weights."""

    def __init__(
        self, chunks: Chunks, query: ChunkQuery, write: ChunkWrite, decays: Sequence[Decay], splits_values: bool = True
    ) -> None:
        self.chunks, self.query, self.columns = chunks, query, write.columns
        taken = [*query.scope, *query.over, *free_in(query.at.values()), write.columns.axis]
        self.repeats = fresh_axes(write.over, taken)
        at = {**query.at, **dict(zip(write.over, self.repeats, strict=True))}
        self.scope = (*query.scope, *self.repeats, write.columns.axis)
        self.sides = [substitute(side, at) for side in write.sides]
        self.live_key = write.live and substitute(write.live, at)
        self.key_split: Decay | None = None
        self.value_split: Decay | None = None
        self.whole: list[Decay] = []
        scored = free_in([query.asked, *by_dependence(self.sides, query.over)[0]])
        for decay in decays:
            own = free_in(query.at[axis] for axis in decay.axes)
            may_split, is_key = chunks.has_levels and decay.along, not own.isdisjoint(query.over)
            if may_split and is_key and own <= scored and not self.key_split:
                self.key_split = decay
            elif may_split and splits_values and not (is_key or own <= scored or self.value_split):
                self.value_split = decay
            else:
                self.whole.append(decay)

    def pairs(self, connected: Expr, digits: Digits = Digits.USUAL) -> Pairs:
        """`connected` rules out more pairs of the steps `i` and `j` than their order does.

        `digits` is for scores that a decay along the keys splits.
        """
        query, note = self.query, self.query.note
        since = product_of([ONE, *map(self._between, self.whole)])
        if query.live and self.live_key and since.free.isdisjoint(query.over):
            keys, others = by_dependence(self.sides, query.over)
            scores = self._live_scores(query.live, product_of(keys), self.live_key, digits)
            others += [self._between(decay) for decay in self.whole if decay.along]
        else:
            sides = with_decay(self.sides, since, (*self.scope, *query.over), suffixed(note, "gate"))
            keys, others = by_dependence(sides, query.over)
            scores = self._scores(query.asked, keys, digits, is_live=False) * query.scale
        spanned = free_in([scores, since])
        gates = [factor for factor in others if factor.free <= spanned]
        counts = self._placed(all_of([self.chunks.precedes(query.written), connected]))
        weights = outline(guarded(counts, product_of([scores, *gates])), self.scope, suffixed(note, "weights"))
        values = tuple(factor for factor in others if not factor.free <= spanned)
        splits = tuple(self._splits(self.value_split)) if self.value_split else ()
        own_row = query.rows.axis if self.chunks.derivatives and self._has_diagonal else None
        return Pairs(weights, values, (*self.repeats, self.columns.axis), splits, own_row)

    @property
    def _has_diagonal(self) -> bool:
        """A step's own write has not decayed. Taken through a decay, its gate would get two gradients that cancel."""
        return self.query.written and self.columns.slot is None

    def _placed(self, expr: Expr) -> Expr:
        return substitute(
            expr, {**self.query.at, self.chunks.i: self.query.rows.step, self.chunks.j: self.columns.step}
        )

    def _between(self, decay: Decay) -> Expr:
        return self._placed(decay.between(self.query.decayed))

    def _splits(self, decay: Decay) -> list[Split]:
        return [split.changed(self._placed) for split in decay.splits(self.query.decayed)]

    def _scores(self, asked: Expr, keys: Sequence[Expr], digits: Digits, is_live: bool) -> Expr:
        """A decay along the summed axes takes one product for each level. Live operands bring its gradient along."""
        over, scope, note = self.query.over, self.scope, suffixed(self.query.note, "scores")
        if self.key_split is None:
            return reduction("sum", over, product_of([asked, *keys]), scope, note)
        parts = []
        for split in self._splits(self.key_split):
            row, column = (self.chunks.detached(side) if is_live else side for side in (split.row, split.column))
            left = named(asked * row, suffixed(note, "rows"))
            right = named(product_of([*keys, column]), suffixed(note, "columns"))
            # A loop over levels is rare, but wider operands would cost the whole kernel registers.
            own = note if split.levels else replace(note, digits=digits)
            level = reduction("sum", over, left * right, (*split.levels, *scope), own)
            counted = guarded(all_of([split.used, split.pairs]), level)
            parts.append(reduction("sum", split.levels, counted, scope, suffixed(note, "levels")))
        return sum_of(parts)

    def _live_scores(self, live_query: Expr, key: Expr, live_key: Expr, digits: Digits) -> Expr:
        """Return the scores, decayed and scaled, with a gradient that goes through the live operands."""
        chunks, query, rows = self.chunks, self.query, self.query.rows.axis
        since = product_of([ONE, *(self._between(decay) for decay in self.whole if not decay.along)])
        of_value = digits if digits is Digits.BOTH else Digits.USUAL  # The gate's gradient goes through the proxy.
        value = self._scores(query.asked, [key], of_value, is_live=False) * since * query.scale
        proxy = self._scores(live_query, [live_key], digits, is_live=True) * chunks.detached(since)
        # The two gradients cancel to f32's last bits, which 16 bits do not see, unless their operands round apart.
        if self._has_diagonal and (self.key_split or chunks.precision.bits > 16):
            own = query.asked * substitute(key, {self.columns.axis: rows})
            diagonal = reduction("sum", query.over, own, self.scope, suffixed(query.note, "own")) * query.scale
            proxy = where(apply("eq", rows, self.columns.axis), diagonal, proxy)
        return apply("ste", value, proxy)
