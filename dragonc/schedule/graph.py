"""The scheduler's view of a program: what each tensor reads, and where the stored ones live."""

from collections.abc import Iterable
from dataclasses import dataclass

from dragonc.ir.nodes import Expr, Scan, Stack, Tensor
from dragonc.ir.scopes import Scopes
from dragonc.ir.traverse import postorder
from dragonc.kernel_ir.kernel import Buffer


@dataclass(frozen=True)
class Place:
    """A buffer, or the slice of it at the leading indices `prefix`."""

    buffer: Buffer
    prefix: tuple[Expr, ...] = ()


class Graph:
    """Tensors in `given` are in memory already. One in `definitions` is computed as the equal tensor it maps to."""

    def __init__(self, given: dict[Tensor, Place], definitions: dict[Tensor, Tensor]) -> None:
        self.given = given
        self.definitions = definitions
        # Tensors as large as all the states of a replayed scan. They are stored only if no kernel can do without.
        self.fused: set[Tensor] = set()
        # Copies of contents that an update overwrites. They start out stored.
        self.snapshots: set[Tensor] = set()
        # Tensors that are never stored.
        self.formulas: set[Tensor] = set()
        self._scopes = Scopes()

    def definition(self, tensor: Tensor) -> Tensor:
        return self.definitions.get(tensor, tensor)

    def operands(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensors outside any scan that computing this one reads."""
        return [] if tensor in self.given else self._scopes.needs(self.definition(tensor))

    def computed(self, roots: Iterable[Tensor]) -> list[Tensor]:
        """Return what must be computed for `roots`, each after its operands."""
        return [tensor for tensor in postorder(roots, self.operands) if tensor not in self.given]

    def scan_body(self, scan: Scan, results: Iterable[Tensor]) -> list[Tensor]:
        """Return the tensors that change from step to step, for the given results of the scan."""
        stacked = (result.value for result in results if isinstance(result, Stack))
        return self._scopes.body(scan.loop, [*scan.updates, *stacked])
