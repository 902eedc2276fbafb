"""What is decided about an op before it is compiled, and the signature that remains."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dragonc.driver.options import Options
from dragonc.driver.source import size_names
from dragonc.errors import ArgumentError
from dragonc.ir.conditions import Condition, dim_term, evaluate_term
from dragonc.ir.dims import Dim, substitute_dim, symbols
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import TYPICAL_RATES, ScanRates
from dragonc.ir.signature import Parameter, Requirement, Signature
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.target import ArgumentLayouts, Target


@dataclass(frozen=True)
class Variant:
    """Sizes that are not `fixed` stay run-time symbols, and consts take their defaults.

    The own size symbol of an `H|1` axis is fixed to 1, is `full` (equal to `H`), or is left to run time.
    The precision f64 widens every floating type.
    """

    precision: DType = DType.F32
    fixed: Mapping[str, int] = field(default_factory=dict)
    full: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    facts: SizeFacts = field(default_factory=SizeFacts)
    layouts: ArgumentLayouts = field(default_factory=ArgumentLayouts)
    options: Options = field(default_factory=Options)
    rates: ScanRates = TYPICAL_RATES

    def __hash__(self) -> int:
        tables = (self.fixed, self.facts.typical, self.layouts.strides)
        decided = (self.precision, self.full, self.absent, self.options, self.rates)
        return hash((*decided, *(frozenset(table.items()) for table in tables)))

    def priced_by(self, target: Target) -> Variant:
        """Return the variant whose scans take the forms that suit this target."""
        return replace(self, rates=target.scan_rates)

    def concrete(self, dtype: DType) -> DType:
        widened = self.precision is DType.F64 and dtype.kind is Kind.FLOAT
        return self.precision if widened or dtype is DType.FLOAT else dtype

    def sizes(self, signature: Signature) -> dict[str, Dim]:
        """Return the value of each size symbol that does not reach run time."""
        sizes: dict[str, Dim] = {name: int(value) for name, value in self.fixed.items()}
        for const in signature.parameters:
            if const.is_const and const.name not in sizes:
                if const.default is None:
                    raise ArgumentError(f"{signature.name}: the const '{const.name}' has no default and needs a value")
                sizes[const.name] = int(const.default)
        check_not_negative(signature, sizes)
        for parameter in signature.parameters:
            for axis, own in parameter.broadcast:
                declared = substitute_dim(parameter.shape[axis], sizes)
                if own in self.full or declared == 1:
                    sizes[own] = declared
        return sizes

    def parameter(self, declared: Parameter, sizes: Mapping[str, Dim]) -> Parameter:
        dtype = self.concrete(declared.dtype)
        decided = {axis: sizes[own] for axis, own in declared.broadcast if own in sizes}
        shape = (decided.get(axis, substitute_dim(dim, sizes)) for axis, dim in enumerate(declared.shape))
        rounds = declared.default is not None and dtype.kind is Kind.FLOAT
        return replace(
            declared,
            dtype=dtype,
            shape=tuple(shape),
            broadcast=tuple(pair for pair in declared.broadcast if pair[0] not in decided),
            default=round_float(float(declared.default or 0), dtype) if rounds else declared.default,
        )

    def signature(self, declared: Signature) -> Signature:
        """Without consts and absent parameters, and with the precision and the fixed sizes filled in."""
        sizes = self.sizes(declared)
        given = (p for p in declared.parameters if not p.is_const and p.name not in self.absent)
        return Signature(
            declared.name,
            tuple(self.parameter(parameter, sizes) for parameter in given),
            tuple(self.parameter(result, sizes) for result in declared.results),
            open_requirements(declared, sizes),
            open_conditions(declared, sizes),
            declared.quotations,
        )


def open_requirements(signature: Signature, sizes: Mapping[str, Dim]) -> tuple[Requirement, ...]:
    """Checks the exact divisions that `sizes` decides, and returns the others."""
    remaining = []
    for requirement in signature.requirements:
        dividend, divisor = substitute_dim(requirement.dividend, sizes), substitute_dim(requirement.divisor, sizes)
        if symbols(dividend, divisor):
            remaining.append(Requirement(dividend, divisor, requirement.text))
        else:
            assert isinstance(dividend, int) and isinstance(divisor, int)
            check_division(signature, requirement, dividend, divisor)
    return tuple(remaining)


def open_conditions(signature: Signature, sizes: Mapping[str, Dim]) -> tuple[Condition, ...]:
    """Checks the `require` statements that `sizes` decides, and returns the others."""
    values = {name: dim_term(size) for name, size in sizes.items()}
    conditions = [condition.substitute(values) for condition in signature.conditions]
    for condition in conditions:
        if condition.is_decided:
            check_condition(signature, condition, {})
    return tuple(condition for condition in conditions if not condition.is_decided)


def check_condition(signature: Signature, condition: Condition, sizes: Mapping[str, int]) -> None:
    if not evaluate_term(condition.term, sizes):
        raise ArgumentError(f"{signature.name}: {condition.fault(sizes)}")


def check_not_negative(signature: Signature, fixed: Mapping[str, Dim]) -> None:
    for name in size_names(signature):
        if isinstance(value := fixed.get(name), int) and value < 0:
            raise ArgumentError(
                f"{signature.name}: '{name}' is {value}, but it is part of a shape and cannot be negative"
            )


def check_division(signature: Signature, requirement: Requirement, dividend: int, divisor: int) -> None:
    if divisor == 0 or dividend % divisor != 0:
        raise ArgumentError(
            f"{signature.name}: the dimension {requirement.text} must divide exactly, but it is {dividend} // {divisor}"
        )


def round_float(value: float, dtype: DType) -> float:
    """Return the nearest value of a floating type, without importing NumPy."""
    if dtype is DType.F64 or not math.isfinite(value):
        return value
    code = "e" if dtype is DType.F16 else "f"
    try:
        stored = struct.pack(f"<{code}", value)
    except OverflowError:
        return math.copysign(math.inf, value)
    if dtype is DType.BF16:
        bits = int.from_bytes(stored, "little")
        stored = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
    return float(struct.unpack(f"<{code}", stored)[0])
