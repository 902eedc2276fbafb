"""Kernels to time: those that the fusion search weighs for real programs, each in several tilings."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.frontend import load_definitions, standard_definitions
from dragonc.ir.nodes import Tensor
from dragonc.ir.types import DType
from dragonc.kernel_ir.plan import Launch, Plan
from dragonc.kernel_ir.target import ArgumentLayouts
from dragonc.naming import Names
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.fusion.partition import Partition
from dragonc.schedule.fusion.search import improve
from dragonc.schedule.graph import Place
from dragonc.schedule.lower.guides import NO_GUIDES
from dragonc.schedule.lower.launches import build_launch, choose_tilings
from dragonc.schedule.planner import Planner

_SHORTEST_SECONDS = 15e-6
# A kernel that the search rejected is of interest if it is at most this many times slower than any that it chose.
_WORST_RIVAL = 1.1
_TILINGS_OF_CHOSEN, _TILINGS_OF_RIVAL = 18, 6


class Case(NamedTuple):
    """`op` is a standard op or `file:op` under examples/. With `wrt`, both passes of training are sampled."""

    op: str
    sizes: str
    wrt: str = ""
    rivals: int = 2
    shared: bool = True
    absent: str = ""
    precision: DType = DType.BF16


CASES = (
    Case("bdh/bdh:layer", "B=32 H=4 T=512 E=256 N=8192", "x encoder encoder_v decoder", rivals=14),
    Case("relu_lowrank", "B=8 H=4 T=512 E=256 N=8192", "x w", rivals=4),
    Case("relu_lowrank", "B=8 H=4 T=500 E=256 N=8000"),
    Case("relu_lowrank", "B=4 H=1 T=1024 E=4096 N=4096"),
    Case("relu_lowrank", "B=2 H=4 T=512 E=256 N=4096", "x w", rivals=0, precision=DType.F32),
    Case("packed_lowrank", "B=8 H=4 T=512 E=256 N=8192"),
    Case("packed_decoder_tail", "B=8 H=4 T=512 E=256 N=8192"),
    Case("row_l1_attention", "B=4 H=8 T=4096 N=64 D=64", "q v"),
    Case("row_l1_attention", "B=4 H=8 T=4000 N=64 D=64", rivals=0),
    Case("recurrent_attention", "B=4 H=16 T=8192 N=128 D=128", "q v", rivals=6, shared=False, absent="rho"),
    Case("recurrent_attention", "B=4 H=16 T=4000 N=128 D=128", rivals=0, shared=False, absent="rho"),
    Case("benchmarks/stateless_attention:stateless_attention", "B=8 H=4 T=512 N=8192 D=256", "q v"),
    Case("gated_linear_attention:gated_linear_attention", "B=4 H=16 T=8192 N=128 D=128", "q k v gate"),
    Case("softmax_attention:causal_attention", "B=4 H=8 T=4096 N=64 D=64", "q k v"),
    Case("softmax_attention:causal_attention", "B=4 H=8 T=2048 N=128 D=128", "q k v", rivals=0),
    Case("benchmarks/common:rms_norm", "T=16384 E=4096", "x gain"),
    Case("benchmarks/common:residual_norm", "T=32768 E=768", "x update gain bias", rivals=4),
    Case("benchmarks/common:batch_norm", "B=64 C=256 S=3136", "x gain", rivals=6),
    Case("benchmarks/common:softmax", "T=16384 V=4096", "x"),
    Case("benchmarks/common:softmax", "T=1024 V=50257", "x", rivals=4),
    Case("benchmarks/common:cross_entropy", "T=4096 V=32768", "logits"),
    Case("benchmarks/common:convolution", "B=32 C=128 O=128 H=56 W=56", "x w"),
    Case("benchmarks/common:average_pool", "B=64 C=64 H=112 W=112", "x"),
    Case("benchmarks/common:gated_average", "B=8 T=2048 E=2048", "x gate"),
    Case("causal_conv:causal_conv", "B=8 T=4096 E=2048 K=4", "x w bias", rivals=4),
    Case("selective_scan:selective_scan", "B=8 T=2048 E=1024 N=16"),
    Case("selected_pair_u4", "M=1 K=8 X=64 O=1536 I=4096 group=64", rivals=0),
)


@dataclass(frozen=True)
class Sample:
    """`launches` compute the same from the same buffers."""

    name: str
    launches: tuple[Launch, ...]

    def plan(self, launch: Launch) -> Plan:
        kernel = self.launches[0].kernel
        return Plan("sample", tuple(dict.fromkeys(kernel.reads + kernel.writes)), (), (launch,))


def _partitions(case: Case) -> list[Partition]:
    file, _, name = case.op.rpartition(":")
    definition = (load_definitions(Path(__file__).parents[1] / f"{file}.dragon") if file else standard_definitions())[
        name
    ]
    sizes = {name: int(size) for name, size in (pair.split("=") for pair in case.sizes.split())}
    own = frozenset(size for parameter in definition.signature.parameters for _, size in parameter.broadcast)
    ones, full = (dict.fromkeys(own, 1), frozenset[str]()) if case.shared else ({}, own)
    variant, source = Variant(case.precision, sizes | ones, full, frozenset(case.absent.split())), Source.of(definition)
    if case.wrt:
        training = pipeline.Training(source, variant, tuple(case.wrt.split()), True, H100)
        programs = [training.forward, training.backward((definition.signature.results[0].name,))]
    else:
        programs = [pipeline.optimised(source, variant)]
    planners = [Planner(program, name, H100, variant.facts, ArgumentLayouts()) for program in programs]
    return [planner.first_partition(planner.jobs, planner.graph).partition for planner in planners]


def _sample(name: str, group: Group, count: int, rng: random.Random) -> Sample:
    """The cheapest tilings, and a draw from further down the list."""
    names, buffer = Names(), group.searches[0].summary.setting.buffer

    @cache
    def place(tensor: Tensor) -> Place:
        return Place(replace(buffer(tensor), name=names.fresh(buffer(tensor).name)))

    best = build_launch("sample", choose_tilings(group, 4 * count), NO_GUIDES, place, ())
    first, rest = best.alternatives[: count // 2], best.alternatives[count // 2 :]
    return Sample(name, (best, *first, *rng.sample(rest, min(len(rest), count - len(first) - 1))))


def samples(case: Case) -> Iterator[Sample]:
    partitions, rng = _partitions(case), random.Random(0)
    for partition in partitions:
        improve(partition)
    # Kernels of equal price do the same work, under other names.
    chosen = {round(group.seconds, 6): group for partition in partitions for group in partition.groups()}
    has_products = any(group.tiling.work.products for group in chosen.values() if group.tiling)
    rivals = {
        seconds: group
        for partition in partitions
        for group in partition.evaluated.values()
        if group.tiling and bool(group.tiling.work.products) == has_products
        if max(chosen) / 8 < (seconds := round(group.seconds, 6)) < _WORST_RIVAL * max(chosen) and seconds not in chosen
    }
    others = rng.sample(list(rivals.values()), min(len(rivals), case.rivals))
    for group in [*(group for seconds, group in chosen.items() if seconds > _SHORTEST_SECONDS), *others]:
        count = _TILINGS_OF_RIVAL if group in others else _TILINGS_OF_CHOSEN
        stored, loaded = [root.tensor.label for root in group.roots], [tensor.label for tensor in group.loads]
        name = f"{case.op.rpartition(':')[2]} {case.sizes}: {' '.join(stored)} from {' '.join(loaded)}"
        yield _sample(name, group, count, rng)
