"""Element types, which say how a tensor is stored, and kinds, which say how it is computed."""

from enum import Enum, IntEnum

I32_MIN, I32_MAX = -(2**31), 2**31 - 1


class Kind(IntEnum):
    """Arithmetic is boolean, i32 or f32. Mixed operands take the larger kind."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class DType(Enum):
    FLOAT = "float"  # The working precision, until a call fixes it.
    F64 = "f64"  # On the interpreter only.
    F32 = "f32"
    TF32 = "tf32"  # For matrix operands only: f32's range and size, with f16's digits.
    F16 = "f16"
    BF16 = "bf16"
    I32 = "i32"
    I8 = "i8"
    U8 = "u8"
    I4 = "i4"
    U4 = "u4"
    I2 = "i2"
    U2 = "u2"
    BOOL = "bool"

    @property
    def kind(self) -> Kind:
        return Kind.BOOL if self is DType.BOOL else Kind.INT if self.value[0] in "iu" else Kind.FLOAT

    @property
    def bits(self) -> int:
        return {"bool": 8, "float": 32}.get(self.value) or int(self.value.lstrip("bfitu"))

    @property
    def lanes(self) -> int:
        """Return how many values one packed 32-bit word holds."""
        return 32 // self.bits

    @property
    def limits(self) -> tuple[int, int]:
        """Return the least and greatest value of an integer or boolean type."""
        if self is DType.BOOL:
            return 0, 1
        return (0, 2**self.bits - 1) if self.value[0] == "u" else (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)

    def __str__(self) -> str:
        return self.value


class Digits(Enum):
    """Which operands of a matrix product need more digits than bf16 has."""

    USUAL = "none"
    DECAYED = "those that a chunk's decays scale"
    BOTH = "both"


# NumPy and torch agree on these names, as does Triton on all but bool.
STORAGE_NAMES = {
    DType.F64: "float64",
    DType.F32: "float32",
    DType.F16: "float16",
    DType.BF16: "bfloat16",
    DType.I32: "int32",
    DType.I8: "int8",
    DType.U8: "uint8",
    DType.BOOL: "bool",
}
COMPUTE_DTYPE = {Kind.BOOL: DType.BOOL, Kind.INT: DType.I32, Kind.FLOAT: DType.F32}


def wrap_i32(value: int) -> int:
    return (value - I32_MIN) % 2**32 + I32_MIN
