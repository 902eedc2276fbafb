"""The plans that tuning chooses among, and the few numbers that name one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dragonc.backends.triton import Card
from dragonc.driver.cache import cached
from dragonc.driver.progress import progress
from dragonc.driver.variant import Variant
from dragonc.ir.program import Program
from dragonc.kernel_ir.plan import Launch, Plan, PlanStep, Repeat
from dragonc.schedule import schedule

# A cost model that misjudges the card fuses, stores and splits differently. The first is the true card.
BIASES = (("memory_rate", 1.0), ("memory_rate", 0.4), ("scalar_rate", 0.4), ("memory_rate", 2.5), ("scalar_rate", 2.5))
_ALTERNATIVES = 24


class Choice(NamedTuple):
    """A position in `BIASES`, and for each launch of that plan its tiling: 0 is the default, 1 the next, and so on."""

    bias: int
    tilings: tuple[int, ...]


class Plans:
    """One program's plans, each scheduled when it is first asked for."""

    def __init__(self, name: str, program: Program, variant: Variant, card: Card) -> None:
        self.name, self.program, self._variant, self._card = name, program, variant, card
        self._scheduled: dict[int, Plan] = {}

    def __getitem__(self, bias: int) -> Plan:
        if bias not in self._scheduled:
            rate, factor = BIASES[bias]
            changed: dict[str, Any] = {rate: getattr(self._card, rate) * factor}
            card, variant = replace(self._card, **changed), self._variant
            plan = schedule(
                self.program, self.name, card, variant.facts, variant.layouts, variant.options, _ALTERNATIVES
            )
            self._scheduled[bias] = replace(plan, varying=variant.facts.varying)
        return self._scheduled[bias]

    def chosen(self, choice: Choice) -> Plan:
        plan = self[choice.bias]
        pairs = zip(plan.launches, choice.tilings, strict=True)
        others = {id(launch): (launch, *launch.alternatives)[tiling] for launch, tiling in pairs}
        return replace(plan, steps=with_launches(plan.steps, others))

    def kept(self, choice: Choice) -> Plan:
        """Return the chosen plan without its alternatives, from the disk cache if it was made before."""

        @progress(self.name, "planning kernels")
        def choose() -> Plan:
            plan = self.chosen(choice)
            others = {id(launch): replace(launch, alternatives=()) for launch in plan.launches}
            return replace(plan, steps=with_launches(plan.steps, others))

        return cached(("tuned plan", self.name, self.program, self._variant, self._card, choice), choose)


def with_launches(steps: Sequence[PlanStep], others: Mapping[int, Launch]) -> tuple[PlanStep, ...]:
    """`others` goes by the `id` of the launch that each replaces."""
    return tuple(
        replace(step, steps=with_launches(step.steps, others))
        if isinstance(step, Repeat)
        else others.get(id(step), step)
        for step in steps
    )


def outline(plan: Plan) -> object:
    """Return a key that is equal for plans that differ only in their tiles."""
    return [(frozenset(launch.kernel.reads), frozenset(launch.kernel.writes)) for launch in plan.launches]
