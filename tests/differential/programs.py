"""Random valid programs, with their arguments."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import strategies as st

from tests.differential.expressions import FUNCTIONS, Expressions
from tests.differential.scope import MOST_POINTS, shrinkable
from tests.differential.terms import Tensor, Term, binders, subscript

SIZES = (3, 5, 2, 17, 1, 8, 33, 16, 70, 4, 64, 130, 0, 7, 20, 40)
# How many bits a value may have for every target to hold it exactly, in each working precision.
EXACT_BITS = {"f32": 22, "f16": 10, "bf16": 7}
_MOST_STATE = 1200


@dataclass(frozen=True)
class Case:
    """The op `main` of `source`. `chunk` overrides the cost model, which seldom chunks scans this small.

    `shake` seeds random prices for the scheduler. A hard case is held to the error of its own formula in f32.
    With `follows_data`, rows are sorted and tiles are listed at sizes where that would not pay.
    """

    source: str
    results: tuple
    sizes: dict
    arguments: dict = field(repr=False)
    precision: str = "f32"
    chunk: int | str | None = None
    through_autograd: bool = False
    knowledge: str = "fixed"
    shake: int | None = None
    is_hard: bool = False
    follows_data: bool = False
    specialises_warps: bool = False

    def __str__(self):
        settings = f"{self.precision}, chunk={self.chunk}, through_autograd={self.through_autograd}, shake={self.shake}"
        shapes = {name: np.shape(value) for name, value in self.arguments.items()}
        return f"# {self.sizes} ({self.knowledge}), {settings}\n# {shapes}\n{self.source}"


class Writer(Expressions):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lines, self.callees, self.results, self.indent = [], [], {}, "    "

    def define(self, axes, term, kind="float", name=None):
        """Writes a statement. The tensor comes into scope."""
        tensor = Tensor(replace(term, text=name or self.name("v")), tuple(axes.values()), kind)
        self.lines.append(f"{self.indent}{tensor.entry.text}{binders(axes)} = {term.text}")
        self.tensors.append(tensor)
        return tensor

    @shrinkable
    def perhaps_statement(self):
        return self.statement() if self.chance(2) else None

    def statement(self):
        forms = [self.map, self.map, self.product, self.linear_scan, self.general_scan, self.attention, self.call]
        return self.pick(*forms, self.scatter, self.normalise, self.running, *[self.discrete] * bool(self.exact_bits))()

    def map(self):
        axes = self.new_axes(self.pick(1, 2, 2, 3, 0))
        return self.define(axes, self.real(axes, self.pick(1, 2, 3)).within(256))

    def product(self):
        axes = self.new_axes(self.pick(2, 2, 3, 1))
        return self.define(axes, self._contraction(axes, 1, False).within(256))

    def discrete(self):
        axes = self.new_axes(self.pick(1, 2, 3, 0))
        if self.chance(4):
            return self.define(axes, Term(self.condition(axes, 2), 1, 0), "bool")
        return self.define(axes, self.integer(axes, 2), "int")

    def scatter(self):
        axes = self.new_axes(self.pick(1, 2))
        over = self.new_axes(1, axes.values(), MOST_POINTS)
        (first, *_), (edge,) = axes, over
        destination = self.parameter("int", over.values()).at([edge]).text
        value = self.real({**over, **{i: axes[i] for i in axes if i != first or self.chance(4)}}, 1)
        return self.define(axes, self.summed(over, value.spelled(f"where({destination} == {first}, {{}}, 0.0)")))

    def normalise(self):
        axes = self.new_axes(self.pick(2, 1, 3))
        *rows, column = axes
        outer, over = {i: axes[i] for i in rows}, binders({column: axes[column]})
        if not self.size(axes[column]):
            return self.map()
        x = self.define(axes, self.real(axes, 1).within(4)).at(list(axes))
        mean = self.define(outer, x.spelled(f"mean{over}({{}})")).at(rows).text
        scale = f"rsqrt(mean{over}(({x.text} - {mean}) ** 2) + 0.5)"
        return self.define(axes, Term(f"({x.text} - {mean}) * {scale}", 12))

    def attention(self):
        """Weights over pairs of positions, normalised by softmax or by their L1 norm."""
        batch = self.new_axes(self.pick(0, 1), most=5)
        rows = {**batch, **self.new_axes(1, batch.values())}
        (t, length), s = list(rows.items())[-1], self.name("i")
        pairs, over = {**rows, s: length}, {s: length}
        raw = self._contraction(pairs, 0, False).within(32)
        mask = self.pick("", f"{s} <= {t}", f"{s} <= {t} and {t} - {s} < 19", f"{s} >= {t}")
        with self.hidden():
            if self.chance(3):
                raw = raw.spelled(f"where({mask}, tanh({{}}), 0.0)" if mask else "tanh({})")
                weight = self.define(pairs, raw).at(list(pairs)).text
                total = f"sum{binders(over)}({weight} ** 2) + 1.0"
            else:
                score = self.define(pairs, raw.spelled(f"where({mask}, {{}}, -inf)") if mask else raw).at(list(pairs))
                top = self.define(rows, score.spelled(f"max{binders(over)}({{}})")).at(list(rows)).text
                weight = self.define(pairs, score.spelled(f"exp({{}} - {top})")).at(list(pairs)).text
                total = f"sum{binders(over)}({weight})"
            total = self.define(rows, Term(total, 1)).at(list(rows)).text
        width = self.new_axes(1, pairs.values(), MOST_POINTS)
        value = self.read("float", {**batch, **over, **width}, whole=True)
        return self.define({**rows, **width}, Term(f"sum{binders(over)}({weight} / {total} * {value.text})", 8))

    @contextmanager
    def hidden(self):
        """The tensors defined inside do not stay in scope."""
        before = list(self.tensors)
        yield
        self.tensors = [t for t in self.tensors if t in before or t.entry.text in self.declarations]

    @contextmanager
    def scan(self, step):
        self.lines.append(f"    scan {binders(step)[1:-1]}{self.pick('', '', ' reverse')} {{")
        self.indent *= 2
        with self.hidden():
            yield
        self.indent = "    "
        self.lines.append("    }")

    def _state(self, axes, bound):
        """A carry. It stays out of scope, so that only the recurrence feeds it."""
        start = self.real(axes, 0).within(1) if self.chance(2) else Term("0.0", 0)
        self.define(axes, start, name=(name := self.name("s")))
        self.tensors.pop()
        return Tensor(Term(name, bound), tuple(axes.values()), "float")

    def _assign(self, state, axes, text):
        self.lines.append(f"{self.indent}{state.entry.text}{binders(axes)} = {text}")

    def _read_out(self, state, axes, step, along=None):
        """Stacks the state, or its product with a query."""
        value, kept = state.at(list(axes)), dict(axes)
        if along or (axes and not self.chance(4)):
            axis = along or self.pick(*axes)
            over = {axis: kept.pop(axis)}
            query = self.read("float", {**step, **self.some_of(kept, 5), **over}, whole=True)
            value = self.summed(over, query.times(value))
        if self.chance(5):
            value = Term(f"tanh({value.within(4).text})", 1)
        (t, length), names = next(iter(step.items())), list(kept)
        names.insert(self.pick(*range(len(names) + 1)), t)
        name, left = self.name("v"), subscript([i if i == t else f"{i} < {kept[i]}" for i in names])
        self.lines.append(f"{self.indent}{name}{left} = {value.text}")
        return Tensor(replace(value, text=name), tuple(kept.get(i, length) for i in names), "float")

    def _recurrence(self, update, bound):
        step = self.new_axes(1)
        axes = self.new_axes(self.pick(2, 1, 2, 3, 0), most=_MOST_STATE)
        states = [self._state(axes, bound(step)) for _ in range(self.pick(1, 1, 1, 2))]
        with self.scan(step):
            stacks = [self._read_out(states[0], axes, step)] if self.chance(3) else []
            for state, other in zip(states, reversed(states), strict=True):
                self._assign(state, axes, update(state, other, axes, step))
            stacks += [self._read_out(states[-1], axes, step)] if not stacks or self.chance(4) else []
        self.tensors += [*states, *stacks]
        if self.chance(2):
            self.export(states[0])
        return stacks[-1]

    def _write(self, axes, step):
        """An outer product of values that each step reads."""
        *batch, a, b = [None, None, *axes]
        factors = [{**step, **{i: axes[i] for i in [*batch, own] if i}} for own in (a, b)]
        return "{} * {}".format(*(self._factor(own, 1, False, "float").within(1).text for own in factors))

    def linear_scan(self):
        def update(state, other, axes, step):
            old, write = state.at(list(axes)).text, self._write(axes, step)
            gate = self.real(self.pick(step, {}, self.some_of({**step, **axes})), 0).within(1).text
            decay = self.pick(gate, "1.0", f"sigmoid({gate})", f"exp(-softplus({gate}))", "0.9")
            spellings = [f"{decay} * {old} + {write}", f"({old} + {write}) * {decay}", f"{write} - {old} * {decay}"]
            return self.pick(*spellings, f"where({self.condition(step, 0)}, {old}, 0.0) + {write}")

        return self._recurrence(update, lambda step: self.points(step.values()) + 1)

    def running(self):
        """A running sum, product, maximum or minimum, perhaps with resets or skipped steps."""

        def update(state, other, axes, step):
            old, term = state.at(list(axes)).text, self.real({**step, **axes}, 0, exact=True).within(1).text
            new = self.pick(f"{old} + {term}", f"{old} * {term}", f"maximum({old}, {term})", f"minimum({term}, {old})")
            return self.pick(new, *(f"where({self.condition(step, 0)}, {new}, {kept})" for kept in (old, term)))

        return self._recurrence(update, lambda step: self.points(step.values()) + 1)

    def general_scan(self):
        """Every update shrinks an error in the state, or at least does not grow it."""

        def update(state, other, axes, step):
            old, partner = state.at(list(axes)).text, other.at(list(axes)).text
            drive = self.real({**step, **axes}, 1).within(1).text
            form = self.pick("map", *("mix", "delta", "shift") * bool(axes))
            if form == "map":
                return f"0.5 * {old} + 0.4 * sin({partner} + {drive})"
            axis, twin = self.pick(*axes), self.name("i")
            over, count = {twin: axes[axis]}, self.points([axes[axis]])
            moved = other.at([twin if i == axis else i for i in axes]).text
            if form == "shift":
                return f"0.5 * {moved.replace(twin, f'{axis} - 1')} + 0.5 * {drive}"
            if form == "mix":
                weight = self.parameter("float", [axes[axis]] * 2).at([twin, axis]).text
                return f"tanh({drive} + sum{binders(over)}({moved} * {weight}) / {count})"
            key = self.parameter("float", [*step.values(), axes[axis]])
            recalled = f"sum{binders(over)}({key.at([*step, twin]).text} * {moved}) / {4 * count}"
            return f"0.7 * {old} + {key.at([*step, axis]).text} * (0.1 * {drive} - {recalled})"

        return self._recurrence(update, lambda step: 2)

    def call(self):
        """Calls a new op, which shares this op's arguments and passes some of them through a statement."""
        callee = Writer(self.draw, self.sizes, self.rng, self.exact_bits)
        callee.serials = self.serials
        result = self.pick(callee.map, callee.product, callee.linear_scan)()
        result, name = callee.export(result, narrowing=False), self.name("callee")
        self.callees.append(callee.text(name))
        passed = {parameter: parameter for parameter in callee.arguments}
        self.declarations |= {parameter: callee.declarations[parameter] for parameter in passed}
        self.arguments |= callee.arguments
        self.anchored |= callee.anchored
        for tensor in callee.tensors:
            if tensor.entry.text in passed and tensor.kind == "float" and self.chance(3):
                axes = {self.name("i"): dim for dim in tensor.dims}
                passed[tensor.entry.text] = self.define(axes, tensor.at(list(axes)).spelled("-{}")).entry.text
        arguments = ", ".join(f"{parameter}={value}" for parameter, value in passed.items())
        self.lines.append(f"    {', '.join(callee.results)} = {name}({arguments})")
        self.tensors.append(result)
        return result

    def export(self, tensor, narrowing=True):
        """Makes the tensor a result, through a copy if that is to narrow or pack it."""
        element, dims = {"float": "float", "int": "i32", "bool": "bool"}[tensor.kind], list(tensor.dims)
        if tensor.kind == "int" and narrowing and dims and self.chance(2):
            axes = {self.name("i"): dim for dim in dims}
            tensor, element = self.define(axes, tensor.at(list(axes)), "int"), self.pick("i8", "u8", "i4", "u2")
            self.tensors.pop()
            if element[1] != "8" or self.chance(2):
                axis = self.pick(*reversed(range(len(dims))))
                dims[axis] = f"packed {dims[axis]}"
        self.results[tensor.entry.text] = f"{element}{subscript(dims)}"
        return tensor

    def text(self, name):
        self.anchor_sizes("\n".join(self.lines))
        ordered = sorted(self.declarations.items(), key=lambda item: "=" in item[1])
        parameters, results = (", ".join(map(": ".join, part)) for part in (ordered, self.results.items()))
        return "\n".join([*self.callees, f"op {name}({parameters}) -> ({results}) {{", *self.lines, "}"])


@st.composite
def cases(draw, precision="f32", smooth=False, sizes=SIZES):
    """With `smooth`, programs have no kinks and no `ste`, so that finite differences can check their gradients."""
    return case_of(Writer.with_drawn_sizes(draw, sizes, 0 if smooth else EXACT_BITS[precision]), precision)


def case_of(writer, precision, most_statements=4):
    for tensor in [*filter(None, [writer.perhaps_statement() for _ in range(most_statements - 1)]), writer.statement()]:
        is_read = len(re.findall(rf"\b{tensor.entry.text}\b", "\n".join(writer.lines))) > 1
        if not is_read or writer.chance(4):
            writer.export(tensor)
    text = writer.text("main")
    source = "\n".join([*(definition for name, definition in FUNCTIONS.items() if name in text), text])
    chunk = writer.pick(None, 16, "quadratic", 32) if "scan" in source else None
    knowledge = writer.pick("fixed", "bucketed", "no limit")
    results, through_autograd = tuple(writer.results), writer.chance(2)
    return Case(source, results, writer.sizes, writer.arguments, precision, chunk, through_autograd, knowledge)
