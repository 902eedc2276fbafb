"""The key by which a row picks its weights, and the group that this puts it in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dragonc.ir.dims import Dim, product
from dragonc.ir.flattening import flattened, unflattened
from dragonc.ir.nodes import Axis, Expr, InvertibleRead, Read
from dragonc.ir.scalars import TRUE, apply, conjuncts, in_range
from dragonc.ir.tensors import shape_of
from dragonc.ir.traverse import subexpressions, substitute


def depends_on_data(index: Expr) -> bool:
    return any(isinstance(part, Read) and part.free for part in subexpressions(index))


class Pick(NamedTuple):
    """An index into an axis of this size. All values below the axis count as -1, and all above it as `size`."""

    position: Expr
    size: Dim

    @property
    def margin(self) -> int:
        return int(in_range(self.position, self.size) is not TRUE)

    @property
    def values(self) -> Dim:
        return self.size + 2 * self.margin

    def is_only_an_index_in(self, expr: Expr) -> bool:
        """Return whether the expression treats alike all values on one side of the axis."""
        checks = conjuncts(in_range(self.position, self.size))

        def indexes(user: Expr) -> bool:
            if not isinstance(user, Read):
                return user in checks
            return all(n == self.size for at, n in zip(user.indices, user.tensor.shape) if at is self.position)  # noqa: B905

        users = (node for node in subexpressions(expr) if self.position in node.operands)
        return not checks or (expr is not self.position and all(map(indexes, users)))


@dataclass(frozen=True)
class Key:
    """Each point of `axes` is a row. Rows with the same `picks` are a group."""

    axes: tuple[Axis, ...]
    picks: tuple[Pick, ...]

    @staticmethod
    def of(indices: Sequence[Expr], shape: Sequence[Dim], repeats: Iterable[Axis] = ()) -> Key | None:
        """Return the key of an access, if data chooses it. The rows also run over `repeats`."""
        chosen = [index for index in indices if depends_on_data(index)]
        parts = subexpressions(*chosen)
        if any(isinstance(part, InvertibleRead) for part in parts):
            return None  # Its rows lie in slots already.
        axes = [part for part in parts if isinstance(part, Axis)]
        picks = [Pick(index, size) for index, size in zip(indices, shape, strict=True) if index.free & set(axes)]
        if not picks or not all(pick.position.free <= set(axes) for pick in picks):
            return None
        return Key((*axes, *repeats), tuple(dict.fromkeys(picks)))

    @property
    def rows(self) -> Dim:
        return product(shape_of(self.axes))

    @property
    def groups(self) -> Dim:
        return product(tuple(pick.values for pick in self.picks))

    @property
    def row(self) -> Expr:
        return flattened(self.axes, shape_of(self.axes))

    def axes_at(self, row: Expr) -> dict[Axis, Expr]:
        return dict(zip(self.axes, unflattened(row, shape_of(self.axes)), strict=True))

    def group_of(self, positions: Sequence[Expr]) -> Expr:
        digits = [
            apply("clamp", position, -1, pick.size) + 1 if pick.margin else position
            for pick, position in zip(self.picks, positions, strict=True)
        ]
        return flattened(digits, [pick.values for pick in self.picks])

    def group_at(self, row: Expr) -> Expr:
        return substitute(self.group_of([pick.position for pick in self.picks]), self.axes_at(row))

    def picks_of(self, group: Expr) -> list[Expr]:
        digits = unflattened(group, [pick.values for pick in self.picks])
        return [digit - pick.margin for pick, digit in zip(self.picks, digits, strict=True)]
