"""Starts early those loads in a loop with products that are no operands. Left alone, Triton waits for each.

before: for s: g = load(gate, s); use(g)
after:  g = load(gate, 0);  for s: next = load(gate, s + 1); use(g); g = next
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from dragonc.ir.nodes import Expr
from dragonc.ir.scalars import all_of, apply
from dragonc.ir.traverse import subexpressions, substitute
from dragonc.kernel_ir.kernel import (
    Barrier,
    Carried,
    For,
    Kernel,
    Load,
    MatMul,
    Statement,
    Store,
    TileValue,
    all_statements,
    expressions_of,
    with_tiles,
)


def with_early_vectors(kernel: Kernel) -> Kernel:
    """Where they are all vectors and scalars, each iteration loads the next one's into registers."""
    serials, labels = count(-1, -1), dict(kernel.labels)

    def rewritten(statement: Statement) -> Statement:
        if not isinstance(statement, For):
            return statement
        loop = replace(statement, body=tuple(map(rewritten, statement.body)))
        loads = [load for load in _side_loads(loop, kernel) if not _scales_loaded_operand(load, loop)]
        early = {load: _carried(load, loop, serials) for load in [*loads, *_gathered_rows(loop, kernel)]}
        if not early or pipelines_all_loads(loop, kernel):
            return loop
        from_registers = partial(substitute, values={load: entry.inside for load, entry in early.items()})
        labels.update({from_registers(tile): label for tile, label in kernel.labels.items()})
        body = (with_tiles(inner, from_registers) for inner in loop.body)
        carried = (replace(entry, updated=from_registers(entry.updated)) for entry in loop.carried)
        return replace(loop, body=tuple(body), carried=(*carried, *early.values()))

    return replace(kernel, body=tuple(map(rewritten, kernel.body)), labels=labels)


def pipelines_all_loads(loop: For, kernel: Kernel) -> bool:
    """With a matrix among them, the loop names its number of stages, which makes Triton pipeline every load.

    A vector that is carried in registers would send such a matrix through shared memory once more.
    """
    if kernel.stages > 1 and not any(isinstance(statement, MatMul) for statement in all_statements(kernel.body)):
        return not any(isinstance(statement, For) for statement in loop.body)  # Only a scan has stages then.
    return any(len(load.free) > 1 for load in _side_loads(loop, kernel))


def _loads_in(loop: For, kernel: Kernel) -> dict[Load, set[Expr]]:
    """Return each load with all that says where it lies. There are none in a loop that has no pipeline."""
    if not _operands(loop) or loop.is_rare or any(isinstance(statement, For) for statement in loop.body):
        return {}
    used = [tile for statement in loop.body for tile in expressions_of(statement)]
    loads = [part for part in subexpressions(*used, *(e.updated for e in loop.carried)) if isinstance(part, Load)]
    if any(load.buffer in kernel.writes for load in loads):
        return {}
    return {load: set(subexpressions(*load.operands)) for load in loads}


def _operands(loop: For) -> list[Expr]:
    return [side for s in loop.body if isinstance(s, MatMul) for side in (s.left, s.right)]


def _by_counter(places: dict[Load, set[Expr]], loop: For) -> list[Load]:
    """Return the loads whose place follows from the counter alone."""
    moving = [load for load, place in places.items() if loop.counter in place]
    changing: set[Expr] = {*moving, *(entry.inside for entry in loop.carried)}
    changing.update(s.result for s in loop.body if not isinstance(s, Store | Barrier | For))
    return [load for load in moving if not places[load] & changing]


def _side_loads(loop: For, kernel: Kernel) -> list[Load]:
    places = _loads_in(loop, kernel)
    # Triton pipelines an operand itself, with the loads that say where it lies.
    pipelined = set(_operands(loop)).union(*places.values())
    return [load for load in _by_counter(places, loop) if load not in pipelined]


def _gathered_rows(loop: For, kernel: Kernel) -> list[Load]:
    """Return the vectors that say which rows an operand has. Triton would give them half of its stages."""
    places = _loads_in(loop, kernel)
    said = set[Expr]().union(*(places[side] for side in _operands(loop) if side in places))
    return [load for load in _by_counter(places, loop) if load in said and len(load.free) == 1]


def _scales_loaded_operand(load: Load, loop: For) -> bool:
    """A vector that turns a loaded matrix into an operand was timed to be faster where Triton loads it in place."""
    meets = [part for side in _operands(loop) if load in subexpressions(side) for part in subexpressions(side)]
    return len(load.free) == 1 and any(isinstance(part, Load) and len(part.free) > 1 for part in meets)


def _carried(load: Load, loop: For, serials: Iterator[int]) -> Carried:
    """No load leaves the loop's range: the last iteration repeats its own, and an empty loop masks them all."""
    name, lanes = f"{load.buffer.name}_now", tuple(load.free)
    inside, final = (TileValue(name, next(serials), load.kind, lanes, load.bounds) for _ in range(2))
    guarded = Load(load.buffer, load.indices, all_of([load.mask, apply("lt", loop.start, loop.stop)]))
    following = apply("minimum", loop.counter + 1, loop.stop - 1)
    first, later = (substitute(guarded, {loop.counter: at}) for at in (loop.start, following))
    return Carried(inside, first, later, final)
