"""Recurrences whose writes read the state, and decays along its axes, against the scan as written."""

import numpy as np
import pytest

from tests.support.rewriting import check, forms, program_of

CHUNK = 4
PARAMETERS = (
    "q: float[T, N], k: float[T, N], p: float[T, N], v: float[T, D], b: float[T], a: float[T], g: float[T, N], "
    "h: float[T, D], w: float[T, 3, N], x: float[T, 3, D], s0: float[N, D]"
)
READ = "y[t, d] = sum[n](q[t, n] * s[n, d])"
ERROR = "u[d] = b[t] * (v[t, d] - sum[n](k[t, n] * s[n, d]))"
WRITE = "s[n, d] = s[n, d] + k[t, n] * u[d]"
PLAIN = "s[n, d] = s[n, d] + k[t, n] * v[t, d]"


def decayed(factor):
    return f"s[n, d] = {factor} * s[n, d]"


def memory(statements, direction="", **fixed):
    body = "\n".join(statements)
    scan = f"scan t < T {direction} {{\n{body}\n}}"
    text = f"({PARAMETERS}) -> (y: float[T, D], s: float[N, D]) {{\ns[n, d] = s0[n, d]\n{scan}\n}}"
    return program_of(text, **({"N": 3, "D": 2} | fixed))


def chunked(program):
    (form,) = {form for form in forms(program) if form.startswith("chunked")}
    return form


CORRECTED = {
    "delta rule": [ERROR, WRITE, READ],
    "gated": [decayed("exp(a[t])"), ERROR, WRITE, READ],
    "gate as it is": [decayed("a[t]"), ERROR, WRITE, READ],
    "constant decay": [decayed("0.9"), ERROR, WRITE, READ],
    "gate for each key": [decayed("exp(g[t, n])"), ERROR, WRITE, READ],
    "decay for each key": [decayed("g[t, n]"), ERROR, WRITE, READ],
    "gate for each value": [decayed("sigmoid(h[t, d])"), ERROR, WRITE, READ],
    "every gate": [decayed("exp(g[t, n]) * exp(h[t, d]) * sigmoid(a[t])"), ERROR, WRITE, READ],
    "read before the decay": [ERROR, "s[n, d] = exp(a[t]) * s[n, d] + k[t, n] * u[d]", READ],
    "read before a decay of values": [ERROR, "s[n, d] = exp(h[t, d]) * s[n, d] + k[t, n] * u[d]", READ],
    "decay last": [ERROR, "s[n, d] = (s[n, d] + k[t, n] * u[d]) * exp(g[t, n])", READ],
    "output first": [READ, decayed("exp(g[t, n])"), ERROR, WRITE],
    "output between": [decayed("exp(a[t])"), READ, ERROR, WRITE],
    "own probe": [
        "u[d] = sum[n](p[t, n] * s[n, d])",
        "s[n, d] = exp(g[t, n]) * s[n, d] + q[t, n] * u[d] + k[t, n] * v[t, d]",
        READ,
    ],
    "one line": ["s[n, d] = s[n, d] - b[t] * k[t, n] * sum[m](k[t, m] * s[m, d]) + b[t] * k[t, n] * v[t, d]", READ],
    "householder matrix": [
        "e[n, m] = (n == m) * exp(a[t]) - b[t] * k[t, n] * k[t, m]",
        "s[n, d] = sum[m](e[n, m] * s[m, d]) + k[t, n] * v[t, d]",
        READ,
    ],
    "outer product first": [
        "e[n, m] = q[t, n] * p[t, m]",
        "s[n, d] = s[n, d] * g[t, n] + sum[m](s[m, d] * e[n, m])",
        READ,
    ],
    "two probes": ["u[d] = v[t, d] - sum[n](k[t, n] * s[n, d]) / 2 - b[t] * sum[n](s[n, d] * p[t, n])", WRITE, READ],
    "error as output": [ERROR, WRITE, "y[t, d] = u[d] + sum[n](q[t, n] * s[n, d])"],
    "probe along values": ["u[n] = k[t, n] - sum[d](v[t, d] * s[n, d])", "s[n, d] = s[n, d] + u[n] * v[t, d]", READ],
    "strength for each value": ["u[d] = h[t, d] * (v[t, d] - sum[n](k[t, n] * s[n, d]))", WRITE, READ],
    "reset": ["s[n, d] = where(a[t] > 0.3, 0.0, s[n, d] * exp(g[t, n]))", ERROR, WRITE, READ],
    "reset after the probe": [ERROR, "s[n, d] = where(a[t] > 0.3, 0.0, s[n, d]) + k[t, n] * u[d]", READ],
    "skipped steps": [ERROR, "s[n, d] = where(a[t] > 0, exp(b[t]) * s[n, d] + k[t, n] * u[d], s[n, d])", READ],
    "two in turn": [
        decayed("exp(a[t])"),
        ERROR,
        WRITE,
        "e[d] = h[t, d] - sum[n](p[t, n] * s[n, d])",
        "s[n, d] = s[n, d] + p[t, n] * e[d]",
        READ,
    ],
    "rank three": [
        decayed("exp(g[t, n])"),
        "u[r, d] = x[t, r, d] - sum[n](w[t, r, n] * s[n, d])",
        "s[n, d] = s[n, d] + sum[r](w[t, r, n] * u[r, d]) * b[t]",
        READ,
    ],
    "rank three, then one": [
        "e[r, d] = x[t, r, d] - sum[n](w[t, r, n] * s[n, d])",
        "s[n, d] = s[n, d] + sum[r](w[t, r, n] * e[r, d]) / 3",
        ERROR,
        WRITE,
        READ,
    ],
}


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("name", CORRECTED)
def test_writes_that_read_the_state(name, direction):
    assert "triangular solve" in chunked(check(memory(CORRECTED[name], direction), CHUNK, T=10))


@pytest.mark.parametrize("length", [0, 1, CHUNK, CHUNK + 1])
@pytest.mark.parametrize("name", ["gate for each key", "two in turn"])
def test_every_length(name, length):
    assert chunked(check(memory(CORRECTED[name]), CHUNK, T=length))


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("decay", "axes"),
    [("exp(g[t, n])", "n"), ("g[t, n]", "n"), ("s0[n, 0]", "n"), ("1 - sigmoid(h[t, d])", "d"), ("h[t, d]", "d")],
)
def test_decays_along_an_axis(decay, axes, order, direction):
    statements = [f"s[n, d] = ({decay}) * s[n, d] + k[t, n] * v[t, d]", READ][::order]
    assert chunked(check(memory(statements, direction), 8, T=19)).endswith(f"decay along {axes}")


GATES = {
    "none": lambda rng, shape: np.zeros(shape),
    "steep": lambda rng, shape: np.full(shape, -30.0),
    "cleared": lambda rng, shape: np.where(rng.random(shape) < 0.1, -np.inf, -rng.random(shape)),
    "between": lambda rng, shape: -7.9 * rng.random(shape),
    "growing": lambda rng, shape: 3 * rng.random(shape),
    "mixed by chunk": lambda rng, shape: (
        -rng.random(shape) * np.repeat([0.1, 7.0, 50.0], 16)[:, *[None] * len(shape[1:])]
    ),
}


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize(("gate", "name"), [("a[t]", "a"), ("g[t, n]", "g"), ("h[t, d]", "h")])
@pytest.mark.parametrize("write", [[PLAIN], [ERROR, WRITE]], ids=["plain", "corrected"])
def test_hard_gates_are_exact_in_value_and_gradient(gates, gate, name, write):
    given = {name: GATES[gates](np.random.default_rng(0), {"a": (48,), "g": (48, 3), "h": (48, 2)}[name])}
    check(memory([decayed(f"exp({gate})"), *write, READ]), 16, given, T=48)


def test_grouped_heads_in_any_order():
    text = """(q: float[T, 2 * H, N], k: float[N, T, H], v: float[T, 2 * H, D],
            g: float[H, T]) -> (y: float[D, 2 * H, T]) {
        s[d < D, p < 2 * H, n < N] = 0.0
        scan t < T {
            s[d, p, n] = s[d, p, n] * exp(g[p // 2, t])
            u[p, d] = v[t, p, d] - sum[n](s[d, p, n] * k[n, t, p // 2])
            s[d, p, n] = u[p, d] * k[n, t, p // 2] + s[d, p, n]
            y[d, p, t] = sum[n](s[d, p, n] * q[t, p, n])
        }
    }"""
    assert "triangular solve" in chunked(check(program_of(text, H=2, N=3, D=2), CHUNK, T=9))


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        (["u[d] = tanh(sum[n](k[t, n] * s[n, d]))", WRITE, READ], "the update of s is not linear in s"),
        (["s[n, d] = sum[m < N](tanh(k[t, n] - k[t, m]) * s[m, d])", READ], "each entry of s is updated from other"),
        (["u[d < D] = sum[n](k[t, n] * s[n, d - 1])", WRITE, READ], "each entry of s is updated from other"),
        ([ERROR, WRITE, "y[t, d] = max[n](s[n, d])"], "s is updated from its own read-outs, and also read entry"),
    ],
)
def test_reasons_to_stay_sequential(statements, reason):
    (form,) = forms(check(memory(statements), "chunked", T=5))
    assert form.startswith(f"sequential: {reason}")


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize(
    "statements",
    [
        [decayed("0.99"), PLAIN, READ],
        [decayed("sigmoid(g[t, n] + 5)"), PLAIN, READ],
        [decayed("sigmoid(h[t, d] + 5)"), PLAIN, READ],
        [decayed("sigmoid(g[t, n] + 5)"), ERROR.replace("b[t]", "b[t] ** 2 / 9"), WRITE, READ],
    ],
)
def test_long_walk_of_few_heads_runs_in_parts(statements, direction):
    assert "chunked, 2 steps a chunk" in (found := " ".join(forms(check(memory(statements, direction), 2, T=139))))
    assert "in parts of 8 chunks" in found


def test_walk_with_resets_stays_whole():
    assert "in parts" not in " ".join(forms(check(memory(CORRECTED["reset"]), 2, gradients=False, T=139)))
