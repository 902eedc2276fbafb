"""From the command line's options to the ops that they name, and the variant of each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dragonc.cli.options import Choices, UsageError
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.source import Source, dimensions_given, floating, size_names
from dragonc.driver.variant import Variant
from dragonc.errors import ArgumentError, DragonError, TargetError, UnknownOpError
from dragonc.frontend import load_definitions, standard_definitions
from dragonc.ir.argument_roles import segment_counts
from dragonc.ir.program import SizeFacts
from dragonc.ir.signature import Definition, Parameter, Signature
from dragonc.kernel_ir.plan import Plan
from dragonc.kernel_ir.target import Target
from dragonc.runtime.binding import const_value
from dragonc.runtime.sizes import with_segment_counts

if TYPE_CHECKING:
    from dragonc.backends.triton import Card


@dataclass(frozen=True)
class Job:
    """One op. `gradient` is its vjp op, where that was asked for and exists."""

    source: Source
    choices: Choices
    gradient: Job | None = None

    @property
    def name(self) -> str:
        return self.source.signature.name

    @property
    def parts(self) -> list[Job]:
        return [self, self.gradient] if self.gradient else [self]

    @property
    def consts(self) -> dict[str, int]:
        """Return the consts that were given a value."""
        given = self.choices.consts
        chosen = (p for p in self.source.signature.parameters if p.is_const and p.name in given)
        return {const.name: const_value(self.name, const, given[const.name]) for const in chosen}

    @property
    def open_dims(self) -> list[str]:
        return [name for name in _dimensions(self.source.signature) if name not in self.choices.dims]

    def variant(self, every_size_known: bool = False) -> Variant:
        """An `H|1` axis that is not shared stays a run-time choice, or has `H` entries if every size must be known."""
        signature, choices = self.source.signature, self.choices
        if every_size_known and self.open_dims:
            example = ",".join(f"{name}=64" for name in self.open_dims)
            raise UsageError(f"{self.name} needs a size for {', '.join(self.open_dims)}, as in --dim {example}")
        fixed = {name: choices.dims[name] for name in _dimensions(signature) if name in choices.dims} | self.consts
        fixed |= {own: 1 for p in signature.parameters if p.name in choices.shared for _, own in p.broadcast}
        full = {own for p in signature.parameters for _, own in p.broadcast if every_size_known and own not in fixed}
        absent = {p.name for p in signature.parameters if p.name in choices.without and _is_optional(p)}
        consts = {p.name: int(p.default) for p in signature.parameters if p.is_const and p.default is not None}
        shown = dimensions_given((p for p in signature.parameters if p.name not in absent), consts | fixed)
        if unknown := [name for name in self.open_dims if name not in shown]:
            raise ArgumentError(f"{self.name}: no argument is left to give the size of {unknown[0]}; fix it with --dim")
        counts = [name for name in segment_counts(self.source.definition.program) if name in self.open_dims]
        facts = with_segment_counts(SizeFacts(), counts, {})
        return Variant(choices.precision, fixed, frozenset(full), frozenset(absent), facts, options=choices.options)

    def plan(self, target: Target, every_size_known: bool = False) -> tuple[Plan, Signature]:
        variant = self.variant(every_size_known or self.choices.tune)
        plan = self._tuned_plan(variant, target) if self.choices.tune else pipeline.plan(self.source, variant, target)
        return plan, variant.signature(self.source.signature)

    def _tuned_plan(self, variant: Variant, target: Target) -> Plan:
        from dragonc.runtime import targets

        targets.require_triton()
        import torch

        from dragonc.runtime.triton.launch import target_for
        from dragonc.runtime.tuning.tuner import tuned_plan

        if not torch.cuda.is_available() or targets.triton_is_interpreted():
            raise TargetError("--tune times kernels, which needs a CUDA device, and TRITON_INTERPRET unset")
        device = torch.device("cuda", torch.cuda.current_device())
        card = target_for(device)
        if card.name != target.name:
            raise UsageError(f"--tune times kernels on this GPU, so it needs --arch {card.name}")
        card = replace(card, specialises_warps=card.specialises_warps and target.specialises_warps)
        program = pipeline.optimised(self.source, variant.priced_by(target))
        return tuned_plan(self.name, program, variant, card, device, {})

    def with_options(self, options: Options) -> Job:
        """Return the same op without its gradient, and untuned."""
        return Job(self.source, replace(self.choices, options=options, tune=False))

    def with_dims(self, dims: Mapping[str, int]) -> Job:
        choices = replace(self.choices, dims={**self.choices.dims, **dims})
        return Job(self.source, choices, self.gradient and self.gradient.with_dims(dims))


def definitions_in(file: Path | None) -> Mapping[str, Definition]:
    return standard_definitions() if file is None else load_definitions(file)


def select(file: Path | None, op: str | None, choices: Choices, grad: bool | None) -> list[Job]:
    """With `grad`, some op must have a gradient. With None, gradients are taken where there are any."""
    definitions, origin = definitions_in(file), str(file or "the standard library")
    if op is not None and op not in definitions:
        raise UnknownOpError(f"{origin} has no op {op!r}; it has {', '.join(definitions) or 'none'}")
    sources = [Source.of(definitions[name]) for name in (definitions if op is None else [op])]
    if not sources:
        raise DragonError(f"{origin} defines no op")
    if choices.wrt and grad is False:
        raise UsageError("--wrt has no meaning without --grad")
    jobs = [Job(source, choices, None if grad is False else _gradient(source, choices)) for source in sources]
    _check_names(jobs, choices, op or origin)
    if grad and not any(job.gradient for job in jobs):
        plain = ", and no `inout` parameter" * any(source.signature.inout for source in sources)
        raise ArgumentError(
            f"{op or origin} has no gradient: that needs a floating parameter and a floating result{plain}"
        )
    return jobs


def kernel_target(target: str, arch: str) -> Target:
    """Return the target as a call sees it."""
    if target == "wgsl":
        from dragonc.backends.wgsl import WEBGPU

        return WEBGPU
    from dragonc.backends.triton import with_gluon

    return with_gluon(card_named(arch))


def card_named(arch: str) -> Card:
    from dragonc.backends.triton import TARGETS

    if arch not in TARGETS:
        raise UsageError(f"--arch: {arch!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[arch]


def _gradient(source: Source, choices: Choices) -> Job | None:
    if source.signature.inout:
        return None
    names = [parameter.name for parameter in floating(source.signature.parameters)]
    wrt = [name for name in choices.wrt if name in names] if choices.wrt else names
    wrt = [name for name in wrt if name in choices.wrt or name not in choices.without]
    return Job(source.vjp(list(dict.fromkeys(wrt))), choices) if wrt and floating(source.signature.results) else None


def _dimensions(signature: Signature) -> list[str]:
    consts = {parameter.name for parameter in signature.parameters if parameter.is_const}
    return [name for name in size_names(signature) if name not in consts]


def _is_optional(parameter: Parameter) -> bool:
    return parameter.default is not None and not parameter.is_const


def _check_names(jobs: list[Job], choices: Choices, owner: str) -> None:
    signatures = [job.source.signature for job in jobs]
    own = [parameter for signature in signatures for parameter in signature.parameters]
    derived = [p for job in jobs if job.gradient for p in job.gradient.source.signature.parameters]

    def check(option: str, given: Iterable[str], what: str, known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                others = ", ".join(dict.fromkeys(known)) or "none"
                raise ArgumentError(f"{option}: {owner} has no {what} {name!r}; it has {others}")

    check("--dim", choices.dims, "dimension", [name for signature in signatures for name in _dimensions(signature)])
    check("--set", choices.consts, "const", [p.name for p in own if p.is_const])
    check("--shared", choices.shared, "H|1 parameter", [p.name for p in own if p.broadcast])
    check("--without", choices.without, "optional parameter", [p.name for p in own + derived if _is_optional(p)])
    check("--wrt", choices.wrt, "floating parameter", [p.name for p in floating(own)])
