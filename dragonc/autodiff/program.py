"""Takes the derivative of a whole program.

before: y[m] = sum[k](w[m, k] * x[k])
after:  grad_x[k] = sum[m](d_y[m] * w[m, k])
"""

from collections.abc import Mapping, Sequence

from dragonc.autodiff.cotangents import collect
from dragonc.autodiff.flows import by_tensor, seed
from dragonc.autodiff.walk import ReverseWalk
from dragonc.ir.nodes import Apply, Input, Node
from dragonc.ir.program import Output, Program, SizeFacts
from dragonc.ir.traverse import transform


def differentiate(
    program: Program, wrt: Sequence[tuple[str, Input]], cotangents: Mapping[str, Input], sizes: SizeFacts
) -> Program:
    """Return the program from `program.inputs` and `cotangents` to a gradient for each (name, input) of `wrt`."""
    seeds = [seed(output.tensor, cotangents[output.name]) for output in program.outputs if output.name in cotangents]
    wanted = {tensor for _, tensor in wrt}
    walk = ReverseWalk(program, sizes)
    flows = by_tensor(walk.pull(seeds, lambda tensor: not isinstance(tensor, Input), wanted.__contains__))
    outputs = (Output(name, collect(x, flows.get(x, []), sizes).tensor, x.dtype) for name, x in wrt)
    return Program((*program.inputs, *cotangents.values()), tuple(outputs), program.precision)


def drop_gradient_marks(program: Program) -> Program:
    """Remove `ste` and `stop_grad`, which only matter to a later derivative."""

    def unmarked(node: Node) -> Node | None:
        return node.args[0] if isinstance(node, Apply) and node.op in ("ste", "stop_grad") else None

    return program.with_roots(transform(program.roots, unmarked))
