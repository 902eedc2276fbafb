"""The scalar primitives. The interpreter, autodiff and each back end hold one rule for every name here."""

from dataclasses import dataclass

from dragonc.ir.types import DType, Kind


@dataclass(frozen=True)
class Primitive:
    """Operands are promoted to one kind, at least `least`. The result has that kind unless `result` is given."""

    arity: int
    least: Kind
    result: Kind | None = None


ROUNDINGS = ("floor", "ceil", "trunc", "round", "round_away")
FLOAT_FUNCTIONS = (
    "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "logsigmoid", "softplus", "erf",
)  # fmt: skip
COMPARISONS = ("lt", "le", "eq", "ne")
# Named as the types. To a float type they round; to an integer type they truncate and saturate, and NaN gives 0.
CASTS = {dtype.value: dtype for dtype in DType if dtype not in (DType.F64, DType.TF32, DType.BOOL)}

PRIMITIVES: dict[str, Primitive] = {
    **dict.fromkeys(("neg", "abs", "sign", "relu"), Primitive(1, Kind.INT)),
    **dict.fromkeys(FLOAT_FUNCTIONS + ROUNDINGS, Primitive(1, Kind.FLOAT)),
    # `floordiv` and `mod` round down, and give 0 for an integer divisor of 0. `maximum` and `minimum` pass NaN on.
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "mod", "maximum", "minimum"), Primitive(2, Kind.INT)),
    # `div_exact` is a `div` that feeds a rounding: exact whenever f32 holds the quotient, and never reassociated.
    **dict.fromkeys(("div", "div_exact", "pow"), Primitive(2, Kind.FLOAT)),
    # An integer to the power of a `const`. It becomes products once that is known, so no back end sees it.
    "int_pow": Primitive(2, Kind.INT),
    "clamp": Primitive(3, Kind.INT),
    **dict.fromkeys(COMPARISONS, Primitive(2, Kind.INT, Kind.BOOL)),
    "is_nan": Primitive(1, Kind.FLOAT, Kind.BOOL),
    **dict.fromkeys(("and", "or"), Primitive(2, Kind.BOOL)),
    "not": Primitive(1, Kind.BOOL),
    "where": Primitive(3, Kind.BOOL),
    # Promotions, which the constructors insert. `to_float` does not round on the interpreter.
    "to_int": Primitive(1, Kind.BOOL, Kind.INT),
    "to_float": Primitive(1, Kind.INT, Kind.FLOAT),
    **{
        name: Primitive(1, Kind.FLOAT if dtype.kind is Kind.FLOAT else Kind.INT, dtype.kind)
        for name, dtype in CASTS.items()
    },
    # On the 32 bits of an i32. `shift_right` fills with zeros. Shifts are by 0 to 31.
    **dict.fromkeys(("bit_and", "bit_xor", "shift_left", "shift_right"), Primitive(2, Kind.INT)),
    # The hash behind `random`: see MIX_STEPS.
    "mix": Primitive(1, Kind.INT),
    # Both are removed after the last derivative, so no back end sees them.
    "stop_grad": Primitive(1, Kind.FLOAT),
    "ste": Primitive(2, Kind.FLOAT),
}

# On unsigned 32-bit x, for each pair: x ^= x >> shift; x *= multiplier. Released bits: never change them.
MIX_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))

REDUCTIONS = ("sum", "max", "min")
