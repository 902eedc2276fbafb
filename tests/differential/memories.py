"""Scans over a memory of keys and values: delta rules of any rank, with decays along any of its axes.

Keys are no longer than 1, and strengths and decays lie between 0 and 1, so no step grows an error in the state.
"""

import math
import re

from hypothesis import strategies as st

from tests.differential.programs import EXACT_BITS, SIZES, Writer, case_of
from tests.differential.terms import Tensor, Term, binders

_MOST_STATE = 1200
# Each maps a gate between -1 and 1 to a decay.
DECAYS = (
    "exp({} * 0.25 - 0.25)",
    "sigmoid({} + 2.0)",
    "exp(-softplus({}))",
    "(1.0 - 0.25 * {} ** 2)",
    "exp(-exp({} - 2.0))",
    "exp({} * 15.0 - 15.0)",
    "({} * 0.5 + 0.5)",
)


class Memory:
    """Writes one such scan with `writer`."""

    def __init__(self, writer):
        self.writer, self.step = writer, writer.new_axes(1)
        axes = writer.new_axes(writer.pick(2, 3), most=_MOST_STATE)
        self.key, self.value, *self.batch = axes
        first = writer.pick(*range(len(axes)))
        names = writer.pick(list, lambda names: names[::-1])([*axes][first:] + [*axes][:first])
        self.axes = {name: axes[name] for name in names}
        self.state = writer._state(self.axes, 8 * writer.points(self.step.values()) + 8)
        self.old = self.state.at(names).text

    def _own(self, *names):
        return {name: self.axes[name] for name in (*self.batch, *names)}

    def _token(self, axes):
        """Values between -1 and 1 that each step reads."""
        return self.writer.read("float", {**self.step, **axes}, whole=True).within(1).text

    def _key(self, rank):
        length = self.writer.points([self.axes[self.key]])
        return f"({self._token(self._own(self.key) | rank)} * {1 / math.sqrt(length):.4f})"

    def _decay(self):
        def factor(names):
            return self.writer.pick(*DECAYS).format(self._token(self._own(*names)))

        factors = self.writer.pick([()], [[self.key]], [[self.value]], [], [[self.key], ()], [[self.key], [self.value]])
        return " * ".join(map(factor, factors)) or self.writer.pick("1.0", "0.9")

    def _decayed(self):
        decayed = self.writer.pick("{0} * {1}", "{1} * {0}").format(self._decay(), self.old)
        return f"where({self.writer.condition(self.step, 0)}, {decayed}, 0.0)" if self.writer.chance(6) else decayed

    def _recalled(self, probe, rank):
        """What the state holds for the probe, in place or through a statement of its own."""
        writer, twin, kept = self.writer, self.writer.name("i"), self._own(self.value) | rank
        product = re.sub(rf"\b{self.key}\b", twin, f"{probe} * {self.old}")
        text = f"sum{binders({twin: self.axes[self.key]})}({product})"
        if writer.chance(3):
            return text
        recalled = Tensor(Term(writer.name("u"), math.inf), tuple(kept.values()), "float")
        writer._assign(recalled, kept, text)
        return recalled.at(list(kept)).text

    def _write(self):
        """One write, with a decay before the state is probed, after it, or not at all."""
        writer, kept = self.writer, self.old
        when = writer.pick("before", "after", "never")
        if when == "before":
            writer._assign(self.state, self.axes, self._decayed())
        elif when == "after":
            kept = self._decayed()
        rank = {writer.name("i"): writer.pick("2", "4")} if writer.chance(4) else {}
        key, value = self._key(rank), self._token(self._own(self.value) | rank)
        form = writer.pick("delta", "multiplied out", "plain", "own probe")
        if form == "plain":
            written = f"{key} * {value}"
        elif form == "own probe":  # Nothing ties this probe to the key, so the two parts share the bound of 1.
            kept, recalled = f"0.75 * {kept}", self._recalled(self._key(rank), rank)
            written = f"0.25 * {self._key(rank)} * {recalled} + {key} * {value}"
        else:
            strength, recalled = f"sigmoid({self._token(self._own() | rank)})", self._recalled(key, rank)
            spelling = "{0} * {1} * ({2} - {3})" if form == "delta" else "{1} * {2} * {0} - {3} * {0} * {1}"
            written = spelling.format(strength, key, value, recalled)
        writer._assign(
            self.state, self.axes, f"{kept} + mean{binders(rank)}({written})" if rank else f"{kept} + {written}"
        )

    def write(self):
        """Returns the stacked read-outs."""
        writer, writes = self.writer, self.writer.pick(1, 1, 1, 1, 2)
        read_after = writer.pick(*reversed(range(writes + 1)), writes)
        with writer.scan(self.step):
            for done in range(writes + 1):
                if done == read_after:
                    stack = writer._read_out(self.state, self.axes, self.step, along=self.key)
                if done < writes:
                    self._write()
        writer.tensors += [self.state, stack]
        if writer.chance(2):
            writer.export(self.state)
        return stack


class _MemoryWriter(Writer):
    def statement(self):
        return Memory(self).write()


@st.composite
def memory_cases(draw, precision="f32", sizes=SIZES):
    writer = _MemoryWriter.with_drawn_sizes(draw, sizes, EXACT_BITS[precision])
    return case_of(writer, precision, most_statements=1)
