"""The ways in which an op can be cut, from its index structure.

    y[t, n] = sum[e](x[t, e] * w[e, n])        cut t:  x by rows, w whole   ->  y by rows
                                               cut e:  x and w along e      ->  y is the sum of the devices' parts

A partial sum may pass only through what is affine in it. That reorders the sum and moves factors, and each part is
rounded to the result's type.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from dragonc.ir.nodes import Compute, Final, Node, Reduce, Scan, Stack, Tensor
from dragonc.ir.program import Program
from dragonc.ir.traverse import all_nodes, reads
from dragonc.ir.types import Kind
from dragonc.sharding.classes import AxisClasses, Grouping, Member
from dragonc.sharding.linear import NotAffineError, with_constant_terms
from dragonc.sharding.transitions import transitions_of


class Whole(Enum):
    """What a device holds of a tensor that is not cut."""

    COPY = auto()
    PARTIAL_SUM = auto()


# The dimension along which a tensor is cut, or how it is whole.
Placement: TypeAlias = int | Whole


@dataclass(frozen=True, eq=False)
class Rule:
    """It cuts the classes `cut`. `groupings` hold only if the shares of their two sides line up.

    `scans` are those whose steps it cuts, earlier ones first. `partial` tensors are sums over the devices.
    """

    classes: AxisClasses
    cut: tuple[Member, ...]
    groupings: tuple[Grouping, ...]
    scans: tuple[Scan, ...]
    partial: frozenset[Tensor]
    inputs: Mapping[str, Placement]
    results: tuple[Placement, ...]


def find_rules(program: Program) -> list[Rule]:
    """Return a rule for each class of the arguments that can be cut: first with the groups that follow it."""
    classes = AxisClasses(all_nodes([*program.inputs, *program.roots]))
    packed = {classes.of((out.tensor, out.packed_axis)) for out in program.outputs if out.packed_axis is not None}
    rules = []
    for seed in dict.fromkeys(member for node in program.inputs for member in classes.of_dimensions(node)):
        for cut in dict.fromkeys([tuple(_with_groups(classes, seed)), (seed,)]):
            if classes.can_cut(cut) and packed.isdisjoint(cut):
                with suppress(NotAffineError):
                    rules.append(_rule(program, classes, cut))
    return rules


def _with_groups(classes: AxisClasses, seed: Member) -> Iterator[Member]:
    found = [seed]
    for member in found:
        yield member
        coarser = (grouping.coarse for grouping in classes.groupings if grouping.fine == member)
        found += [coarse for coarse in dict.fromkeys(coarser) if coarse not in found]


def _rule(program: Program, classes: AxisClasses, cut: tuple[Member, ...]) -> Rule:
    scans = tuple(node for node in classes.nodes if isinstance(node, Scan) and classes.of(node.loop) in cut)
    for scan in scans:
        transitions_of(scan)
    partial = _partial_sums(classes, cut)

    def placement(tensor: Tensor) -> Placement:
        return next((at for at, member in enumerate(classes.of_dimensions(tensor)) if member in cut), Whole.COPY)

    def of_result(tensor: Tensor) -> Placement:
        # Every device would add its gradient of a copy, so a floating one is given by the first device alone.
        is_sum = tensor in partial or (tensor.kind is Kind.FLOAT and placement(tensor) is Whole.COPY)
        return Whole.PARTIAL_SUM if is_sum else placement(tensor)

    inputs = {node.name: placement(node) for node in program.inputs}
    results = tuple(of_result(output.tensor) for output in program.outputs if not output.in_place)
    groupings = tuple(grouping for grouping in classes.groupings if grouping.coarse in cut)
    return Rule(classes, cut, groupings, scans, frozenset(partial), inputs, results)


def _partial_sums(classes: AxisClasses, cut: Sequence[Member]) -> set[Tensor]:
    """The last state of a scan that is cut counts too: it is the last device's, plus zeros from the others."""
    partial: set[Tensor] = set()
    for node in classes.nodes:
        if not partial.isdisjoint(_read_by(node)):
            if not isinstance(node, Compute | Reduce | Stack) or any(m in cut for m in classes.spanned_by(node)):
                raise NotAffineError
            if isinstance(node, Reduce) and node.op != "sum":
                raise NotAffineError
            if not isinstance(node, Stack):
                with_constant_terms(node.body, partial, lambda term: term)
            partial.add(node)
        elif isinstance(node, Final | Reduce):
            across = [classes.of(node.scan.loop)] if isinstance(node, Final) else classes.summed_by(node)
            if any(member in cut for member in across):
                partial.add(node)
    return partial


def _read_by(node: Node) -> list[Node]:
    if isinstance(node, Tensor):
        return [*node.children, *(read.tensor for read in reads(node))]
    if isinstance(node, Scan):
        return [*node.children, *(node.segments.children if node.segments else ())]
    return []
