import numpy as np
import pytest

from dragonc.driver.options import Options
from dragonc.ir.nodes import Scan, Stack
from dragonc.ir.program import SizeFacts
from dragonc.ir.types import DType
from dragonc.rewrite import before_derivative, scan_forms
from tests.support.rewriting import backward, check, forms, forward, nodes_of, program_of, sums

CHUNK = 4
CHUNKED = f"chunked, {CHUNK} steps a chunk"
PARALLEL = "element-wise: a parallel scan within tiles of steps"
DECAYS = ["the decays within a chunk"] * 2
READ = "y[t, d] = sum[n](q[t, n] * s[n, d])"
GATED = "s[n, d] = a[t] * s[n, d] + k[t, n] * v[t, d]"


def memory(*statements, before="", direction="", **fixed):
    body = "\n".join(statements)
    return program_of(
        f"""(q: float[T, N], k: float[T, N], v: float[T, D], a: float[T], r: float, g: float[T, N], s0: float[N, D])
        -> (y: float[T, D], s: float[N, D]) {{
            s[n, d] = s0[n, d]
            {before}
            scan t < T {direction} {{
                {body}
            }}
        }}""".replace(")\n        ->", ") ->"),
        **({"N": 3, "D": 2} | fixed),
    )


@pytest.mark.parametrize("length", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 2])
@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("decay", ["1", "r", "a[t]"])
@pytest.mark.parametrize("form", [CHUNK, "quadratic"])
def test_every_length(length, direction, decay, form):
    update = f"s[n, d] = {decay} * s[n, d] + k[t, n] * v[t, d]"
    program = memory(*([update, READ] if length % 2 else [READ, update]), direction=direction)
    assert (CHUNKED in forms(check(program, form, T=length))) == (form == CHUNK)


@pytest.mark.parametrize("length", [0, 1, CHUNK, CHUNK + 1])
def test_fixed_lengths(length):
    assert bool(forms(check(memory(GATED, READ, T=length), CHUNK))) == (length > 1)


SPELLINGS = {
    "decay after the write": [READ, "s[n, d] = (s[n, d] + k[t, n] * v[t, d]) * r"],
    "read between the two": ["s[n, d] = s[n, d] * a[t]", READ, "s[n, d] = s[n, d] + v[t, d] * k[t, n]"],
    "read between two writes": [GATED, READ, "s[n, d] = s[n, d] - q[t, n] * tanh(v[t, d]) / 3"],
    "interpolation": ["u[n, d] = k[t, n] * v[t, d]", "s[n, d] = s[n, d] + sigmoid(a[t]) * (u[n, d] - s[n, d])", READ],
    "reset": ["s[n, d] = where(a[t] > 0.5, 0.0, s[n, d]) + exp(k[t, n]) * v[t, d]", READ],
    "skipped steps": ["s[n, d] = where(a[t] > 0, r * s[n, d] + sqrt(a[t]) * k[t, n] * v[t, d], s[n, d])", READ],
    "writes as a sum": ["s[n, d] = s[n, d] / (2 + a[t]) + sum[p < 2](k[t - p, n] * v[t - p, d])", READ],
    "decay along keys": ["s[n, d] = g[t, n] * s[n, d] + k[t, n] * v[t, d]", READ],
    "decay along values": [READ, "s[n, d] = v[t, d] * s[n, d] + k[t, n] * v[t, d]"],
    "scaled query": [GATED, "y[t, d] = tanh(sum[n](s[n, d] * relu(q[t, n]) * a[t] / sqrt(N) + k[t, n]))"],
    "bonus": ["y[t, d] = sum[n](q[t, n] * (s[n, d] + r * k[t, n] * v[t, d]))", GATED],
    "both axes read": [GATED, "p[n] = sum[d](s[n, d] * v[t, d])", "y[t, d] = sum[n](p[n] * s[n, d])"],
    "no query": [GATED, "y[t, d] = sum[n](s[n, d])"],
    "constant write": ["s[n, d] = r * s[n, d] + s0[n, d] + t", READ],
    "no write": ["s[n, d] = a[t] * s[n, d]", READ],
    "no memory": [READ, "s[n, d] = k[t, n] * v[t, d]"],
    "nonlinear read": [GATED, "y[t, d] = sum[n](q[t, n] * tanh(s[n, d]))"],
    "shifted read": [GATED, "y[t, d] = sum[n](q[t, n] * s[n - 1, d])"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    rewritten = check(memory(*SPELLINGS[name]), CHUNK, T=10)
    expected = PARALLEL if name in ("nonlinear read", "shifted read") else CHUNKED
    assert any(form.startswith(expected) for form in forms(rewritten))


@pytest.mark.parametrize("form", [CHUNK, "quadratic"])
@pytest.mark.parametrize(
    ("decay", "gates"),
    [
        ("a[t]", [0.5, 0, -0.7, 0, 0, 1, -1, 0.9, 0, 2]),
        ("exp(a[t])", [-30.0] * 10),
        ("exp(a[t])", [0, -1, -np.inf, -1, -1e8, -1, -np.inf, -np.inf, 0, -2]),
    ],
)
def test_hard_decays(decay, gates, form):
    check(memory(f"s[n, d] = {decay} * s[n, d] + k[t, n] * v[t, d]", READ), form, {"a": np.float64(gates)}, T=10)


def test_normaliser_shares_the_scores():
    statements = [GATED, "z[n] = a[t] * z[n] + k[t, n]", f"{READ} / (9 + sum[n](q[t, n] * z[n]))"]
    rewritten = check(memory(*statements, before="z[n < N] = 0.0"), CHUNK, T=10)
    assert sorted(forms(rewritten)) == [CHUNKED, CHUNKED, *DECAYS]
    assert sum(total.label.endswith("scores") for total in sums(rewritten)) == 1


def test_small_nonlinear_carry_stays_beside_the_chunked_one():
    statements = ["p = maximum(m * r, a[t])", "s[n, d] = exp(m - p) * s[n, d] + k[t, n] * v[t, d]", "m = p", READ]
    rewritten = check(memory(*statements, before="m = 0.0"), CHUNK, T=10)
    assert {CHUNKED, "sequential: the update of m is not linear in m"} <= set(forms(rewritten))


def test_one_memory_written_from_another():
    statements = ["z[n, d] = z[n, d] + k[t, n] * v[t, d]", "u[d] = tanh(sum[n](k[t, n] * z[n, d]))"]
    statements += ["s[n, d] = r * s[n, d] + q[t, n] * u[d]", READ]
    assert forms(check(memory(*statements, before="z[n, d] = s0[n, d]"), CHUNK, T=10)).count(CHUNKED) == 2


@pytest.mark.parametrize("batch", [1, 2])
def test_axes_in_any_order_and_grouped_heads(batch):
    text = """(q: float[T, 2 * H, B, N], k: float[N, B, T, H], v: float[B, T, D]) -> (y: float[D, 2 * H, T, B]) {
        s[d < D, h < H, n < N, b < B] = 0.0
        scan t < T {
            s[d, h, n, b] = 0.9 * s[d, h, n, b] + v[b, t, d] * k[n, b, t, h]
            y[d, p, t, b] = sum[n](s[d, p // 2, n, b] * q[t, p, b, n])
        }
    }"""
    rewritten = check(program_of(text, B=batch, H=2, N=3, D=2), CHUNK, T=9)
    assert sorted(forms(rewritten)) == [CHUNKED, *DECAYS]


@pytest.mark.parametrize("direction", ["", "reverse"])
def test_long_narrow_recurrence_runs_its_chunks_side_by_side(direction):
    text = f"(a: float[T], x: float[T]) -> (y: float[T], s: float) {{\ns = 1.0\nscan t < T {direction} {{\n"
    program = program_of(text + "s = a[t] * s + x[t]\ny[t] = s\n}\n}")
    check(program, CHUNK, T=11)
    assert "element-wise, side by side in stretches of 4096 steps" in forms(forward(program, T=100_000))


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ("s[n, d] = tanh(s[n, d]) + k[t, n] * v[t, d]", "the update of s is not linear in s"),
        ("s[n, d] = s[n - 1, d] + k[t, n] * v[t, d]", "each entry of s is updated from other"),
    ],
)
def test_reasons_to_stay_sequential(update, reason):
    (form,) = forms(check(memory(update, READ), "chunked", T=5))
    assert form.startswith(f"sequential: {reason}")


def attention(keep_state=True, **sizes):
    program = program_of("recurrent_attention", DType.BF16, absent=("rho", "decay"), **sizes)
    return program if keep_state else type(program)(program.inputs, program.outputs[:1], program.precision)


@pytest.mark.parametrize(
    ("sizes", "length", "form"),
    [
        (dict(B=4, H=16, N=128, D=128), 8192, "chunked, 64"),
        (dict(B=8, H=4, N=8192, D=256), 512, "quadratic"),
        (dict(B=8, H=4, N=8192, D=256), 16384, "chunked, 1024"),
        (dict(B=1, H=4, N=16, D=16), 3, "element-wise"),
    ],
)
@pytest.mark.parametrize("keep_state", [False, True])
def test_choice_by_cost(sizes, length, form, keep_state):
    ((_, chosen),) = scan_forms(attention(keep_state, **sizes), SizeFacts({"T": length}), Options())
    assert chosen.startswith(form)


def test_unknown_length_is_never_quadratic():
    assert scan_forms(attention(), SizeFacts(), Options())[0][1].startswith("chunked")


def test_wide_elementwise_recurrence_is_not_chunked():
    program = memory("s[n, d] = exp(g[t, n] * v[t, d]) * s[n, d] + k[t, n] * v[t, d]", READ, N=16, D=8192)
    assert forms(forward(program, T=4096))[0].startswith("element-wise")


def test_only_the_state_is_stacked_and_nothing_is_chunked_twice():
    program = attention(B=4, H=16, N=128, D=128)
    (stack,) = nodes_of(forward(program, T=8192), Stack)
    assert stack.value is stack.scan.carries[0]
    facts = SizeFacts({"T": 8192})
    once = before_derivative(program, facts, Options())
    assert once == before_derivative(once, facts, Options())
    assert all(scan.loop.length == stack.scan.loop.length for scan in nodes_of(backward(program, T=8192), Scan))


def test_input_projection_leaves_the_scan():
    text = """(x: float[T, E], w: float[E, N], u: float[N, N]) -> (y: float[T, N]) {
        h[n < N] = 0.0
        unused = 0.0
        fixed = 2.0
        scan t < T {
            h[n] = tanh(sum[e](x[t, e] * w[e, n]) + fixed * sum[m](h[m] * u[m, n]))
            unused = unused + 1
            fixed = fixed
            y[t, n] = h[n]
        }
    }"""
    rewritten = check(program_of(text, E=16, N=3, T=5))
    assert [total.shape for total in sums(rewritten) if not total.loops] == [(5, 3)]
    assert [len(scan.carries) for scan in nodes_of(rewritten, Scan)] == [1]


def test_scan_without_carries_disappears():
    text = "(x: float[T, N]) -> (y: float[T]) {\nscan t < T {\ny[t] = sum[n](x[t, n]) * t\n}\n}"
    assert not forms(check(program_of(text), T=4, N=3))


@pytest.mark.parametrize(("operator", "entrywise"), [("+", False), ("*", True)])
def test_two_memories_in_one_sum(operator, entrywise):
    statements = [GATED, "z[n, d] = r * z[n, d] + q[t, n] * v[t, d]"]
    statements.append(f"y[t, d] = sum[n](q[t, n] * (s[n, d] {operator} z[n, d]))")
    found = forms(check(memory(*statements, before="z[n, d] = s0[n, d]"), CHUNK, T=10))
    assert (found.count(CHUNKED), PARALLEL in found) == (0 if entrywise else 2, entrywise)
