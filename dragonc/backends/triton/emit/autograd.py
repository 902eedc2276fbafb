"""What the autograd function of a standalone module needs to know about an op and its `vjp`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dragonc.backends.triton.emit.entry import EntryPoint


@dataclass(frozen=True)
class Gradient:
    """`op` and `vjp` are positions among a module's ops. `cotangents` gives the `vjp`'s parameter for each result."""

    op: int
    vjp: int
    wrt: Sequence[str]
    cotangents: Mapping[str, str]


@dataclass(frozen=True)
class Autograd:
    """`vjp_arguments` are the `vjp`'s names for the op's arguments.

    `cotangents` pairs each result with the `vjp`'s name for its cotangent, and `gradients` each argument with its
    position among the `vjp`'s results. Either is None where the module was compiled without it.
    """

    name: str
    op: str
    vjp: str
    entry: EntryPoint
    vjp_arguments: list[str]
    cotangents: list[tuple[str, str | None]]
    gradients: list[tuple[str, int | None]]
    single_gradient: bool


def describe_autograd(
    name: str, gradient: Gradient, functions: Sequence[str], entries: Sequence[EntryPoint]
) -> Autograd:
    entry, wrt = entries[gradient.op], gradient.wrt
    in_vjp = {argument.parameter: argument.name for argument in entries[gradient.vjp].arguments}
    return Autograd(
        name,
        functions[gradient.op],
        functions[gradient.vjp],
        entry,
        [in_vjp[argument.parameter] for argument in entry.arguments],
        [(result, in_vjp.get(gradient.cotangents.get(result, ""))) for result in entry.results],
        [(a.name, wrt.index(a.parameter) if a.parameter in wrt else None) for a in entry.arguments],
        len(wrt) == 1,
    )
