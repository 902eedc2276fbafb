"""Random expressions. `axes` maps each index in scope to its dimension."""

import math

from tests.differential.scope import MOST_ELEMENTS, MOST_POINTS, Scope, shrinkable
from tests.differential.terms import Term, binders, one_of

FUNCTIONS = {"silu": "fn silu(x) = x * sigmoid(x)", "blend": "fn blend(a, b, w) = a * w + b * (1 - w)"}
# Each of an argument within [-2, 2], with the bound of its result.
SMOOTH = {
    "tanh({})": 1, "sigmoid({})": 1, "exp({})": 7.4, "sin({})": 1, "cos({})": 1, "softplus({})": 2.2, "erf({})": 1,
    "silu({})": 2, "log(3 + {})": 1.7, "log1p(0.25 * {})": 0.7, "sqrt(3 + {})": 2.3, "rsqrt(3 - {})": 1,
    "(1 / (3 + {}))": 1, "({} ** 2)": 4, "((3 + {}) ** -1.5)": 1, "(2 ** {})": 4, "({} / 3)": 0.7,
    "expm1({})": 6.4, "logsigmoid({})": 2.2,
}  # fmt: skip
INDEX_MAPS = (
    "{i} - 1", "{i} + 2", "{dim} - 1 - {i}", "{i} // 2", "{i} // 4", "{i} % 3", "2 * {i} + 1", "{i} - {j}", "{i} + {j}",
    "{i} + 1 - 2 * ({i} % 2)", "({i} + 1) % {dim}", "4 * {i} + {j}", "minimum({i} + 1, {dim} - 1)", "0", "{dim} - 1",
    "({i} - 16) % 12", "({i} - 24) // 12 + 2", "(16 - {i}) + {j}",
)  # fmt: skip
MASKS = (
    "{i} <= {j}", "{i} < {j}", "{i} > {j}", "{i} == {j}", "{i} != {j}", "({j} <= {i} and {i} - {j} < 3)",
    "{i} >= 2", "{i} // 4 == {j} // 4", "({i} < 1 or {j} > 20)", "{i} + {j} < 40", "{i} % 2 == 0",
    "32 - {i} <= {j}",
)  # fmt: skip
COMPARISONS = ("<", "<=", "==", ">", "!=", ">=")


class Expressions(Scope):
    @shrinkable
    def read(self, kind, axes, coarse=False, whole=False):
        """An element of a tensor in scope, or of a new parameter."""
        known = [t for t in reversed(self.tensors) if t.kind == kind and (not coarse or self.is_exact(t.entry))]
        fitting = [tensor for tensor in known if set(tensor.dims) <= {*axes.values(), "1"}]
        if known and not whole and self.chance(10):
            tensor = self.pick(*known)
        elif fitting and not whole and not self.chance(3):
            tensor = self.pick(fitting[0], *fitting)
        else:
            own = axes if whole else self.some_of(axes)
            return self.parameter(kind, own.values(), coarse).at([self._index(i, own[i], axes) for i in own])
        free, indices = dict(axes), []
        for dim in tensor.dims:
            matching = [i for i in free if free[i] == dim] or [i for i in axes if axes[i] == dim] or [*axes] or ["0"]
            axis = self.pick(*matching)
            free.pop(axis, None)
            indices.append(self._index(axis, dim, axes))
        return tensor.at(indices)

    def _index(self, axis, dim, axes):
        if not axes or not self.chance(7):
            return axis
        if self.chance(3):
            own = self.some_of({i: axes[i] for i in dict.fromkeys([self.pick(*axes), self.pick(*axes)])})
            return self.parameter("int", own.values()).at(list(own)).text
        return self.pick(*INDEX_MAPS).format(i=axis, j=self.pick(*axes), dim=dim)

    @shrinkable
    def real(self, axes, depth, exact=False):
        """A float term of moderate size. With `exact`, one that f32 holds exactly."""
        if depth <= 0:
            term = self.read("float", axes, coarse=exact)
        else:
            forms = [self._leaf, self._arithmetic, self._arithmetic, self._reduction, self._contraction, self._choice]
            forms += [self._kinked, self._from_integer] if self.exact_bits else []
            forms += [] if exact else [self._smooth, self._smooth, self._marked]
            term = self.pick(*forms)(axes, depth - 1, exact)
        return term if not exact or self.is_exact(term) else self.parameter("float", (), coarse=True).at([])

    def _leaf(self, axes, depth, exact):
        if self.chance(4):
            return Term(self.pick("0.5", "-1.0", "0.0", "1.5"), 1.5, 1)
        return self.read("float", axes, coarse=exact)

    def _arithmetic(self, axes, depth, exact):
        a, b = self.real(axes, depth, exact), self.real(axes, depth - 1, exact)
        operator = self.pick("+", "*", "-", "*", *() if exact else ("/", "blend"))
        if operator == "/":
            return Term(f"({a.text} / (2 + {b.within(1).text}))", a.bound)
        if operator == "blend":
            return Term(f"blend({a.text}, {b.text}, 0.3)", max(a.bound, b.bound))
        return a.within(16).times(b.within(4)) if operator == "*" else a.plus(b, operator)

    def _smooth(self, axes, depth, exact):
        pattern = self.pick(*SMOOTH)
        return Term(pattern.format(self.real(axes, depth).within(2).text), SMOOTH[pattern])

    def _marked(self, axes, depth, exact):
        if not self.exact_bits:  # A program with no exact terms is smooth, and its gradient is its slope.
            return self.real(axes, depth)
        return one_of(self.pick("stop_grad({})", "ste({}, {})"), self.real(axes, depth), self.real(axes, 0))

    def _kinked(self, axes, depth, exact):
        a = self.real(axes, depth, exact=True)
        form = self.pick("relu({})", "abs({})", "-{}", "maximum({}, {})", "minimum({}, {})", "clamp", "round", "cast")
        if form == "clamp":
            return Term(f"clamp({a.text}, -0.5, 0.75)", 0.75, max(a.grain, 2))
        if form == "round":
            name = self.pick("floor", "ceil", "trunc", "round", "round_away", "sign")
            return Term(f"{name}({a.text} {self.pick('* 2', '/ 0.5', '/ 0.75', '% 0.5')})", 2 * a.bound + 1, 0)
        if form == "cast":
            a = a.within(64)
            return Term(f"{self.pick('f32', 'f16', 'bf16', 'float')}({a.text})", a.bound * 1.01, a.grain)
        return one_of(f"({form})", a, *[self.real(axes, 0, exact=True) for _ in range(form.count("{}") - 1)])

    def _from_integer(self, axes, depth, exact):
        return self.integer(axes, depth).spelled("f32({})").within(2)

    def _choice(self, axes, depth, exact):
        if not exact and self.exact_bits and self.chance(5):  # The branch that is not picked is NaN.
            a = self.real(axes, 0, exact=True).within(2)
            return Term(f"where({a.text} > 0.25, {self.pick('sqrt', 'log')}({a.text}), 0.0)", 1.5)
        picked = self.real(axes, depth, exact)
        other = self.real(axes, depth - 1, exact) if self.chance(2) else Term("0.0", 0, 0)
        return one_of(f"where({self.condition(axes, depth - 1)}, {{}}, {{}})", picked, other)

    def summed(self, over, body):
        count = self.points(over.values())
        return Term(f"sum{binders(over)}({body.text})", body.bound * count, body.grain)

    def _over(self, axes):
        return self.new_axes(self.pick(1, 1, 1, 2), axes.values(), MOST_POINTS)

    def _reduction(self, axes, depth, exact):
        over = self._over(axes)
        inner, is_empty = {**axes, **over}, any(self.size(dim) == 0 for dim in over.values())
        name = "sum" if is_empty else self.pick("sum", "sum" if exact else "mean", *["max", "min"][: self.exact_bits])
        if name == "sum":
            return self.summed(over, self.real(inner, depth, exact))
        body = self.real(inner, depth, exact=exact or name != "mean")
        if name == "mean" or (not exact and self.chance(3)):
            body = Term(f"{body.text} * 0.3", body.bound)
        return body.spelled(f"{name}{binders(over)}({{}})")

    def _contraction(self, axes, depth, exact, kind="float"):
        """A matrix product, with batch axes, and perhaps a mask or further factors."""
        over = self._over(axes)
        sides = [{i: dim for i, dim in axes.items() if i != left_out} for left_out in [*reversed(axes), None, None][:2]]
        a, b = (self._factor({**side, **over}, depth, exact, kind) for side in sides)
        body = a.times(b)
        if kind == "float" and self.chance(4):
            body = body.times(self.real(self.some_of({**axes, **over}), 0, exact).within(2))
        if self.chance(3):
            body = body.spelled(f"where({self.condition({**axes, **over}, 0)}, {{}}, 0)")
        return self.summed(over, body)

    def _factor(self, axes, depth, exact, kind):
        if self.points(axes.values()) <= 2 * MOST_ELEMENTS and not self.chance(3):
            return self.read(kind, axes, coarse=exact, whole=True)
        return self.real(axes, depth, exact).within(2) if kind == "float" else self.read(kind, axes)

    @shrinkable
    def integer(self, axes, depth):
        """An integer term that is far from wrapping, though its parts may not be."""
        form = self.pick("read", "position", *("operator", "cast", "reduce", "contract", "hash") * (depth > 0))
        if form == "position" and axes:
            axis = self.pick(*axes)
            return Term(self.pick(axis, axis, axes[axis]), self.size(axes[axis]), 0)
        if form == "operator":
            a, b = self.integer(axes, depth - 1), self.integer(axes, 0)
            operator = self.pick("+", "-", "*", "//", "%")
            term = a.times(b) if operator == "*" else a.plus(b, operator)
        elif form == "cast":
            name, a = self.pick("i8", "i32", "u8", "i4", "u2"), self.real(axes, depth - 1, exact=True)
            term = Term(f"{name}({a.text} * 8)", 8 * a.bound, 0)
        elif form == "reduce":
            term = self._integer_reduction(axes, depth - 1)
        elif form == "contract":
            term = self._contraction(axes, 0, True, "int")
        elif form == "hash":
            term = Term(f"(({self.integer(axes, depth - 1).text} * 1103515245 + 12345) % 7)", 7, 0)
        else:
            term = self.read("int", axes)
        return term if term.bound < 2**22 else Term(f"({term.text} % 101)", 101, 0)

    def _integer_reduction(self, axes, depth):
        over = self.new_axes(1, axes.values(), MOST_POINTS)
        inner, count = {**axes, **over}, self.points(over.values())
        name = self.pick("sum", "count", *("max", "min", "argmax") * all(map(self.size, over.values())))
        if name == "count":
            return Term(f"sum{binders(over)}({self.condition(inner, depth)})", count, 0)
        if name == "argmax":
            return Term(f"argmax{binders(over)}({self.real(inner, depth, exact=True).text})", count, 0)
        body = self.integer(inner, depth)
        return self.summed(over, body) if name == "sum" else body.spelled(f"{name}{binders(over)}({{}})")

    @shrinkable
    def condition(self, axes, depth):
        forms = ["mask", "mask", "read", "random", *("floats", "integers") * bool(self.exact_bits)]
        form = self.pick(*forms, *["logic"] * (depth > 0))
        if form == "mask" and axes:
            return self.pick(*MASKS).format(i=self.pick(*reversed(axes)), j=self.pick(*axes))
        if form == "random":
            return f"random({', '.join(['7', *self.some_of(axes, math.inf)])}) < 0.75"
        if form == "floats":
            return f"{self.real(axes, depth, exact=True).text} {self.pick(*COMPARISONS)} {self.pick('0.0', '0.25')}"
        if form == "integers":
            return f"{self.integer(axes, depth).text} {self.pick(*COMPARISONS)} {self.integer(axes, 0).text}"
        if form == "logic":
            a, b = self.condition(axes, depth - 1), self.condition(axes, 0)
            return f"({a} {self.pick('and', 'or', 'and not')} {b})"
        return self.read("bool", axes).text
