"""The products of a decay between the steps of a chunk.

A decay that varies along an axis of a matrix product cannot weigh pairs of steps, so it is split in two at an anchor
between them. Level 0 anchors at the chunk's middle and serves the pairs that lie on either side of it, level 1 does
the same within each half, and so on:

    decay(j -> i) = decay(j -> anchor) * decay(anchor -> i)

Numerical condition: nothing is divided, so any gate is exact. Where a chunk's gates are mild, one level serves all the
pairs of its blocks instead, and one of the two factors is then above 1. That is decided on the device for each chunk,
and keeps the factors within e^40, or e^4 in f16.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from dragonc.ir.nodes import Apply, Axis, Const, Expr, unlikely
from dragonc.ir.scalars import TRUE, all_of, apply, guarded, promote, sum_of, where
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.tensors import is_inlinable, outline, reduction, unfold
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType, Kind
from dragonc.rewrite.products import ProductChain, flatten
from dragonc.rewrite.scans.chunks import Chunks, State, Sweep

_WITHIN_CHUNK = ScanForm(ScanKind.WITHIN_CHUNK, "the decays within a chunk")
# In f32, the exponential of this is 0.
_LEAST_GATE = -128.0
# In a chunk of up to this many steps, f32 holds every sum of gates that are multiples of the grain.
_LONGEST_EXACT_CHUNK, _GRAIN = 256, 2.0**-8
_DEEPEST_SPELLING = 6


@dataclass(frozen=True)
class Rate:
    """One factor of a step's decay. `along` are the key or value axes along which it varies."""

    value: Expr
    along: tuple[Axis, ...]


@dataclass(frozen=True)
class Split:
    """The sum over `levels` of `row * column`, where `used` and `pairs` hold, is part of the decay from `j` to `i`."""

    levels: tuple[Axis, ...]
    used: Expr
    pairs: Expr
    row: Expr
    column: Expr

    def changed(self, change: Callable[[Expr], Expr]) -> "Split":
        return Split(self.levels, *map(change, (self.used, self.pairs, self.row, self.column)))


class Decay(ABC):
    """Its results are expressions over the chunk `c`, the steps `i` and `j`, and `axes`.

    With `through`, a decay up to step `i` includes that step's own.
    """

    def __init__(self, rate: Rate, chunks: Chunks, scope: Sequence[Axis], name: str) -> None:
        self.chunks, self.name, self.along = chunks, name, rate.along
        self.axes = tuple(axis for axis in scope if axis in rate.value.free)
        self.changes = chunks.t in rate.value.free

    def scope(self, *middle: Axis) -> tuple[Axis, ...]:
        """Return the axes of a tensor of such decays, with those of the matrix products last."""
        return (*(axis for axis in self.axes if axis not in self.along), *middle, *self.along)

    @abstractmethod
    def whole(self) -> Expr: ...

    @abstractmethod
    def to_end(self) -> Expr:
        """From step `j`."""

    @abstractmethod
    def from_start(self, through: bool) -> Expr: ...

    @abstractmethod
    def between(self, through: bool) -> Expr:
        """From step `j` to step `i`. It may be anything if `j` does not precede `i`."""

    @abstractmethod
    def splits(self, through: bool) -> list[Split]:
        """Return parts that add up to the decay between every two steps."""

    def slopes(self, through: bool) -> tuple[Expr, Expr] | None:
        """Return two factors of 1 that have the slopes of the rows and of the columns, if all levels share them."""
        return None

    def slope_at_end(self) -> Expr:
        """Return a factor of 1 with the slope that a column's lacks to be that of the decay to the end."""
        raise NotImplementedError


def decay_of(rate: Rate, chunks: Chunks, scope: Sequence[Axis], name: str, pads: tuple[bool, bool]) -> Decay:
    """`pads` says whether a constant decay must spare the last chunk's padding: for the start, and for the end."""
    is_short = chunks.length is not None and chunks.length <= _LONGEST_EXACT_CHUNK
    if is_short and (gate := summable_gate(rate, chunks.t)):
        return _SummedGates(gate, rate, chunks, scope, name)
    return _RunningProducts(rate, chunks, scope, name, pads)


def summable_gate(rate: Rate, t: Axis) -> Expr | None:
    return _logarithm(rate.value) if t in rate.value.free else None


def _logarithm(rate: Expr, depth: int = _DEEPEST_SPELLING) -> Expr | None:
    """Return the logarithm of a decay whose spelling shows one. A logarithm that is computed has no slope at 0."""
    parts = [_logarithm(operand, depth - 1) if depth else None for operand in rate.operands]
    match rate, parts:
        case Const(value), _ if value > 0:
            return Const(math.log(value))
        case Apply("exp", (gate,)), _:
            return gate
        case Apply("sigmoid", (x,)), _:
            return apply("logsigmoid", x)
        case Apply("sub", (Const(1.0), other)), _:
            other = unfold(other) if is_inlinable(other) else other
            return apply("logsigmoid", -other.args[0]) if isinstance(other, Apply) and other.op == "sigmoid" else None
        case Apply("mul" | "div" as op), [Expr() as a, Expr() as b]:
            return a + b if op == "mul" else a - b
        case Apply("pow", (_, exponent)), [Expr() as base, _]:
            return base * exponent
        case Apply("add", (Apply("where", (condition, a, Const(0))), Apply("where", (opposite, b, Const(0))))), _:
            yes, no = (_logarithm(branch, depth - 1) if depth else None for branch in (a, b))
            return where(condition, yes, no) if yes and no and opposite is apply("not", condition) else None
        case Apply("where", (condition, *_)), [_, Expr() as a, Expr() as b]:
            return where(condition, a, b)
    return _logarithm(unfold(rate), depth - 1) if depth and is_inlinable(rate) else None


def rates_of(decays: Sequence[ProductChain], groups: Sequence[Sequence[Axis]]) -> tuple[Rate, ...]:
    """Return a sum of decays as factors: one for each group of axes that it varies along, and one for the rest."""
    whole = promote(sum_of(decay.value for decay in decays), Kind.FLOAT)
    rest, factors = flatten(whole, is_inlinable), []
    for group in groups:
        own, rest = rest.partition(lambda part: not part.free.isdisjoint(group))  # noqa: B023
        factors += [own.value] * bool(own.parts)
    factors += [rest.value] * bool(rest.parts)
    axes = [axis for group in groups for axis in group]
    values = [promote(factor, Kind.FLOAT) for factor in factors] if factors[1:] else [whole]
    return tuple(Rate(value, tuple(a for a in axes if a in value.free)) for value in values if value is not Const(1.0))


class _Levels:
    """Level `level` cuts a chunk into blocks. The last level's blocks are single steps."""

    def __init__(self, chunks: Chunks, level: Expr) -> None:
        assert chunks.length is not None
        self.chunks, self.level, self.last = chunks, level, chunks.length.bit_length() - 1
        self.half = apply("shift_right", chunks.length // 2, level)

    def block(self, step: Expr) -> Expr:
        return self.level if self.level is Const(0) else apply("shift_right", step, self.last - self.level)

    @property
    def same_block(self) -> Expr:
        return apply("eq", self.block(apply("bit_xor", self.chunks.i, self.chunks.j)), 0)

    def is_late(self, step: Expr) -> Expr:
        """Return whether it lies in the half of its block that runs later."""
        return apply("eq" if self.chunks.scan.reverse else "ne", apply("bit_and", step, self.half), 0)

    def anchor(self, step: Expr) -> Expr:
        """Return the step of its block after which the later half runs."""
        first = self.level if self.level is Const(0) else apply("shift_left", self.block(step), self.last - self.level)
        return first + (self.half if self.chunks.scan.reverse else apply("maximum", self.half - 1, 0))


class _SummedGates(Decay):
    """Every decay is the exponential of a difference between running sums of the gates."""

    def __init__(self, gate: Expr, rate: Rate, chunks: Chunks, scope: Sequence[Axis], name: str) -> None:
        super().__init__(rate, chunks, scope, name)
        precision = chunks.precision
        self.widest_exponent = 4.0 if precision is DType.F16 else 40.0
        self.gate = chunks.at_step(apply("maximum", gate, _LEAST_GATE), chunks.i, self.axes, f"{name}_gate")
        # Sums of the coarse parts are exact, so a steep gate does not blur the differences between later steps.
        coarse = apply("round", self.gate / _GRAIN) * _GRAIN
        self.parts = [self.gate] if precision.bits == 16 else [coarse, self.gate - coarse]

    @cached_property
    def _sweep(self) -> Sweep:
        chunks, size = self.chunks, apply("abs", self.gate)
        scope = self.scope(chunks.c)

        def running(name: str, op: str, term: Expr) -> State:
            return State(
                name, scope, Const(0.0), lambda at, so_far: apply(op, so_far, substitute(term, {chunks.i: at}))
            )

        sums = [running(f"{self.name}_elapsed", "add", part) for part in self.parts]
        extents = [running(f"{self.name}_span", "add", size), running(f"{self.name}_steepest", "maximum", size)]
        return chunks.sweep(f"{self.name}_step", chunks.i, [*sums, *extents], _WITHIN_CHUNK)

    @cached_property
    def _sums(self) -> list[Expr]:
        """The parts of the sum of the gates up to and including step `i`. Few are cheaper summed side by side."""
        chunks = self.chunks
        if self.along:
            return [self._sweep.at_step(position, after=True) for position in range(len(self.parts))]
        terms = (guarded(chunks.precedes(True), substitute(part, {chunks.i: chunks.j})) for part in self.parts)
        scope, note = (*self.axes, chunks.c, chunks.i), chunks.note(f"{self.name}_elapsed")
        return [reduction("sum", [chunks.j], term, scope, note) for term in terms]

    def _at(self, step: Expr) -> list[Expr]:
        """Before the first step the reads are out of range, and give 0."""
        return [substitute(part, {self.chunks.i: step}) for part in self._sums]

    def _up_to_row(self, through: bool) -> list[Expr]:
        i = self.chunks.i
        return self._at(i if through else i + 1 if self.chunks.scan.reverse else i - 1)

    def whole(self) -> Expr:
        return apply("exp", sum_of(self._at(self.chunks.last_step)))

    def to_end(self) -> Expr:
        j, last = self.chunks.j, self.chunks.last_step
        return _exponential(apply("not", self.chunks.ends_chunk(j)), self._at(last), self._at(j))

    def from_start(self, through: bool) -> Expr:
        return apply("exp", sum_of(self._up_to_row(through)))

    def between(self, through: bool) -> Expr:
        i, j = self.chunks.i, self.chunks.j
        early, late = (i, j) if self.chunks.scan.reverse else (j, i)
        return _exponential(apply("lt", early + int(not through), late), self._up_to_row(through), self._at(j))

    def splits(self, through: bool) -> list[Split]:
        """Most chunks need only the first level. It stands apart, so that a kernel can run it without a loop."""
        level = self.chunks.level
        first = Split((), TRUE, *self._level(Const(0), through))
        return [first, Split((level,), unlikely(apply("lt", level, self._depth)), *self._level(level + 1, through))]

    def slopes(self, through: bool) -> tuple[Expr, Expr]:
        row, column = sum_of(self._up_to_row(through)), -sum_of(self._at(self.chunks.j))
        return apply("ste", 1.0, row), apply("ste", 1.0, column)

    def slope_at_end(self) -> Expr:
        return apply("ste", 1.0, sum_of(self._at(self.chunks.last_step)))

    def _level(self, level: Expr, through: bool) -> tuple[Expr, Expr, Expr]:
        """Return which pairs share a block, and the factors of rows and of columns."""
        chunks, levels = self.chunks, _Levels(self.chunks, level)
        is_last, has_halves = apply("eq", level, self._depth), apply("lt", levels.level, levels.last)

        def anchor(step: Expr) -> list[Expr]:  # It cancels between the two factors.
            return [chunks.detached(part) for part in self._at(levels.anchor(step))]

        def factor(is_served: Expr, later: list[Expr], earlier: list[Expr]) -> Expr:
            used = apply("or", is_last, is_served)
            return guarded(used, _exponential(all_of([used, has_halves]), later, earlier))

        row = factor(levels.is_late(chunks.i), self._up_to_row(through), anchor(chunks.i))
        column = factor(apply("not", levels.is_late(chunks.j)), anchor(chunks.j), self._at(chunks.j))
        return levels.same_block, row, column

    @cached_property
    def _depth(self) -> Expr:
        """The first level of each chunk whose blocks are mild enough for a quotient."""
        levels = _Levels(self.chunks, Const(0))
        chunks, note = self.chunks, self.chunks.note(f"{self.name}_depth")
        span, steepest = (self._sweep.at_end(len(self.parts) + position) for position in range(2))
        spreads = (apply("minimum", span, steepest * 2.0**half) for half in range(levels.last))
        rough = sum_of(apply("lt", self.widest_exponent, spread) for spread in spreads)
        scope = (*self.axes, chunks.c)
        deepest = reduction("max", self.along, rough, scope, note)
        # Only a stored value can bound the loop over the levels.
        return outline(apply("minimum", deepest, levels.last), scope, note, keep=True)


def _exponential(apart: Expr, later: Sequence[Expr], earlier: Sequence[Expr]) -> Expr:
    """Where no step lies between the two, the decay is 1 by itself, with no gradients that must cancel."""
    return apply("exp", guarded(apart, sum_of(a - b for a, b in zip(later, earlier, strict=True))))


class _RunningProducts(Decay):
    """Nothing is divided or subtracted, so a decay of 0 or below is exact, and so is its gradient."""

    def __init__(self, rate: Rate, chunks: Chunks, scope: Sequence[Axis], name: str, pads: tuple[bool, bool]) -> None:
        super().__init__(rate, chunks, scope, name)
        self.rate, (self.pads_start, self.pads_end) = rate.value, pads
        self._sweeps(False)  # This gives the plain name to a scan that serves both purposes.

    def _rate(self, padding_matters: bool) -> Expr:
        """A constant decay is the same in every chunk, unless the last one must be padded with identity steps.

        It still ends with a scan that is shorter than one chunk, or the padding would raise it to powers that overflow.
        """
        if padding_matters or self.changes:
            return self.chunks.decay_at(self.rate, self.chunks.i, self.axes, f"{self.name}_rate")
        return where(apply("lt", self.chunks.i, self.chunks.t.size), self.rate, 1.0)

    def _sweeps(self, padding_matters: bool) -> tuple[Sweep, Sweep]:
        name = f"{self.name}_padded" if padding_matters else self.name
        return self.chunks.decay_products(self._rate(padding_matters), self.axes, name, _WITHIN_CHUNK)

    def whole(self) -> Expr:
        return self._sweeps(self.pads_start or self.pads_end)[0].at_end(0)

    def to_end(self) -> Expr:
        return self._sweeps(self.pads_start or self.pads_end)[1].at_end(0)

    def from_start(self, through: bool) -> Expr:
        return self._sweeps(self.pads_start)[0].at_step(0, through)

    def between(self, through: bool) -> Expr:
        return self._sweeps(False)[1].at_step(0, through)

    def splits(self, through: bool) -> list[Split]:
        chunks, levels = self.chunks, _Levels(self.chunks, self.chunks.level)
        rate, i = self._rate(False), chunks.i
        scope = (chunks.level, *self.scope(*[chunks.c] * (chunks.c in rate.free)))

        def restarting(name: str, backwards: bool, restarts: Expr) -> Sweep:
            def update(step: Expr, entry: Expr) -> Expr:
                return where(substitute(restarts, {i: step}), 1.0, entry * substitute(rate, {i: step}))

            state = State(f"{self.name}_{name}", scope, Const(1.0), update)
            return chunks.sweep(f"{state.name}_step", i, [state], _WITHIN_CHUNK, backwards)

        following = levels.anchor(i) + (-1 if chunks.scan.reverse else 1)
        row = restarting("since_anchor", False, apply("eq", i, levels.anchor(i))).at_step(0, through)
        column = restarting("to_anchor", True, apply("eq", i, following)).at_step(0)
        is_single = apply("eq", levels.level, levels.last)
        row = where(is_single, 1.0, guarded(levels.is_late(i), row))
        column = where(is_single, 1.0, guarded(apply("not", levels.is_late(i)), column))
        return [Split((chunks.level,), TRUE, levels.same_block, row, substitute(column, {i: chunks.j}))]
