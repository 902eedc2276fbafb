"""What a person who reads or edits a generated module can count on."""

import ast
import re
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

import dragonc
from dragonc.backends.triton import H100, emit_module
from dragonc.backends.triton.emit.code import Line, Placement, block_text, loop_body, without_needless_names
from dragonc.backends.triton.emit.wrapping import wrap_lines
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.frontend import parse_definitions
from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES
from tests.support.plans import forward_plan, variant_of

COMMANDS = [
    "softmax_attention.dragon --op causal_attention --grad --dtype bf16 --dim N=64,D=64",
    "softmax_attention.dragon --op windowed_attention",
    "gated_linear_attention.dragon --dtype bf16 --dim H=16,N=64,D=64",
    "layer_norm.dragon --grad",
    "causal_conv.dragon --grad --dtype f16",
    "selective_scan.dragon",
    "delta_rule.dragon",
    "gru.dragon",
    "bdh/bdh.dragon --op layer --dtype bf16 --dim B=2,H=4,T=128,E=64,N=256",
    "--op packed_lowrank",
]
SCALED = "op main(x: float[N]) -> (y: float[N]) {\n    y[n] = 2.0 * x[n]\n}\n"
every_module = pytest.mark.parametrize("command", COMMANDS)


@cache
def module_of(command):
    return succeeds("compile", *(EXAMPLES / word if word.endswith(".dragon") else word for word in command.split()))


def functions_of(text, pattern="_kernel$"):
    found = [n for n in ast.parse(text).body if isinstance(n, ast.FunctionDef) and re.search(pattern, n.name)]
    assert found
    return found


def headings_of(text):
    lines = text.split("\n")
    above = ("\n".join(lines[: kernel.decorator_list[0].lineno - 1]) for kernel in functions_of(text))
    return [before.rpartition("\n\n\n")[2] for before in above]


def standalone(definition):
    variant = variant_of(definition, {})
    return emit_module(pipeline.plan(Source.of(definition), variant, H100), variant.signature(definition.signature))


@every_module
def test_lines_are_short(command):
    assert [line for line in module_of(command).split("\n") if len(line) > 120] == []


@every_module
def test_each_kernel_quotes_its_source(command):
    text = module_of(command)
    assert str(EXAMPLES) not in text
    for heading in headings_of(text):
        quoted = re.findall(r"(?m)^# (\w+\.dragon):(\d+)  (\w+)", heading)
        assert quoted or heading.startswith("# Writes ")
        for file, line, first_word in quoted:
            (path,) = [*EXAMPLES.rglob(file), *(EXAMPLES.parent / "dragonc").rglob(file)]
            assert path.read_text().split("\n")[int(line) - 1].lstrip().startswith(first_word)


@every_module
def test_a_function_spells_each_rounded_up_size_once(command):
    for function in functions_of(module_of(command), "_kernel$|^launch"):
        sizes = Counter(re.findall(r"\([A-Z]\w* \+ \d+\) // \d+(?: \* \d+)?", ast.unparse(function)))
        assert set(sizes.values()) <= {1}, function.name


@every_module
def test_kernels_use_all_their_variables_and_parameters(command):
    for kernel in functions_of(module_of(command)):
        names = [node for node in ast.walk(kernel) if isinstance(node, ast.Name)]
        counters = {node.target.id for node in ast.walk(kernel) if isinstance(node, ast.For)}
        given = {name.id for name in names if isinstance(name.ctx, ast.Store)} | {a.arg for a in kernel.args.args}
        assert given - counters <= {name.id for name in names if isinstance(name.ctx, ast.Load)}, kernel.name
        assert not [name for name in given if re.fullmatch(r"(value|index|mask)_\d+", name)], kernel.name


@every_module
def test_kernels_hold_nothing_that_does_nothing(command):
    neutral = r"(\*|//) 1(\.0)?(?![\d.e])|[-+] 0(\.0)?(?![\d.e])"
    needless = rf"{neutral}|True, False\)|tl\.cast\(tl\.(cast|full)|(?m:^ *(\w+) = \5$)"
    text = module_of(command)
    for kernel in functions_of(text):
        plain = ast.unparse(kernel)
        assert not re.search(needless, plain), kernel.name
        # The printer of syntax trees writes only the brackets that are needed, and none around a whole value.
        written = re.sub(r"#.*", "", ast.get_source_segment(text, kernel)).partition("):\n")[2]
        wrapped = written.count("= (\n")
        assert written.count("(") - wrapped <= plain.partition("):\n")[2].count("("), kernel.name


def test_tiles_and_sizes_have_telling_names():
    attention, recurrent = module_of(COMMANDS[0]), module_of(COMMANDS[2])
    for line in ("s_mask = s < T", "s_le_t = ", "weight = tl.exp", "top = tl.load(top_", "(T + 63) // 64\n"):
        assert line in attention
    assert "chunks = (T + 63) // 64" in recurrent
    assert recurrent.count("(T + 63) // 64") == recurrent.count("    chunks = ")


def test_a_statement_over_several_lines_is_quoted_whole_and_a_huge_one_is_cut():
    terms = " + ".join(f"x[n] * {n}.5" for n in range(2, 30))
    source = SCALED.replace("2.0 * x[n]", "maximum(\n  x[n],  # Or else\n\t0.5\n)").replace("}", "")
    (heading,) = headings_of(standalone(parse_definitions(source + "}", "a.dragon")["main"]))
    assert heading == "# a.dragon:2  y[n] = maximum(x[n], 0.5)"
    source = SCALED.replace("2.0 * x[n]", " + ".join([f"tanh({terms})"] * 4))
    (heading,) = headings_of(standalone(parse_definitions(source)["main"]))
    assert heading.endswith(" ...") and max(map(len, heading.split("\n"))) <= 120


@pytest.mark.parametrize(
    "file",
    ['a"""\\', "a\rx()", "a\x0cx()", "a\u2028x()", "coding: rot13", "é\udcff", "a\x01b", "a" * 300, "/home/me/a"],
)
def test_the_name_of_a_file_stays_in_a_comment(file):
    definition = parse_definitions(SCALED, "plain.dragon")["main"]
    odd = parse_definitions(SCALED, file + ".dragon")["main"]
    text = standalone(odd)
    assert text.isascii() and "home" not in text and max(map(len, text.splitlines())) <= 120
    assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(standalone(definition)))


def test_files_of_one_name_are_told_apart(tmp_path):
    for folder in ("outer", "inner"):
        (tmp_path / folder).mkdir()
    (tmp_path / "inner" / "a.dragon").write_text(SCALED.replace("main", "twice"))
    main = 'import "../inner/a.dragon"\nop main(x: float[N]) -> (y: float[N]) {\n z = twice(x)\n y[n] = exp(z[n])\n}'
    (tmp_path / "outer" / "a.dragon").write_text(main)
    (heading,) = headings_of(succeeds("compile", tmp_path / "outer" / "a.dragon"))
    assert set(heading.split("\n")) == {"# inner/a.dragon:2  y[n] = 2.0 * x[n]", "# outer/a.dragon:4  y[n] = exp(z[n])"}


def test_a_built_op_quotes_the_python_that_built_it():
    builder = dragonc.Builder()
    size, n = builder.names("N n")
    with builder.op("main"):
        x, y = builder.parameter("x", builder.float[size]), builder.result("y", builder.float[size])
        y[n] = 2.0 * x[n]
    (heading,) = headings_of(standalone(builder.build()._runtime.source.definition))
    assert re.fullmatch(r"# test_readability.py:\d+  .*2.0 \* x\[n\].*", heading)


def test_an_op_without_its_text_is_cited_by_line():
    definition = parse_definitions(SCALED, "a.dragon")["main"]
    bare = replace(definition, signature=replace(definition.signature, quotations=()))
    assert headings_of(standalone(bare)) == ["# a.dragon:2"]


def test_a_module_for_calls_does_not_depend_on_where_the_source_lies():
    """Triton's cache key holds the number of a kernel's first line."""
    assert emit_module(forward_plan(SCALED, {})) == emit_module(forward_plan("# Moved down.\n\n" + SCALED, {}))


def test_a_stride_that_may_not_fit_32_bits_is_never_multiplied_in_them():
    text = succeeds("compile", EXAMPLES / "softmax_attention.dragon", "--op", "causal_attention")
    assert re.search(r"_stride_0 = tl\.cast\(T_padded, tl\.int64\) \* H \* T\n", text)
    assert not re.search(r"(_i64|tl\.int64\)) \* \(", text)


@pytest.mark.parametrize(
    "statement",
    [
        "y = " + " + ".join(f"tile_{n} * (a - b)" for n in range(30)),
        f"kernel[({' * '.join(['size'] * 40)},)]({', '.join(['Descriptor(a, [1, 2], mask=a & b)'] * 9)})",
        f"{', '.join(f'state_{n}' for n in range(20))} = {', '.join(f'next_{n}' for n in range(20))}",
        f"if not ({' and '.join(['size < 3'] * 30)}):\n    pass",
        f"""raise unmet({'a, b + "(" ' * 30 + chr(92)!a}, {{'N': N}})""",
        f"def kernel({', '.join(f'buffer_{n}' for n in range(40))}):\n    return {' if a else '.join('b' * 20)}",
    ],
)
def test_wrapping_keeps_the_meaning(statement):
    wrapped = wrap_lines(statement)
    assert max(map(len, wrapped.split("\n"))) <= 120
    assert ast.dump(ast.parse(wrapped)) == ast.dump(ast.parse(statement))


@pytest.mark.parametrize(
    "body, updates, expected",
    [
        ("c = a + 1", "a = c", "a = a + 1"),
        ("c = a + 1; d = a * b", "a = c; b = d", "c = a + 1; b = a * b; a = c"),
        ("", "a = b; b = a", "a, b = b, a"),
        ("c = a + 1", "a = c; b = c", "a = a + 1; b = a"),
        ("c = a + 1; unused = c", "a = c; b = a", "c = a + 1; a, b = c, a"),
    ],
)
def test_carried_values_change_as_if_at_once(body, updates, expected):
    def lines(text):
        return [Line(*reversed(line.split(" = "))) for line in text.split("; ") if line]

    assert "; ".join(map(str, loop_body(lines(body), lines(updates)))) == expected


def test_a_name_for_the_reader_moves_no_work_ahead_of_a_load():
    lines = [Line("load(p)", "a"), Line("1 / a", "scale", Placement.AT_FIRST_USE), Line("load(q)", "b")]
    lines += [Line("b.to(f32)", "b_f32", Placement.ONLY_IF_SHARED), Line("store(scale * b_f32)")]
    expected = "a = load(p)\nb = load(q)\nscale = 1 / a\nstore(scale * b.to(f32))"
    assert block_text(without_needless_names(lines)) == expected
