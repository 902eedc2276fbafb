"""The scheduler's view of a program: what each tensor reads, and where the stored ones live."""

from collections.abc import Iterable
from dataclasses import dataclass

from dragonc.ir.nodes import Carry, Expr, Final, Input, Scan, Stack, Tensor
from dragonc.ir.traverse import postorder, reads
from dragonc.schedule.tile import Buffer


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
        self._operands: dict[Tensor, list[Tensor]] = {}

    def definition(self, tensor: Tensor) -> Tensor:
        return self.definitions.get(tensor, tensor)

    def operands(self, tensor: Tensor) -> list[Tensor]:
        """The tensors outside any scan that computing this one reads."""
        if tensor in self.given:
            return []
        definition = self.definition(tensor)
        if definition not in self._operands:
            inside = postorder(_direct_operands(definition), lambda t: _direct_operands(t) if t.loops else [])
            self._operands[definition] = [operand for operand in inside if not operand.loops]
        return self._operands[definition]

    def computed(self, roots: Iterable[Tensor]) -> list[Tensor]:
        """What must be computed for `roots`, each after its operands."""
        return [tensor for tensor in postorder(roots, self.operands) if tensor not in self.given]


def _direct_operands(tensor: Tensor) -> list[Tensor]:
    match tensor:
        case Input() | Carry():
            return []
        case Final(scan):
            return [*scan.inits, *scan.updates]
        case Stack(scan, value):
            return [*scan.inits, *scan.updates, value]
    return [read.tensor for read in reads(tensor)]


def scan_body(scan: Scan, results: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that change from step to step, for the given results of the scan."""
    roots = [*scan.updates, *(result.value for result in results if isinstance(result, Stack))]
    reached = postorder(roots, lambda tensor: _direct_operands(tensor) if tensor.loops else [])
    return [tensor for tensor in reached if tensor.loops]
