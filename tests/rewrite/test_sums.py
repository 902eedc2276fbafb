import pytest

from dragonc.ir.traverse import reads
from dragonc.ir.types import DType, Kind
from tests.support.rewriting import backward, check, forward, program_of, sums

MATRICES = "a: float[M, K], b: float[K, N], c: float[M, K], r: float[M], s: float"


def op(body, parameters=MATRICES, results="y: float[M, N]", **fixed):
    return program_of(f"({parameters}) -> ({results}) {{\n{body}\n}}", **fixed)


def read_by(total):
    return sorted({node.tensor.label for node in reads(total)})


@pytest.mark.parametrize("length", [0, 3])
def test_factors_leave_a_sum(length):
    program = op("y[m, n] = sum[k](s * -(a[m, k] / sqrt(K) * b[k, n]) / r[m])")
    (total,) = sums(check(program, M=16, N=16, K=length))
    assert read_by(total) == ["a", "b"]


@pytest.mark.parametrize("guard", ["k < m", "c[m, k] > 0.5"])
def test_row_with_no_terms_stays_zero(guard):
    total = f"total[m] = sum[k](where({guard}, exp(a[m, k]), 0.0))"
    program = op(f"{total}\ny[m, n] = sum[k](where({guard}, exp(a[m, k]) * b[k, n] / total[m], 0.0))")
    assert not any("total" in read_by(total) for total in sums(check(program, M=6, N=2, K=3)))


def test_divisor_that_guards_a_square_stays():
    (total,) = sums(check(op("y[m, n] = sum[k]((a[m, k] / r[m]) ** 2)"), M=2, N=2, K=3))
    assert "r" in read_by(total)


def test_scaled_sum_is_not_taken_apart_by_the_next_sum():
    program = op(
        "u[m, n] = sum[k](a[m, k] * b[k, n]) * s\ny[m, j] = sum[n](u[m, n] * b[j, n])", results="y: float[M, K]"
    )
    assert "s" in read_by(reads(sums(check(program, M=2, N=30, K=2))[-1])[0].tensor)


@pytest.mark.parametrize(("length", "kind"), [(40, Kind.INT), (200_000, Kind.FLOAT)])
def test_dequantised_product_is_an_integer_sum_unless_it_could_wrap(length, kind):
    body = "u[m, k] = a[m, k] * s\nv[k, n] = b[k, n] * r[n]\ny[m, n] = sum[k](u[m, k] * v[k, n])"
    program = op(body, "a: i8[M, K], b: i8[K, N], s: float, r: float[N]", M=2, N=2, K=length)
    assert [total.kind for total in sums(check(program, gradients=kind is Kind.INT))] == [kind]


def test_row_l1_attention_needs_one_sweep_and_one_product_for_both_roles_of_q():
    program = program_of("row_l1_attention", DType.BF16, shared=True, B=1, H=2, N=16, D=16)
    assert not any("norm" in read_by(total) for total in sums(check(program, T=17)))
    gradient = backward(program, wrt=["q"], T=4096)
    (total,) = (total for total in sums(gradient) if total.label.startswith("d_q"))
    assert sum(node.tensor.label == "raw_sum" for node in reads(total)) == 1


@pytest.mark.parametrize(("width", "products"), [(16, 2), (8192, 1)])
def test_triangles_merge_only_where_the_scores_are_stored(width, products):
    body = "y[t, d] = sum[s](where(s < t, sum[n](q[t, n] * q[s, n]), 0.0) * v[s, d])"
    program = op(body, "q: float[T, N], v: float[T, D]", "y: float[T, D]")
    check(program, T=17, N=16, D=2)
    gradient = backward(program, wrt=["q"], T=512, N=width, D=16)
    assert sum(total.label.startswith("d_q") for total in sums(gradient)) == products


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("y[m, n] = sum[k](a[m, k] * b[k, n] - c[m, k] * exp(b[k, n]))", 2),
        ("u[m, k, n] = a[m, k] * b[k, n] + c[m, k]\ny[m, n] = sum[k](u[m, k, n] * r[m])", 2),
        ("u[m, k, n] = a[m, k] * b[k, n] + c[m, k]\ny[m, n] = sum[k](u[m, k, n] * a[0, k])", 1),
        ("y[m, n] = sum[k]((a[m, k] - b[k, n]) ** 2)", 1),
        ("y[m, n] = sum[k]((a[m, k] + c[m, k]) * b[k, n])", 1),
    ],
)
def test_sum_splits_only_into_matrix_products(body, count):
    assert len(sums(check(op(body), M=16, N=16, K=3))) == count


@pytest.mark.parametrize(
    ("term", "lengths"),
    [
        ("g[h, k, n] * a[m, k]", [1, 1]),
        ("g[h, k, n] * x[h, m, k] * a[0, k]", [2]),
        ("g[h, k, n] * x[h, 0, 0] * a[m, k]", [1, 1]),
    ],
)
def test_axis_that_few_factors_have_is_summed_first(term, lengths):
    program = op(f"y[m, n] = sum[h, k]({term})", "a: float[M, K], g: float[H, K, N], x: float[H, M, K]")
    assert [len(total.over) for total in sums(check(program, M=16, N=16, K=3, H=4))] == lengths


def test_group_scales_apply_once_a_group():
    program = program_of("selected_affine", group=8)
    rewritten = check(program, M=2, K=2, X=3, O=3, I=24)
    assert [read_by(total) for total in sums(rewritten) if total.over[0].size == 8] == [
        ["codes", "selected", "x"],
        ["x"],
    ]


@pytest.mark.parametrize(("rows", "count"), [(1, 2), (16, 1)])
def test_group_scales_stay_on_weights_that_rows_share(rows, count):
    program = op("y[m, n] = sum[k](a[m, k] * b[k, n] * b[k // 8, n])")
    assert len(sums(check(program, M=rows, N=16, K=21))) == count


def test_padding_keeps_what_is_not_finite_out():
    program = op("y[m, n] = sum[k < K + 2](where(k < K, log(abs(a[m, k])) * b[k, n], 0.0))")
    check(program, M=16, N=16, K=3)
    assert "where" in repr(sums(forward(program))[0])
