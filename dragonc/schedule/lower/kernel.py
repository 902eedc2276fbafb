"""Turns a tiled nest into a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from dragonc.ir.bounds import Bounds
from dragonc.ir.dims import symbols
from dragonc.ir.nodes import Const, Expr, Size, Tensor, Update
from dragonc.ir.scalars import TRUE, where
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import (
    Barrier,
    For,
    Kernel,
    Load,
    Relabel,
    Statement,
    Store,
    TileValue,
    all_statements,
    expressions_of,
    with_tiles,
)
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.expressions import LoopScope
from dragonc.schedule.lower.guides import Guides
from dragonc.schedule.lower.scans import ScanLowering
from dragonc.schedule.tiling.search import Tiling


def lower_kernel(name: str, tiling: Tiling, place: Callable[[Tensor], Place], guides: Guides) -> Kernel:
    return _KernelLowering(tiling, place, guides).kernel(name)


class _KernelLowering(ScanLowering):
    def run(self) -> None:
        nest = self.nest
        if nest.serial:
            self.run_scan(nest.serial)
        writes = [
            w for number, w in enumerate(nest.writes) if nest.serial not in w.spans and number != self.guides.skip
        ]
        overwritten = {fetch.tensor for fetch in self.summary.fetches}
        in_place = [w for w in writes if isinstance(w.tensor, Update) and w.tensor.base in overwritten]
        for write in writes:
            if write not in in_place:
                self.store(write, self.top)
        stores = []
        for write in in_place:
            self.store(write, self.top)
            stores.append(cast(Store, self.top.statements.pop()))
        if stores:
            self.overwrite(stores)

    def overwrite(self, stores: Sequence[Store]) -> None:
        """Add the stores, once every thread has loaded what they overwrite.

        A load runs where it is used, so one of another store's buffer is first made a tile of its own.
        """
        held: dict[Expr, Expr] = {}
        for store in stores:
            others = {other.buffer for other in stores if other is not store}
            for load in subexpressions(*expressions_of(store)):
                if isinstance(load, Load) and load.buffer in others and load not in held:
                    lanes = tuple(lane for lane in self.lanes.values() if lane in load.free)
                    held[load] = old = TileValue(load.buffer.name, next(self.serials), load.kind, lanes, load.bounds)
                    self.top.statements.append(Relabel(old, load, lanes))
        self.top.statements += [Barrier(), *(with_tiles(store, lambda e: substitute(e, held)) for store in stores)]

    def run_only_where(self, condition: Expr) -> None:
        """The body is a loop that runs once or not at all. Its positions read the counter, so nothing is hoisted."""
        outer, count = self.top, where(self.lower(condition, self.top), 1, 0)
        once = TileValue("once", next(self.serials), Kind.INT, (), Bounds(0, 0))
        self.top = LoopScope(None, None, outer.starts | {v: outer.starts[v] + once for v in condition.free})
        self.run()
        outer.statements.append(For(once, Const(0), count, (), tuple(self.top.statements), is_rare=True))
        self.top = outer

    def swept(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        """A back end computes each expression outside the loops that do not change it, so common operands stay."""
        if not self.sweep_loop:
            return tuple(body)
        return (replace(self.sweep_loop, body=tuple(body)),)

    def kernel(self, name: str) -> Kernel:
        price = self.tiling.price
        if self.guides.only_where is TRUE:
            self.run()
        else:
            self.run_only_where(self.guides.only_where)
        body = self.swept(self.top.statements)
        statements = list(all_statements(body))
        parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
        reads = tuple(dict.fromkeys(part.buffer for part in parts if isinstance(part, Load)))
        writes = tuple(dict.fromkeys(statement.buffer for statement in statements if isinstance(statement, Store)))
        dims = [*(size for _, size in self.grid), *(part.dim for part in parts if isinstance(part, Size))]
        sizes = symbols(*dims, *(stride for buffer in reads + writes for stride in buffer.strides))
        return Kernel(
            name,
            grid=tuple(self.grid),
            lanes=tuple(self.lanes.values()),
            body=body,
            reads=reads,
            writes=writes,
            sizes=tuple(sizes),
            threads=price.threads,
            stages=price.stages,
            uses_tma=price.uses_tma,
            most_registers=price.most_registers,
            specialises_warps=price.specialises_warps,
            holds_operands=price.holds_operands,
            defers_products=price.defers_products,
            labels=self.labels,
        )
