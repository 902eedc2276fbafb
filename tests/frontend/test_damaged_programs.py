"""Whatever the text, the result is valid IR or an error with a position."""

import random
import re
from pathlib import Path

import pytest

from dragonc import frontend
from dragonc.frontend import SourceError, parse_definitions
from dragonc.frontend.parser import parse
from dragonc.frontend.unparse import format_items
from dragonc.ir.printer import format_program
from dragonc.ir.verify import verify

SOURCES = [
    Path(frontend.__file__).with_name("standard_ops.dragon"),
    *sorted((Path(__file__).parents[2] / "examples").glob("*.dragon")),
]
WORDS = ["scan", "reverse", "packed", "const", "true", "not", "i32", "bool", "u4", "argmax", "random", "inf", "_", "é"]
NUMBERS = ["0", "1", "-1", "0.5", "2147483647", "1e999", "true"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<", "==", " and "]
DEBRIS = [*'()[]{},=:|"#\n\t\0\ufeff\ud800', "->", "import", "fn", "op"]


def programs():
    """Each op, with the functions of its file."""
    for source in SOURCES:
        text = source.read_text(encoding="utf-8")
        functions = "".join(re.findall(r"(?m)^fn .*\n", text))
        yield from (functions + op for op in re.findall(r"(?ms)^op .*?^}\n", text))


def damage(text, rng):
    """Mostly swaps a token for one of its own sort, so that the checker sees more of it than the parser."""
    if rng.random() < 0.15:
        lines = text.split("\n")
        moved = lines.pop(rng.randrange(len(lines))) if rng.random() < 0.5 else rng.choice(lines)
        lines.insert(rng.randint(0, len(lines)), moved)
        return "\n".join(lines)
    names = re.findall(r"[^\W\d]\w*", text)
    token = rng.choice([*re.finditer(r"\w[\w.]*|[-+*/%<]+|[^\s,()\[\]]", text)])
    similar = names + WORDS + NUMBERS * 3 if token[0][0].isalnum() else OPERATORS
    options = [rng.choice(similar)] * 6 + [f"{token[0]} {rng.choice(OPERATORS)} {rng.choice(similar)}"] * 3
    return text[: token.start()] + rng.choice([*options, "", rng.choice(DEBRIS)]) + text[token.end() :]


def outcome(text):
    try:
        definitions = parse_definitions(text, "damaged.dragon")
    except SourceError as error:
        assert 1 <= error.line <= text.count("\n") + 1
        assert str(error).startswith(f"damaged.dragon:{error.line}:{error.column}: ")
        return "refused"
    reprinted = parse_definitions(format_items(parse(text, "damaged.dragon")))
    for name, definition in definitions.items():
        verify(definition.program)
        assert [root.shape for root in definition.program.roots] == [r.shape for r in definition.signature.results]
        assert format_program(reprinted[name].program) == format_program(definition.program)
    return "accepted"


@pytest.mark.parametrize("seed", range(4))
def test_damaged_programs(seed):
    rng = random.Random(seed)
    originals = [re.sub(r"#.*", "", program) for program in programs()]
    outcomes = set()
    for _ in range(250):
        text = rng.choice(originals)
        for _ in range(rng.choice([1, 1, 2, 3])):
            text = damage(text, rng)
        outcomes.add(outcome(text))
    assert outcomes == {"accepted", "refused"}


def test_a_file_cut_off_anywhere():
    text = next(program for program in programs() if "scan" in program)
    assert {outcome(text[:end]) for end in range(text.index("\nop ") + 2, len(text) - 1)} == {"refused"}
