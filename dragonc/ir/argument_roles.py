"""Which arguments and sizes lay out segments or say where to write, for those who plan for them or make them up."""

from dragonc.ir.dims import Dim, symbol_name, symbols
from dragonc.ir.nodes import Apply, Axis, Carry, Input, Read, Scan, Tensor, Update
from dragonc.ir.program import Program
from dragonc.ir.scalars import as_dim
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType, Kind


def segment_counts(program: Program) -> tuple[str, ...]:
    """Return the sizes that give a number of segments, unless they also give a number of steps.

    Without a scan, such a size is the `N` of an `i32[N + 1]` over which no floating arithmetic runs.
    """
    nodes = list(all_nodes(program.roots))
    scans = [node for node in nodes if isinstance(node, Scan)]
    vectors = [node.shape[0] for node in program.inputs if node.dtype is DType.I32 and len(node.shape) == 1]
    counts = {name for length in vectors if (name := symbol_name(length - 1))}
    for node in nodes:
        if isinstance(node, Tensor) and node.kind is Kind.FLOAT:
            counts -= set(symbols(*node.shape, *(axis.size for axis in node.children if isinstance(axis, Axis))))
    counts |= set(symbols(*(scan.segments.count for scan in scans if scan.segments)))
    steps = (scan.loop.length for scan in scans if scan.segments or any(c.kind is Kind.FLOAT for c in scan.carries))
    return tuple(sorted(counts - set(symbols(*steps))))


def offset_limits(program: Program) -> dict[str, Dim]:
    """Return, for each input that holds offsets, the number of steps.

    It goes by how they are clamped, since the rewrites may leave no scan by segments.
    """
    limits = {}
    for node in all_nodes(program.roots):
        match node:
            case Apply("maximum", (Read(Carry()), Apply("minimum", (Read(Input(name, (_,))), limit)))):
                if (steps := as_dim(limit)) is not None:
                    limits[name] = steps
    return limits


def written_dims(program: Program) -> dict[str, Dim]:
    """Return, for each input whose elements say where an update writes, the length of that axis."""
    return {
        index.tensor.name: dim
        for node in all_nodes(program.roots)
        if isinstance(node, Update)
        for dim, index in zip(node.shape, node.indices, strict=True)
        if isinstance(index, Read) and isinstance(index.tensor, Input)
    }
