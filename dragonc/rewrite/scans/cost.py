"""Estimates the seconds that each form of a recurrence takes on a large GPU. Only the ratios matter."""

import math
from dataclasses import dataclass

from dragonc.ir.program import SizeFacts
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType
from dragonc.rewrite.products import free_in, points
from dragonc.rewrite.scans.recurrence import Query, Readout, Recurrence

DEFAULT_CHUNK = 64
_CHUNK_LENGTHS = (DEFAULT_CHUNK, 256, 1024)

# The language lets a NaN spread this far past a reset, and it spreads through its chunk.
_LONGEST_CHUNK_WITH_RESETS = 256

_MATRIX_RATE_16_BITS, _MATRIX_RATE, _SCALAR_RATE = 300e12, 20e12, 5e12  # Multiply-adds a second.
_BYTE_RATE = 3e12
_LAUNCH = 3e-6
_STEP, _STEP_WITH_SUM = 1e-7, 4e-7  # The latency of one step.
_WIDEST_KEY_IN_REGISTERS = 256
_ROUND_TRIP = 8  # Bytes to write an f32 and read it back.


@dataclass(frozen=True)
class Form:
    """`length` is the chunk's, and None is one chunk of every step."""

    length: int | None


def cheapest_form(recurrence: Recurrence, sizes: SizeFacts, precision: DType) -> Form | None:
    """None if the sequential form is."""
    model = _Model(recurrence, sizes, precision)
    seconds: dict[Form | None, float] = {None: model.sequential()}
    if not recurrence.read_entrywise:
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


class _Model:
    def __init__(self, recurrence: Recurrence, sizes: SizeFacts, precision: DType) -> None:
        self.recurrence, self.sizes = recurrence, sizes
        self.matrix_rate = _MATRIX_RATE_16_BITS if precision in (DType.F16, DType.BF16) else _MATRIX_RATE
        self.steps = sizes.estimate(recurrence.t.size)
        self.state = points(recurrence.axes, sizes)
        self.queries = [(readout, query) for readout in recurrence.readouts for query in readout.queries]
        self.writes = sum(points(write.over, sizes) for write in recurrence.writes)

    def sequential(self) -> float:
        work = self.state * (1 + self.writes + len(self.queries)) / _SCALAR_RATE
        return self.steps * max(work, _STEP_WITH_SUM if self.queries else _STEP)

    def contractions(self, chunk: int | None) -> float:
        recurrence, steps = self.recurrence, self.steps
        # How many earlier steps each step meets. In one long chunk, the tiles above the diagonal are skipped.
        reach = min(chunk or steps, ((chunk or steps) + DEFAULT_CHUNK) / 2)
        passes = self.writes * bool(chunk or recurrence.wants_final)
        passes += len(self.queries) * bool(chunk or not recurrence.starts_from_zero)
        seconds = _LAUNCH + steps * self.state * passes / self.matrix_rate
        seconds += sum(steps * reach * self._pair(readout, query) for readout, query in self.queries)
        if self.queries or chunk:
            seconds += steps / DEFAULT_CHUNK * _STEP_WITH_SUM
        if chunk and (chunk > DEFAULT_CHUNK or any(self._is_wide(readout) for readout in recurrence.readouts)):
            seconds += steps / chunk * self.state * _ROUND_TRIP / _BYTE_RATE
        return seconds + (self._decays(chunk or steps) if recurrence.decays else 0.0)

    def _is_wide(self, readout: Readout) -> bool:
        return points(readout.tensor.over, self.sizes) > _WIDEST_KEY_IN_REGISTERS

    def _pair(self, readout: Readout, query: Query) -> float:
        """What one pair of steps costs a query."""
        total, t = readout.tensor, self.recurrence.t
        decay = substitute(self.recurrence.decay, query.at)
        seconds = 0.0
        for write in self.recurrence.writes:
            parts = [*query.weight.parts, decay, *(substitute(side, query.at) for side in write.sides)]
            scored = free_in(part for part in parts if not part.free.isdisjoint(total.over)) - {t}
            pairs = scored - set(total.over)
            inner = points(scored, self.sizes) / (
                self.matrix_rate if decay.free.isdisjoint(total.over) else _SCALAR_RATE
            )
            is_matrix = decay.free - {t} <= scored
            outer = points([*total.axes[1:], *write.over], self.sizes) / (
                self.matrix_rate if is_matrix else _SCALAR_RATE
            )
            stored = points(pairs, self.sizes) * _ROUND_TRIP / _BYTE_RATE if self._is_wide(readout) else 0.0
            seconds += inner + outer + stored
        return seconds

    def _decays(self, chunk: int) -> float:
        decay, t = self.recurrence.decay, self.recurrence.t
        entries = points(decay.free - {t}, self.sizes) * chunk * (self.steps if t in decay.free else chunk)
        return _LAUNCH + chunk * _STEP + entries * _ROUND_TRIP / _BYTE_RATE
