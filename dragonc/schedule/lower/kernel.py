"""Turns a tiled nest into a kernel."""

from __future__ import annotations

from collections.abc import Callable

from dragonc.ir.dims import symbols
from dragonc.ir.nodes import Size, Tensor
from dragonc.ir.traverse import subexpressions
from dragonc.kernel_ir.kernel import (
    Kernel,
    Load,
    Store,
    all_statements,
    expressions_of,
)
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.scans import ScanLowering
from dragonc.schedule.tiling.search import Tiling


def lower_kernel(name: str, tiling: Tiling, place: Callable[[Tensor], Place]) -> Kernel:
    return _KernelLowering(tiling, place).kernel(name)


class _KernelLowering(ScanLowering):
    def kernel(self, name: str) -> Kernel:
        nest, price = self.nest, self.tiling.price
        if nest.serial:
            self.run_scan(nest.serial)
        for write in nest.writes:
            if nest.serial not in write.spans:
                self.store(write, self.top)
        statements = list(all_statements(self.top.statements))
        parts = subexpressions(*(expr for statement in statements for expr in expressions_of(statement)))
        reads = tuple(dict.fromkeys(part.buffer for part in parts if isinstance(part, Load)))
        writes = tuple(dict.fromkeys(statement.buffer for statement in statements if isinstance(statement, Store)))
        grid = tuple((at, self.trip_count(variable)) for variable, at in self.coordinates.items())
        dims = [*(size for _, size in grid), *(part.dim for part in parts if isinstance(part, Size))]
        sizes = symbols(*dims, *(stride for buffer in reads + writes for stride in buffer.strides))
        lanes, body = tuple(self.lanes.values()), tuple(self.top.statements)
        return Kernel(
            name,
            grid=grid,
            lanes=lanes,
            body=body,
            reads=reads,
            writes=writes,
            sizes=tuple(sizes),
            threads=price.threads,
            stages=price.stages,
            uses_tma=price.uses_tma,
            most_registers=price.most_registers,
            labels=self.labels,
        )
