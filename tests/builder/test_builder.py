import inspect
import math
import pickle
from contextlib import contextmanager

import numpy as np
import pytest

import dragonc
from dragonc.builder.vocabulary import Vocabulary
from dragonc.frontend import SourceError, builtins

X = np.array([1.0, 2.0, 3.0, 4.0])


@contextmanager
def vector_op(b):
    N, i = b.names("N, i")
    with b.op("f"):
        yield b.parameter("x", b.float[N]), b.result("y", b.float[N]), i


def assert_computes(op, expected):
    np.testing.assert_allclose(op(X), expected)
    np.testing.assert_allclose(dragonc.parse(str(op))[op.name](X), expected)


def test_every_built_in_is_offered_under_its_own_name():
    for name in [*builtins.FUNCTIONS, *builtins.REDUCTIONS]:
        assert getattr(Vocabulary, name)._name == name


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 1 - (x - 2) - (3 - x) / (2 * x),
        lambda x: (-2) ** (x // 1) + -(x**2) + (x**2) ** 0.5 + 2**-x,
        lambda x: 7 // x + 7 % x + x % 2 + +x,
        lambda x: 1.0 * (((x > 1) & (x <= 3)) | ~(x != 4)),
        lambda x: 1.0 * ((x < 2) == (x >= 3)),
        lambda x: np.float32(0.5) * abs(x - np.int64(3)) * True,
        lambda x: x * -math.inf,
        lambda x: x + math.nan,
    ],
)
def test_operators_mean_what_they_do_in_numpy(formula):
    b = dragonc.Builder()
    with vector_op(b) as (x, y, i):
        y[i] = formula(x[i])
    assert_computes(b.build(), formula(X))


def test_scans_calls_and_functions_print_as_text(tmp_path):
    library = tmp_path / "library.dragon"
    library.write_text("fn twice(v) = 2 * v")
    b = dragonc.Builder()
    b.import_(library)
    N, t, k, total = b.names("N t k total")
    shifted = b.fn(lambda v, by: v + by, name="shifted")
    with b.op("suffix") as suffix:
        x, start = b.parameter("x", b.float[N]), b.parameter("start", b.f32, default=-1.0)
        y, s = b.result("y", b.float[N]), b.result("s", b.f32)
        s[...] = start
        with b.scan(t < N, reverse=True):
            s[...] += b.call("twice", x[t])
            y[t] = shifted(s, by=b.sum[k < 3](k))
    with vector_op(b) as (x, y, _):
        b.assign([y, total], suffix(x, start=0.0))
    assert_computes(b.build(), [23, 21, 17, 11])
    assert b.build("suffix")(X)[1] == 19
    assert str(b.build()).split("\n\n")[2].split("\n") == [
        "op suffix(x: float[N], start: f32 = -1.0) -> (y: float[N], s: f32) {",
        "    s = start",
        "    scan t < N reverse {",
        "        s = s + twice(x[t])",
        "        y[t] = shifted(s, by=sum[k < 3](k))",
        "    }",
        "}",
    ]


def test_an_error_points_at_the_python_line():
    b = dragonc.Builder()
    with vector_op(b) as (x, y, i):
        y[i] = len("é") + x[i, i]
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(SourceError) as caught:
        b.build()
    assert (caught.value.file, caught.value.line) == (__file__, line)
    _, source, caret, _ = str(caught.value).split("\n")
    assert source[caret.index("^") :] == "x[i, i]"


def doubled(value, times):
    for _ in range(times):
        value = value * value
    return value


def nested(b, value, times):
    for _ in range(times):
        value = b.tanh(value)
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda b, x, i: 0 < x[i] < 1, "cannot decide"),
        (lambda b, x, i: sum(x), "not computed yet"),
        (lambda b, x, i: math.exp(x[i]), "not computed yet"),
        (lambda b, x, i: x[1:], "index for every axis"),
        (lambda b, x, i: x[i] + X, "`ndarray` cannot be part"),
        (lambda b, x, i: None, "`NoneType` cannot be part"),
        (lambda b, x, i: (x + 1)[i], "only a name can be indexed"),
        (lambda b, x, i: b.max(x[i], 0), "needs indices"),
        (lambda b, x, i: b.sum[i + 1](1), "only the name of an index"),
        (lambda b, x, i: b.name("a)\nb"), "is not a name"),
        (lambda b, x, i: b.name("scan"), "reserved"),
        (lambda b, x, i: b.call(dragonc.ops.quantize, x), "is not a name"),
        (lambda b, x, i: b.call("quantise", x), "did you mean `quantize`"),
        (lambda b, x, i: b.parameter("z", float), "is not a type"),
        (lambda b, x, i: b.fn(lambda v: v), "has no name"),
        (lambda b, x, i: b.fn(lambda v=1: v, name="g"), "plain parameters"),
        (lambda b, x, i: b.fn(lambda: x[0], name="g")(), "`x` is not defined"),
        (lambda b, x, i: b.scan(i).__enter__(), "counter and its range"),
        (lambda b, x, i: b.scan(i < 4, by=i).__enter__(), "a counter and offsets"),
        (lambda b, x, i: b.run(x[i]), "only the call of an op"),
        (lambda b, x, i: b.op("g").__enter__(), "do not nest"),
        (lambda b, x, i: b.import_('a"b'), "quote"),
        (lambda b, x, i: b.build(), "no op is complete"),
        (lambda b, x, i: doubled(x[i], 60), "larger than the limit"),
        (lambda b, x, i: nested(b, x[i], 300), "nested deeper"),
    ],
)
def test_mistakes_are_explained(value, words):
    b = dragonc.Builder()
    with pytest.raises(SourceError, match=words) as caught:
        with vector_op(b) as (x, y, i):
            y[i] = value(b, x, i)
        b.build()
    assert caught.value.file == __file__


def test_a_statement_outside_an_op_is_refused():
    with pytest.raises(SourceError, match="inside an op"):
        dragonc.Builder().name("s")[...] = 1


def test_a_read_kept_across_an_assignment_is_refused():
    b = dragonc.Builder()
    N, s = b.names("N s")
    with pytest.raises(SourceError, match="assigned again"), vector_op(b) as (x, y, t):
        s[...] = 0.0
        with b.scan(t < N):
            before = s * 2
            s[...] = s + x[t]
            y[t] = before


def test_segments_ranks_and_updates_print_as_text():
    b = dragonc.Builder()
    T, N, t, n, c, s = b.names("T N t n c s")
    with b.op("bump") as bump:
        place, wins = b.parameter("place", b.i32), b.parameter("wins", b.i32[N], inout=True)
        wins[place] += 1
    with b.op("best"):
        x, offsets = b.parameter("x", b.float[T]), b.parameter("offsets", b.i32[N + 1])
        wins, order = b.parameter("wins", b.i32[N], inout=True), b.result("order", b.i32[N])
        s[n < N] = 0.0
        with b.scan(t < T, reverse=True, by=n, offsets=offsets):
            s[n] = s[n] + x[t]
        order[c] = b.argtop[n](s[n], c)
        b.run(bump(order[0], wins))
    op = b.build()
    for line in (
        "inout wins: i32[N]",
        "by n in offsets reverse {",
        "argtop[n](s[n], c)",
        "  bump(order[0], wins)",
    ):
        assert line in str(op)
    wins = np.zeros(3, np.int32)
    for same in (op, dragonc.parse(str(op))["best"], pickle.loads(pickle.dumps(op))):
        assert same(X, np.int32([0, 1, 3, 4]), wins).tolist() == [1, 2, 0]
    assert wins.tolist() == [0, 3, 0]


def test_a_read_kept_across_an_update_is_refused():
    b = dragonc.Builder()
    with pytest.raises(SourceError, match="assigned again"), vector_op(b) as (x, y, i):
        state = b.parameter("state", b.float[b.name("N")], inout=True)
        old = state[i]
        state[i] = x[i]
        y[i] = old
