"""Estimates the seconds that each form of a recurrence takes on the target. Only the ratios matter."""

import math
from dataclasses import dataclass

from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import product_of
from dragonc.ir.scan_forms import ScanRates
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType
from dragonc.rewrite.products import free_in, points
from dragonc.rewrite.scans.decays import Rate, summable_gate
from dragonc.rewrite.scans.recurrence import Correction, Query, Readout, Recurrence

DEFAULT_CHUNK, _SHORTEST_CHUNK = 64, 16
_CHUNK_LENGTHS = (DEFAULT_CHUNK, 256, 1024)

# The language lets a NaN spread this far past a reset, and it spreads through its chunk.
_LONGEST_CHUNK_WITH_RESETS = 256

_ROUND_TRIP = 8  # Bytes to write an f32 and read it back.


@dataclass(frozen=True)
class Form:
    """`length` is the chunk's, and None is one chunk of every step."""

    length: int | None


def cheapest_form(
    recurrence: Recurrence, sizes: SizeFacts, precision: DType, rates: ScanRates, has_segments: bool
) -> Form | None:
    """Return the cheapest parallel form, or None if the sequential one wins."""
    model = _Model(recurrence, sizes, precision, rates)
    seconds: dict[Form | None, float] = {None: model.sequential()}
    if recurrence.correction:
        length = chunk_for(recurrence.correction)
        seconds[Form(length)] = model.contractions(length)
    elif has_segments:  # Their lengths are not known, and each pays for the padding of its last chunk.
        seconds[Form(DEFAULT_CHUNK)] = model.contractions(DEFAULT_CHUNK)
    elif not recurrence.read_entrywise:
        if sizes.knows(recurrence.t.size) or not (recurrence.readouts or recurrence.decays):
            seconds[Form(None)] = model.contractions(None)
        # Longer chunks pay only for a wide state, which a guess at its size must not pass for.
        lengths = _CHUNK_LENGTHS if sizes.knows(*(axis.size for axis in recurrence.axes)) else (DEFAULT_CHUNK,)
        seconds |= {Form(chunk): model.contractions(chunk) for chunk in lengths}
    if recurrence.resets:
        steps = sizes.upper_bound(recurrence.t.size) or math.inf
        too_long = [form for form in seconds if form and (form.length or steps) > _LONGEST_CHUNK_WITH_RESETS]
        seconds = {form: time for form, time in seconds.items() if form not in too_long}
    return min(seconds, key=lambda form: seconds[form])


def chunk_for(correction: Correction) -> int:
    """Return the chunk length at which the system of its equations has about as many rows as the usual chunk."""
    return max(DEFAULT_CHUNK // correction.rank, _SHORTEST_CHUNK)


class _Model:
    def __init__(self, recurrence: Recurrence, sizes: SizeFacts, precision: DType, rates: ScanRates) -> None:
        self.recurrence, self.sizes, self.rates = recurrence, sizes, rates
        self.matrix_rate = rates.narrow_products if precision.bits == 16 else rates.wide_products
        self.steps = sizes.estimate(recurrence.t.size)
        self.state = points(recurrence.axes, sizes)
        self.queries = [(readout, query) for readout in recurrence.readouts for query in readout.queries]
        self.rank = recurrence.correction.rank if recurrence.correction else 0
        self.writes = self.rank + sum(points(write.over, sizes) for write in recurrence.writes)

    def sequential(self) -> float:
        work = self.state * (1 + self.writes + self.rank + len(self.queries)) / self.rates.arithmetic
        return self.steps * max(
            work, self.rates.summing_step_seconds * (bool(self.queries) + self.rank) or self.rates.step_seconds
        )

    def contractions(self, chunk: int | None) -> float:
        recurrence, steps = self.recurrence, self.steps
        # How many earlier steps each step meets. In one long chunk, the tiles above the diagonal are skipped.
        reach = min(chunk or steps, ((chunk or steps) + DEFAULT_CHUNK) / 2)
        passes = self.rank + self.writes * bool(chunk or recurrence.wants_final)
        passes += len(self.queries) * bool(chunk or not recurrence.starts_from_zero)
        seconds = self.rates.launch_seconds + steps * self.state * passes / self.matrix_rate
        seconds += sum(steps * reach * self._pair(readout, query, chunk) for readout, query in self.queries)
        if self.queries or chunk:
            seconds += steps / DEFAULT_CHUNK * self.rates.summing_step_seconds
        if chunk and (chunk > DEFAULT_CHUNK or any(self._is_wide(readout) for readout in recurrence.readouts)):
            seconds += steps / chunk * self.state * _ROUND_TRIP / self.rates.memory_bytes
        seconds += self._solve(recurrence.correction, chunk) if recurrence.correction and chunk else 0.0
        return seconds + sum(self._decays(rate, chunk) for rate in recurrence.rates)

    def _solve(self, correction: Correction, chunk: int) -> float:
        """Each chunk of each head has a system to form, to invert and to apply."""
        recurrence, side = self.recurrence, chunk * correction.rank
        decays = (rate.value for rate in recurrence.rates if not correction.decayed or not rate.along)
        heads = points(
            free_in([correction.key, *correction.probe.parts, *decays]) & set(recurrence.axes) - set(recurrence.keys),
            self.sizes,
        )
        width = points(recurrence.keys, self.sizes)
        each = heads * (width + 2 * side * side.bit_length()) + self.state // width * (1 + len(self.queries))
        return (
            2 * self.rates.launch_seconds
            + self.steps * correction.rank * side * each / self.matrix_rate
            + 2 * self.steps / chunk * self.rates.summing_step_seconds
        )

    def _is_wide(self, readout: Readout) -> bool:
        return points(readout.tensor.over, self.sizes) > self.rates.widest_key

    def _pair(self, readout: Readout, query: Query, chunk: int | None) -> float:
        """Return what one pair of steps costs a query."""
        total, t = readout.tensor, self.recurrence.t
        whole = (rate.value for rate in self.recurrence.rates if not (chunk and self._splits(rate)))
        decay = substitute(product_of(whole), query.at)
        seconds = 0.0
        for write in self.recurrence.writes:
            parts = [*query.weight.parts, decay, *(substitute(side, query.at) for side in write.sides)]
            scored = free_in(part for part in parts if not part.free.isdisjoint(total.over)) - {t}
            pairs = scored - set(total.over)
            inner = points(scored, self.sizes) / (
                self.matrix_rate if decay.free.isdisjoint(total.over) else self.rates.arithmetic
            )
            is_matrix = decay.free - {t} <= scored
            outer = points([*total.axes[1:], *write.over], self.sizes) / (
                self.matrix_rate if is_matrix else self.rates.arithmetic
            )
            stored = (
                points(pairs, self.sizes) * _ROUND_TRIP / self.rates.memory_bytes if self._is_wide(readout) else 0.0
            )
            seconds += inner + outer + stored
        return seconds

    def _splits(self, rate: Rate) -> bool:
        """A decay that varies along keys and values at once has no product form."""
        if not self.queries:
            return bool(rate.along)
        readout, query = self.queries[0]
        return len({query.at.get(axis, axis).free.isdisjoint(readout.tensor.over) for axis in rate.along}) == 1

    def _decays(self, rate: Rate, chunk: int | None) -> float:
        t, length = self.recurrence.t, chunk or self.steps
        splits = bool(chunk) and self._splits(rate)
        if chunk and summable_gate(rate, t) and (splits or not rate.along):
            stored = 1
        else:
            stored = 2 * length.bit_length() if splits else length
        entries = points(rate.value.free - {t}, self.sizes) * stored * (self.steps if t in rate.value.free else length)
        longer = length / DEFAULT_CHUNK if splits else 1  # Steep gates need more levels in a longer chunk.
        return (
            self.rates.launch_seconds
            + length * self.rates.step_seconds
            + longer * entries * _ROUND_TRIP / self.rates.memory_bytes
        )
