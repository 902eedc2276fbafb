import pickle
import pickletools

import numpy as np
import pytest

import dragonc
from dragonc.driver.cache.encoding import encode

X = np.float32([1, 2, 3, 4])


def copied(op):
    return pickle.loads(pickle.dumps(op))


def ir_of(op):
    """It includes every file name and line."""
    source = op._runtime.source
    return encode((source.signature, source.derivatives, source.definition.program), merge_equal=True)


@pytest.fixture
def files(tmp_path):
    """Two files import a third, and one of them shadows a name of it."""
    (tmp_path / "lib").mkdir()
    texts = {
        "lib/base.dragon": "fn twice(x) = 2.0 * x\nfn step(x) = x + 100.0",
        "lib/left.dragon": 'import "base.dragon"\n\n\nop even(x: float[N]) -> (y: float[N]) {\n'
        "    require N % 2 == 0\n    y[n] = twice(x[n])\n}",
        "right.dragon": '\ufeffimport "lib/base.dragon"\r\n# é\r\nfn more(x) = step(x)',
        "main.dragon": 'import "lib/left.dragon"\nimport "right.dragon"\nfn step(x) = x + 1.0\n'
        "op main(x: float[N]) -> (y: float[N]) {\n    z = even(x)\n    y[n] = more(step(z[n])) * x[n]\n}",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    return [tmp_path / name for name in texts]


def test_an_op_opens_without_its_files_and_errors_keep_their_place(files):
    op = dragonc.load(files[-1])["main"]
    data = pickle.dumps(op)
    for file in files:
        file.unlink()
    opened = copied(pickle.loads(data))
    assert ir_of(opened) == ir_of(op)
    assert opened(X).tolist() == ((2 * X + 101) * X).tolist()
    with pytest.raises(dragonc.DragonError, match=r"left.dragon:5 requires N % 2 == 0"):
        opened(X[:3])


def test_a_built_op_keeps_its_lines_of_python_and_its_imports(files):
    b = dragonc.Builder()
    N, n, t = b.names("N n t")
    b.import_(files[1])
    with b.op("built"):
        x, y = b.parameter("x", b.float[N]), b.result("y", b.float[N])
        b.require(N < 8)
        total = b.name("total")
        total[...] = -1.5
        with b.scan(t < N):
            total[...] = total + b.call("twice", x[t])
            y[t] = total * b.sum[n](x[n])
    op = b.build()
    data = pickle.dumps(op)
    files[1].unlink()
    assert b"pytest.raises" not in data
    assert ir_of(copied(pickle.loads(data))) == ir_of(op)
    with pytest.raises(dragonc.DragonError, match=r"test_pickling.py:\d+ requires N < 8"):
        pickle.loads(data)(np.ones(8, np.float32))


def test_derivatives_target_and_options_are_kept():
    op = dragonc.ops.relu_lowrank.vjp().vjp(["d_y"]).compile("wgsl", scans="sequential", deterministic=True)
    assert (ir_of(copied(op)), repr(copied(op))) == (ir_of(op), repr(op))
    assert copied(op)._runtime.options == op._runtime.options
    assert copied(op.compile("triton", tune=True))._runtime.tunes


def test_an_expression_of_any_depth_is_pickled():
    op = dragonc.parse(f"op f(x: float[N]) -> (y: float[N]) {{ y[n] = {' + '.join(['x[n]'] * 2000)} }}")["f"]
    assert copied(op)(X).tolist() == (2000 * X).tolist()


def test_a_pickle_names_one_function_and_no_class(files):
    data = pickle.dumps(dragonc.load(files[-1])["main"].vjp(), protocol=2)
    assert [named for code, named, _ in pickletools.genops(data) if code.name == "GLOBAL"] == ["dragonc.op _unpickle"]


def test_version_1_opens_and_a_later_one_is_refused():
    text = "op f(x: float[N]) -> (y: float[N]) { y[n] = x[n] ** 2 }"
    data = {
        "version": 1,
        "name": "f",
        "files": [{"name": "f.dragon", "text": text, "imports": (), "places": {}}],
        "derivatives": [["x"]],
        "target": "interp",
        "tune": False,
        "options": {"scans": "auto", "rewrite": True, "deterministic": False, "warn_only": False},
    }
    assert dragonc.op._unpickle(data)(X, X).tolist() == (2 * X * X).tolist()
    with pytest.raises(dragonc.DragonError, match=r"saved in format 2.*upgrade"):
        dragonc.op._unpickle({"version": 2})
