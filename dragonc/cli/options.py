"""The options that several commands share, and what they choose."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dragonc.driver.options import DEFAULT_OPTIONS, SCAN_CHOICES, Options
from dragonc.ir.types import I32_MAX, DType


class UsageError(Exception):
    """The command line is wrong, whatever the files hold."""


@dataclass(frozen=True)
class Choices:
    """Each applies to those of the selected ops that have its name."""

    precision: DType
    dims: Mapping[str, int]
    consts: Mapping[str, int]
    shared: list[str]
    without: list[str]
    wrt: list[str]
    tune: bool = False
    options: Options = DEFAULT_OPTIONS


def _list(example: str, meaning: str) -> dict[str, Any]:
    """Add an option that may be repeated, and may hold commas."""

    def items(text: str) -> list[str]:
        return [item.strip() for item in text.split(",") if item.strip()]

    return {"action": "extend", "type": items, "default": [], "metavar": f"{example},...", "help": meaning}


OPTIONS: dict[str, dict[str, Any]] = {
    "--grad": {"action": "store_true", "help": "the vjp op: `compile` adds it, and the others take it instead"},
    "--dtype": {"choices": ("f32", "f16", "bf16"), "help": "the working precision; default: f32, or the input file's"},
    "--dim": _list("E=256", "fixes dimensions"),
    "--set": _list("group=32", "gives values to consts"),
    "--shared": _list("x", "arguments whose H|1 axes have one entry"),
    "--without": _list("mask", "optional arguments that are left out"),
    "--wrt": _list("x,w", "the gradients to take; default: every floating argument's"),
    "--arch": {"default": "sm_90", "metavar": "sm_90", "help": "the GPU that Triton kernels are scheduled for"},
    "--tune": {"action": "store_true", "help": "chooses Triton kernels by timing them on this GPU"},
    "--scans": {"choices": SCAN_CHOICES, "default": "auto", "help": "the form of every scan; default: auto"},
    "--no-rewrite": {"action": "store_true", "help": "no algebra: kernels compute the formula as written"},
    "--deterministic": {"action": "store_true", "help": "kernels give the same bits on every run"},
    "--intermediates": _list("score", "writes these names of the program, in place of its results"),
    "--find-faults": {"action": "store_true", "help": "reports the first NaN, infinity or gathered read out of range"},
    "--seed": {"type": int, "default": 0, "help": "seeds the random arguments"},
    "--json": {"action": "store_true", "help": "prints one JSON object"},
}


def choices_of(given: Namespace) -> Choices:
    dims, consts, shared, without = (getattr(given, name, []) for name in ("dim", "set", "shared", "without"))
    sizes = _assignments("--dim", dims, "NAME=SIZE, as in E=256", {})
    for name, size in sizes.items():
        if not 0 <= size <= I32_MAX:
            raise UsageError(f"--dim: {name} must lie between 0 and {I32_MAX}")
    values = _assignments("--set", consts, "NAME=INTEGER, NAME=true or NAME=false", {"true": True, "false": False})
    if given.tune and given.target != "triton":
        raise UsageError(f"--tune: only --target triton can be tuned, not {given.target}")
    return Choices(
        precision=DType(given.dtype or "f32"),
        dims=sizes,
        consts=values,
        shared=shared,
        without=without,
        wrt=given.wrt,
        tune=given.tune,
        options=_options(given),
    )


def _options(given: Namespace) -> Options:
    if given.no_rewrite and given.scans == "chunked":
        raise UsageError("--scans chunked is a rewrite, which --no-rewrite forbids; leave one of them out")
    if given.tune and given.deterministic:
        raise UsageError("--tune chooses kernels by timing, so --deterministic cannot hold; leave one of them out")
    return Options(given.scans, not given.no_rewrite, given.deterministic)


def _assignments(option: str, items: list[str], form: str, words: Mapping[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        try:
            value = words[text.lower()] if text.lower() in words else int(text)
        except ValueError:
            raise UsageError(f"{option}: {item!r} is not {form}") from None
        if found.setdefault(name, value) != value:
            raise UsageError(f"{option}: {name} is given two values")
    return found
