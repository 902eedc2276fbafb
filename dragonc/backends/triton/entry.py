"""What the checking launcher of a standalone module needs to know about each parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dragonc.backends.triton.operations import literal
from dragonc.ir.dims import Dim, ceil_div, symbol_name
from dragonc.ir.signature import Parameter, Signature
from dragonc.ir.types import DType, Kind, wrap_i32
from dragonc.naming import Names


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: list[str]
    default: str | None


@dataclass(frozen=True)
class Entry:
    """`sizes` are assignments, in order. `divisions` are (dividend, divisor) pairs that must leave no remainder."""

    arguments: list[Argument]
    sizes: list[tuple[str, str]]
    divisions: list[tuple[str, str]]
    keyword_only_from: int | None
    single_result: bool
    broadcasts: bool


def describe_entry(
    signature: Signature,
    arguments: Sequence[str],
    names: Names,
    spell: Callable[[Dim], str],
    torch_type: Callable[[DType], str],
) -> Entry:
    described = []
    for parameter, name in zip(signature.parameters, arguments, strict=True):
        shape = list(parameter.stored_shape)
        if (axis := parameter.packed_axis) is not None:
            shape[axis] = ceil_div(shape[axis], parameter.dtype.lanes)
        dtype = torch_type(parameter.dtype if axis is None else DType.I32)
        described.append(Argument(name, dtype, list(map(spell, shape)), _default(parameter)))
    pairs = list(zip(signature.parameters, arguments, strict=True))
    optional = [parameter.default is not None for parameter in signature.parameters]
    return Entry(
        described,
        [(names.of(size, size), text) for size, text in _sizes(pairs, spell).items()],
        [(spell(need.dividend), spell(need.divisor)) for need in signature.requirements],
        next((position for position in range(1, len(optional)) if optional[position - 1] > optional[position]), None),
        len(signature.results) == 1,
        any(parameter.broadcast for parameter in signature.parameters),
    )


def _default(parameter: Parameter) -> str | None:
    if parameter.default is None:
        return None
    if parameter.packed_axis is not None:
        bits, field = parameter.dtype.bits, int(parameter.default) % 2**parameter.dtype.bits
        return str(wrap_i32(sum(field << bits * lane for lane in range(parameter.dtype.lanes))))
    value = parameter.default
    return literal(value) if parameter.dtype.kind is Kind.FLOAT and value - value != 0 else repr(value)


def _sizes(pairs: Sequence[tuple[Parameter, str]], spell: Callable[[Dim], str]) -> dict[str, str]:
    """A dimension comes from an axis where it stands alone, else from the largest `H|1`, else from packed words."""
    exact: dict[str, list[str]] = {}
    broadcast: dict[str, list[str]] = {}
    packed: dict[str, list[str]] = {}
    own: dict[str, str] = {}
    for parameter, name in sorted(pairs, key=lambda pair: pair[0].default is not None):
        for axis, dim in enumerate(parameter.shape):
            source = f"({name}, {axis}{f', {parameter.dtype.lanes}' if axis == parameter.packed_axis else ''})"
            if axis in dict(parameter.broadcast):
                own.setdefault(dict(parameter.broadcast)[axis], f"broadcast_size({name}, {axis}, {spell(dim)})")
            if size := symbol_name(dim):
                table = (
                    packed
                    if axis == parameter.packed_axis
                    else broadcast
                    if axis in dict(parameter.broadcast)
                    else exact
                )
                table.setdefault(size, []).append(source)
    sizes = {}
    for size in dict.fromkeys([*exact, *broadcast, *packed]):
        sources = exact.get(size) or broadcast.get(size) or packed[size]
        choose = "min" if size in exact or size not in broadcast else "max"
        sizes[size] = f"size_from({'first' if size in exact else choose}, {', '.join(sources)})"
    return sizes | own
