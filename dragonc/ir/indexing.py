"""Which inputs hold indices, for those who must make up arguments."""

from dragonc.ir.dims import Dim
from dragonc.ir.nodes import Input, Read
from dragonc.ir.program import Program
from dragonc.ir.traverse import all_nodes


def indexed_dims(program: Program) -> dict[str, Dim]:
    """Return, for each input whose elements are used as indices, the length of an axis that they index."""
    return {
        index.tensor.name: dim
        for node in all_nodes(program.roots)
        if isinstance(node, Read)
        for dim, index in zip(node.tensor.shape, node.indices, strict=True)
        if isinstance(index, Read) and isinstance(index.tensor, Input)
    }
