import pickle
import subprocess
import sys

import numpy as np
import pytest

import dragonc
from tests.support.commands import succeeds

USER = """import "dragonc:norm"
op doubled(x: float[T, E]) -> (y: float[T, E]) {
    normal = rms_norm(x)
    y[t, e] = 2 * normal[t, e]
}"""
X = np.float32([[3, -3]])


def test_a_file_anywhere_imports_a_layer_and_its_pickle_holds_the_text(tmp_path):
    (tmp_path / "user.dragon").write_text(USER)
    stored = pickle.dumps(dragonc.load(tmp_path / "user.dragon")["doubled"])
    assert b"rsqrt" in stored
    np.testing.assert_allclose(pickle.loads(stored)(X), [[2, -2]], rtol=1e-6)


def test_the_librarys_names_are_not_passed_on_to_clash(tmp_path):
    (tmp_path / "user.dragon").write_text(USER)
    (tmp_path / "own.dragon").write_text("op rms_norm(x: float[T, E]) -> (y: float[T, E]) { y[t, e] = -x[t, e] }")
    both = """import "user.dragon"
    import "own.dragon"
    op main(x: float[T, E]) -> (y: float[T, E]) {
        big = doubled(x)
        y = rms_norm(big)
    }"""
    op = dragonc.parse(both, str(tmp_path / "both.dragon"))["main"]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(op))(X), [[-2, 2]], rtol=1e-6)


def test_the_builder_imports_a_layer():
    builder = dragonc.Builder()
    builder.import_("dragonc:norm")
    with builder.op("main"):
        rows = builder.float[tuple(builder.names("T E"))]
        builder.assign([builder.result("y", rows)], builder.call("rms_norm", builder.parameter("x", rows)))
    np.testing.assert_allclose(builder.build()(X), [[1, -1]], rtol=1e-6)


def test_every_public_name_is_there_without_torch():
    code = "import sys; sys.modules['torch'] = None; from dragonc import *; print(layers.rope.name, fla.__all__, patch)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("rope ['chunk_")


def test_commands_take_a_file_of_the_library():
    assert "kda, kda_packed, kda_step" in succeeds("check", "dragonc:kda")


@pytest.mark.parametrize("name", ["dragonc:gdn", "dragonc:../frontend/standard_ops"])
def test_an_unknown_file_is_named_with_the_known_ones(name):
    with pytest.raises(dragonc.DragonError, match=r"(?s)<text>:1:.*has no file .* it has dragonc:attention"):
        dragonc.parse(f'import "{name}"')
    with pytest.raises(dragonc.DragonError, match="has no file"):
        dragonc.load(name)


def test_a_layer_that_was_not_imported_says_how():
    with pytest.raises(dragonc.DragonError, match='add `import "dragonc:norm"`'):
        dragonc.parse(USER.split("\n", 1)[1])
