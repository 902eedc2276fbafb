"""Assembles the plan: buffers, launches, and host loops for the scans that no one kernel can run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dragonc.driver.options import DEFAULT_OPTIONS, Options
from dragonc.errors import TargetError
from dragonc.ir.nodes import (
    Compute,
    Final,
    Input,
    Read,
    Reduce,
    Scan,
    Scatter,
    Stack,
    Tensor,
    Update,
)
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scalars import zero
from dragonc.ir.tensors import axes_of, filled, note_of
from dragonc.ir.traverse import postorder
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Plan, PlanStep
from dragonc.kernel_ir.target import ArgumentLayouts, Target
from dragonc.naming import Names
from dragonc.schedule.collector import collector_paused
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.fusion.partition import Partition
from dragonc.schedule.fusion.search import improve
from dragonc.schedule.graph import Graph, Place
from dragonc.schedule.host_loops import host_loop
from dragonc.schedule.lower.guides import guides_of
from dragonc.schedule.lower.launches import (
    build_launch,
    choose_tilings,
    wide_buffers,
    with_lifetimes,
    without_idle_launches,
)
from dragonc.schedule.lower.sources import Sources
from dragonc.schedule.prepare.boundary import declare_argument, declare_result
from dragonc.schedule.prepare.deterministic import with_ordered_sums
from dragonc.schedule.prepare.in_place import keep_updates_exact, versions, with_old_contents_apart
from dragonc.schedule.prepare.lengths import with_length_masks
from dragonc.schedule.prepare.outline import outline_candidates
from dragonc.schedule.prepare.relayout import offer_layouts
from dragonc.schedule.prepare.storage import StorageFormats
from dragonc.schedule.prepare.tile_sums import offer_tile_sums
from dragonc.schedule.tiling.pattern import Setting

# A tensor, and where it must end up.
Job = tuple[Tensor, Place]


@collector_paused()
def schedule(
    program: Program,
    name: str,
    target: Target,
    sizes: SizeFacts,
    layouts: ArgumentLayouts,
    options: Options = DEFAULT_OPTIONS,
    alternatives: int = 0,
) -> Plan:
    """`alternatives` asks for up to that many other tilings of each launch."""
    if options.deterministic:
        program = with_ordered_sums(program, sizes, options.warn_only)
    planner = Planner(program, name, target, sizes, layouts, options, alternatives)
    steps = planner.region(planner.jobs, planner.graph)
    results = tuple(place.buffer for _, place in planner.jobs if place.buffer.role is Role.RESULT)
    plan = Plan(name, planner.arguments, results, with_lifetimes(without_idle_launches(steps)))
    return replace(plan, wide=wide_buffers(plan, sizes, layouts))


@dataclass
class Region:
    """Kernels that run one after another: the whole program, or one step of a host loop."""

    graph: Graph
    sinks: dict[Tensor, Place]
    partition: Partition
    host_scans: dict[Scan, list[Final | Stack]] = field(default_factory=dict)


class Planner:
    def __init__(
        self,
        program: Program,
        name: str,
        target: Target,
        sizes: SizeFacts,
        layouts: ArgumentLayouts,
        options: Options = DEFAULT_OPTIONS,
        alternatives: int = 0,
    ) -> None:
        self.graph = Graph({}, {})
        self.program = program = program.with_roots(
            with_old_contents_apart(outline_candidates(with_length_masks(program.roots)), self.graph)
        )
        self.name, self.target, self.sizes, self.alternatives = name, target, sizes, alternatives
        self.options = options
        self.arguments = tuple(declare_argument(tensor, layouts, self.graph) for tensor in program.inputs)
        results = [declare_result(output) for output in program.outputs if not output.in_place]
        self.jobs: list[Job] = [(tensor, Place(buffer)) for tensor, buffer in results]
        for argument, *updates in (versions(output.tensor) for output in program.outputs if output.in_place):
            self.jobs += [(update, self.graph.given[argument]) for update in updates]
        self.names = Names([*(buffer.name for buffer in self.arguments), *(out.name for out in program.outputs)])
        self.kernel_names = Names()
        self.host_forms: list[str] = []

    def stands_apart(self, tensor: Tensor) -> bool:
        """Without rewrites a maximum is stored first, since a sum that shared its pass would be rescaled as it went."""
        is_maximum = isinstance(tensor, Reduce) and tensor.op == "max" and tensor.kind is Kind.FLOAT
        return is_maximum and not self.options.rewrite

    def first_partition(self, jobs: Sequence[Job], graph: Graph) -> Region:
        roots = [tensor for tensor, _ in jobs]
        storage = StorageFormats(roots, self.program.precision, self.target, self.sizes)
        keep_updates_exact(roots, graph, storage)
        offer_layouts(roots, graph, storage)
        offer_tile_sums(roots, graph, self.sizes)
        sinks = _sinks(jobs, graph, storage)
        results: dict[Scan, list[Final | Stack]] = {}
        for tensor in graph.computed(sinks):
            if isinstance(tensor, Final | Stack):
                results.setdefault(tensor.scan, []).append(tensor)
        on_host = {scan: wanted for scan, wanted in results.items() if _needs_host(graph.scan_body(scan, wanted))}
        buffers: dict[Tensor, Buffer] = {}

        def buffer(tensor: Tensor) -> Buffer:
            if tensor not in buffers:
                place = graph.given.get(tensor) or sinks.get(tensor)
                buffers[tensor] = place.buffer if place else storage.scratch(tensor)
            return buffers[tensor]

        setting = Setting(self.target, self.sizes, self.program.precision, buffer)
        maxima = list(filter(self.stands_apart, graph.computed(sinks)))
        while True:
            external = [tensor for wanted in on_host.values() for tensor in wanted]
            # A host loop leaves its last state in its own buffer, so a result needs a copy of it.
            for tensor in [tensor for tensor in external if tensor in sinks and isinstance(tensor, Final)]:
                sinks[_copy(tensor)] = sinks.pop(tensor)
            feeding = [operand for tensor in external for operand in graph.operands(tensor)]
            partition = Partition(graph, setting, storage, [*sinks, *feeding, *maxima], external)
            failed = partition.start()
            if not failed:
                return Region(graph, sinks, partition, on_host)
            if not any(isinstance(tensor, Final | Stack) for tensor in failed):
                raise TargetError(f"`{failed[0].label}` does not fit the limits of {self.target.name}")
            on_host |= {tensor.scan: results[tensor.scan] for tensor in failed if isinstance(tensor, Final | Stack)}

    def region(self, jobs: Sequence[Job], graph: Graph) -> list[PlanStep]:
        region = self.first_partition(jobs, graph)
        improve(region.partition, self.stands_apart, self.options.rewrite)
        places = graph.given | region.sinks

        def place(tensor: Tensor) -> Place:
            if tensor not in places:
                like = region.partition.setting.buffer(tensor)
                places[tensor] = Place(replace(like, name=self.names.fresh(like.name)))
            return places[tensor]

        steps: list[PlanStep] = []
        for unit in _in_order(region):
            if isinstance(unit, Scan):
                steps += host_loop(self, unit, region.host_scans[unit], graph, place, places)
                continue
            if isinstance(scatter := unit.roots[0].tensor, Scatter):
                zeros = filled(scatter.shape, zero(scatter.kind), scatter.note.renamed(f"clear_{scatter.label}"))
                steps += self.region([(zeros, place(scatter))], Graph({}, {}))
            steps += self.launches(unit, place)
        return steps

    def launches(self, group: Group, place: Callable[[Tensor], Place]) -> list[PlanStep]:
        """Return the launches of one kernel, after those of the tables that guide it."""
        name = self.kernel_names.fresh(f"{self.name}_{group.roots[-1].tensor.label}")
        tilings, sources = choose_tilings(group, self.alternatives, place), Sources(place)
        passes, steps = guides_of(tilings[0], sources), []
        if tables := passes[-1].tables:
            graph, largest = Graph(sources.given, {}), max(self.sizes.elements(table.shape) for table in tables)
            # The mask itself is evaluated in a few tiles only, which its price does not know.
            graph.formulas = {t for t in graph.computed(tables) if self.sizes.elements(t.shape) > largest}
            steps += self.region([(table, place(table)) for table in tables], graph)
        for guides in passes:
            own = name if guides is passes[-1] else self.kernel_names.fresh(f"{name}_repeats")
            steps.append(build_launch(own, tilings, guides, place, self.host_forms))
        return steps


def _needs_host(body: list[Tensor]) -> bool:
    return any(isinstance(tensor, Final | Stack | Scatter) for tensor in body)


def _copy(tensor: Tensor, number: int = 0) -> Tensor:
    """Return a node of its own with the same values."""
    axes, note = axes_of(tensor), note_of(tensor)
    return Compute(axes, Read(tensor, axes), note.renamed(note.name + "_" * number), False)


def _sinks(jobs: Sequence[Job], graph: Graph, storage: StorageFormats) -> dict[Tensor, Place]:
    """A tensor is stored straight in its destination, unless its other readers need more precision than that has."""
    readers = Counter(operand for tensor in graph.computed(t for t, _ in jobs) for operand in graph.operands(tensor))
    sinks: dict[Tensor, Place] = {}
    for number, (tensor, place) in enumerate(jobs):
        dtype = place.buffer.dtype
        lossless = tensor.kind is not Kind.FLOAT or dtype.bits == 32 or dtype is storage.dtype(tensor)
        adds_narrow = isinstance(tensor, Scatter) and dtype.bits < 32
        if place.buffer.role is not Role.ARGUMENT and (
            isinstance(tensor, Input | Update)
            or tensor in graph.given
            or tensor in sinks
            or adds_narrow
            or (readers[tensor] and not lossless)
        ):
            tensor = _copy(tensor, number)
        sinks[tensor] = place
    return sinks


def _in_order(region: Region) -> list[Group | Scan]:
    group_of = region.partition.group_of

    def makers(tensors: Sequence[Tensor]) -> list[Group | Scan]:
        on_host = [t.scan for t in tensors if isinstance(t, Final | Stack) and t in region.host_scans.get(t.scan, ())]
        return [*on_host, *(group_of[tensor] for tensor in tensors if tensor in group_of)]

    def needs(unit: Group | Scan) -> list[Group | Scan]:
        if isinstance(unit, Group):
            return makers(unit.loads) + region.partition.earlier_readers(unit)
        return makers([operand for result in region.host_scans[unit] for operand in region.graph.operands(result)])

    ordered = postorder(makers(list(region.sinks)), needs)
    position = {unit: number for number, unit in enumerate(ordered)}
    assert all(position[needed] < position[unit] for unit in ordered for needed in needs(unit)), "kernels in a cycle"
    return ordered
