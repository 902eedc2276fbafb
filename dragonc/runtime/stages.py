"""An op's compiled programs, and the bounded caches that hold them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from dragonc.driver import pipeline
from dragonc.driver.options import DEFAULT_OPTIONS, Options
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir.argument_roles import segment_counts
from dragonc.ir.program import Program
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import ArgumentLayouts
from dragonc.runtime import targets
from dragonc.runtime.binding import Binding, const_value, number_value
from dragonc.runtime.determinism import options_in_force
from dragonc.runtime.sizes import SizePolicy, facts_for, is_huge, is_round, with_segment_counts

T = TypeVar("T")

_CALLS_KEPT = 1024
_PROGRAMS_KEPT = 256


class Request(NamedTuple):
    """Names one program of an op.

    `device` is torch's name for where Triton runs. With `wrt` the program is the forward half of training, and with
    `used` too the backward half, given the cotangents of those results.
    """

    target: str
    variant: Variant
    device: str = "cpu"
    wrt: tuple[str, ...] = ()
    used: tuple[str, ...] | None = None


class Stage:
    """A program, with a plan for each class of run-time sizes and strides that it has met."""

    def __init__(self, name: str, request: Request, program: Program, tunes: bool, kept: tuple[int, ...] = ()) -> None:
        self.name, self.request, self.program, self._tunes = name, request, program, tunes
        self.kept = kept
        """The positions of the outputs that the backward pass reads."""
        numbers = request.variant.layouts.numbers
        self.number_positions = [position for position, node in enumerate(program.inputs) if node.name in numbers]
        self._loaded = lru_cache(_PROGRAMS_KEPT)(self._load)

    def kernels(self, sizes: Mapping[str, int], layouts: ArgumentLayouts | None = None) -> Callable[..., Any]:
        """Determinism changes only the plan, so torch's setting may differ between a forward and a backward pass."""
        variant = self.request.variant
        layouts, options = layouts or variant.layouts, options_in_force(variant.options)
        facts = with_segment_counts(facts_for(sizes), variant.facts.varying, sizes)
        return self._loaded(replace(variant, facts=facts, layouts=layouts, options=options))

    def with_typed_numbers(self, values: Sequence[Any]) -> list[Any]:
        typed = list(values)
        for position in self.number_positions:
            typed[position] = number_value(self.name, self.program.inputs[position], typed[position])
        return typed

    def _load(self, variant: Variant) -> Callable[..., Any]:
        # Timing could choose other kernels on another run.
        if self._tunes and not variant.options.deterministic:
            return targets.load_tuned(self.name, self.program, variant)
        return targets.load(self.name, self.program, variant, self.request.target, self.request.device)


class Runtime:
    """What one op has compiled so far, on every target."""

    # torch.compile can hand a string, but no object, to a function that it does not trace.
    by_token: ClassVar[WeakValueDictionary[str, Runtime]] = WeakValueDictionary()
    _serials = itertools.count()

    def __init__(self, source: Source, tunes: bool = False, options: Options = DEFAULT_OPTIONS) -> None:
        self.source, self.signature, self.tunes, self.options = source, source.signature, tunes, options
        self._siblings: dict[tuple[bool, Options], Runtime] = {}
        self.name = source.signature.name
        self.names = tuple(parameter.name for parameter in self.signature.parameters)
        self._consts = [(position, p) for position, p in enumerate(self.signature.parameters) if p.is_const]
        self.inout = self.signature.inout
        self._policy = SizePolicy()
        self.token = f"{self.name}#{next(self._serials)}"
        self.by_token[self.token] = self
        self.stage = lru_cache(_PROGRAMS_KEPT)(self._stage)
        self.vjp = lru_cache(_PROGRAMS_KEPT)(self._vjp)
        self.batched = lru_cache(_PROGRAMS_KEPT)(self._batched)
        self.prepared = lru_cache(_CALLS_KEPT)(self._prepare)
        self.shardable = lru_cache(_PROGRAMS_KEPT)(self._prepare)
        self._training = lru_cache(_PROGRAMS_KEPT)(self._train)

    def with_choices(self, tunes: bool, options: Options) -> Runtime:
        """Each set of choices has its own kernels, so that asking for one never changes another."""
        if (tunes, options) == (self.tunes, self.options):
            return self
        self._siblings.setdefault((self.tunes, self.options), self)
        if (tunes, options) not in self._siblings:
            sibling = Runtime(self.source, tunes, options)
            sibling._siblings = self._siblings
            self._siblings.setdefault((tunes, options), sibling)
        return self._siblings[tunes, options]

    def consts(self, values: Sequence[Any]) -> tuple[int, ...]:
        if not self._consts:
            return ()
        return tuple([const_value(self.name, const, values[position]) for position, const in self._consts])

    def variant(self, target: str, binding: Binding) -> tuple[Variant, dict[str, int]]:
        """Return the variant that serves a call, and the sizes that it leaves to run time.

        torch's symbols are never fixed.
        """
        if binding.precision is DType.F64 and target != "interp":
            raise TargetError(
                f"{self.name}: {target} has no float64; convert the arguments to float32, or use the target 'interp'"
            )
        fixed = {name: n for name, n in binding.sizes.items() if type(n) is int and self._fixes(name, n)}
        sizes = {name: size for name, size in binding.sizes.items() if name not in fixed}
        fixed |= binding.consts
        facts = with_segment_counts(facts_for(sizes), (name for name in self._segment_counts if name in sizes), sizes)
        layouts = ArgumentLayouts(binding.numbers)
        return Variant(binding.precision, fixed, binding.full, binding.absent, facts, layouts, self.options), sizes

    @cached_property
    def _segment_counts(self) -> tuple[str, ...]:
        return segment_counts(self.source.definition.program)

    def _fixes(self, name: str, size: int) -> bool:
        """A deterministic result cannot depend on which size came first, so round sizes are fixed instead."""
        if name in self._segment_counts:
            return is_huge(size)
        if not options_in_force(self.options).deterministic:
            return self._policy.fixes(name, size)
        return is_round(size)

    def _prepare(self, build: Callable[..., T], *key: Hashable) -> T:
        return build(self, *key)

    def _vjp(self, wrt: tuple[str, ...] | None) -> Runtime:
        return Runtime(self.source.vjp(wrt), self.tunes, self.options)

    def _batched(self, names: frozenset[str]) -> Runtime:
        return Runtime(self.source.batched(names), self.tunes, self.options)

    def _stage(self, request: Request) -> Stage:
        if not request.wrt:
            lower = pipeline.as_written if request.target == "interp" else pipeline.optimised
            return Stage(self.name, request, lower(self.source, _priced(request)), self.tunes)
        training = self._training(request._replace(used=None))
        if request.used is None:
            return Stage(self.name, request, training.forward, self.tunes, training.kept)
        return Stage(f"{self.name}_backward", request, training.backward(request.used), self.tunes)

    def _train(self, request: Request) -> pipeline.Training:
        # Only Triton's results stay on the device, so only there is saving worth more than recomputing.
        cut_for = targets.machine(request.target, request.device) if request.target == "triton" else None
        return pipeline.Training(self.source, _priced(request), request.wrt, request.target != "interp", cut_for)


def _priced(request: Request) -> Variant:
    if request.target == "interp":
        return request.variant
    return request.variant.priced_by(targets.machine(request.target, request.device))
