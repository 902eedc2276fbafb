"""What the names in an expression stand for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dragonc.frontend import builtins, syntax
from dragonc.frontend.diagnostics import SourceError, counted, did_you_mean
from dragonc.frontend.sizes import format_shape
from dragonc.frontend.steps import Slice
from dragonc.ir.conditions import Condition
from dragonc.ir.dims import Shape
from dragonc.ir.nodes import Axis, Expr, Note, Tensor
from dragonc.ir.signature import Requirement

if TYPE_CHECKING:
    from dragonc.frontend.modules import Module


@dataclass(frozen=True)
class Scope:
    """`indices` holds indices and `fn` parameters, which shadow the op's `names`."""

    module: Module
    note: Note = field(default_factory=Note)
    names: dict[str, Expr | Tensor | Slice] = field(default_factory=dict)
    indices: dict[str, Expr] = field(default_factory=dict)
    axes: tuple[Axis, ...] = ()
    consts: list[Expr] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    plain_integers: dict[Tensor, Expr] = field(default_factory=dict)
    """Scalars such as `half = N // 2`, which read no tensor. Used in place, they serve as ranges and keep bounds."""
    absent: dict[str, str] = field(default_factory=dict)
    """Advice on names that the op defines elsewhere, but that cannot be read here."""
    advice: str = "bind it on the left side or in a reduction, or define it in an earlier statement"
    inlines_functions: bool = True

    def lookup(self, node: syntax.Name | syntax.Subscript) -> Expr | Tensor | Slice:
        found = self.indices.get(node.name) or self.names.get(node.name) or builtins.CONSTANTS.get(node.name)
        if found is None:
            raise SourceError(node.at, f"`{node.name}` is not defined", self._fix_for_unknown(node))
        return found

    def tensor(self, node: syntax.Subscript) -> Tensor | Slice:
        """Return the tensor that is read, once the number of indices is known to fit."""
        found = self.lookup(node)
        if isinstance(found, Expr):
            hidden = node.name in self.indices and node.name in self.names
            fix = f"an index hides the tensor `{node.name}`; rename the index" if hidden else "drop the `[ ]`"
            raise SourceError(node.at, f"`{node.name}` is a number, so it takes no indices", fix)
        check_rank(node, found.shape, len(node.indices))
        return found

    def _fix_for_unknown(self, node: syntax.Name | syntax.Subscript) -> str:
        name = node.name
        if name in self.absent:
            return self.absent[name]
        if name in builtins.REDUCTIONS:
            return f"a reduction is written `{builtins.usage(name)}`"
        if name in builtins.FUNCTIONS or name in self.module.definitions:
            return f"to call it, write `{name}(...)`"
        return did_you_mean(name, [*self.indices, *self.names, *builtins.CONSTANTS, "true", "false"]) or self.advice


def check_rank(node: syntax.Name | syntax.Subscript | syntax.AssignmentTarget, shape: Shape, given: int) -> None:
    if given != len(shape):
        has = f"has the shape {format_shape(shape)}" if shape else "is a scalar"
        fix = f"give it {counted(len(shape), 'index', 'indices')}" if shape else "drop the `[ ]`"
        raise SourceError(node.at, f"`{node.name}` {has}, but is given {counted(given, 'index', 'indices')}", fix)
