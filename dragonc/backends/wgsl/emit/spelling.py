"""How WGSL spells each literal and primitive, on scalars and on vectors."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from dragonc.backends.wgsl.emit.library import functions, vector_name
from dragonc.ir.bounds import at_most
from dragonc.ir.nodes import Apply, Const, Expr
from dragonc.ir.primitives import CASTS
from dragonc.ir.types import I32_MIN, Kind

_SCALAR_TYPES = {Kind.BOOL: "bool", Kind.INT: "i32", Kind.FLOAT: "f32"}
_F32_MAX = float.fromhex("0x1.fffffep127")
_F32_OVERFLOW = float.fromhex("0x1.ffffffp127")


class Precedence(IntEnum):
    """How tightly. WGSL refuses most mixtures of operators, so all but these are bracketed."""

    ATOM = 0
    UNARY = 1
    PRODUCT = 2
    SUM = 3
    AND = 4
    LOOSE = 5


class Text(NamedTuple):
    """`constant` says that a WGSL compiler would evaluate it, and refuse the shader if that overflows."""

    code: str
    width: int = 1
    binds: Precedence = Precedence.ATOM
    constant: bool = False

    def within(self, binds: Precedence) -> str:
        return self.code if self.binds <= binds else f"({self.code})"


def type_name(kind: Kind, width: int) -> str:
    scalar = _SCALAR_TYPES[kind]
    return scalar if width == 1 else f"vec{width}<bool>" if kind is Kind.BOOL else f"vec{width}{scalar[0]}"


def call(name: str, args: Sequence[Text], width: int) -> Text:
    return Text(f"{name}({', '.join(arg.code for arg in args)})", width, constant=all(arg.constant for arg in args))


def widened(text: Text, kind: Kind, width: int) -> Text:
    return text if text.width == width else call(type_name(kind, width), [text], width)


def _opaque(value: Text) -> Text:
    """Return the same float, which a driver's algebra cannot see into: it does not know that the grid is 1 deep."""
    bits = "u32" if value.width == 1 else f"vec{value.width}u"
    floats = type_name(Kind.FLOAT, value.width)
    return Text(f"bitcast<{floats}>(bitcast<{bits}>({value.code}) * group_count.z)", value.width)


def _infix(left: Text, sign: str, right: Text, binds: Precedence, limits: tuple[Precedence, Precedence]) -> Text:
    return Text(f"{left.within(limits[0])} {sign} {right.within(limits[1])}", max(left.width, right.width), binds)


_ARITHMETIC = {
    **{op: (sign, Precedence.SUM) for op, sign in (("add", "+"), ("sub", "-"))},
    **{
        op: (sign, Precedence.PRODUCT)
        for op, sign in (("mul", "*"), ("div", "/"), ("quotient", "/"), ("remainder", "%"))
    },
}
_WIDEST_KNOWN_FLOAT = 2.0**48
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BITWISE = {"and": "&", "or": "|", "bit_and": "&", "bit_xor": "^"}
_PREFIXES = {"neg": "-", "not": "!"}
_BUILTINS = {name: name for name in ("abs", "sqrt", "floor", "ceil", "trunc", "round")} | {"rsqrt": "inverseSqrt"}
_INTEGER_BUILTINS = {"maximum": "max", "minimum": "min", "sign": "sign"}


class Speller:
    """`called` collects the library's functions that have been used, with their widths."""

    def __init__(self) -> None:
        self.called: dict[tuple[str, int], None] = {}

    def library(self, name: str, args: Sequence[Text], width: int = 1) -> Text:
        self.called[name, width] = None
        return call(vector_name(name, width), args, width)._replace(constant=False)

    def literal(self, value: bool | int | float) -> Text:
        if isinstance(value, bool):
            code = str(value).lower()
        elif isinstance(value, int):
            code = f"i32({value})" if value == I32_MIN else str(value)
        elif math.isnan(value) or abs(value) >= _F32_OVERFLOW:
            bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
            # A driver may drop whatever it knows not to be finite, but it cannot know that the grid is 1 deep.
            return Text(f"bitcast<f32>({bits:#x}u * group_count.z)")
        elif value and not 1 / _WIDEST_KNOWN_FLOAT < abs(value) < _WIDEST_KNOWN_FLOAT:
            # A driver may multiply the constants of a product first, and those that scale extreme values overflow.
            return _opaque(Text(f"{_shortest_f32(value)}f"))
        else:
            code = _shortest_f32(value)
        return Text(code, binds=Precedence.UNARY if code[0] == "-" else Precedence.ATOM, constant=True)

    def operation(self, op: str, result: Kind, operands: Sequence[Sequence[Expr]], args: Sequence[Text]) -> Text:
        """`operands` holds the pack behind each of `args`."""
        width, kinds = max(arg.width for arg in args), [pack[0].kind for pack in operands]
        if op == "add_products":
            return self._add_products(result, args, width)
        if op == "opaque":
            return _opaque(args[0])
        if op == "shuffle_xor":
            return Text(f"subgroupShuffleXor({args[0].code}, {args[1].code}u)", width)
        if all(arg.constant for arg in args) and kinds[-1] is not Kind.BOOL:
            args = [*args[:-1], self.library(f"at_run_time_{_SCALAR_TYPES[kinds[-1]]}", args[-1:], args[-1].width)]
        if op in ("floordiv", "mod") and kinds[0] is Kind.INT and (cheap := self._cheap_division(op, operands, args)):
            return cheap
        if op == "div" and any(isinstance(x, Apply) and x.op in ("mul", "div") for x in operands[1]):
            # A driver would turn `1 / (x / 8)` into `(1 / x) * 8`, where `1 / x` may be flushed to 0.
            args = [args[0], _opaque(args[1])]
        if op in _ARITHMETIC:
            sign, binds = _ARITHMETIC[op]
            return _infix(args[0], sign, args[1], binds, (binds, Precedence(binds - 1)))
        wide = [widened(arg, kind, width) for arg, kind in zip(args, kinds, strict=True)]
        if op == "where":
            return call("select", [wide[2], wide[1], args[0]], width)
        if op in CASTS:
            return self._cast(op, kinds[0], args[0])
        return _built_in(op, kinds[-1], result, wide) or self.library(_library_name(op, kinds[-1]), wide, width)

    def _add_products(self, kind: Kind, args: Sequence[Text], width: int) -> Text:
        """Return a sum plus the product of each following pair. Integers are words of four bytes."""

        def product(pair: tuple[Text, Text]) -> str:
            if kind is Kind.FLOAT:
                return " * ".join(factor.within(Precedence.UNARY) for factor in pair)
            return self.library("dot_bytes", [widened(word, kind, width) for word in pair], width).code

        pairs = zip(args[1::2], args[2::2], strict=True)
        return Text(" + ".join([args[0].code, *map(product, pairs)]), width, Precedence.SUM)

    def _cheap_division(self, op: str, operands: Sequence[Sequence[Expr]], args: Sequence[Text]) -> Text | None:
        divisor, width = operands[1][0], args[0].width
        if args[1].width == 1 and isinstance(divisor, Const) and divisor.value > 0:
            value = int(divisor.value)
            if value & (value - 1) == 0:
                shift = Text(f"{value.bit_length() - 1}u" if width == 1 else f"vec{width}u({value.bit_length() - 1})")
                sign, other = (
                    (">>", shift) if op == "floordiv" else ("&", widened(Text(str(value - 1)), Kind.INT, width))
                )
                return _infix(args[0], sign, other, Precedence.LOOSE, (Precedence.UNARY, Precedence.UNARY))
            if all(at_most(0, dividend.bounds.low) for dividend in operands[0]):
                return self.operation("quotient" if op == "floordiv" else "remainder", Kind.INT, operands, args)
        return None

    def _cast(self, op: str, kind: Kind, arg: Text) -> Text:
        dtype = CASTS[op]
        if dtype.kind is Kind.FLOAT:
            return arg if op == "f32" else self.library(f"round_to_{op}", [arg], arg.width)
        whole = self.library("truncate_to_i32", [arg], arg.width) if kind is Kind.FLOAT else arg
        limits = [widened(self.literal(limit), Kind.INT, arg.width) for limit in dtype.limits]
        return whole if op == "i32" else call("clamp", [whole, *limits], arg.width)


def _built_in(op: str, kind: Kind, result: Kind, args: Sequence[Text]) -> Text | None:
    width = args[0].width
    if op in _COMPARISONS and not (op == "ne" and kind is Kind.FLOAT):
        return _infix(args[0], _COMPARISONS[op], args[1], Precedence.LOOSE, (Precedence.SUM, Precedence.SUM))
    if op in _BITWISE:
        binds = Precedence.AND if _BITWISE[op] == "&" else Precedence.LOOSE
        left = args[0]._replace(binds=Precedence.ATOM) if args[0].binds is binds is Precedence.AND else args[0]
        return _infix(left, _BITWISE[op], args[1], binds, (Precedence.UNARY, Precedence.UNARY))
    if op in _PREFIXES:
        return Text(_PREFIXES[op] + args[0].within(Precedence.ATOM), width, Precedence.UNARY)
    if op in ("to_int", "to_float"):
        return call(type_name(result, width), args, width)
    if op == "bitcast":
        return call(f"bitcast<{type_name(result, width)}>", args, width)
    name = _BUILTINS.get(op) or (_INTEGER_BUILTINS.get(op) if kind is Kind.INT else None)
    return call(name, args, width) if name else None


def _library_name(op: str, kind: Kind) -> str:
    typed = f"{op}_{_SCALAR_TYPES[kind]}"
    return typed if typed in functions() else op


def _shortest_f32(value: float) -> str:
    stored = struct.pack("f", value)
    (exact,) = struct.unpack("f", stored)
    # The shortest spelling of the greatest f32 lies above it, and Chromium refuses that.
    short = (float(f"{exact:.{digits}g}") for digits in range(1, 10))
    return repr(next((near for near in short if abs(near) <= _F32_MAX and struct.pack("f", near) == stored), exact))
