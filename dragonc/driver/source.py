"""An op before it is compiled: a definition and the derivatives still to be taken of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dragonc.errors import ArgumentError
from dragonc.ir.dims import Dim, substitute_dim, symbol, symbol_and_offset, symbols
from dragonc.ir.signature import Definition, Parameter, Signature
from dragonc.ir.types import Kind


@dataclass(frozen=True)
class Derivative:
    """`wrt` pairs each new result with its parameter, and `cotangents` each old result with its new parameter."""

    wrt: tuple[tuple[str, str], ...]
    cotangents: tuple[tuple[str, Parameter], ...]


@dataclass(frozen=True)
class Source:
    """`signature` is the one that callers see, after all of `derivatives`."""

    definition: Definition
    signature: Signature
    derivatives: tuple[Derivative, ...] = ()

    @staticmethod
    def of(definition: Definition) -> Source:
        return Source(definition, definition.signature)

    def vjp(self, wrt: Sequence[str] | None = None, avoid: Iterable[str] = ()) -> Source:
        """Return gradients of `wrt`, or of every floating parameter. The new names also stay clear of `avoid`."""
        signature = self.signature
        if signature.inout:
            raise ArgumentError(
                f"{signature.name} has the `inout` parameter '{signature.inout[0]}', so it has no gradient"
            )
        chosen = _differentiable(signature, wrt)
        taken = {*avoid, *(parameter.name for parameter in signature.parameters), *size_names(signature)}

        def free(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        cotangents = {r.name: replace(r, name=free(f"d_{r.name}"), default=0.0) for r in floating(signature.results)}
        gradients = {p.name: replace(p, name=free(f"grad_{p.name}"), default=None) for p in chosen}
        derivative = Derivative(tuple((g.name, name) for name, g in gradients.items()), tuple(cotangents.items()))
        derived = replace(
            signature,
            name=f"{signature.name}_vjp",
            parameters=(*signature.parameters, *cotangents.values()),
            results=tuple(gradients.values()),
        )
        return Source(self.definition, derived, (*self.derivatives, derivative))

    def batched(self, names: Collection[str]) -> Source:
        """Return the op that maps this one along a new first axis of the parameters `names`, and of every result.

        The axis is added before the derivatives are taken, so cotangents and the parameters of `wrt` have it too.
        """
        from dragonc.ir.batching import batch_definition

        size, taken = "BATCH", {*size_names(self.signature), *(p.name for p in self.signature.parameters)}
        while size in taken:
            size += "_"
        wrts = [[name for _, name in derivative.wrt] for derivative in self.derivatives]
        source = Source.of(batch_definition(self.definition, set(names).union(*wrts), symbol(size)))
        for wrt in wrts:
            source = source.vjp(wrt)
        return source


def floating(parameters: Iterable[Parameter]) -> list[Parameter]:
    return [parameter for parameter in parameters if parameter.dtype.kind is Kind.FLOAT]


def size_names(signature: Signature) -> list[str]:
    """Return the dimensions and consts that the declared shapes mention."""
    return symbols(*(dim for declared in (*signature.parameters, *signature.results) for dim in declared.shape))


def dimensions_given(parameters: Iterable[Parameter], known: Mapping[str, Dim]) -> set[str]:
    """Return the dimensions that the shapes of these arguments tell, once the `known` sizes are filled in."""
    parts = (symbol_and_offset(substitute_dim(dim, known)) for parameter in parameters for dim in parameter.shape)
    return {part[0] for part in parts if part}


def _differentiable(signature: Signature, wrt: Sequence[str] | None) -> list[Parameter]:
    candidates = {parameter.name: parameter for parameter in floating(signature.parameters)}
    if not candidates:
        raise ArgumentError(f"{signature.name} has no floating parameter, so it has no gradient")
    names = list(candidates if wrt is None else wrt)
    choice = f"choose from {', '.join(candidates)}"
    if not names:
        raise ArgumentError(f"{signature.name}: wrt is empty; {choice}")
    for position, name in enumerate(names):
        if not isinstance(name, str) or name not in candidates:
            raise ArgumentError(f"{signature.name}: wrt names {name!r}, which is not a floating parameter; {choice}")
        if name in names[:position]:
            raise ArgumentError(f"{signature.name}: wrt names {name!r} twice")
    return [candidates[name] for name in names]
