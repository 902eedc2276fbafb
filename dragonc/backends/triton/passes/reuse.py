"""Recovers the memory of arguments that the caller no longer needs, such as what was saved for a backward pass.

before: d[t, v] = f(saved[t, v]) in new memory, while `saved` is never read again
after:  the same, written over `saved`. Any other such argument is released after its last use
"""

from collections.abc import Iterator, Sequence

from dragonc.ir.traverse import subexpressions
from dragonc.kernel_ir.kernel import Buffer, Load, Role, Store, expressions_of
from dragonc.kernel_ir.plan import Allocate, Launch, Plan, PlanStep, Release, buffers_of


def reusable_arguments(plan: Plan) -> dict[Buffer, Buffer]:
    """Return an argument for each such scratch.

    The kernel has a single store, so no element is loaded for anything but the value that replaces it.
    """
    found: dict[Buffer, Buffer] = {}
    for position, step in enumerate(plan.steps):
        if not isinstance(step, Launch) or len(step.kernel.body) != 1:
            continue
        (store,) = step.kernel.body
        if not isinstance(store, Store) or store.accumulate or store.buffer.role is not Role.SCRATCH:
            continue
        if store.buffer in buffers_of(plan.steps[:position]):
            continue
        loads = [part for part in subexpressions(*expressions_of(store)) if isinstance(part, Load)]
        later = buffers_of(plan.steps[position + 1 :])
        # The last one that fits is taken, since saved tensors are the last arguments.
        for argument in filter(step.kernel.reads.__contains__, plan.arguments):
            is_in_step = all(load.indices == store.indices for load in loads if load.buffer == argument)
            if _is_plain(argument) and _lies_alike(argument, store.buffer) and argument not in later and is_in_step:
                found[store.buffer] = argument
    return found


def with_arguments_released(plan: Plan, steps: Sequence[PlanStep]) -> Iterator[PlanStep]:
    """An argument is released only where an allocation follows, which may then take its memory."""
    last_use = {buffer: position for position, step in enumerate(steps) for buffer in buffers_of([step])}
    end = max((at for at, step in enumerate(steps) if isinstance(step, Allocate)), default=0)
    for position, step in enumerate(steps):
        yield step
        if position < end:
            yield from (Release(each) for each in plan.arguments if _is_plain(each) and last_use.get(each) == position)


def _is_plain(buffer: Buffer) -> bool:
    return buffer.role is Role.ARGUMENT and not buffer.in_words


def _lies_alike(a: Buffer, b: Buffer) -> bool:
    return (a.dtype, a.shape, a.strides) == (b.dtype, b.shape, b.strides)
