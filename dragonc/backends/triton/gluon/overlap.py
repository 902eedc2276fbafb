"""Defers the last product of a loop to the next iteration, where it runs beside the arithmetic for its next operand.

before: for s in 0..n:  score = MatMul(q, k[s]);  y = MatMul(exp(score), v[s], y)
after:  for s in 0..1:  score = MatMul(q, k[s]);  p = exp(score)
        for s in 1..n:  score = MatMul(q, k[s]);  y = MatMul(p, v[s - 1], y);  p = exp(score)
        for s in n-1..n:  y = MatMul(p, v[s], y)

The same operations meet the same values, so no number changes. No product runs on past the end of an iteration.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from dragonc.ir.nodes import Const, Expr, Node
from dragonc.ir.scalars import apply
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import (
    Carried,
    For,
    Kernel,
    LaneReduce,
    Load,
    MatMul,
    Relabel,
    Statement,
    TileValue,
    expressions_of,
    with_tiles,
)


class LeftOperand(Expr):
    """A carried tile, rounded and laid out already for a product with so many `columns`."""

    tile: Expr
    dtype: DType
    columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kind = self.tile.kind

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.tile,)

    def with_children(self, children: Sequence[Any]) -> Node:
        return LeftOperand(children[0], self.dtype, self.columns)


def with_deferred_products(kernel: Kernel) -> Kernel:
    rewriter = _Rewriter(kernel)
    return replace(kernel, body=rewriter.rewritten(kernel.body), labels=rewriter.labels)


def _deferrable(loop: For) -> tuple[MatMul, Carried] | None:
    """Return the last product and its total, if it has a computed operand and nothing else in the loop needs it."""
    if loop.is_edge or not all(isinstance(s, MatMul | LaneReduce) for s in loop.body):
        return None
    product = next((statement for statement in reversed(loop.body) if isinstance(statement, MatMul)), None)
    if product is None or isinstance(product.left, Load) or not isinstance(product.right, Load):
        return None
    rest = [statement for statement in loop.body if statement is not product]
    total = next((entry for entry in loop.carried if entry.updated is product.result), None)
    if total is None or loop.counter not in subexpressions(product.right):
        return None
    used = [product.left, *(e.updated for e in loop.carried if e is not total)]
    others = set(subexpressions(*used, *(tile for statement in rest for tile in expressions_of(statement))))
    # A tile that both iterations read would have to be loaded twice.
    shares_tile = any(isinstance(part, Load) and part.buffer == product.right.buffer for part in others)
    return None if shares_tile or {total.inside, product.result} & others else (product, total)


class _Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.serials, self.written, self.labels = count(-1, -1), kernel.labels, dict(kernel.labels)

    def rewritten(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        statements: list[Statement] = []
        for statement in body:
            if not isinstance(statement, For):
                statements.append(statement)
            elif found := _deferrable(statement):
                statements += self.three_loops(statement, *found)
            else:
                statements.append(replace(statement, body=self.rewritten(statement.body)))
        return tuple(statements)

    def fresh(self, like: TileValue) -> TileValue:
        return TileValue(like.name, next(self.serials), like.kind, like.lanes, like.bounds)

    def three_loops(self, loop: For, product: MatMul, total: Carried) -> Iterator[For]:
        """Between iterations, the total's variable holds the deferred product's addend."""
        lanes, (_, column) = (product.result.lanes[0], product.over), product.result.lanes
        assert isinstance(column.size, int)
        left = TileValue(
            f"{product.result.name}_left", next(self.serials), product.left.kind, lanes, product.left.bounds
        )
        empty, narrow = (LeftOperand(tile, product.operand_type, column.size) for tile in (Const(0.0), left))
        operand = Carried(self.fresh(left), empty, narrow, self.fresh(left))
        # As a statement, the operand's arithmetic comes before the wait for the deferred product.
        body = [Relabel(left, product.left, lanes) if s is product else s for s in loop.body]
        carried = [replace(e, updated=product.addend) if e is total else e for e in loop.carried] + [operand]
        first = self.copy(replace(loop, stop=apply("minimum", loop.start + 1, loop.stop)), body, carried)
        yield first

        # The maximum changes nothing, but shows that the tile starts inside its tensor.
        right = substitute(product.right, {loop.counter: apply("maximum", loop.counter - 1, 0)})
        deferred = replace(product, left=operand.inside, right=right, addend=total.inside)
        leading = len(list(takewhile(lambda s: isinstance(s, MatMul) and isinstance(s.left, Load), body)))
        addend = substitute(product.addend, {total.inside: product.result})
        carried = [
            replace(entry, initial=before.final, updated=addend if entry.inside is total.inside else entry.updated)
            for entry, before in zip(carried, first.carried, strict=True)
        ]
        kept = [entry.final for entry in loop.carried if entry is not total]
        middle = self.copy(
            replace(loop, start=loop.start + 1), [*body[:leading], deferred, *body[leading:]], carried, kept
        )
        yield middle

        last = replace(product, left=middle.carried[-1].final, addend=total.inside)
        entry = replace(total, initial=middle.carried[loop.carried.index(total)].final)
        yield self.copy(
            replace(loop, start=apply("maximum", loop.start, loop.stop - 1)), [last], [entry], [total.final]
        )

    def copy(
        self, loop: For, body: Sequence[Statement], carried: Sequence[Carried], kept: Iterable[TileValue] = ()
    ) -> For:
        """Return the loop with new values for all that it defines, except those `kept` for what follows it."""
        results = [statement for statement in body if isinstance(statement, MatMul | LaneReduce | Relabel)]
        own = [loop.counter, *(s.result for s in results), *(v for e in carried for v in (e.inside, e.final))]
        new = {value: self.fresh(value) for value in own} | {value: value for value in kept}

        def renamed(tile: Expr) -> Expr:
            return substitute(tile, dict(new.items()))

        self.labels.update({renamed(tile): label for tile, label in self.written.items()})
        return replace(
            loop,
            counter=new[loop.counter],
            body=tuple(with_tiles(replace(statement, result=new[statement.result]), renamed) for statement in results),
            carried=tuple(Carried(new[e.inside], e.initial, renamed(e.updated), new[e.final]) for e in carried),
        )
