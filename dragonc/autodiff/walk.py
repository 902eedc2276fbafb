"""Walks the tensors in reverse. A tensor that no flow reaches has a zero cotangent, and costs nothing."""

from collections.abc import Iterable, Sequence

from dragonc.autodiff.cotangents import collect
from dragonc.autodiff.flows import Flow
from dragonc.autodiff.scans import Predicate, Settle, pull_through_scan
from dragonc.autodiff.sources import Sources
from dragonc.autodiff.tensors import pull_through
from dragonc.ir.nodes import Final, Stack, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scopes import Scopes
from dragonc.ir.traverse import postorder


class ReverseWalk:
    def __init__(self, program: Program, sizes: SizeFacts) -> None:
        self.sizes = sizes
        self.largest_argument = max((sizes.elements(t.shape) for t in (*program.inputs, *program.roots)), default=0)
        self.scopes = Scopes()
        self.sources = Sources()

    def pull(
        self, seeds: Sequence[Flow], inside: Predicate, wanted: Predicate, settle: Settle = lambda _, found: found
    ) -> list[Flow]:
        """Carry `seeds` through the tensors that are `inside`, and give the flows to `wanted` ones beyond.

        `settle` sees each cotangent before it is passed on, and may put an equal one in its place.
        """
        order = postorder([seed.read.tensor for seed in seeds], lambda t: self.scopes.needs(t) if inside(t) else ())
        active: set[Tensor] = set()
        for tensor in order:
            if not active.isdisjoint(self.sources.of(tensor)) if inside(tensor) else wanted(tensor):
                active.add(tensor)

        arrived: dict[Tensor, list[Flow]] = {}

        def deliver(flows: Iterable[Flow]) -> None:
            for flow in flows:
                if flow.read.tensor in active:
                    arrived.setdefault(flow.read.tensor, []).append(flow)

        deliver(seeds)
        for group in reversed(self.scopes.grouped([tensor for tensor in order if inside(tensor)])):
            cotangents = {t: settle(t, collect(t, arrived.pop(t), self.sizes)) for t in group if t in arrived}
            results = {t: cotangent.tensor for t, cotangent in cotangents.items() if isinstance(t, Final | Stack)}
            if results:
                deliver(pull_through_scan(self, results, active.__contains__))
            elif cotangents:
                deliver(pull_through(group[0], cotangents[group[0]], active.__contains__))
        return [flow for flows in arrived.values() for flow in flows]
