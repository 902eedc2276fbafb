import pickle

import numpy as np
import pytest
import torch

import dragonc
from dragonc.interpreter import reductions
from tests.support.commands import command, succeeds
from tests.support.formulas import REPOSITORY, Draw
from tests.support.manual import blocks

NAN, INF = np.nan, np.inf
VECTOR = "(x: float[N]) -> (y: float[N])"
ONES = np.ones(3, np.float32)


def op(signature, *statements):
    """The first statement is on line 2."""
    return dragonc.parse("\n".join([f"op f{signature} {{", *statements, "}"]), "f.dragon")["f"]


def summary(faults):
    return [(fault.kind, fault.line, fault.indices, *["backward"] * fault.backward) for fault in faults]


def test_the_report_has_the_place_and_the_operands():
    f = op("(x: float[T, E], b: float[E]) -> (y: float[T])", "z[t, e] = log(x[t, e] - b[e])", "y[t] = sum[e](z[t, e])")
    (fault,) = f.find_faults(np.float32([[5, 5], [5, 1], [0, 5]]), b=np.float32([1, 3]))
    assert isinstance(fault, dragonc.Fault)
    assert (fault.name, fault.file, fault.statement) == ("z", "f.dragon", "z[t, e] = log(x[t, e] - b[e])")
    assert fault.operands == {"x[t=1, e=1]": 1, "b[e=1]": 3}
    assert str(fault).splitlines() == [
        "f.dragon:2: log(-2) gives NaN",
        "    z[t, e] = log(x[t, e] - b[e])",
        "    at t = 1, e = 1",
        "    with x[t=1, e=1] = 1, b[e=1] = 3",
    ]


@pytest.mark.parametrize(
    ("statements", "x", "expected"),
    [
        (["a[n] = log(x[n])", "b[n] = sqrt(x[n] - 2)", "y[n] = b[n] + a[n]"], [1, 3, -1], [("nan", 2, {"n": 2})]),
        (["a[n] = log(x[n])", "y[n] = where(x[n] > 0, a[n], 0.0)"], [1, -1, 0], []),
        (["a[n] = log(x[n])", "y[n] = where(n > 0, a[n], 0.0)"], [-1, 1, -1], [("nan", 2, {"n": 2})]),
        (["y[n] = where(n > 0, x[n], -inf)"], [NAN, 1, 2], []),
        (["y[n] = maximum(log(x[n]), -5.0)"], [0, 1, 2], []),
        (["y[n] = maximum(log(x[n]), 1 / x[n] * inf)"], [1, 2], []),
        (["y[n] = max[k < 0](x[k])"], [1], []),
        (["y[n] = 1 / (1 + exp(x[n]))"], [200], []),
        (["p[n] = sigmoid(x[n])", "y[n] = log(p[n])"], [-200], []),
        (["y[n] = x[n - 1] + x[n + 1]"], [1, 2], []),
        (["a[n] = exp(x[n])", "y[n] = a[n] * 1e-30"], [88, 89], [("inf", 2, {"n": 1})]),
        (["a[n] = exp(x[n])", "y[n] = log(a[n])"], [-80, -200], [("inf", 3, {"n": 1})]),
        (["total = sum[k](x[k])", "y[n] = total"], [2e38, 3e38, 1], [("inf", 2, {"k": 1})]),
        (["y[n] = f16(x[n])"], [1, 7e4], [("inf", 2, {"n": 1})]),
        (["y[n] = x[n] + 1e39"], [1], [("inf", 2, {})]),
        (["a[n] = 2 * x[n]", "y[n] = log(a[n])"], [-1, NAN], [("argument", 2, {"N": 1})]),
        (["y[n] = 2 * x[n]"], [-INF, INF], [("argument", 2, {"N": 1})]),
        (["y[n] = 2 * x[n]"], [-INF, 1], []),
        (["y[n] = -x[n]"], [1, -INF], [("argument", 2, {"N": 1})]),
        (["y[n] = x[n]"], [1, NAN], [("argument", None, {"N": 1})]),
        (["y[n] = log(x[n])"], [], []),
    ],
)
def test_only_what_reaches_a_result_is_a_fault(statements, x, expected):
    assert summary(op(VECTOR, *statements).find_faults(np.float32(x))) == expected


def test_results_overflow_at_their_own_type():
    double, x = op(VECTOR, "a[n] = 2 * x[n]", "y[n] = a[n]"), np.float32([1, 60000])
    assert double.find_faults(x) == []
    (fault,) = double.find_faults(x.astype(np.float16))
    assert summary([fault]) == [("inf", 3, {"n": 1})]
    assert "the result 'y' is 120000, but f16 reaches only 65504" in str(fault)
    with torch.autocast("cpu", torch.float16):
        assert double.find_faults(torch.from_numpy(x)) == [fault]
    assert double.find_faults(torch.from_numpy(x).bfloat16().requires_grad_()) == []
    assert double.find_faults(np.float64([1e300])) == []
    (fault,) = double.vjp().find_faults(ONES[:2].astype(np.float16), d_y=x.astype(np.float16))
    assert (fault.name, *summary([fault])) == ("grad_x", ("inf", 2, {"n": 1}, "backward"))


def test_a_mask_is_a_fault_only_where_it_covers_a_row():
    softmax = op(
        "(x: float[T, S], mask: float[T, S]) -> (y: float[T, S])",
        "z[t, s] = where(s <= t, x[t, s], -inf) + mask[t, s]",
        "p[t, s] = exp(z[t, s] - max[k](z[t, k]))",
        "y[t, s] = p[t, s] / sum[k](p[t, k])",
    )
    x, mask = np.float32([[1, NAN], [2, 3]]), np.float32([[0, 0], [-INF, 0]])
    assert softmax.vjp().find_faults(x, mask, d_y=np.ones_like(x)) == []
    mask[1, 1] = -INF
    (fault,) = softmax.find_faults(x, mask)
    assert summary([fault]) == [("nan", 3, {"t": 1, "s": 0})]
    assert str(fault).endswith("before that, the argument 'mask' came in with mask[1, 0] = -inf")


def test_an_overflow_is_named_before_the_nan_that_it_leads_to():
    f = op(VECTOR, "a[n] = exp(x[n])", "y[n] = a[n] / (1 + a[n])")
    (fault,) = f.find_faults(np.float32([1, 100]))
    assert summary([fault]) == [("inf", 2, {"n": 1})]
    assert "then f.dragon:3: inf / inf gives NaN" in str(fault)


def test_a_forward_overflow_that_spoils_only_the_gradient():
    (fault,) = op(VECTOR, "y[n] = 1 / (1 + exp(x[n]))").vjp().find_faults(np.float32([1, 100, 1]), d_y=ONES)
    assert (fault.line, fault.indices) == (2, {"n": 1})
    assert "exp(100) gives inf" in str(fault)


def test_a_gradient_is_traced_to_the_one_reader_that_spoiled_it():
    f = op(VECTOR, "d_s[n] = x[n] * x[n]", "a[n] = sin(d_s[n])", "b[n] = sqrt(d_s[n])", "y[n] = a[n] + b[n] + d_s[n]")
    x = np.float32([1, 0, 2])
    assert f.find_faults(x) == []
    assert summary(f.vjp().find_faults(x, d_y=ONES)) == [("inf", 4, {"n": 1}, "backward")]
    assert summary(f.vjp().find_faults(np.float32([1, 2e19, 2]), d_y=ONES)) == [("inf", 2, {"n": 1})]
    (fault,) = f.vjp().find_faults(ONES, d_y=np.float32([1, 1, NAN]))
    assert (fault.kind, fault.name, fault.indices, fault.backward) == ("argument", "d_y", {"N": 2}, True)


def test_where_protects_the_gradient_of_another_statement():
    f = op(VECTOR, "a[n] = sqrt(x[n])", "b[n] = a[n] * a[n]", "y[n] = where(x[n] > 0, b[n], 0.0)")
    assert f.vjp().find_faults(np.float32([1, 0, -1]), d_y=ONES) == []


def test_second_derivatives_are_searched():
    gradient, x = op(VECTOR, "y[n] = x[n] ** 1.5").vjp(), np.float32([1, 0, 2])
    assert gradient.find_faults(x, d_y=ONES) == []
    assert summary(gradient.vjp("x").find_faults(x, d_y=ONES, d_grad_x=ONES)) == [("inf", 2, {"n": 1}, "backward")]


@pytest.mark.parametrize(("direction", "step"), [("", 3), ("reverse", 2)])
def test_a_scan_names_its_first_bad_step(direction, step):
    f = op(
        "(x: float[T, E]) -> (s: float[E])", "s[e] = 1.0", f"scan t < T {direction} {{", "s[e] = s[e] * x[t, e]", "}"
    )
    assert summary(f.find_faults(np.float32([[2, 1e10]] * 6))) == [("inf", 4, {"t": step, "e": 1})]


def test_the_gradient_of_a_long_scan_names_the_step_as_written():
    f = op(
        "(k: float[T, N], a: float[T]) -> (y: float[T])",
        "s[i < N, j < N] = 0.0",
        "scan t < T {",
        "s[i, j] = sqrt(a[t]) * s[j, i] + k[t, i] * k[t, j]",
        "y[t] = sum[i, j](s[i, j])",
        "}",
    )
    k, a = Draw(0).normal(40, 8), np.full(40, 0.25, np.float32)
    a[21] = 0
    assert summary(f.vjp().find_faults(k, a, d_y=a)) == [("inf", 4, {"t": 21}, "backward")]


def test_a_step_in_no_segment_is_no_fault():
    f = op(
        "(x: float[T], gain: float[N], offsets: i32[N + 1]) -> (y: float[T], s: f32[N])",
        "s[n] = 0.0",
        "scan t < T by n in offsets {",
        "s[n] = s[n] + gain[n] * log(x[t])",
        "y[t] = s[n]",
        "}",
    )
    x, offsets = np.float32([NAN, 1, 2, 3, -1]), np.int32([1, 2, 2, 4])
    assert f.vjp().find_faults(x, ONES, offsets, d_y=np.ones_like(x)) == []
    x[3] = -1
    assert summary(f.find_faults(x, ONES, offsets)) == [("nan", 4, {"segment": 2, "t": 3})]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("table[ids[t]]", [("out_of_range", 2, {"t": 1})]),
        ("where(ids[t] >= 0, table[ids[t]], 0.0)", [("out_of_range", 2, {"t": 2})]),
        ("where(0 <= ids[t] < V and table[ids[t]] > 0, 1.0, 0.0)", []),
        ("where(table[ids[t]] > 0, 1.0, 0.0)", [("out_of_range", 2, {"t": 1})]),
        ("table[argtop[v](table[v], t) % V]", []),
        ("table[argtop[k](table[ids[k]], 0)]", [("out_of_range", 2, {"k": 1})]),
        ("log(table[ids[t]])", [("out_of_range", 2, {"t": 1}), ("inf", 2, {"t": 1})]),
    ],
)
def test_gathered_reads_out_of_range(value, expected):
    f = op("(table: float[V], ids: i32[T]) -> (y: float[T])", f"y[t] = {value}")
    assert summary(f.find_faults(ONES, np.int64([2, -1, 3]))) == expected


def test_blame_passes_through_scatters_and_blocks(monkeypatch):
    monkeypatch.setattr(reductions, "BLOCK_POINTS", 2)
    f = op("(x: float[T], ids: i32[T]) -> (y: float[2])", "y[i] = sum[t](where(ids[t] == i, 1 / x[t], 0.0))")
    ids = np.int32([-1, 0, 1, 1, 0])
    assert summary(f.find_faults(np.float32([0, 1, 1, 0, 1]), ids)) == [("inf", 2, {"t": 3})]
    assert summary(f.find_faults(np.float32([0, 3e-39, 5e-39, 4e-39, 1]) * 1.2, ids)) == [("inf", 2, {"t": 3})]
    total = op("(x: float[T]) -> (y: float)", "y = sum[t](sqrt(x[t]))")
    assert summary(total.find_faults(np.float32([1, 1, 1, -1, -1]))) == [("nan", 2, {"t": 3})]


def test_only_the_written_part_of_an_inout_argument_counts():
    f = op("(x: float, at: i32, inout cache: float[S]) -> ()", "cache[at] = cache[at] + 1 / x")
    cache = np.float32([0, NAN])
    assert f.find_faults(1.0, 0, cache) == f.find_faults(0.0, -1, cache) == []
    assert summary(f.find_faults(0.0, 0, cache)) == [("inf", 2, {})]
    assert summary(f.find_faults(1.0, 1, cache)) == [("argument", 2, {"S": 1})]
    assert cache[0] == 0


def test_the_call_is_named_even_after_pickling():
    text = f"op root{VECTOR} {{ y[n] = sqrt(x[n]) - 2 }}\nop f{VECTOR} {{\n a = root(x)\n y = root(a)\n}}"
    (fault,) = pickle.loads(pickle.dumps(dragonc.parse(text, "f.dragon")["f"])).find_faults(ONES)
    assert (fault.line, str(fault).splitlines()[-1]) == (1, "    called from f.dragon:4")


def test_the_parts_of_a_gradient_are_shown_apart():
    f = op(VECTOR, "a[n] = x[n] * 2e38", "y[n] = a[n] + x[n] * 3e38")
    (fault,) = f.vjp().find_faults(ONES / 4, d_y=ONES)
    assert (fault.name, sorted(fault.operands)) == ("d_x", ["d_x[n=0]", "d_x[n=0]'"])


def test_the_command_reports_a_fault_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.dragon").write_text(f"op f{VECTOR} {{\n root[n] = sqrt(x[n])\n y[n] = root[n] + 1\n}}")
    np.savez("in.npz", x=np.float32([4, 0, 1]), d_y=ONES)
    run = ("run", "f.dragon", "--inputs", "in.npz")
    outcome = command(*run, "--find-faults", "--grad", "-o", "out.npz")
    assert (outcome.status, outcome.err.splitlines()[0]) == (1, "f.dragon:2: backward, in d_x: 0.5 / 0 gives inf")
    assert not (tmp_path / "out.npz").exists()
    assert succeeds(*run, "--find-faults") == "f: no faults on in.npz\n"
    assert command(*run).status == command(*run, "--find-faults", "--intermediates", "root").status == 2
    succeeds(*run, "--intermediates", "root", "-o", "out.npz")
    assert {name: value.tolist() for name, value in np.load("out.npz").items()} == {"root": [2, 0, 1]}


def test_the_manual_shows_a_real_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program, example, report, *_ = blocks(REPOSITORY / "docs" / "debugging.md")
    (tmp_path / "smooth.dragon").write_text(program.code)
    exec(example.code, {})
    assert capsys.readouterr().out == report.code


def test_a_built_op_names_the_line_of_python():
    b = dragonc.Builder()
    size, n = b.names("N n")
    with b.op("f"):
        x, y = b.parameter("x", b.float[size]), b.result("y", b.float[size])
        y[n] = b.log(x[n])
    (fault,) = b.build().find_faults(-ONES)
    assert (fault.file, fault.statement) == (__file__, "y[n] = b.log(x[n])")
