"""Ops that specialised warps can run, each with sizes that no tile divides."""

MATRICES = {"T": 200, "E": 88, "N": 168}
HEADS = {"B": 1, "H": 2, "G": 1, "T": 200, "N": 64}


def _op(parameters, results, body):
    return f"op main({parameters}) -> ({results}) {{\n{body}\n}}"


_GATE = "where(random(3, t, n) < 0.8, relu(sum[e](x[t, e] * w[e, n])) * a[t, n], 0.0)"
OPS = {
    "product": (
        _op("x: float[T, E], w: float[E, N]", "y: float[T, N]", "y[t, n] = sum[e](x[t, e] * w[e, n])"),
        MATRICES,
    ),
    "gate": (_op("x: float[T, E], w: float[E, N], a: float[T, N]", "y: float[T, N]", f"y[t, n] = {_GATE}"), MATRICES),
    "turned": (
        _op(
            "x: float[E, T], w: float[N, E], a: f32[N, T], bias: float[N], scale: f32[T]",
            "y: float[N, T], top: f32[T]",
            "z[t, n] = sum[e](x[e, t] * w[n, e])\ny[n, t] = tanh(z[t, n] * scale[t] + bias[n]) + a[n, t]\n"
            "top[t] = log(sum[n](exp(z[t, n])))",
        ),
        MATRICES,
    ),
    "heads_inside": (
        _op(
            "x: float[T, H, E], w: float[H, E, N]", "y: float[T, H, N]", "y[t, h, n] = sum[e](x[t, h, e] * w[h, e, n])"
        ),
        MATRICES | {"H": 2},
    ),
    "scaled_operand": (
        _op(
            "x: float[E, T], w: float[E, N], scale: f32[E], pick: i32[E]",
            "y: float[T, N]",
            "y[t, n] = sum[e]((x[e, t] * scale[e] - where(pick[e] == t, 1.0, 0.0)) * w[e, n])",
        ),
        MATRICES | {"E": 328},
    ),
    "swiglu": ("benchmarks/common:swiglu", MATRICES),
    "gqa": ("benchmarks/dense:gqa", HEADS),
    "row_l1": ("row_l1_attention", HEADS | {"H": 1, "D": 40}),
    "cache": (
        _op(
            "q: float[T, N], k: float[S, N], v: float[S, N], used: i32",
            "y: float[T, N]",
            "y[t, d] = sum[s](where(s < t + used, relu(sum[n](q[t, n] * k[s, n])), 0.0) * v[s, d])",
        ),
        {"T": 136, "S": 600, "N": 64},
    ),
    "lengths": (
        _op(
            "q: float[T, N], k: float[S, N], used: i32",
            "y: float[T]",
            "y[t] = sum[s](where(s < used, tanh(sum[n](q[t, n] * k[s, n])), 0.0))",
        ),
        {"T": 136, "S": 200, "N": 64},
    ),
}
