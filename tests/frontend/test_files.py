import os
import subprocess
import sys

import pytest

import dragonc
from dragonc.frontend import SourceError, load_definitions
from dragonc.ir.printer import format_program

CLEAN = """# A comment
op f(
    x: float[N],
) -> (y: float[N]) {
    s = 0.0  # A comment

    scan t < N {
        s = s + x[t]
        y[t] = s
    }
}
"""


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.dragon"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
    return folder / "main.dragon"


def calling(expression):
    return f"op f() -> (y: f32) {{ y = {expression} }}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("    ", "\t"),
        CLEAN.replace("A comment", "Déjà vu \u2028 ( 龍"),
        CLEAN.rstrip(),
        CLEAN + "# The end",
        CLEAN.replace(" -> ", "\n-> ").replace(") {", ")\n{"),
    ],
)
def test_the_way_a_file_is_saved_does_not_matter(tmp_path, saved):
    clean, other = (load_definitions(write(tmp_path, main=text))["f"] for text in (CLEAN, saved))
    assert format_program(other.program) == format_program(clean.program)


@pytest.mark.parametrize("text", ["", "\n\n", "# Nothing", "fn g(x) = x"])
def test_a_file_may_hold_no_op(tmp_path, text):
    assert list(load_definitions(write(tmp_path, main=text))) == []


def test_invalid_utf8_is_named(tmp_path):
    path = tmp_path / "latin.dragon"
    path.write_bytes("\n# café".encode("latin-1"))
    with pytest.raises(SourceError, match=r"latin.dragon:2:6: the byte 0xE9 is not valid UTF-8"):
        load_definitions(path)


@pytest.mark.parametrize("name", ["absent.dragon", "", "a\0b"])
def test_an_unreadable_file_is_named(tmp_path, name):
    with pytest.raises(dragonc.DragonError, match="cannot read"):
        load_definitions(tmp_path / name)


def test_imports_resolve_in_the_file_that_defines_them(tmp_path):
    main = write(
        tmp_path,
        main=calling("outer(1) + inner(0) + base(0)") + 'import "lib/a.dragon"\nimport "b.dragon"\nfn inner(x) = 1000',
        lib__a='import "../b.dragon"\nfn inner(x) = base(x)\nfn outer(x) = inner(x)\nop g() -> (y: f32) { y = 1 }',
        b="fn base(x) = x + 10",
    )
    ops = dragonc.load(main)
    assert list(ops) == ["f"]
    assert ops["f"]() == 1021


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {"main": 'import "a.dragon"', "a": '\nimport "main.dragon"'},
            r"a.dragon:2:8: .*main.dragon -> .*a.dragon -> ",
        ),
        ({"main": 'import "main.dragon"'}, "cycle"),
        ({"main": 'import "layer.dragon"', "layers": ""}, r"(?s)main.dragon:1:8: cannot read .*`layers.dragon`"),
        ({"main": 'import "a.dragon"', "a": "fn g(x) = z"}, "a.dragon:1:11: `z` is not defined"),
        (
            {"main": 'import "a.dragon"\nimport "b.dragon"\n' + calling("g()"), "a": "fn g() = 1", "b": "fn g() = 2"},
            "`g` is imported from both",
        ),
        (
            {"main": 'import "n0.dragon"', **{f"n{i}": f'import "n{i + 1}.dragon"' for i in range(110)}},
            "imports are nested deeper",
        ),
    ],
)
def test_faulty_imports_are_named(tmp_path, files, words):
    with pytest.raises(SourceError, match=words):
        load_definitions(write(tmp_path, **files))


def lower_in_new_process(cache_home):
    script = (
        "import sys; from dragonc.frontend import standard_definitions; standard_definitions()['quantize'];"
        "print([name for name in ('numpy', 'torch', 'triton', 'wgpu') if name in sys.modules])"
    )
    environment = {**os.environ, "DRAGONC_CACHE_DIR": str(cache_home)}
    finished = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    return finished.stdout + finished.stderr


def test_parsing_needs_no_array_library_and_no_sound_cache(tmp_path):
    tables = tmp_path / "parser" / "tables"
    assert lower_in_new_process(tmp_path) == "[]\n"
    assert lower_in_new_process(tmp_path) == "[]\n"
    tables.write_bytes(tables.read_bytes()[:1000])
    assert lower_in_new_process(tmp_path) == "[]\n"
    assert lower_in_new_process(tables / "cannot be a folder") == "[]\n"
