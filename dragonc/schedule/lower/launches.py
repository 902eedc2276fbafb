"""Finishes each kernel of a plan, and gives scratch buffers their lifetimes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from dragonc.ir.dims import product
from dragonc.ir.nodes import Tensor
from dragonc.ir.program import SizeFacts
from dragonc.ir.tensors import note_of
from dragonc.ir.types import I32_MAX
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Allocate, Launch, LaunchReport, Plan, PlanStep, Release, buffers_of, launches_in
from dragonc.kernel_ir.target import ArgumentLayouts
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.guides import Guides, guides_of
from dragonc.schedule.lower.kernel import lower_kernel
from dragonc.schedule.lower.sources import Sources
from dragonc.schedule.tiling.search import Tiling
from dragonc.schedule.tiling.specialised import specialised_tilings

_HANDICAP = 1.05
# This many of the cheapest tilings are priced in every way, where the search priced only the likeliest.
_FINALISTS = 8
# Only a lowered kernel shows whether its warps can be specialised, and what rules out one tiling rules out most.
_MOST_LOWERED = 12
# Tuning times such kernels unless they are priced at this many times the best other one.
_WORTH_TIMING = 1.3


def choose_tilings(group: Group, alternatives: int, place: Callable[[Tensor], Place]) -> list[Tiling]:
    """Return the best, and after it others for tuning to time."""
    for search in group.searches:
        search.best(thorough=True)
    tilings = [tiling for search in group.searches for tiling in search.ranked()]
    tilings.sort(key=lambda tiling: tiling.price.seconds)
    best = _in_every_way(tilings[:_FINALISTS])[0]
    others = _in_every_way(tilings[: _FINALISTS + alternatives]) if alternatives else []
    limit = best.price.seconds * (_WORTH_TIMING if alternatives else 1)
    specialised = list(islice(_specialised(group, limit, place), 1 + alternatives // 3))
    best, others = min([best, *specialised], key=lambda tiling: tiling.price.seconds), [best, *specialised, *others]
    distinct = {(id(tiling.work), tiling.price): tiling for tiling in (best, *others)}
    return list(distinct.values())[: 1 + alternatives]


def _specialised(group: Group, limit: float, place: Callable[[Tensor], Place]) -> Iterator[Tiling]:
    """Yield the tilings with warps in separate roles that take under `limit` seconds, the cheapest first."""
    tilings = [t for search in group.searches for t in specialised_tilings(search) if t.price.seconds < limit]
    for tiling in sorted(tilings, key=lambda tiling: tiling.price.seconds)[:_MOST_LOWERED]:
        kernel = lower_kernel("", tiling, place, guides_of(tiling, Sources(place))[-1])
        if tiling.pattern.summary.setting.target.accepts(kernel):
            yield tiling


def build_launch(
    name: str, tilings: Sequence[Tiling], guides: Guides, place: Callable[[Tensor], Place], host_forms: Sequence[str]
) -> Launch:
    best, *others = tilings

    def launch(tiling: Tiling, alternatives: tuple[Launch, ...] = ()) -> Launch:
        report = _report(tiling, host_forms)
        if guides.skip is not None:  # Few programs of this launch do anything.
            idle = tiling.price._replace(seconds=tiling.pattern.summary.setting.target.launch_seconds)
            report = replace(report, bytes=0, operations=0, matrix_operations=0, price=idle)
        return Launch(lower_kernel(name, tiling, place, guides), report, alternatives, tiling is not best)

    return launch(best, tuple(launch(other) for other in others if guides.suit(other, best)))


def _in_every_way(tilings: Sequence[Tiling]) -> list[Tiling]:
    """The cheapest come first.

    Each further setting of one tiling is handicapped, so that the first few differ in tiles too.
    """
    options = [
        (price.seconds * _HANDICAP**rank, replace(tiling, price=price))
        for tiling in tilings
        for rank, price in enumerate(tiling.pattern.summary.setting.target.prices(tiling.work, every=True))
    ]
    return [tiling for _, tiling in sorted(options, key=lambda option: option[0])]


def _report(tiling: Tiling, host_forms: Sequence[str]) -> LaunchReport:
    nest, work = tiling.pattern.summary.nest, tiling.work
    computed = [tensor for (tensor, _), value in nest.elements.items() if getattr(value, "tensor", None) is not tensor]
    computed += [write.tensor for write in nest.writes]
    at_once = f"; {tiling.blocks[nest.serial]} steps at once" if nest.serial in tiling.blocks else ""
    return LaunchReport(
        lines=tuple(sorted({line for tensor in computed for line in note_of(tensor).lines})),
        bytes=round(work.memory_bytes),
        operations=round(work.programs * work.operations),
        matrix_operations=round(work.matrix_operations),
        scans=(*host_forms, *(f"{scan.note.name}: {scan.form}{at_once}" for scan in nest.scans)),
        work=work,
        price=tiling.price,
    )


def wide_buffers(plan: Plan, sizes: SizeFacts, layouts: ArgumentLayouts) -> frozenset[Buffer]:
    def is_wide(buffer: Buffer) -> bool:
        if buffer.name in layouts.strides:
            return layouts.far or buffer.in_words
        elements = sizes.upper_bound(product(buffer.shape))
        return elements is None or elements > I32_MAX

    return frozenset(filter(is_wide, buffers_of(plan.steps)))


def _scratch_of(step: PlanStep) -> list[Buffer]:
    launches = launches_in([step])
    kernels = [each.kernel for launch in launches for each in (launch, *launch.alternatives)]
    buffers = dict.fromkeys(buffer for kernel in kernels for buffer in kernel.writes + kernel.reads)
    return [buffer for buffer in buffers if buffer.role is Role.SCRATCH]


def without_idle_launches(steps: Sequence[PlanStep]) -> list[PlanStep]:
    """Drop the launches of tables that no kernel turned out to read."""
    kept: list[PlanStep] = []
    read: set[Buffer] = set()
    for step in reversed(steps):
        if not isinstance(step, Launch) or any(b.role is not Role.SCRATCH or b in read for b in step.kernel.writes):
            kept.append(step)
            launches = launches_in([step])
            read.update(b for launch in launches for each in (launch, *launch.alternatives) for b in each.kernel.reads)
    return kept[::-1]


def with_lifetimes(steps: Sequence[PlanStep]) -> tuple[PlanStep, ...]:
    """Each buffer lives from the first step that uses it to the last. A host loop is one step."""
    used = [_scratch_of(step) for step in steps]
    first = {buffer: position for position, buffers in reversed(list(enumerate(used))) for buffer in buffers}
    last = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    result: list[PlanStep] = []
    for position, step in enumerate(steps):
        result += [Allocate(buffer) for buffer in used[position] if first[buffer] == position]
        result.append(step)
        result += [Release(buffer) for buffer in used[position] if last[buffer] == position]
    return tuple(result)
