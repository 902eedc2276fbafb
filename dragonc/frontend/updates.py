"""Checks assignments to `inout` parameters, and lowers each to an update of the contents before it."""

from collections.abc import Iterator

from dragonc.frontend import builtins, syntax
from dragonc.frontend.diagnostics import SourceError
from dragonc.frontend.expressions import bind_indices, free_names, lower_expression, lower_index
from dragonc.frontend.scope import Scope, check_rank
from dragonc.frontend.storing import check_fits
from dragonc.ir.nodes import Expr, Note, Tensor, Update
from dragonc.ir.scalars import apply, promote
from dragonc.ir.tensors import axes_of, read
from dragonc.ir.types import DType, Kind


def lower_update(target: syntax.AssignmentTarget, value: syntax.Expression, dtype: DType, scope: Scope) -> Update:
    base = scope.names[target.name]
    assert isinstance(base, Tensor)
    check_rank(target, base.shape, len(target.indices))
    at = tuple(syntax.Name(i.at, i.name) if isinstance(i, syntax.Binder) else i for i in target.indices)
    # The left side tells ranges as a read does.
    both_sides = syntax.Binary(target.at, "=", syntax.Subscript(target.at, target.name, at), value)
    inner = bind_indices(_binders(target, scope), both_sides, scope, {})
    indices = tuple(lower_index(index, inner) for index in at)
    return Update(base, inner.axes, indices, _stored(lower_expression(value, inner), target, dtype), scope.note)


def overwrite(base: Tensor, contents: Tensor, target: syntax.AssignmentTarget, dtype: DType, note: Note) -> Update:
    """Return the update that writes a whole tensor of the same shape."""
    axes = axes_of(contents)
    return Update(base, axes, axes, _stored(read(contents, axes), target, dtype), note)


def _stored(value: Expr, target: syntax.AssignmentTarget, dtype: DType) -> Expr:
    """Later statements read what memory holds, so a float is rounded here."""
    check_fits(value.kind, dtype, f"`{target.name}`", target.at)
    return value if dtype.kind is Kind.BOOL else apply(dtype.value, promote(value, dtype.kind))


def _binders(target: syntax.AssignmentTarget, scope: Scope) -> list[syntax.Binder]:
    """Return one for each name on the left that is not defined yet."""
    binders: dict[str, syntax.Binder] = {}
    for binder in _names(target):
        if binder.name in scope.names or binder.name in builtins.CONSTANTS:
            if binder.limit is not None:
                message = f"`{binder.name}` is already defined, so here it is a value and has no range"
                raise SourceError(binder.at, message, "give the index another name")
        elif binder.name not in binders or binders[binder.name].limit is None:
            binders[binder.name] = binder
        elif binder.limit is not None:
            raise SourceError(binder.at, f"the range of `{binder.name}` is stated twice", "drop this `< ...`")
    return list(binders.values())


def _names(target: syntax.AssignmentTarget) -> Iterator[syntax.Binder]:
    for index in target.indices:
        if isinstance(index, syntax.Binder):
            yield index
        else:
            yield from (syntax.Binder(name.at, name.name, None) for name in free_names(index))
