"""Finds where a gradient can go: the tensors that a tensor depends on differentiably."""

from collections.abc import Iterable, Sequence

from dragonc.autodiff.rules import differentiable_operands
from dragonc.ir.nodes import Compute, Final, Read, Reduce, Scan, Scatter, Stack, Tensor
from dragonc.ir.traverse import postorder
from dragonc.ir.types import Kind


class Sources:
    def __init__(self) -> None:
        self._known: dict[Tensor, list[Tensor]] = {}

    def of(self, tensor: Tensor) -> list[Tensor]:
        """Return the nearest sources. For a result of a scan they lie outside that scan."""
        if tensor not in self._known:
            self._known[tensor] = self._find(tensor) if tensor.kind is Kind.FLOAT else []
        return self._known[tensor]

    def reached_in(self, scan: Scan, results: Iterable[Final | Stack]) -> list[Tensor]:
        """Return all that the gradients of a scan's results reach in any number of steps, up to the first outside."""
        pairs = zip(scan.inits, scan.updates, strict=True)
        across: dict[Tensor, Sequence[Tensor]] = dict(zip(scan.carries, pairs, strict=True))

        def onward(tensor: Tensor) -> Sequence[Tensor]:
            return across.get(tensor) or (self.of(tensor) if scan.loop in tensor.loops else ())

        return postorder([r.value if isinstance(r, Stack) else scan.carries[r.position] for r in results], onward)

    def _find(self, tensor: Tensor) -> list[Tensor]:
        match tensor:
            case Compute(body=body) | Reduce(body=body) | Scatter(body=body):
                nodes = postorder([body], differentiable_operands)
                return list(dict.fromkeys(node.tensor for node in nodes if isinstance(node, Read)))
            case Final(scan=scan) | Stack(scan=scan):
                return [source for source in self.reached_in(scan, [tensor]) if scan.loop not in source.loops]
        return []
