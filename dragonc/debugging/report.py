"""What the search tells a user about one point of a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import ml_dtypes
import numpy as np

from dragonc.debugging.blame import is_gathered
from dragonc.debugging.sites import Site
from dragonc.debugging.statements import Statements, index_name, is_gradient, name_of
from dragonc.interpreter.expressions import Grid, lengths
from dragonc.interpreter.reductions import blocks, destinations
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Input, Read, Reduce, Scatter
from dragonc.ir.printer import INFIX
from dragonc.ir.signature import Signature
from dragonc.ir.tensors import axes_of
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.ir.types import STORAGE_NAMES

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    """Where a call went wrong. `str` of it is the whole report.

    `kind` is "nan" or "inf" for a value that the op made, "argument" for one that it was given, or "out_of_range".
    `name` is the tensor or the argument, and `operands` holds the elements that the failing operation read.
    An argument has the line that took its value, or None for `file`, `line` and `statement` if it was only copied.
    """

    kind: str
    name: str
    file: str | None
    line: int | None
    statement: str | None
    backward: bool
    indices: Mapping[str, int]
    operands: Mapping[str, float]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def describe(site: Site, number: int, statements: Statements, signature: Signature) -> Fault:
    node, at = site.locate(number)
    if node is not None:
        return _operation(site, node, at, statements)
    if site.stored:
        return _storing(site, at, statements)
    return _argument(site, at, signature) if isinstance(site.tensor, Input) else _adding(site, at, statements)


def explained(fault: Fault, related: Fault) -> Fault:
    """Add the argument whose -inf led to the fault, or what followed from it. An argument takes that line."""
    if related.kind == "argument" and fault.kind != "argument":
        return replace(fault, _text=f"{fault}\nbefore that, {related}")
    whole = replace(fault, _text=f"{fault}\nthen {related}")
    if fault.kind != "argument":
        return whole
    return replace(whole, file=related.file, line=related.line, statement=related.statement, backward=related.backward)


def _argument(site: Site, at: tuple[int, ...], signature: Signature) -> Fault:
    name, value = site.tensor.label, float(site.values[at])
    shape = next(parameter.shape for parameter in signature.parameters if parameter.name == name)
    element = _element(name, [(None, position) for position in at])
    text = f"the argument '{name}' came in with {element} = {_number(value)}"
    indices = _distinct(zip(map(str, shape), at, strict=True))
    return Fault("argument", name, None, None, None, False, indices, {element: value}, text)


def _storing(site: Site, at: tuple[int, ...], statements: Statements) -> Fault:
    assert site.stored is not None
    name, dtype, value = site.stored.name, site.stored.dtype, float(site.values[at])
    largest = float(ml_dtypes.finfo(STORAGE_NAMES[dtype]).max)
    what = f"the result '{name}' is {_number(value)}, but {dtype} reaches only {largest:g}"
    indices = dict(zip(axes_of(site.tensor), at, strict=True))
    element = _element(name, [(axis.name, position) for axis, position in indices.items()])
    return replace(_fault("inf", what, site, indices, {element: value}, statements), name=name)


def _operation(site: Site, node: Expr, at: tuple[int, ...], statements: Statements) -> Fault:
    point = dict(zip(site.grid, at, strict=True))
    values = _values_at(site, point, node)
    indices = {axis: position for axis, position in point.items() if axis in node.free}
    if isinstance(node, Read) and not np.isfinite(values[node]):
        return _fault("argument", f"{_read(node, values)} is read", site, indices, {}, statements)
    if isinstance(node, Read):
        shape = list(site.frame.extents(node.tensor.shape))
        what = f"{_read(node, values)} is read outside the shape {shape}, which gives 0"
        gathered = [index for index in node.indices if is_gathered(index)]
        return _fault("out_of_range", what, site, indices, _operands(gathered, values), statements)
    shown = [_number(values[operand]) for operand in node.operands]
    match node:
        case Apply(op) if op in INFIX:
            formula = f" {INFIX[op]} ".join(shown)
        case Apply(op):
            formula = " ** ".join(shown) if op == "pow" else f"{op}({', '.join(shown)})"
        case Const(value):
            formula = "a constant" if np.isnan(value) else f"the constant {value:g} in f32"
    what = f"{formula} gives {_number(values[node])}"
    return _fault(_kind(values[node]), what, site, indices, _operands([node], values), statements)


def _adding(site: Site, at: tuple[int, ...], statements: Statements) -> Fault:
    """A sum went wrong though no term did. It is shown at its largest term."""
    tensor, total = site.tensor, float(site.values[at])
    assert isinstance(tensor, Reduce | Scatter)
    own = dict(zip(tensor.axes, at, strict=True)) if isinstance(tensor, Reduce) else {}
    largest, point = -1.0, own
    for block in blocks(site.grid | _grid_at(own), tensor.over):
        term, *indices = site.frame.evaluate(block, *site.roots)
        sizes = np.broadcast_to(np.abs(term), lengths(block))
        if isinstance(tensor, Scatter):
            inside, position = destinations(indices, site.values.shape, block)
            sizes = np.where(inside & (position == np.ravel_multi_index(at, site.values.shape)), sizes, -1.0)
        if sizes.max() > largest:
            best = np.unravel_index(sizes.argmax(), sizes.shape)
            largest, point = sizes.max(), {axis: block[axis][k] for axis, k in zip(block, best, strict=True)}
    values = _values_at(site, point, tensor.body)
    what = f"a sum whose largest term is {_number(values[tensor.body])} gives {_number(total)}"
    return _fault(_kind(total), what, site, point, _operands([tensor.body], values), statements)


def _fault(
    kind: str, what: str, site: Site, point: Mapping[Axis, int], operands: dict[str, float], statements: Statements
) -> Fault:
    name, backward, place = name_of(site.tensor), is_gradient(site.tensor), statements.place(site.tensor)
    counters = [] if site.segment is None else [("segment", site.segment)]
    counters += [(loop.name, step) for loop, step in site.frame.steps.items()]
    indices = _distinct([*counters, *((axis.name, position) for axis, position in point.items())])
    file, line, statement = place.statement if place else (None, None, None)
    lines = [f"{f'{file}:{line}: ' if place else ''}{f'backward, in {name}: ' * backward}{what}", statement]
    if indices:
        lines.append(f"at {', '.join(f'{index} = {position}' for index, position in indices.items())}")
    if operands:
        lines.append(f"with {', '.join(f'{element} = {_number(value)}' for element, value in operands.items())}")
    lines += [f"called from {caller}:{number}" for caller, number in (place.calls if place else ())]
    return Fault(kind, name, file, line, statement, backward, indices, operands, "\n    ".join(filter(None, lines)))


def _distinct(entries: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Two indices may share a name, and so may two parts of a gradient. The later one gets a prime."""
    table: dict[str, T] = {}
    for name, value in entries:
        while name in table:
            name += "'"
        table[name] = value
    return table


def _grid_at(point: Mapping[Axis, int]) -> Grid:
    return {axis: range(position, position + 1) for axis, position in point.items()}


def _values_at(site: Site, point: Mapping[Axis, int], root: Expr) -> dict[Expr, float]:
    nodes = subexpressions(root)
    return {node: value.item() for node, value in zip(nodes, site.frame.evaluate(_grid_at(point), *nodes), strict=True)}


def _operands(roots: Iterable[Expr], values: Mapping[Expr, float]) -> dict[str, float]:
    """Return the elements that the expressions read, without the branches that `where` did not pick."""

    def used(node: Expr) -> tuple[Expr, ...]:
        if isinstance(node, Apply) and node.op == "where":
            return node.args[0], node.args[1 if values[node.args[0]] else 2]
        return node.operands

    return _distinct((_read(node, values), values[node]) for node in postorder(roots, used) if isinstance(node, Read))


def _read(node: Read, values: Mapping[Expr, float]) -> str:
    return _element(name_of(node.tensor), [(index_name(index), int(values[index])) for index in node.indices])


def _element(name: str, indices: list[tuple[str | None, int]]) -> str:
    """Indices are named where they can be, since a tensor inside a scan lacks the axes of the scan's counters."""
    shown = [f"{index}={position}" if index else str(position) for index, position in indices]
    return f"{name}[{', '.join(shown)}]" if shown else name


def _kind(value: float) -> str:
    return "nan" if np.isnan(value) else "inf"


def _number(value: float) -> str:
    return "NaN" if np.isnan(value) else f"{value:.7g}" if isinstance(value, float) else str(value).lower()
