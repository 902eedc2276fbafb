"""Loads a scan's inputs a step ahead, or once for all steps. Steps cannot overlap, so nothing else hides the wait.

before: for t: x = load(t); step(x)
after:  x = load(0);  for t: next = load(t + 1); step(x); x = next
"""

from dragonc.backends.wgsl.lower.builder import Tile
from dragonc.backends.wgsl.lower.evaluate import Evaluator, values_in
from dragonc.backends.wgsl.lower.layout import Layout
from dragonc.backends.wgsl.lower.layout_assignment import loads_in
from dragonc.backends.wgsl.lower.thread_ir import Instruction
from dragonc.ir.nodes import Const
from dragonc.ir.traverse import substitute
from dragonc.kernel_ir.kernel import Buffer, For, Load, MatMul, Role, Store

_FEWEST_STEPS, _MOST_REGISTERS = 8, 24


def is_worth_prefetching(loop: For) -> bool:
    """A loop that stores as it goes is a scan. Products have work to hide the wait, and no registers to spare."""
    kinds = {type(statement) for statement in loop.body}
    short = isinstance(loop.stop, Const) and loop.stop.value < _FEWEST_STEPS
    return Store in kinds and kinds.isdisjoint((For, MatMul)) and loop.start is Const(0) and not short


class Prefetcher:
    """Make it just before the loop. `head` must then open the loop's body."""

    def __init__(self, evaluator: Evaluator, loop: For, written: tuple[Buffer, ...]) -> None:
        self._evaluator, self._loop, self._written = evaluator, loop, written
        self._before = evaluator.builder.body
        self.head: list[Instruction] = []
        self._fetched: dict[tuple[Load, Layout], Tile] = {}

    def __call__(self, load: Load, layout: Layout) -> Tile | None:
        registers = layout.registers + sum(tile.layout.registers for tile in self._fetched.values())
        if (load, layout) not in self._fetched and registers <= _MOST_REGISTERS and self._is_known_ahead(load):
            self._fetched[load, layout] = self._fetch(load, layout)
        return self._fetched.get((load, layout))

    def _is_known_ahead(self, load: Load) -> bool:
        values = values_in(load)
        direct = loads_in(load) == [load] and load.buffer not in self._written
        return direct and load.buffer.role is not Role.NUMBER and self._evaluator.tiles.keys().isdisjoint(values)

    def _fetch(self, load: Load, layout: Layout) -> Tile:
        """The load for the step after the last may lie outside the buffer, which is harmless in WGSL."""
        builder, counter, name = self._evaluator.builder, self._loop.counter, load.buffer.name
        with self._evaluator.prefetching(None):
            steps = (substitute(load, {counter: step}) for step in (self._loop.start, counter + 1))
            first, following = (self._evaluator.tile(step, layout) for step in steps)
        with builder.appending_to(self._before):
            if counter not in values_in(load):
                return builder.hold(f"{name}_held", first)
            ahead = builder.hold(f"{name}_ahead", first, mutable=True)
        with builder.appending_to(self.head):
            now = builder.hold(f"{name}_now", ahead)
            builder.assign(ahead, following)
        return now
