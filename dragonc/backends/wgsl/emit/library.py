"""The templates, and the library of WGSL functions from which each shader takes what it calls."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment

from dragonc.backends.templates import templates
from dragonc.ir.primitives import MIX_STEPS
from dragonc.ir.traverse import postorder
from dragonc.resources import TEMPLATES

_FOLDER = TEMPLATES / "wgsl"
_CALLED = re.compile(r"\b(\w+)[(<]")
_HEAD = re.compile(r"^fn (\w+)\((.*)\) -> (\w+)", re.MULTILINE)


class LibraryFunction(NamedTuple):
    name: str
    parameters: list[list[str]]
    result: str
    source: str


def environment() -> Environment:
    return templates("wgsl", keep_last_newline=False)


def macros(template: str) -> Any:
    return environment().get_template(template).module


@cache
def functions() -> dict[str, LibraryFunction]:
    """Each is one paragraph of the library."""
    text = environment().get_template("library.wgsl.j2").render(mix_steps=MIX_STEPS)
    heads = ((_HEAD.search(paragraph), paragraph) for paragraph in text.strip().split("\n\n"))
    return {
        head[1]: LibraryFunction(
            head[1], [part.split(": ") for part in head[2].split(", ") if part], head[3], paragraph
        )
        for head, paragraph in heads
        if head
    }


def with_callees(names: Iterable[str]) -> list[LibraryFunction]:
    known = functions()

    def callees(name: str) -> list[str]:
        return [called for called in _CALLED.findall(known[name].source) if called in known and called != name]

    return [known[name] for name in postorder(names, callees)]


def vector_name(function: str, width: int) -> str:
    return function if width == 1 else f"{function}_x{width}"


@cache
def reserved_names() -> frozenset[str]:
    """Return WGSL's own words, and whatever the templates call: a user's name must not hide it."""
    called = (name for path in _FOLDER.glob("*.j2") for name in _CALLED.findall(path.read_text(encoding="utf-8")))
    vectors = (vector_name(name, width) for name in functions() for width in (2, 4))
    listed = re.sub("#.*", "", (_FOLDER / "reserved.txt").read_text(encoding="utf-8")).split()
    return frozenset([*called, *vectors, *listed])
