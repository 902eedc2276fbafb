"""Runs an op as several devices would, one after another in this process."""

import itertools

import torch

from dragonc.op import Op
from dragonc.runtime.binding import ArrayInfo, bind
from dragonc.runtime.shards import MeshAxis, lay_out
from dragonc.runtime.torch.tensors import type_name
from dragonc.sharding import Whole
from tests.support.formulas import as_tuple


def layouts_of(op, arguments, *mesh):
    """Each axis of the mesh is a number of devices, and the dimension along which each sharded argument is."""
    runtime, tensors = op._runtime, {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    values = [arguments.get(name) for name in runtime.names]
    described = [ArrayInfo(tuple(x.shape), type_name(x.dtype)) if torch.is_tensor(x) else type(x) for x in values]
    binding, elements = (
        bind(runtime.signature, described, runtime.consts(values)),
        {n: x.numel() for n, x in tensors.items()},
    )
    return {
        ranks: lay_out(
            runtime,
            binding,
            elements,
            [
                MeshAxis(count, rank, dict.fromkeys(tensors, Whole.COPY) | cut)
                for rank, (count, cut) in zip(ranks, mesh, strict=True)
            ],
        )
        for ranks in itertools.product(*(range(count) for count, _ in mesh))
    }


def _share(tensor, dimension, rank, count):
    length = -(-tensor.shape[dimension] // count)
    return tensor[(slice(None),) * dimension + (slice(rank * length, (rank + 1) * length),)]


def on_devices(op, arguments, *mesh):
    """Returns the whole results."""
    layouts, counts, held = layouts_of(op, arguments, *mesh), [count for count, _ in mesh], {}
    for ranks, layout in layouts.items():
        own = held[ranks] = (
            arguments | layout.numbers | {n: torch.empty(s, dtype=bool) for n, s in layout.empty.items()}
        )
        for axis, rank, count in zip(layout.axes, ranks, counts, strict=True):
            own |= {
                n: _share(own[n], at, rank, count)
                for n, at in axis.arguments.items()
                if isinstance(at, int) and n in own
            }

    def run(stage):
        return {ranks: as_tuple(Op(stage, op._target)(*map(own.get, stage.names))) for ranks, own in held.items()}

    for stage in layout.stages[:-1]:
        sent, along = run(stage), layout.time_axis
        for ranks, own in held.items():
            senders = [sent[(*ranks[:along], rank, *ranks[along + 1 :])] for rank in range(counts[along])]
            own |= {
                result.name: torch.stack([s[at] for s in senders]) for at, result in enumerate(stage.signature.results)
            }
    found = run(layout.stages[-1])

    def whole(position, ranks=()):
        if len(ranks) == len(mesh):
            return found[ranks][position]
        parts, at = (
            [whole(position, (*ranks, r)) for r in range(counts[len(ranks)])],
            layout.axes[len(ranks)].results[position],
        )
        return (
            torch.cat(parts, at) if isinstance(at, int) else parts[-1] if at is Whole.COPY else sum(parts[1:], parts[0])
        )

    return tuple(whole(position) for position in range(len(op._runtime.signature.results)))
