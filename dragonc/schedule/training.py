"""Cuts a forward and a backward program apart: it decides what is saved, and what is computed again.

before: the backward program computes y = matmul(x, w) again
after:  the forward program also returns y, and the backward program takes it
"""

from collections.abc import Iterable
from dataclasses import replace as replace_fields
from functools import partial

from dragonc.driver.options import Options
from dragonc.ir.nodes import Compute, Final, Input, Reduce, Stack, Tensor
from dragonc.ir.program import Output, Program, SizeFacts
from dragonc.ir.traverse import all_tensors, postorder, reads, replace
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import ArgumentLayouts, Target
from dragonc.naming import Names
from dragonc.schedule.collector import collector_paused
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.fusion.partition import Partition
from dragonc.schedule.fusion.search import improve
from dragonc.schedule.planner import Planner
from dragonc.schedule.prepare.outline import outline_candidates
from dragonc.schedule.prepare.softmax_weights import with_weights_for

# A tensor this many times smaller than the op's arguments and results is always worth saving.
_SMALL_SHARE = 8
_LEAST_SECONDS_PER_BYTE = 0.3e-12
# Fewer scores than this stay in the cache, and their memory is no concern.
_HEAVY_ELEMENTS = 2**24


@collector_paused()
def split_for_training(
    forward: Program, backward: Program, target: Target, sizes: SizeFacts, options: Options
) -> tuple[Program, Program]:
    """Return the forward program with saved tensors as more outputs, and the backward one with them as more inputs.

    The backward program may also read the forward one's results, under their own names.
    """
    halves = _split(forward, backward, target, sizes, options)
    if not (options.rewrite and target.narrow_scratch and forward.precision is DType.BF16):
        return halves
    count, roots = len(forward.outputs), outline_candidates((*forward.roots, *backward.roots))
    for saved in halves[0].outputs[count:]:
        is_heavy = saved.dtype is DType.F32 and sizes.knows(*saved.tensor.shape)
        is_heavy = is_heavy and sizes.elements(saved.tensor.shape) > _HEAVY_ELEMENTS
        if is_heavy and (lighter := with_weights_for(saved.tensor, roots, sizes)):
            programs = forward.with_roots(lighter[:count]), backward.with_roots(lighter[count:])
            return min(halves, _split(*programs, target, sizes, options), key=partial(_seconds, target, sizes, options))
    return halves


def _split(
    forward: Program, backward: Program, target: Target, sizes: SizeFacts, options: Options
) -> tuple[Program, Program]:
    inputs = tuple(dict.fromkeys(forward.inputs + backward.inputs))
    planner = Planner(
        Program(inputs, forward.outputs + backward.outputs, forward.precision),
        "",
        target,
        sizes,
        ArgumentLayouts(),
        options,
    )
    roots, count = planner.program.roots, len(forward.outputs)
    forward, backward = forward.with_roots(roots[:count]), backward.with_roots(roots[count:])
    graph = planner.graph
    late: set[Tensor] = {tensor for tensor in inputs if tensor not in forward.inputs}

    def is_late(tensor: Tensor) -> bool:
        return not late.isdisjoint(postorder([tensor], lambda t: () if t in late else graph.operands(t)))

    for tensor in graph.computed(roots):
        if not late.isdisjoint(graph.operands(tensor)):
            late.add(tensor)
    region = planner.first_partition(planner.jobs, graph)
    partition = region.partition
    improve(partition, is_late, options.rewrite)
    early = set(graph.computed(forward.roots))
    at_hand = early | {root.tensor for t in early if t in partition.group_of for root in partition.group_of[t].roots}
    needed = set(all_tensors(backward.roots))
    on_host = [tensor for wanted in region.host_scans.values() for tensor in wanted]
    stored = [t for t in (*partition.tensors(), *on_host) if t in partition.stored or t in on_host]
    candidates = [tensor for tensor in stored if tensor in at_hand and tensor in needed and tensor not in late]
    results = {output.tensor: output for output in forward.outputs if output.packed_axis is None}
    free = [tensor for tensor in candidates if tensor in results and tensor in region.sinks]
    budget = sum(partition.bytes_of(tensor) for tensor in (*graph.given.keys() & set(forward.inputs), *forward.roots))
    late_groups = [group for group in partition.groups() if any(is_late(root.tensor) for root in group.roots)]

    def cut(saved: list[Tensor]) -> tuple[Program, Program]:
        names = Names([*(tensor.name for tensor in inputs), *(output.name for output in planner.program.outputs)])
        extra = [Output(names.fresh(f"saved_{t.label}"), t, partition.setting.buffer(t).dtype) for t in saved]
        return _cut(forward, backward, [results[tensor] for tensor in free], extra)

    choices = _choices([tensor for tensor in candidates if tensor not in free], free, late_groups, partition, budget)
    return (
        min(map(cut, choices), key=partial(_seconds, target, sizes, options)) if len(choices) > 1 else cut(choices[0])
    )


def _cut(forward: Program, backward: Program, free: list[Output], extra: list[Output]) -> tuple[Program, Program]:
    outputs = [*free, *extra]
    stand_ins = {output.tensor: Input(output.name, output.tensor.shape, output.dtype, None) for output in outputs}
    backward = backward.with_roots(replace(backward.roots, stand_ins))
    still_read = set(all_tensors(backward.roots))
    return (
        replace_fields(forward, outputs=forward.outputs + tuple(o for o in extra if stand_ins[o.tensor] in still_read)),
        replace_fields(backward, inputs=backward.inputs + tuple(i for i in stand_ins.values() if i in still_read)),
    )


def _seconds(target: Target, sizes: SizeFacts, options: Options, programs: Iterable[Program]) -> float:
    total = 0.0
    for planner in (Planner(program, "", target, sizes, ArgumentLayouts(), options) for program in programs):
        partition = planner.first_partition(planner.jobs, planner.graph).partition
        improve(partition, planner.stands_apart, options.rewrite)
        total += partition.cost(partition.groups())
    return total


def _choices(
    candidates: list[Tensor], free: list[Tensor], late: list[Group], partition: Partition, budget: int
) -> list[list[Tensor]]:
    """Return what to save, and a second choice if the largest tensor crowds out another as large.

    Each pass fuses anew around what is saved, so only planning both tells which is better. With scans that takes long.
    """
    saved = _choose(candidates, free, late, partition, budget)
    largest = max(saved, key=partition.bytes_of, default=None)
    if largest is None or partition.bytes_of(largest) <= budget or largest in _compared(candidates):
        return [saved]
    if any(isinstance(tensor, Final | Stack) for tensor in partition.tensors()):
        return [saved]
    other = _choose([tensor for tensor in candidates if tensor is not largest], free, late, partition, budget)
    has_rival = any(partition.bytes_of(t) == partition.bytes_of(largest) and t not in saved for t in other)
    return [saved, other] if has_rival else [saved]


def _compared(candidates: list[Tensor]) -> list[Tensor]:
    """Return the kept tensors whose extreme may be saved. Computed again, they might round above it or miss it."""
    ranked = {part.tensor for t in candidates if isinstance(t, Reduce) and t.op != "sum" for part in reads(t)}
    return [tensor for tensor in candidates if tensor in ranked and isinstance(tensor, Compute) and tensor.keep]


def _choose(
    candidates: list[Tensor], free: list[Tensor], late: list[Group], partition: Partition, budget: int
) -> list[Tensor]:
    """Save the results of the kernels that cost most to run again for their size.

    `budget` is the op's own size. Beyond it, one more activation and some lesser tensors may be saved.
    """

    def rerun(saved: list[Tensor]) -> list[Group]:
        def producers(group: Group) -> list[Group]:
            return [partition.group_of[t] for t in group.loads if t in partition.group_of and t not in saved + free]

        return postorder(late, producers)

    def size(tensors: list[Tensor]) -> int:
        return sum(map(partition.bytes_of, tensors))

    saved = [t for t in candidates if t not in partition.group_of or partition.bytes_of(t) * _SMALL_SHARE <= budget]
    saved += [tensor for tensor in _compared(candidates) if tensor not in saved]
    limit = budget + max(map(partition.bytes_of, candidates), default=0) * 3 // 2
    while True:
        running = rerun(saved)
        loaded = {tensor for group in running for tensor in group.loads}
        options = []
        for group in running:
            more = [
                r.tensor for r in group.roots if r.tensor in candidates and r.tensor in loaded and r.tensor not in saved
            ]
            if more and size(saved + more) <= limit:
                gain = sum(g.seconds for g in running) - sum(g.seconds for g in rerun(saved + more))
                options.append((gain / max(size(more), 1), more))
            else:  # The kernel runs again all the same, but with less to do.
                options += [(group.seconds / size(more), [t]) for t in more if size([*saved, t]) <= limit]
        worth, more = max(options, key=lambda option: option[0], default=(0, []))
        if worth <= (_LEAST_SECONDS_PER_BYTE if size(saved + more) > budget else 0):
            return saved
        saved += more
