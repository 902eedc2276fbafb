"""How each primitive is spelled in Triton."""

import math
import struct

from dragonc.backends.triton.emit.code import BIT_AND, BIT_OR, BIT_XOR, COMPARISON, PRODUCT, SHIFT, SUM
from dragonc.ir.bounds import at_most
from dragonc.ir.nodes import Apply
from dragonc.ir.primitives import CASTS
from dragonc.ir.scalars import as_dim
from dragonc.ir.types import Kind

KIND_TYPES = {Kind.BOOL: "tl.int1", Kind.INT: "tl.int32", Kind.FLOAT: "tl.float32"}

_INFIX = {
    "add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT),
    "lt": ("<", COMPARISON), "le": ("<=", COMPARISON), "eq": ("==", COMPARISON), "ne": ("!=", COMPARISON),
    "and": ("&", BIT_AND), "or": ("|", BIT_OR), "bit_and": ("&", BIT_AND), "bit_xor": ("^", BIT_XOR),
    "shift_left": ("<<", SHIFT),
}  # fmt: skip
_DIVISIONS = {"floordiv": "//", "mod": "%"}
_BUILT_IN = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "rsqrt", "sin", "cos", "erf", "floor", "ceil")},
    "sqrt": "tl.sqrt_rn({})",
    "div_exact": "tl.div_rn({}, {})",
    "where": "tl.where({}, {}, {})",
    "to_int": "tl.cast({}, tl.int32)",
    "to_float": "tl.cast({}, tl.float32)",
    "f16": "tl.cast({}, tl.float16).to(tl.float32)",
}
_ON_INTEGERS = {
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "relu": "tl.maximum({}, 0)",
    "clamp": "tl.minimum(tl.maximum({}, {}), {})",
}
# Defined in the template of the same name.
_SCANS = [
    f"scan_{op}{scaled}{reset}{before}"
    for op in ("sum", "product", "max", "min")
    for scaled in ("", "_scaled")
    for reset in ("", "_reset")
    for before in ("", "_before")
]
FUNCTIONS = (
    *_SCANS, *(f"join_{name}" for name in _SCANS), "scan_by_doubling", "flipped", "sum_by_halves", "computed_once",
    "maximum", "minimum", "relu", "clamp", "sign", "is_nan", "trunc", "round_even", "round_away", "log1p", "tanh",
    "sigmoid", "softplus", "power", "floordiv", "mod", "float_floordiv", "float_mod", "saturate", "float_to_i32",
    "round_to_bf16", "shift_right", "mix", "reduce_max", "reduce_min", "swap_pairs", "small_to_float",
    "times_sign", "finished", "unaligned", "exp_minus_one", "log_of_sigmoid", "spreadable", "disguised",
    "repeat_pointer", "repeat_columns", "member_of_pairs",
)  # fmt: skip
# An op that takes one of the names above is exported under another, so these leave the language's own names free.
_RENAMED = {
    "round": "round_even", "pow": "power", "bf16": "round_to_bf16", "i32": "float_to_i32", "expm1": "exp_minus_one",
    "logsigmoid": "log_of_sigmoid",
}  # fmt: skip


def infix(node: Apply) -> tuple[str, int] | None:
    """Return the operator and its precedence. Triton's `//` and `%` truncate, which is right only without negatives."""
    if node.op in _DIVISIONS and at_most(0, node.args[0].bounds.low) and at_most(1, node.args[1].bounds.low):
        return _DIVISIONS[node.op], PRODUCT
    return _INFIX.get(node.op)


def bit_operator(node: Apply) -> tuple[str, int, int | None] | None:
    """The operator and precedence of a shift or mask that does what `infix` cannot, and any new right operand."""
    if node.op in _DIVISIONS and node.kind is Kind.INT and not infix(node):
        size = as_dim(node.args[1])
        if isinstance(size, int) and size > 0 and size.bit_count() == 1:
            return (">>", SHIFT, size.bit_length() - 1) if node.op == "floordiv" else ("&", BIT_AND, size - 1)
    return (">>", SHIFT, None) if node.op == "shift_right" and at_most(0, node.args[0].bounds.low) else None


def call(node: Apply) -> tuple[str, str | None]:
    """Return a format for the operands, and the function that the module must define for it."""
    op, kind = node.op, node.args[-1].kind
    if op in _BUILT_IN:
        return _BUILT_IN[op], None
    if kind is Kind.INT and op in _ON_INTEGERS:
        return _ON_INTEGERS[op], None
    if op in CASTS and node.kind is Kind.INT and op != "i32":
        low, high = CASTS[op].limits
        if kind is Kind.INT:
            return _ON_INTEGERS["clamp"].format("{}", low, high), None
        return f"saturate({{}}, {low}.0, {high}.0)", "saturate"
    name = f"float_{op}" if op in _DIVISIONS and kind is Kind.FLOAT else _RENAMED.get(op, op)
    return f"{name}({', '.join(['{}'] * len(node.args))})", name


def literal(value: float) -> str:
    """Triton takes a float outside the normal range of f32 for an f64, so those are given their type."""
    if not isinstance(value, float):
        return str(value)
    try:
        single = struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        single = math.copysign(math.inf, value)
    if not math.isfinite(single):
        return f'float("{single}")'
    shortest = next(text for digits in range(1, 18) if _same_f32(text := f"{single:.{digits}g}", single))
    text = repr(float(shortest))
    return text if single == 0 or 1e-37 < abs(single) < 1e38 else f"tl.cast({text}, tl.float32)"


def _same_f32(text: str, single: float) -> bool:
    return abs(float(text)) <= 3.4028234663852886e38 and struct.unpack("f", struct.pack("f", float(text)))[0] == single
