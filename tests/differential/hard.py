"""Random programs that are sound as written but easy to spoil, with inputs that would show it."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.differential.programs import SIZES, Writer, case_of
from tests.differential.scope import MOST_POINTS
from tests.differential.terms import Term, binders

_EXTREMES = (1e20, 1e-25, 3e37, 1e-36, 1e12)


class HardWriter(Writer):
    """Its programs are smooth, since a jump would magnify any rounding beyond measure."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.hardened = set()

    def statement(self):
        forms = [self.pairwise, self.rescaled, self.padded, self.centred, self.skipping_scan, self.floored]
        return self.pick(*forms, *[super().statement] * 4)()

    def argument(self, axes, change):
        """A parameter that only its own statement reads. `change` turns its values, from -1 to 1, into hard ones."""
        name, dims = self.name("x"), list(axes.values())
        values = self.rng.uniform(-1, 1, [self.size(dim) for dim in dims])
        self.declarations[name], self.arguments[name] = f"float[{', '.join(dims)}]", np.float32(change(values))
        self.anchored.update(dims)
        self.hardened.add(name)
        return lambda *indices: f"{name}[{', '.join(indices or axes)}]"

    def named(self, axes, text):
        """The text itself, or a read of a statement of its own."""
        if self.chance(2):
            return f"({text})"
        with self.hidden():
            return self.define(axes, Term(text, 1)).at(list(axes)).text

    def offset(self, values):
        return values + self.pick(1e3, 1e5, -3e4)

    def near_duplicates(self, values):
        return values[:1] + values * self.pick(1e-5, 0, 1e-3) if values.ndim else values

    def extreme(self, values):
        return values * self.pick(*_EXTREMES)

    def harden_arguments(self):
        change = self.pick(self.offset, self.near_duplicates, self.extreme)
        for name, values in self.arguments.items():
            if values.dtype.kind == "f" and name not in self.hardened and self.chance(2):
                self.arguments[name] = np.asarray(change(values), np.float32)

    def pairwise(self):
        """A weighted sum of the differences between rows."""
        axes = self.new_axes(2, most=1200)
        (i, rows), (d, width), j, e = *axes.items(), self.name("i"), self.name("i")
        x = self.argument(axes, self.pick(self.offset, self.near_duplicates, np.asarray))
        if self.chance(2):
            with self.hidden():
                derived = self.define(axes, Term(self.pick(f"{x()} * 0.7", f"{x()} / 3", f"{x()} * 1.1 + 0.3"), 1))
            x = lambda *indices: derived.at(indices).text  # noqa: E731
        pairs = {i: rows, j: rows}
        square = f"sum[{e} < {width}](({x(i, e)} - {x(j, e)}) ** 2)"
        given = self.argument(pairs, np.asarray)()
        weight = self.pick("/ (sqrt({} + 1e-20) + 1e-8)", "* exp(-{})", f"* {given}", f"* ({given} + {{}})")
        weight = weight.format(self.named(pairs, square))
        apart = self.pick(f"{x(i, d)} - {x(j, d)}", f"-{x(j, d)} + {x(i, d)}", f"0.5 * {x(i, d)} - 0.5 * {x(j, d)}")
        term = f"{self.named({**pairs, d: width}, apart)} {weight}"
        term = self.pick(term, f"where({j} < {i}, {term}, 0.0)", f"{term} / 7")
        return self.define(axes, Term(f"sum[{j} < {rows}]({term})", 1))

    def rescaled(self):
        """A product of operands that only their scales keep in range."""
        axes = self.new_axes(self.pick(2, 1))
        over = self.new_axes(1, axes.values(), MOST_POINTS)
        if not all(map(self.size, over.values())):
            return self.map()
        scale, sides = self.pick(*_EXTREMES), []
        for i in [*axes, *axes][: self.pick(2, 2, 1)]:
            row, own = {i: axes[i]}, {i: axes[i], **over}
            x = self.argument(own, lambda values: values * scale)()
            top = self.named(row, self.pick(f"max{binders(over)}(abs({x}))", f"max{binders(over)}(abs({x})) * 2"))
            spellings = [f"{x} / {top}", f"{x} * {self.named(row, f'1 / {top}')}", f"{x} * {1 / scale!r}"]
            sides.append(self.named(own, self.pick(*spellings, *[x] * bool(sides))))
        return self.define(axes, Term(f"sum{binders(over)}({' * '.join(sides)})", 1))

    def centred(self):
        """A product with values that are centred, or scaled, group by group."""
        axes = self.new_axes(self.pick(1, 2), most=40)
        over = self.new_axes(1, axes.values())
        (k,), (*_, last) = over, axes
        change = self.pick(lambda values: values + 1e4, lambda values: values * 1e20, lambda values: values * 1e-25)
        x, shared = (
            self.argument(over, change)(),
            self.argument(over, lambda values: change(1 + values / 9))(f"{k} // 8"),
        )
        weight = self.argument({last: axes[last], **over}, self.pick(np.asarray, change))()
        operand = self.named(over, f"{x} {self.pick('-', '/')} {shared}")
        return self.define(axes, Term(f"sum{binders(over)}({operand} * {weight})", 1))

    def padding(self, step):
        """A condition on one axis, and a function that makes a parameter that is not finite where it fails."""
        ((s, length),) = step.items()
        count, name = self.size(length), self.name("m")
        if self.chance(2):
            used = self.pick(1, count // 2 + 1, count)
            self.declarations[name], self.arguments[name] = "i32", np.asarray(used, np.int32)
            condition, is_real = self.pick(f"{s} < {name}", f"not ({s} >= {name})"), np.arange(count) < used
        else:
            is_real = (self.rng.random(count) < 0.6) | (np.arange(count) == 0)
            self.declarations[name], self.arguments[name], condition = f"bool[{length}]", is_real, f"{name}[{s}]"
            self.anchored.add(length)
        filler = self.pick(np.nan, np.inf, -np.inf)

        def padded(axes):
            return self.argument({**step, **axes}, lambda values: np.where(is_real, values.T, filler).T)()

        return condition, padded

    def padded(self):
        rows = self.new_axes(1)
        step = self.new_axes(1, rows.values())
        width = self.new_axes(1, [*rows.values(), *step.values()], MOST_POINTS)
        if not all(map(self.size, step.values())):
            return self.map()
        (real, padded), pairs, over = self.padding(step), {**rows, **step}, binders(step)
        key = self.named({**step, **width}, self.pick("{}", "tanh({}) * 0.5", "exp({})").format(padded(width)))
        query = self.argument({**rows, **width}, np.asarray)()
        score = self.named(pairs, f"sum{binders(width)}({query} * {key}) / 4")
        if self.chance(2):
            term = self.pick(score, f"{score} * {padded({})}", f"sin({score})")
            return self.define(rows, Term(f"sum{over}({self.named(pairs, f'where({real}, {term}, 0.0)')})", 1))
        score = self.named(pairs, f"where({real}, {score}, -inf)")
        top = self.named(rows, f"max{over}({score})")
        weight = self.named(pairs, f"exp({score} - {top})")
        total = self.named(rows, f"sum{over}({weight})")
        if self.chance(2):
            return self.define(rows, Term(f"{top} + log({total})", 1))
        value = self.named({**step, **width}, f"where({real}, {padded(width)}, 0.0)")
        return self.define({**rows, **width}, Term(f"sum{over}({weight} / {total} * {value})", 1))

    def skipping_scan(self):
        def update(state, other, axes, step):
            real, padded = self.padding(step)
            old = state.at(list(axes)).text
            write = " * ".join(padded({i: axes[i]}) for i in axes) or padded({})
            advanced = f"{self.pick('1.0', f'sigmoid({padded({})})')} * {old} + {write}"
            return self.pick(f"where({real}, {advanced}, {old})", f"0.9 * {old} + where({real}, {write}, 0.0)")

        return self._recurrence(update, lambda step: 1)

    def floored(self):
        """A norm that is kept from 0, where its own slope is infinite."""
        axes = self.new_axes(2)
        (i, rows), (e, width) = axes.items()
        x = self.argument(axes, lambda values: values * (np.arange(len(values)) % 2)[:, None])()
        norm = self.named({i: rows}, f"sqrt(sum[{e} < {width}]({x} ** 2))")
        floor = self.pick(f"maximum({norm}, 1e-3)", f"clamp({norm}, 1e-3, 1e3)", f"-minimum(-1e-3, -{norm})")
        return self.define(axes, Term(f"{x} / {self.named({i: rows}, floor)}", 1))


@st.composite
def hard_cases(draw, sizes=SIZES):
    writer = HardWriter.with_drawn_sizes(draw, sizes, 0)
    case = case_of(writer, "f32", most_statements=2)
    writer.harden_arguments()
    return replace(case, is_hard=True)
