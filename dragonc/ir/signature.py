"""An op as its author declared it: what the front end hands to everything else."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dragonc.ir.conditions import Condition
from dragonc.ir.dims import Dim, Shape, symbol
from dragonc.ir.nodes import Input
from dragonc.ir.program import Program
from dragonc.ir.types import DType


@dataclass(frozen=True)
class Parameter:
    """A parameter or a result. A `const` is the size symbol of its name, and has the type i32 or bool.

    `shape` is as declared, with `H` for `H|1`. `broadcast` pairs each such axis with a size symbol of its own, which
    a call sets to `H` or 1. The body reads that axis at `minimum(h, own size - 1)`, which then folds to `h` or 0.
    """

    name: str
    dtype: DType
    shape: Shape = ()
    packed_axis: int | None = None
    broadcast: tuple[tuple[int, str], ...] = ()
    default: bool | int | float | None = None
    is_const: bool = False
    is_inout: bool = False

    @property
    def stored_shape(self) -> Shape:
        own = dict(self.broadcast)
        return tuple(symbol(own[axis]) if axis in own else dim for axis, dim in enumerate(self.shape))

    @property
    def input(self) -> Input:
        return Input(self.name, self.stored_shape, self.dtype, self.packed_axis)


@dataclass(frozen=True)
class Requirement:
    """`dividend` must be a multiple of `divisor`, because of the dimension `text` here or in a callee."""

    dividend: Dim
    divisor: Dim
    text: str


class Quotation(NamedTuple):
    """The text of the statement that starts on a line of a source file."""

    file: str
    line: int
    text: str


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    requirements: tuple[Requirement, ...] = ()
    # Older pickles lack these fields, and find the defaults on the class.
    conditions: tuple[Condition, ...] = ()
    # The statements of the op and of those that it calls, for the comments of generated code.
    quotations: tuple[Quotation, ...] = field(default=(), repr=False, compare=False)

    @property
    def inout(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.is_inout)


@dataclass(frozen=True)
class Definition:
    """A checked op with its calls inlined, general over sizes, consts, defaults and the working precision."""

    signature: Signature
    program: Program
