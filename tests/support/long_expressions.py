"""Programs whose expressions are far deeper than Python's stack, by name."""

from functools import reduce


def _op(body, before=""):
    return f"{before}\nop main(x: float[N]) -> (y: float[N]) {{\n{body}\n}}"


def _nested(template, count, innermost="x[i]"):
    return reduce(lambda inner, k: template.format(inner, k=k), range(count), innermost)


def _joined(operator, template, count):
    return f" {operator} ".join(template.format(k=k) for k in range(1, count + 1))


def _chain(template, count):
    steps = [f"a{k + 1}[i] = " + template.format(f"a{k}") for k in range(count)]
    return "\n".join(["a0[i] = x[i]", *steps, f"y[i] = a{count}[i]"])


def doubling(levels):
    functions = [f"fn f{k + 1}(a) = f{k}(f{k}(a))" for k in range(levels)]
    return _op(f"y[i] = f{levels}(x[i])", "\n".join(["fn f0(a) = 0.9999 * a + 0.0001", *functions]))


LONG = {
    "terms": _op("y[i] = " + _joined("+", "{k}.0 * x[i - {k} + 1]", 400)),
    "calls": _op("y[i] = " + _nested("abs(0.001 + {})", 198)),
    "doubling": doubling(10),
    "choices": _op("y[i] = " + _nested("where(x[i] < {k}.5 - 99, {k} * x[i], {})", 190)),
    "guards": _op("y[i] = sum[j](" + _nested("where(x[j] < {k}.5, {}, 0.0)", 190, "x[i] * x[j]") + ")"),
    "factors": _op("y[i] = " + _joined("*", "(1 + x[i] / ({k} + 99))", 400)),
    "conjunction": _op("y[i] = where(" + _joined("and", "x[i] < {k}", 500) + ", x[i], 0.0)"),
    "disjunction": _op("y[i] = where(" + _joined("or", "x[i] > {k}", 500) + ", x[i], 0.0)"),
    "index": _op("y[i] = x[i] * x[(" + _joined("+", "i // {k}", 400) + ") % 3]"),
    "statements": _op(_chain("0.999 * {0}[i] + 0.001", 1000)),
    "scan": _op("s = 0.0\nscan t < N {\ns = " + _joined("+", "abs(s + x[t] / {k}) / 400", 400) + "\ny[t] = s\n}"),
}
SUMMED_TABLES = _op("y[i] = sum[j](" + _joined("+", "exp(x[i] / {k}) * x[j]", 400) + ")")
