"""Products with work before, between and after them, at sizes and layouts that specialised warps can take."""

import numpy as np
from hypothesis import strategies as st

from tests.differential.programs import Case

_SIZES = {"H": (1, 2), "T": (136, 72, 264), "S": (64, 200, 264), "E": (64, 40, 136, 256), "D": (64, 16, 136)}
_MASKS = ("s <= t", "t < s + 50", "s <= t and t - s < 70", "s < used", "t < used")


class _Chain:
    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(0)
        self.sizes = {dim: self.pick(*options) for dim, options in _SIZES.items()}
        self.parameters, self.arguments, self.results, self.lines = ["used: i32"], {"used": np.int32(60)}, {}, []

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def laid_out(self, name, axes, kind):
        """Return a tensor's declaration and its element. The head's axis may lie between the others."""
        order = self.pick(f"h{axes}", f"h{axes[::-1]}", f"{axes[:-1]}h{axes[-1]}" if axes[1:] else f"h{axes}")
        return f"{name}: {kind}[{', '.join(order.upper())}]", f"{name}[{', '.join(order)}]", order.upper()

    def read(self, axes, kind="float"):
        name = f"x{len(self.arguments)}"
        declaration, element, dims = self.laid_out(name, axes, kind)
        self.parameters.append(declaration)
        self.arguments[name] = np.float32(self.rng.integers(-4, 5, [self.sizes[dim] for dim in dims]) / 8)
        return element

    def result(self, axes, value):
        name = f"y{len(self.results)}"
        self.results[name], element, _ = self.laid_out(name, axes, self.pick("float", "f32"))
        self.lines.append(f"{element} = {value}")

    def product(self):
        left, scaled = self.read("te"), self.pick("", "", "t", "e")
        return f"sum[e](({left}{f' * {self.read(scaled)}' if scaled else ''}) * {self.read('se')})"

    def write(self):
        z = self.product()
        for _ in range(self.pick(1, 0, 2)):
            other = self.pick(self.product, lambda: self.read(self.pick("t", "s", "ts"), self.pick("float", "f32")))()
            z = f"{self.pick('', 'tanh', 'sigmoid')}({z} {self.pick('+', '*')} {other})"
        mask = self.pick(None, None, *_MASKS)
        self.lines += [f"z[h, t, s] = {z}", f"u[h, t, s] = where({mask or 'true'}, z[h, t, s], 0.0)"]
        for kind in self.pick(["stored"], ["chained"], ["softmax"], ["rows"], ["stored", "rows"], ["chained", "rows"]):
            if kind == "stored":
                self.result("ts", "u[h, t, s]")
            elif kind == "rows":
                self.result("t", "mean[s](u[h, t, s] * u[h, t, s])")
            elif kind == "chained":
                self.result("td", f"sum[s](u[h, t, s] * {self.read('sd')}) / 8")
            else:
                self.lines.append(f"r[h, t, s] = where({self.pick('true', 's <= t', 's < used')}, z[h, t, s], -inf)")
                self.lines.append("p[h, t, s] = exp(r[h, t, s] - max[j](r[h, t, j]))")
                self.result("td", f"sum[s](p[h, t, s] * {self.read('sd')}) / sum[s](p[h, t, s])")
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"op main({', '.join(self.parameters)}) -> ({', '.join(self.results.values())}) {{\n{body}}}"


@st.composite
def chain_cases(draw, precision="f16", sizes=None):
    """The sizes are its own."""
    chain = _Chain(draw)
    source, arguments = chain.write(), {name: np.asarray(value) for name, value in chain.arguments.items()}
    used = {dim: size for dim, size in chain.sizes.items() if dim != "D" or "D" in source}
    knowledge, through_autograd = chain.pick("fixed", "fixed", "bucketed"), chain.pick(True, False)
    options = {"knowledge": knowledge, "through_autograd": through_autograd, "specialises_warps": True}
    return Case(source, tuple(chain.results), used, arguments, precision, **options)
