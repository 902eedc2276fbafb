"""Turns the parser's complaints into messages with a likely fix."""

import unicodedata
from collections.abc import Callable, Collection, Sequence

from lark import Token

from dragonc.frontend.diagnostics import Position, SourceError, did_you_mean
from dragonc.frontend.syntax import RESERVED_WORDS

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CHARACTER_FIXES = {
    "^": "write `**` for a power",
    "&": "write `and`",
    "!": "write `not`",
    "~": "write `not`",
    ";": "put each statement on a line of its own",
    "@": "write a matrix product as `sum[k](a[m, k] * b[k, n])`",
    "?": "write `where(condition, a, b)`",
    ".": "call functions by their bare names, as in `exp(x)`",
    "'": "write an imported path in double quotes",
    '"': "close the string on the same line",
    "\\": "wrap a long expression in `( )` to continue it on the next line",
}
_DESCRIPTIONS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a path in double quotes",
    "EQUAL": "`=`",
    "COLON": "`:`",
    "COMMA": "`,`",
    "LESSTHAN": "`<`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "LSQB": "`[`",
    "RSQB": "`]`",
    "LBRACE": "`{`",
    "RBRACE": "`}`",
    "_ARROW": "`->`",
    "_IN": "`in`",
    "_NL": "the end of the line",
}


def unexpected_character(character: str, at: Position) -> SourceError:
    shown = f"`{character}`" if "!" <= character <= "~" else f"U+{ord(character):04X} {unicodedata.name(character, '')}"
    return SourceError(at, f"unexpected character {shown.strip()}", _CHARACTER_FIXES.get(character, "remove it"))


def unexpected_token(
    token: Token,
    previous: Token | None,
    opened: Sequence[Token],
    accepted: Collection[str],
    at: Callable[[Token], Position],
) -> SourceError:
    """`opened` holds the brackets that are still open, and `accepted` the terminals that could have come next."""
    if opened and _shows_unclosed(opened[-1], previous, token, accepted):
        return SourceError(at(opened[-1]), f"this `{opened[-1]}` is never closed", f"add `{_CLOSERS[opened[-1]]}`")
    found = {"_NL": "the end of the line", "$END": "the end of the file"}.get(token.type, f"`{token}`")
    return SourceError(at(token), f"expected {_expected(accepted)}, found {found}", _fix(token, previous, accepted))


def _shows_unclosed(bracket: Token, previous: Token | None, token: Token, accepted: Collection[str]) -> bool:
    if token.type == "$END":
        return True
    if bracket == "{":
        return token in ("op", "fn", "import") and token.column == 1
    ran_past_its_line = previous is not None and bracket.line == previous.line != token.line
    return ("RPAR" in accepted or "RSQB" in accepted) and (ran_past_its_line or token in ("}", "{", "->"))


def _expected(accepted: Collection[str]) -> str:
    if "FN" in accepted:
        return "`op`, `fn` or `import`"
    if "SCAN" in accepted:
        return "a statement"
    if "TRUE" in accepted:
        return "an expression"
    after_operand = "STAR" in accepted
    hidden = ("LPAR", "LSQB", "LESSTHAN", "EQUAL") if after_operand else ("LPAR",) if "EQUAL" in accepted else ()
    choices = [text for name, text in _DESCRIPTIONS.items() if name in accepted and name not in hidden]
    *others, last = ["an operator"] * after_operand + choices or ["something else"]
    return f"{', '.join(others)} or {last}" if others else last


def _fix(token: Token, previous: Token | None, accepted: Collection[str]) -> str | None:
    if "FN" in accepted:
        return did_you_mean(token, ("op", "fn", "import")) or "statements belong inside `op name(...) -> (...) { }`"
    if token in RESERVED_WORDS and "NAME" in accepted:
        return f"`{token}` is a reserved word; choose another name"
    if previous in RESERVED_WORDS and previous not in ("true", "false") and token in ("=", ":", ",", "[", "]", ")"):
        return f"`{previous}` is a reserved word; choose another name"
    if previous == "reverse" and token == "by":
        return "`reverse` comes last, as in `scan t < T by n in offsets reverse`"
    after_offsets = "REVERSE" in accepted and "STAR" not in accepted
    if "_IN" in accepted or after_offsets or (previous is not None and previous.type in ("_BY", "_IN")):
        return "write `scan t < T by n in offsets`, where `offsets` is the name of a vector"
    if "_ARROW" in accepted or previous == "->":
        return "name the results, as in `-> (y: float[N])`"
    if "COLON" in accepted:
        return "give it a type, as in `x: float[N]`"
    if previous in ("for", "while"):
        return "write a loop as `scan t < T { ... }`"
    if previous == "return":
        return "assign to the results by name"
    if "EQUAL" in accepted and "STAR" not in accepted and token in ("+", "-", "*", "/"):
        return f"there is no `{token}=`; write `s = s {token} ...`"
    if "SCAN" in accepted or (token.type == "_NL" and "TRUE" in accepted):
        return "wrap a long expression in `( )` to continue it on the next line"
    return {
        "if": "write `where(condition, a, b)`",
        "|": "write `or`",
        "=": "write `==` to compare, and put each statement on a line of its own",
        ":": "there are no slices; name an index for every axis",
        "in": "write `t < T`",
    }.get(token, "an operator or a comma may be missing before it" if "STAR" in accepted else None)
