"""Each rewrite at the edge of its numerical condition, on every target, against the error of the formula in f32."""

import numpy as np
import pytest
import torch

import dragonc
from dragonc.ir.traverse import reads
from dragonc.ir.types import DType
from tests.support.rewriting import chunks_of, forms, forward, program_of, sums
from tests.support.single_precision import allowed_errors, largest_error

F = np.float32


def normal(*shape, scale=1.0, seed=0):
    return F(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale)


def op_of(signature, body):
    return dragonc.parse(f"op f{signature} {{\n{body}\n}}")["f"]


def results(op, arguments, wrt):
    found = {"y": op(**arguments)}
    for name in wrt:
        found[name] = op.vjp(name)(**arguments, d_y=normal(*found["y"].shape, seed=9))
    return found


def assert_sound(target, signature, body, wrt=(), **arguments):
    """What is not finite in an argument must be masked, so the reference gets 0.5 in its place."""
    op = op_of(signature, body)
    clean = {n: np.nan_to_num(x, nan=0.5, posinf=0.5, neginf=0.5) if np.ndim(x) else x for n, x in arguments.items()}
    expected = results(op, clean, wrt)
    allowed = allowed_errors(lambda: results(op, clean, wrt), expected)
    for name, found in results(op.compile(target), arguments, wrt).items():
        assert allowed[name] <= 1e-3 * largest_error(expected[name], 0), f"the formula itself is unsound in {name}"
        assert largest_error(found, expected[name]) <= allowed[name], name


ROWS = "(x: float[N, D], w: float[N, N]) -> (y: float[N, D])"
DISTANCE = "r[i, j] = sqrt(sum[d]((u[i, d] - u[j, d]) ** 2))"


@pytest.mark.parametrize(
    ("body", "offset"),
    [
        (f"u[i, d] = x[i, d]\n{DISTANCE}\ny[i, d] = sum[j]((u[i, d] - u[j, d]) / (r[i, j] + 1e-8))", 0),
        (f"u[i, d] = x[i, d] * 0.3\n{DISTANCE}\ny[i, d] = sum[j]((u[i, d] - u[j, d]) / (r[i, j] + 1e-8))", 0),
        ("y[i, d] = sum[j](w[i, j] * (x[i, d] - x[j, d]))", 1e5),
        ("apart[i, j, d] = -x[j, d] + x[i, d]\ny[i, d] = sum[j](where(j < i, apart[i, j, d] * w[i, j], 0.0))", 1e5),
        ("y[i, d] = sum[j](w[i, j] * w[j, d + 1] + (x[i, d] - x[j, d]))", 1e5),
        ("y[i, d] = sum[j]((x[j, d] - x[j // 8, 0]) * w[0, j])", 1e5),
    ],
)
def test_differences_stay_whole(target, body, offset):
    assert_sound(target, ROWS, body, x=normal(64, 16) + F(offset), w=normal(64, 64))


def test_difference_that_the_source_multiplied_out_is_not_split():
    program = program_of(f"{ROWS} {{\ny[i, d] = sum[j](w[i, j] * x[i, d] - w[i, j] * x[j, d])\n}}", N=64, D=16)
    assert len(sums(forward(program))) == 1


@pytest.mark.parametrize(
    "term",
    [
        "u[i, d] - u[j, d]",
        "0.5 * u[i, d] - 0.5 * u[j, d]",
        "-(w[i, j] * tanh(u[j, d])) + w[i, j] * tanh(u[i, d])",
        "(u[i, d] - u[j, d]) / (u[i, d] + u[j, d])",
    ],
)
def test_pairwise_differences_read_stored_values(term):
    program = program_of(f"{ROWS} {{\nu[i, d] = x[i, d] / 3\ny[i, d] = sum[j]({term})\n}}", N=64, D=16)
    (total,) = sums(forward(program))
    (u,) = {node.tensor for node in reads(total) if node.tensor.label != "w"}
    assert u.keep


SCALED = "(a: float[N, D], b: float[N, D]) -> (y: float[N, N])"
TOPS = "ma[n] = max[d](abs(a[n, d]))\nmb[n] = max[d](abs(b[n, d]))\n"


@pytest.mark.parametrize("scale", [1e-25, 1e20])
@pytest.mark.parametrize(
    "total",
    [
        "sum[d]((a[m, d] / ma[m]) * (b[m, d] / mb[m]))",
        "sum[d]((a[m, d] / ma[m]) * (b[n, d] / mb[n]))",
        "sum[d](a[m, d] * (1 / ma[m]) * b[n, d])",
        "sum[d](a[m, d] * (b[n, d] / mb[n])) + sum[d](a[m, d] * (b[n, d] / mb[0]))",
        "sum[d](where(d // 2 == n, a[m, d] * (b[m, d] / mb[m]), 0.0))",
        "sum[d]((a[m, d] / ma[d // 8]) * b[m, d])",
        "sum[d, e]((a[m, d] / ma[e]) * b[e, d]) / D",
    ],
)
def test_scalings_stay_with_their_operands(target, total, scale):
    arguments = {"a": normal(16, 16, scale=scale), "b": normal(16, 16, scale=scale, seed=1)}
    assert_sound(target, SCALED, f"{TOPS}y[m, n] = {total}", **arguments)


def test_gradient_of_a_scaled_product(target):
    arguments = {"a": normal(16, 20, scale=1e20), "b": normal(16, 20, scale=1e20, seed=1)}
    body = f"{TOPS}y[m, n] = sum[d]((a[m, d] / ma[m]) * (b[n, d] / mb[n]))"
    assert_sound(target, SCALED, body, ["a"], **arguments)


@pytest.mark.parametrize("term", ["x[n, d] / D", "x[n, d] * 0.001", "x[n, d] / max[e](x[n, e])", "x[n, d] * s"])
def test_terms_near_the_largest_float_are_scaled_before_they_are_added(target, term):
    x = np.abs(normal(3, 64, scale=2e37))
    assert_sound(target, "(x: float[N, D], s: f32) -> (y: float[N])", f"y[n] = sum[d]({term})", x=x, s=1e-3)


@pytest.mark.parametrize("term", ["x[n, d] * (1 / top[n])", "x[n, d] / top[n]"])
def test_a_driver_cannot_take_a_scale_out_of_a_sum(target, term):
    """Unscaled, these four terms overflow, and those of 1e-37 may add up to a value that a GPU flushes."""
    body = f"top[n] = max[d](abs(x[n, d])) / 8\ny[n] = sum[d]({term})"
    assert_sound(target, "(x: float[N, 4]) -> (y: float[N])", body, x=F(3e38) + normal(8, 4, scale=1e36))


@pytest.mark.parametrize("other", ["a[d, m]", "abs(a[d, m])"])
@pytest.mark.parametrize("term", ["{} * (b[d, n] * r[d])", "r[d] * b[d, n] * {}"])
def test_a_scale_along_the_summed_axis_stays_with_its_operand(target, term, other):
    arguments = {"a": normal(32, 32, scale=1e20), "b": normal(32, 32, scale=1e-25, seed=1), "r": normal(32, scale=1e25)}
    signature = "(a: float[D, N], b: float[D, N], r: float[D]) -> (y: float[N, N])"
    assert_sound(target, signature, f"y[m, n] = sum[d]({term.format(other)})", **arguments)


def test_factors_are_applied_one_at_a_time(target):
    body = "y[m, n] = sum[d](a[m, d] * b[n, d] * s * s)"
    signature = "(a: float[N, D], b: float[N, D], s: f32) -> (y: float[N, N])"
    assert_sound(target, signature, body, a=normal(16, 16, scale=1e17), b=normal(16, 16, scale=1e17), s=1e-25)


L1 = """w[t, s] = sum[d](q[t, d] * q[s, d])
total[t] = sum[s](abs(w[t, s]))
y[t, d] = sum[s](w[t, s] / total[t] * v[s, d])"""
ATTENTION = "(q: float[T, D], v: float[T, D]) -> (y: float[T, D])"


def test_computed_weights_are_normalised_first(target):
    assert_sound(target, ATTENTION, L1, q=normal(20, 16, scale=1e10), v=normal(20, 16, scale=1e20))


@pytest.mark.parametrize(("precision", "waits"), [(DType.F32, False), (DType.F16, False), (DType.BF16, True)])
def test_only_bf16_lets_that_normaliser_wait(precision, waits):
    average = sums(forward(program_of(f"{ATTENTION} {{\n{L1}\n}}", precision, T=64, D=16)))
    assert any("total" in repr(total.body) for total in average) != waits


def test_softmax_average_of_large_values(target):
    body = """z[t, s] = sum[d](q[t, d] * q[s, d])
    p[t, s] = exp(z[t, s] - max[r](z[t, r]))
    y[t, d] = sum[s](p[t, s] / sum[r](p[t, r]) * v[s, d])"""
    assert_sound(target, ATTENTION, body, ["q"], q=normal(20, 16, scale=0.4), v=normal(20, 16, scale=1e35))


def test_dequantised_weights_that_nearly_cancel(target):
    signature = "(x: float[I], codes: u8[O, I], scale: float[O, I // 64], bias: float[O, I // 64]) -> (y: float[O])"
    body = "y[o] = sum[i](x[i] * (codes[o, i] * scale[o, i // 64] + bias[o, i // 64]))"
    codes, scale = np.uint8(np.round(normal(4, 128, scale=4)) + 128), normal(4, 2)
    assert_sound(target, signature, body, x=normal(128), codes=codes, scale=scale, bias=scale * F(-128))


def test_two_products_that_nearly_cancel_share_an_operand(target):
    body = "y[m, n] = sum[d](a[m, d] * b[n, d]) + sum[d]((0.1 - a[m, d]) * b[n, d])"
    assert len(sums(forward(program_of(f"{SCALED} {{\n{body}\n}}", N=16, D=16)))) == 1
    assert_sound(target, SCALED, body, a=normal(16, 16), b=normal(16, 16, scale=1e30))


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = log(sigmoid(x[i]))",
        "p[i] = sigmoid(x[i])\ny[i] = log(p[i])",
        "y[i] = -log(1 + exp(-x[i]))",
        "e[i] = exp(-x[i])\ny[i] = -log(e[i] + 1.0)",
        "y[i] = -log1p(exp(-x[i]))",
    ],
)
def test_logarithms_of_gates_stay_finite(target, body):
    op, x = op_of("(x: float[N]) -> (y: float[N])", body).compile(target), F([-1000, -120, -20, 0, 20, 1000])
    np.testing.assert_allclose(op(x), -np.logaddexp(0, -np.float64(x)), rtol=1e-5)
    np.testing.assert_allclose(op.vjp()(x, np.ones_like(x)), np.exp(-np.logaddexp(0, np.float64(x))), rtol=1e-5)


PADDED = "(q: float[T, D], x: float[S, D], w: float[D, D], used: i32, keep: bool[S], on: float[S]) -> (y: float[T])"
KEYS = "k[s, d] = tanh(sum[e](x[s, e] * w[e, d]))\nraw[t, s] = sum[d](q[t, d] * k[s, d])\n"
LOG_SUM = "top[t] = max[s](z[t, s])\ny[t] = top[t] + log(sum[s](exp(z[t, s] - top[t])))"


@pytest.mark.parametrize(
    ("body", "filler"),
    [
        (f"z[t, s] = where(s < used, sum[d](q[t, d] * x[s, d]), -inf)\n{LOG_SUM}", np.nan),
        (f"{KEYS}z[t, s] = where(keep[s], raw[t, s], -inf)\n{LOG_SUM}", np.nan),
        (f"{KEYS}y[t] = sum[s](where(on[s] > 0.5, raw[t, s] ** 2, 0.0))", np.inf),
        ("e[s] = sum[d](exp(x[s, d]) * w[0, d])\ny[t] = q[t, 0] * sum[s](where(s < 21, e[s], 1.0))", np.inf),
        ("y[t] = sum[s < 21, d](q[t, d] * x[s, d] * w[d, 0])", np.nan),
    ],
)
def test_padding_reaches_no_result_and_no_gradient(target, body, filler):
    keep = np.arange(40) < 21
    x = np.where(keep[:, None], normal(40, 16), F(filler))
    arguments = {"q": normal(16, 16, scale=0.3), "x": x, "w": normal(16, 16, scale=0.2)}
    wrt = [name for name in arguments if f"{name}[" in body]
    assert_sound(target, PADDED, body, wrt, **arguments, used=21, keep=keep, on=F(keep))


def test_rows_past_the_end_stay_zero_beside_a_nan(target):
    op = op_of(
        "(a: float[M, K], b: float[K, N]) -> (y: float[M + 2, N])",
        "y[m < M + 2, n] = sum[k](where(m < M, a[m, k] * b[k, n], 0.0))",
    )
    assert not op.compile(target)(normal(16, 16), np.full((16, 16), np.nan, F))[16:].any()


@pytest.mark.parametrize("floor", ["maximum({}, 1e-3)", "clamp({}, 1e-3, 9.0)", "-minimum(-1e-3, -{})"])
@pytest.mark.parametrize("norm", ["norm[t]", "sqrt(sum[j](x[t, j] ** 2))"])
def test_argument_that_is_not_picked_adds_no_gradient(target, floor, norm):
    body = f"norm[t] = sqrt(sum[j](x[t, j] ** 2))\ny[t, e] = x[t, e] / {floor.format(norm)}"
    x = normal(4, 6) * F([[1], [1], [0], [1]])
    assert_sound(target, "(x: float[T, E]) -> (y: float[T, E])", body, ["x"], x=x)


def test_row_that_a_mask_rules_out_adds_no_gradient(target):
    body = "norm[t] = sqrt(sum[j](x[t, j] ** 2))\ny[t, e] = where(x[t, e] != 0, x[t, e] / norm[t], 0.0)"
    x = normal(4, 6) * F([[1], [1], [0], [1]])
    assert_sound(target, "(x: float[T, E]) -> (y: float[T, E])", body, ["x"], x=x)


MEMORY = "(q: float[T, N], k: float[T, N], v: float[T, N], a: float[T], new: bool[T]) -> (y: float[T, N])"
RESETS = {
    "before the write": "s[n, d] = where(new[t], 0.0, a[t] * s[n, d]) + k[t, n] * v[t, d]\n{}",
    "of the whole update": "{}\ns[n, d] = where(new[t], k[t, n] * v[t, d], a[t] * s[n, d] + k[t, n] * v[t, d])",
    "apart": "s[n, d] = where(not new[t], s[n, d], 0.0)\n{}\ns[n, d] = s[n, d] * a[t] + k[t, n] * v[t, d]",
}


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize(
    ("reset", "read"),
    [
        *((reset, "y[t, d] = sum[n](q[t, n] * s[n, d])") for reset in RESETS),
        ("before the write", "y[t, d] = q[t, d] * tanh(s[d, d])"),
    ],
)
def test_nan_passes_a_reset_only_within_its_chunk(target, reset, read, direction):
    body = f"s[n < N, d < N] = 0.0\nscan t < T {direction} {{\n{RESETS[reset].format(read)}\n}}"
    op, steps = op_of(MEMORY, body), np.arange(61)
    clean = {name: normal(61, 4, seed=seed) for seed, name in enumerate("qkv")} | {"a": np.full(61, 0.9, F)}
    clean["new"] = np.isin(steps, [21, 38])
    spoiled = {name: value.copy() for name, value in clean.items()}
    for name in "qkva":
        spoiled[name][[24, 35]] = np.nan
    far, d_y = (steps < 16) | (steps >= 48), normal(61, 4, seed=9)
    with chunks_of(16):
        compiled = op.compile(target)
        found = [compiled(**spoiled), *compiled.vjp()(**spoiled, d_y=d_y)]
    for actual, expected in zip(found, [op(**clean), *op.vjp()(**clean, d_y=d_y)], strict=True):
        np.testing.assert_allclose(actual[far], expected[far], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("direction", ["", "reverse"])
def test_a_constant_decay_is_not_raised_to_more_steps_than_the_scan_has(target, direction):
    """Its 4th power is in range, and its 15th is not."""
    step = "s[n, d] = g * s[n, d] + k[t, n] * k[t, d]\ny[t, d] = sum[n](k[t, n] * s[n, d])"
    body = f"s[n < N, d < N] = 0.0\nscan t < T {direction} {{\n{step}\n}}"
    with chunks_of(16):
        assert_sound(target, "(k: float[T, N], g: f32) -> (y: float[T, N])", body, ["k"], k=normal(4, 3), g=999.0)


@pytest.mark.parametrize(
    ("update", "form"), [("s[n, d]", "chunked, 1024"), ("where(new[t], 0.0, s[n, d])", "chunked, 256")]
)
def test_chunks_with_resets_are_short(update, form):
    scan = f"y[t, d] = sum[n](q[t, n] * s[n, d])\ns[n, d] = {update} + k[t, n] * v[t, d]"
    program = program_of(
        f"{MEMORY} {{\ns[n < N, d < N] = 0.0\nscan t < T {{\n{scan}\n}}\n}}", DType.BF16, N=4096, T=65536
    )
    assert any(found.startswith(form) for found in forms(forward(program)))


def test_a_lone_row_minus_itself_is_0(target):
    """A GPU would fuse the product into one side of the difference."""
    op = op_of("(x: float[1, D]) -> (y: float[1, D])", "u[i, d] = x[i, d] * 0.7\ny[i, d] = sum[j](u[i, d] - u[j, d])")
    assert not op.compile(target)(x=normal(1, 40)).any()


@pytest.mark.parametrize("apart", ["x[i, d] - x[j, d]", "-x[j, d] + x[i, d]", "(0.5 * x[i, d] - 0.5 * x[j, d]) * 2"])
def test_a_row_less_itself_swallows_no_gradient(target, apart):
    """The weights of the other rows are so small that even float64 would lose them beside the diagonal's."""
    x, d_y = normal(5, 3), normal(5, 3, seed=9)
    w = np.where(np.eye(5), 1, normal(5, 5) * F(1e-20))
    op = op_of(ROWS, f"y[i, d] = sum[j](({apart}) * w[i, j])")
    others = w * (1 - np.eye(5))
    expected = others.sum(1, keepdims=True) * d_y - others.T @ d_y
    for compiled in (op, op.compile(target)):
        assert largest_error(compiled.vjp("x")(x=x, w=w, d_y=d_y), expected) < 1e-25


def test_distances_between_rows_have_a_finite_gradient(target):
    body = f"u[i, d] = x[i, d]\n{DISTANCE}\ny[i, d] = sum[j]((u[i, d] - u[j, d]) / (r[i, j] + 1e-8))"
    assert_sound(target, "(x: float[N, D]) -> (y: float[N, D])", body, ["x"], x=normal(20, 16))


@pytest.mark.parametrize(("mask", "empty"), [("j <= i and j != i", 0), ("j >= i and i != j", 2), ("j != i", [])])
def test_a_factor_leaves_a_sum_that_skips_one_term(target, mask, empty):
    """The sum of the `empty` row has no terms, and stays 0 under a factor that is not finite."""
    body, x = f"y[i, d] = sum[j](where({mask}, w[i, j] * x[i, d], 0.0))", normal(3, 4)
    x[empty] = np.inf
    assert_sound(target, ROWS, body, x=x, w=normal(3, 3))
    assert all(len(total.axes) == 1 for total in sums(forward(program_of(f"{ROWS} {{\n{body}\n}}"), N=64, D=64)))


def test_a_factor_leaves_a_named_outer_product(target):
    signature = "(q: float[T, N], k: float[T, N], v: float[T, D]) -> (y: float[T, D])"
    body = "kv[t, n, d] = k[t, n] * v[t, d]\ny[t, d] = sum[n](q[t, n] * kv[t, n, d])"
    assert_sound(target, signature, body, ["v"], q=normal(5, 9), k=normal(5, 9, seed=1), v=normal(5, 3, scale=1e30))
    (total,) = sums(forward(program_of(f"{signature} {{\n{body}\n}}"), T=64, N=64, D=64))
    assert len(total.axes) == 1


def test_constants_that_scale_extreme_values_stay_apart(target):
    x = normal(3, 70) * np.float32(1e-25)
    body = "y[t] = sum[n]((x[t, n] * 1e25) * (z[t, n] * 1e25))"
    assert_sound(target, "(x: float[T, N], z: float[T, N]) -> (y: float[T])", body, x=x, z=x[::-1].copy())


def test_attention_to_keys_and_values_that_share_an_offset(target):
    body = """score[t, s] = sum[n](q[t, n] * k[s, n])
        p[t, s] = exp(score[t, s] - max[r](score[t, r]))
        y[t, d] = sum[s](p[t, s] / sum[r](p[t, r]) * v[s, d])"""
    signature = "(q: float[T, N], k: float[T, N], v: float[T, D]) -> (y: float[T, D])"
    op, q = op_of(signature, body), normal(20, 4, seed=1) / 4
    arguments = {"q": q, "k": normal(20, 4, seed=2) + 1000, "v": normal(20, 3, seed=3) + 1000}
    expected = results(op, arguments, ["q"])
    allowed = allowed_errors(lambda: results(op, arguments, ["q"]), expected)["q"]
    assert largest_error(results(op.compile(target), arguments, ["q"])["q"], expected["q"]) <= allowed < 0.05


def assert_gradient_as_written(target, score, **arguments):
    """The true gradient may be 0, so the yardstick alone says how small the error must be."""
    body = f"""z[t < T, s < T] = where(s <= t and s < used, {score}, -inf)
        p[t, s] = exp(z[t, s] - max[r](z[t, r]))
        y[t, d] = sum[s](p[t, s] / sum[r](p[t, r]) * v[s, d])"""
    op = op_of("(q: float[T, N], k: float[T, N], v: float[T, D], used: i32) -> (y: float[T, D])", body)

    def gradient(op):
        device = "cuda" if op is compiled and target == "triton" and torch.cuda.is_available() else "cpu"
        given = {name: torch.tensor(x, device=device) if np.ndim(x) else x for name, x in arguments.items()}
        y = op(**given | {"q": given["q"].requires_grad_()})
        return {"q": torch.autograd.grad(y, given["q"], torch.tensor(normal(*y.shape, seed=9)).to(y))[0].cpu()}

    compiled = op.compile(target)
    expected = gradient(op.compile("interp"))
    allowed = allowed_errors(lambda: gradient(op.compile("interp")), expected)["q"]
    assert largest_error(gradient(compiled)["q"], expected["q"]) <= allowed < np.inf


PRODUCT = "sum[n](q[t, n] * k[s, n]) * 0.5"


@pytest.mark.parametrize(
    ("score", "used", "offsets"),
    [
        pytest.param(PRODUCT, 1, (0, 0, 0), id="one key"),
        pytest.param(PRODUCT, 20, (-3e4, 1e5, 0), id="scores of 1e11"),
        pytest.param("q[t, 0]", 20, (0, 0, 1e5), id="a term that a row shares"),
        pytest.param("q[0, 0]", 20, (0, 0, 1e5), id="a term that all share"),
    ],
)
def test_small_softmax_has_the_gradient_of_its_formula(target, score, used, offsets):
    q, k, v = (normal(20, 33, seed=seed) + F(offset) for seed, offset in enumerate(offsets))
    assert_gradient_as_written(target, score, q=q, k=k, v=v, used=used)
