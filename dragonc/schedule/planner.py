"""Assembles the plan: buffers, launches, and host loops for the scans that no one kernel can run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dragonc.driver.options import DEFAULT_OPTIONS, Options
from dragonc.errors import TargetError
from dragonc.ir.dims import symbol
from dragonc.ir.nodes import Carry, Compute, Final, Input, Node, Read, Reduce, Scan, Scatter, Stack, Step, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scalars import apply, as_expr, zero
from dragonc.ir.tensors import axes_of, filled, note_of
from dragonc.ir.traverse import postorder, replace_in_body
from dragonc.ir.types import COMPUTE_DTYPE, Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Plan, PlanStep, Repeat
from dragonc.kernel_ir.target import ArgumentLayouts, Target
from dragonc.naming import Names
from dragonc.schedule.collector import collector_paused
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.fusion.partition import Partition
from dragonc.schedule.fusion.search import improve
from dragonc.schedule.graph import Graph, Place
from dragonc.schedule.lower.launches import build_launch, wide_buffers, with_lifetimes
from dragonc.schedule.prepare.boundary import declare_argument, declare_result
from dragonc.schedule.prepare.deterministic import with_ordered_sums
from dragonc.schedule.prepare.outline import outline_candidates
from dragonc.schedule.prepare.relayout import offer_layouts
from dragonc.schedule.prepare.storage import StorageFormats, dense_buffer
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
    results = tuple(place.buffer for _, place in planner.jobs)
    plan = Plan(name, planner.arguments, results, with_lifetimes(steps))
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
        self.program = program = program.with_roots(outline_candidates(program.roots))
        self.name, self.target, self.sizes, self.alternatives = name, target, sizes, alternatives
        self.options = options
        self.graph = Graph({}, {})
        self.arguments = tuple(declare_argument(tensor, layouts, self.graph) for tensor in program.inputs)
        self.jobs: list[Job] = [(tensor, Place(buffer)) for tensor, buffer in map(declare_result, program.outputs)]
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
        improve(region.partition, self.stands_apart)
        places = graph.given | region.sinks

        def place(tensor: Tensor) -> Place:
            if tensor not in places:
                like = region.partition.setting.buffer(tensor)
                places[tensor] = Place(replace(like, name=self.names.fresh(like.name)))
            return places[tensor]

        steps: list[PlanStep] = []
        for unit in _in_order(region):
            if isinstance(unit, Scan):
                steps += self.host_loop(unit, region.host_scans[unit], graph, place, places)
                continue
            if isinstance(scatter := unit.roots[0].tensor, Scatter):
                zeros = filled(scatter.shape, zero(scatter.kind), scatter.note.renamed(f"clear_{scatter.label}"))
                steps += self.region([(zeros, place(scatter))], Graph({}, {}))
            name = self.kernel_names.fresh(f"{self.name}_{unit.roots[-1].tensor.label}")
            steps.append(build_launch(name, unit, place, self.host_forms, self.alternatives))
        return steps

    def host_loop(
        self,
        scan: Scan,
        wanted: list[Final | Stack],
        graph: Graph,
        place: Callable[[Tensor], Place],
        places: dict[Tensor, Place],
    ) -> list[PlanStep]:
        """Each state has two copies in memory: a step reads one and writes the other."""
        loop = scan.loop
        counter = self.names.fresh(f"{loop.name}_step") + ".count"
        done, length = as_expr(symbol(counter)), as_expr(loop.length)
        step = length - 1 - done if scan.reverse else done
        given = graph.given | {operand: place(operand) for result in wanted for operand in graph.operands(result)}
        stand_ins: dict[Step | Carry, Node] = {Step(loop): step}
        states = []
        for carry in scan.carries:
            dtype = COMPUTE_DTYPE[carry.kind]
            states.append(dense_buffer(self.names.fresh(carry.name), Role.SCRATCH, dtype, (2, *carry.shape)))
            stand_ins[carry] = before = Input(states[-1].name, carry.shape, dtype, None)
            given[before] = Place(states[-1], (done % 2,))
        first = [(init, Place(state, (as_expr(0),))) for init, state in zip(scan.inits, states, strict=True)]
        steps = self.region(first, Graph(given, graph.definitions))
        stacks = [result for result in wanted if isinstance(result, Stack)]
        sinks = [Place(state, ((done + 1) % 2,)) for state in states]
        sinks += [Place(place(stack).buffer, (*place(stack).prefix, step)) for stack in stacks]
        values = replace_in_body([*scan.updates, *(stack.value for stack in stacks)], loop, stand_ins)
        self.host_forms.append(f"{scan.note.name}: {scan.form}; the host runs its steps")
        body = self.region(list(zip(outline_candidates(values), sinks, strict=True)), Graph(given, graph.definitions))
        self.host_forms.pop()
        last = apply("relu", length) % 2
        places.update({final: Place(states[final.position], (last,)) for final in wanted if isinstance(final, Final)})
        return [*steps, Repeat(counter, loop.length, tuple(body))]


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
        if (
            isinstance(tensor, Input)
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
            return makers(unit.loads)
        return makers([operand for result in region.host_scans[unit] for operand in region.graph.operands(result)])

    ordered = postorder(makers(list(region.sinks)), needs)
    position = {unit: number for number, unit in enumerate(ordered)}
    assert all(position[needed] < position[unit] for unit in ordered for needed in needs(unit)), "kernels in a cycle"
    return ordered
