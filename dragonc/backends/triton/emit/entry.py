"""What the checking launcher of a standalone module needs to know about each parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dragonc.backends.triton.emit.operations import literal
from dragonc.ir.conditions import Condition, Term
from dragonc.ir.dims import Dim, ceil_div, symbol_and_offset, symbol_name
from dragonc.ir.signature import Parameter, Signature
from dragonc.ir.types import DType, Kind, wrap_i32
from dragonc.naming import Names

# Users' names never start with `_` in a module, so they cannot hide these helpers.
_SPELLINGS = {
    "add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "pow": "({} ** {})",
    "floordiv": "_floordiv({}, {})", "mod": "_mod({}, {})", "min": "min({}, {})", "max": "max({}, {})",
    "lt": "({} < {})", "le": "({} <= {})", "eq": "({} == {})", "ne": "({} != {})",
    "and": "bool({} and {})", "or": "bool({} or {})", "where": "({1} if {0} else {2})",
}  # fmt: skip


@dataclass(frozen=True)
class CheckedArgument:
    """`name` is the module's spelling of `parameter`."""

    name: str
    parameter: str
    dtype: str
    shape: list[str]
    default: str | None
    packed: bool
    is_inout: bool


@dataclass(frozen=True)
class Check:
    """A `require`, as Python expressions: whether it holds, its description, and a dict of the sizes to show."""

    holds: str
    statement: str
    shown: str


@dataclass(frozen=True)
class EntryPoint:
    """`sizes` are assignments, in order. `divisions` are (dividend, divisor) pairs that must leave no remainder."""

    arguments: list[CheckedArgument]
    sizes: list[tuple[str, str]]
    divisions: list[tuple[str, str]]
    checks: list[Check]
    has_offsets: bool
    keyword_only_from: int | None
    results: list[str]
    broadcasts: bool

    @property
    def parameter_list(self) -> str:
        return ", ".join(
            "*, " * (position == self.keyword_only_from) + argument.name + "=None" * (argument.default is not None)
            for position, argument in enumerate(self.arguments)
        )


def describe_entry(
    signature: Signature,
    arguments: Sequence[str],
    names: Names,
    spell: Callable[[Dim], str],
    torch_type: Callable[[DType], str],
) -> EntryPoint:
    described = []
    for parameter, name in zip(signature.parameters, arguments, strict=True):
        shape = list(parameter.stored_shape)
        if (axis := parameter.packed_axis) is not None:
            shape[axis] = ceil_div(shape[axis], parameter.dtype.lanes)
        dtype = torch_type(parameter.dtype if axis is None else DType.I32)
        described.append(
            CheckedArgument(
                name,
                parameter.name,
                dtype,
                list(map(spell, shape)),
                _default(parameter),
                axis is not None,
                parameter.is_inout,
            )
        )
    pairs = list(zip(signature.parameters, arguments, strict=True))
    optional = [parameter.default is not None for parameter in signature.parameters]
    offsets = _sizes_with_offsets(pairs)
    sizes = offsets | {size: text for size, text in _sizes(pairs, spell).items() if size not in offsets}
    return EntryPoint(
        described,
        [(names.of(size, size), text) for size, text in sizes.items()],
        [(spell(need.dividend), spell(need.divisor)) for need in signature.requirements],
        [_check(signature.name, condition, names) for condition in signature.conditions],
        bool(offsets),
        next((position for position in range(1, len(optional)) if optional[position - 1] > optional[position]), None),
        [result.name for result in signature.results],
        any(parameter.broadcast for parameter in signature.parameters),
    )


def _check(op: str, condition: Condition, names: Names) -> Check:
    def spell(term: Term) -> str:
        if isinstance(term, tuple):
            return _SPELLINGS[term[0]].format(*map(spell, term[1:]))
        return names.of(term, term) if isinstance(term, str) else f"({term})" if term < 0 else str(term)

    shown = ", ".join(f"{name!a}: {spell(value)}" for name, value in condition.shown)
    return Check(spell(condition.term), ascii(f"{op}: {condition.place} requires {condition.text}"), f"{{{shown}}}")


def _default(parameter: Parameter) -> str | None:
    if parameter.default is None:
        return None
    if parameter.packed_axis is not None:
        bits, field = parameter.dtype.bits, int(parameter.default) % 2**parameter.dtype.bits
        return str(wrap_i32(sum(field << bits * lane for lane in range(parameter.dtype.lanes))))
    value = parameter.default
    return literal(value) if parameter.dtype.kind is Kind.FLOAT and value - value != 0 else repr(value)


def _sizes_with_offsets(pairs: Sequence[tuple[Parameter, str]]) -> dict[str, str]:
    """Return the dimensions that a call may have to find from an axis such as `N + 1`."""
    axes: dict[str, list[str]] = {}
    shifted, always_plain = set(), set()
    for parameter, name in pairs:
        for axis, dim in enumerate(parameter.shape):
            if parts := symbol_and_offset(dim):
                size, offset = parts
                lanes = parameter.dtype.lanes if axis == parameter.packed_axis else 1
                broadcasts = axis in dict(parameter.broadcast)
                axes.setdefault(size, []).append(f"({name}, {axis}, {offset}, {lanes}, {broadcasts})")
                if offset:
                    shifted.add(size)
                elif lanes == 1 and not broadcasts and parameter.default is None:
                    always_plain.add(size)
    needed = shifted - always_plain
    return {size: f"_offset_size({size!a}, {', '.join(axes[size])})" for size in axes if size in needed}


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
