"""`require`, and dimensions that take their size from `N + 1`, wherever sizes are bound."""

import itertools
import json
import pickle
import re

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import dragonc
from dragonc.cli.size_search import fitting_sizes
from dragonc.frontend import SourceError, parse_definitions
from dragonc.frontend.parser import parse
from dragonc.frontend.unparse import format_items
from dragonc.ir.printer import format_conditions
from dragonc.runtime.triton.launch import import_source
from tests.support.commands import succeeds
from tests.support.size_cases import CONDITIONS, GRID, OFFSETS, condition_program, offset_program

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROGRAM = """\
op heads(q: float[H], k: float[G], wide: const = false) -> (y: float[H]) {
    require H % G == 0
    require wide or H < 100
    y[h] = q[h] * k[h // (H // G)]
}

op outer(a: float[A], b: float[B], width: const = 0) -> (y: float[2 * A]) {
    twice[i < 2 * A] = a[i // 2]
    y = heads(twice, b, wide=width % 2 == 1)
}

op lengths(offsets: i32[N + 1]) -> (y: i32[N]) {
    y[n < N] = offsets[n + 1] - offsets[n]
}

op gaps(at: i32[M]) -> (y: i32[M - 1]) {
    y = lengths(at)
}
"""
OPS = dragonc.parse(PROGRAM, "heads.dragon")
BROKEN = re.escape("heads.dragon:2 requires H % G == 0, but H = 6, G = 4")


def ones(*sizes):
    return [np.ones(size, np.float32) for size in sizes]


@pytest.fixture
def standalone(tmp_path):
    def compiled(text, *options):
        (tmp_path / "heads.dragon").write_text(text)
        return import_source(succeeds("compile", tmp_path / "heads.dragon", "--target", "triton", *options))

    return compiled


def test_a_broken_requirement_names_its_line_and_sizes(target):
    op = OPS["heads"].compile(target)
    assert op(np.float32([1, 2, 3, 4]), np.float32([1, 10])).tolist() == [1, 2, 30, 40]
    for call in (op, op.vjp(), pickle.loads(pickle.dumps(op))):
        for convert in (np.asarray, torch.from_numpy):
            with pytest.raises(dragonc.DragonError, match=BROKEN):
                call(*map(convert, ones(6, 4)))


def test_a_callee_keeps_its_requirements():
    with pytest.raises(dragonc.DragonError, match=f"outer: {BROKEN}"):
        OPS["outer"](*ones(3, 4))
    with pytest.raises(dragonc.DragonError, match="dragon:3 requires wide or H < 100, but wide = 0, H = 120"):
        OPS["outer"](*ones(60, 4), width=2)
    assert OPS["outer"](*ones(60, 4), width=3).shape == (120,)
    assert format_conditions(parse_definitions(PROGRAM, "f")["outer"].signature)[0] == "require ((A * 2) % B) == 0"


def test_traced_calls_are_checked():
    with FakeTensorMode(), pytest.raises(dragonc.DragonError, match=BROKEN):
        OPS["heads"](torch.ones(6), torch.ones(4))
    op = OPS["heads"]
    traced = torch.compile(lambda q, k: op(q, k), dynamic=True, backend="aot_eager")
    assert traced(torch.ones(6), torch.ones(3)).shape == (6,)
    # torch 2.11 wraps every error that tracing meets in one of its own.
    with pytest.raises(dragonc.DragonError if torch.__version__ >= "2.13" else RuntimeError, match=BROKEN):
        traced(torch.ones(6), torch.ones(4))


def test_a_traced_size_comes_from_an_offset():
    op = OPS["lengths"]
    traced = torch.compile(lambda offsets: op(offsets), dynamic=True, fullgraph=True, backend="aot_eager")
    for count in (4, 7):
        assert traced(torch.arange(count) * 2).tolist() == [2] * (count - 1)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_conditions_mean_what_they_do_in_python(condition, standalone):
    text = condition_program(condition)
    op, module = dragonc.parse(text)["f"], standalone(text)
    for a, b in GRID:
        tensors = torch.ones(a, device=DEVICE), torch.ones(b, device=DEVICE)
        for call, error in ((op.compile("interp"), dragonc.DragonError), (module.f, module.DragonError)):
            if CONDITIONS[condition](a, b):
                assert call(*tensors).item() == a
            else:
                with pytest.raises(error, match=f":4 requires .*A = {a}"):
                    call(*tensors)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("require x[0] > 0", "`x` is a tensor"),
        ("require count > 0", "`count` is a tensor"),
        ("require sum[i < N](i) > 0", "`sum` runs over an index"),
        ("scan t < N { require t < 4 }", "`t` is an index"),
        ("require row < N", "sees only dimensions and consts"),
        ("require N / 2 > 1", "not floats"),
        ("require N < inf", "not floats"),
        ("require i8(N) > 1", "cannot compute this"),
        ("require N % 2", "needs a condition"),
        ("require 1 > 2", "requires 1 > 2, but that is false"),
        ("require", "expected an expression"),
        ("require " + " or ".join(f"N == {n}" for n in range(500)), "limit of 200 terms"),
        ("z[i < 3] = 0.0\n w = even(z)", "requires M % 2 == 0, but M = 3"),
        ("z[i < 0] = 0.0\n w = even(x, z)", "K >= 0 .* but K = -1"),
    ],
    ids=lambda text: text[:30],
)
def test_faults_in_the_source(statement, message):
    callee = "op even(x: f32[M], e: f32[M] = 0.0) -> (y: f32) { require M % 2 == 0\n y = 0.0 }"
    callee = callee.replace("e: f32[M] = 0.0", "e: f32[K + 1]") if "x, z" in statement else callee
    with pytest.raises(SourceError, match=message):
        dragonc.parse(f"{callee}\nop f(x: f32[N], count: i32) -> (y: f32) {{\n {statement}\n y = 0.0 }}")["f"]


def test_require_is_still_a_name():
    ops = dragonc.parse("""
        op require(require: f32[N]) -> (a: f32, b: f32) {
            require (N) > 1
            a = require[0]
            b = require[1]
        }
        op pair(x: f32[N]) -> (y: f32) { require, b = require(x)
            y = require + b }
        op indexed(x: f32[require]) -> (y: f32) { require require > 1
            y = require }
        op tensor(x: f32[N]) -> (require: f32[N]) { require[n] = x[n] }
        op scalar(x: f32[N]) -> (require: f32) { require = x[1] }
    """)
    x = np.float32([3, 4])
    assert [ops[name](x).tolist() for name in ("pair", "indexed", "tensor", "scalar")] == [7, 2, [3, 4], 4]
    assert dragonc.parse("fn require(n) = n > 1\nop f(x: f32[N]) -> (y: f32) { require require(N)\n y = 1 }")["f"](x)


def test_the_builder_and_the_printed_text():
    assert format_items(parse(PROGRAM, "f")) == PROGRAM
    b = dragonc.Builder()
    N, n = b.names("N n")
    with b.op("f"):
        x, y = b.parameter("x", b.f32[N + 1]), b.result("y", b.f32[N])
        b.require((N % 2 == 0) & ~(N > 8))
        y[n] = x[n + 1]
    op = b.build()
    assert "    require N % 2 == 0 and not N > 8\n" in str(op)
    assert op(np.float32([1, 2, 3])).tolist() == [2, 3]
    with pytest.raises(dragonc.DragonError, match=r"test_sizes.py:\d+ requires .*, but N = 3"):
        op(*ones(4))


@pytest.mark.parametrize("name", ["lengths", "gaps"])
def test_a_size_from_an_offset(name, target):
    op = OPS[name].compile(target)
    for offsets in ([0, 2, 7, 7], [5], [1, 2, 3, 5, 8, 13]):
        assert op(np.int32(offsets)).tolist() == np.diff(offsets).tolist()
    with pytest.raises(dragonc.DragonError, match=r"N (would be|=) -1"):
        op(np.int32([]))


@pytest.mark.parametrize("parameters, lengths, size", OFFSETS)
def test_the_surest_axis_gives_the_size(parameters, lengths, size):
    op = dragonc.parse(offset_program(parameters))["f"]
    arguments = {name: np.zeros(length, np.int32) for name, length in lengths.items()}
    if size < 0:
        with pytest.raises(dragonc.DragonError, match=f"too short.*N would be {size}"):
            op(**arguments)
    else:
        assert op(**arguments) == size


@pytest.mark.parametrize("parameters, lengths, size", OFFSETS)
def test_a_standalone_module_finds_the_same_size(parameters, lengths, size, standalone):
    module = standalone(offset_program(parameters))
    arguments = {name: torch.zeros(length, dtype=torch.int32, device=DEVICE) for name, length in lengths.items()}
    if size < 0:
        with pytest.raises(module.DragonError, match=f"too short: N would be {size}"):
            module.f(**arguments)
    else:
        assert module.f(**arguments).item() == size


def test_the_commands_and_repr_know_conditions_and_offsets(tmp_path):
    (tmp_path / "heads.dragon").write_text(PROGRAM)
    assert succeeds("verify", tmp_path / "heads.dragon", "--target", "wgsl").count(" on wgsl") == 4
    printed = succeeds("compile", tmp_path / "heads.dragon", "--op", "heads", "--target", "ir")
    assert printed.startswith("require (H % G) == 0\n")
    assert "-> (y: float[H]) require (H % G) == 0 require" in repr(OPS["heads"])


def test_an_offset_of_consts_in_a_call():
    ops = dragonc.parse("""
        op window(x: f32[N + k - 1], k: const) -> (y: f32[N]) { y[n] = sum[j < k](x[n + j]) }
        op f(x: f32[T + 2]) -> (y: f32[T]) { y = window(x, 3) }
    """)
    x = np.float32([1, 2, 3, 4])
    assert ops["f"](x).tolist() == ops["window"](x, 3).tolist() == [6, 9]


def test_compiled_output_checks_and_needs_a_newer_reader(standalone, tmp_path):
    module = standalone(PROGRAM, "--op", "outer", "--grad")
    for function in (module.outer, module.outer_vjp):
        with pytest.raises(ValueError, match=f": {BROKEN}"):
            function(torch.ones(3, device=DEVICE), torch.ones(4, device=DEVICE))
    with pytest.raises(AssertionError, match=BROKEN):
        standalone(PROGRAM, "--op", "heads", "--dim", "H=6,G=4")
    for options, version in (([], 2), (["--dim", "H=6,G=3"], 1)):
        succeeds("compile", tmp_path / "heads.dragon", "--op", "heads", "--target", "wgsl", "-o", tmp_path, *options)
        manifest = (tmp_path / "heads.json").read_text()
        assert json.loads(manifest)["version"] == version
        assert str(tmp_path) not in manifest
    with pytest.raises(AssertionError, match="requires A > 3 and B > 3, but A = 2\n"):
        standalone(condition_program("A > 3 and B > 3"), "--dim", "A=2")


@pytest.mark.parametrize(
    "condition",
    [
        "A % B == 0 and A <= 4",
        "A == B * C and B > 1 and C > 1",
        "D == 64 or D == 128",
        "A == 64 * D",
        "A + B + C + D == 9",
        "A >= 10000 and A % 2 == 1",
        "A % (B * C) == 0 and D < A",
        "A > B > C > D",
    ],
)
def test_sample_sizes_meet_the_requirements(condition):
    text = f"op f(x: f32[A, B, C, D]) -> (y: f32[C // 2]) {{ require {condition}\n y[i] = 0.0 }}"
    sizes = fitting_sizes(parse_definitions(text, "f")["f"].signature, dict(zip("ABCD", itertools.count(3, 2))))
    assert eval(f"({condition}) and C % 2 == 0", {}, sizes)


def test_verify_meets_the_requirements_or_asks_for_sizes(tmp_path):
    (tmp_path / "heads.dragon").write_text(PROGRAM)
    assert "H=10,G=5" in succeeds("verify", tmp_path / "heads.dragon", "--op", "heads", "--target", "wgsl")
    signature = parse_definitions("op f(x: f32[A]) -> (y: f32) { require A < 0\n y = 0 }", "f")["f"].signature
    with pytest.raises(dragonc.DragonError, match=r"A < 0 \(f:1\); give sizes with --dim"):
        fitting_sizes(signature, {"A": 3})
