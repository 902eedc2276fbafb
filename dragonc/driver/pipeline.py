"""The order of the passes, from an op's source to a plan.

The slow steps go through the disk cache. Passes are imported where they run, so that a hit does not pay for them.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from dragonc.driver.cache import cached
from dragonc.driver.options import Options
from dragonc.driver.progress import progress
from dragonc.driver.source import Derivative, Source
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir import traverse
from dragonc.ir.nodes import Apply, Input, Node, Note, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.signature import Parameter
from dragonc.ir.tensors import filled
from dragonc.ir.types import DType
from dragonc.kernel_ir.plan import Plan
from dragonc.kernel_ir.target import Target

T = TypeVar("T")

_PYTHON_TYPES = (bool, int, float)  # By kind.


def marked(source: Source, variant: Variant) -> Program:
    """Return the program as written, with the gradient marks that a further derivative would follow."""
    return _derive(source, variant, rewrite=False)


def as_written(source: Source, variant: Variant) -> Program:
    """Return the program that the interpreter runs: specialised and differentiated, but not rewritten."""
    return _finish(marked(source, variant), variant, rewrite=False)


def optimised(source: Source, variant: Variant) -> Program:
    """Return the program that the scheduler gets. Its inputs are the parameters of `variant.signature`, in order."""

    @progress(source.signature.name, "rewriting")
    def rewrite() -> Program:
        return _finish(_derive(source, variant, rewrite=True), variant, rewrite=True)

    return cached(("optimised", source, variant), rewrite)


def scheduled(name: str, program: Program, variant: Variant, target: Target) -> Plan:
    """Return the plan of an optimised program."""
    facts, layouts, options = variant.facts, variant.layouts, variant.options

    @progress(name, "planning kernels")
    def search(options: Options) -> Plan:
        from dragonc.schedule import schedule

        return replace(schedule(program, name, target, facts, layouts, options), varying=facts.varying)

    # A hit would not repeat a warning, so only a plan that has nothing to warn of is kept.
    strict = replace(options, warn_only=False)
    with suppress(*[TargetError] if options.warn_only else []):
        return cached(("plan", name, program, facts, layouts, strict, target), partial(search, strict))
    return search(options)


def plan(source: Source, variant: Variant, target: Target) -> Plan:
    return scheduled(source.signature.name, optimised(source, variant.priced_by(target)), variant, target)


def forms_of_scans(source: Source, variant: Variant) -> list[tuple[Note, str]]:
    """Return the form that each scan in the source takes. A quadratic one leaves no scan in the plan to show it."""

    def choose() -> list[tuple[Note, str]]:
        from dragonc.rewrite import scan_forms

        primal = replace(variant, absent=_constant_from_the_start(source, variant))
        program = _derive(Source.of(source.definition), primal, rewrite=False)
        return scan_forms(program, variant.facts, variant.options, variant.rates)

    return cached(("forms of scans", source, variant), choose)


def forms_of_grouped_products(source: Source, variant: Variant) -> list[tuple[Note, str]]:
    def find() -> list[tuple[Note, str]]:
        from dragonc.rewrite import grouped_forms

        return grouped_forms(optimised(source, variant))

    return cached(("forms of grouped products", source, variant), find)


class _Cut(NamedTuple):
    """The programs find their common tensors by identity, so they are one entry of the cache.

    `saved` holds the backward program's input for each forward output that it reads, by position.
    """

    primal: Program
    forward: Program
    backward: Program | None
    saved: dict[int, Input]


class Training:
    """A forward program and its backward ones, for the gradients of `wrt`.

    With `cut_for`, the forward program also returns the tensors that are worth saving on that target. A backward
    program takes the forward inputs, then the cotangents, then the forward outputs at the positions `kept`.
    """

    def __init__(
        self, source: Source, variant: Variant, wrt: tuple[str, ...], rewrite: bool, cut_for: Target | None
    ) -> None:
        derived = source.vjp(wrt, avoid=[result.name for result in source.signature.results])
        self._derivative, self._parameters = derived.derivatives[-1], _parameters(derived, variant)
        self._source, self._variant, self._rewrite = source, variant, rewrite
        self._outputs = tuple(name for name, _ in self._derivative.cotangents)
        self._cut = self._stage("choosing what to save", (source, wrt, cut_for), partial(self._make_cut, cut_for))
        self.forward, self.kept = self._cut.forward, tuple(self._cut.saved)

    def backward(self, used: tuple[str, ...]) -> Program:
        """Return the gradients when only the results `used` have cotangents."""
        if used == self._outputs and self._cut.backward is not None:
            return self._cut.backward
        key = (self._cut, self._derivative, self._parameters, used)
        return self._stage("deriving the gradients", key, partial(self._backward_for, used))

    def _stage(self, doing: str, key: tuple[object, ...], compute: Callable[[], T]) -> T:
        if not self._rewrite:  # The interpreter is the reference, so it trusts nothing from before.
            return compute()
        return cached((doing, self._variant, *key), progress(self._source.signature.name, doing)(compute))

    def _backward_for(self, used: tuple[str, ...]) -> Program:
        from dragonc.schedule.prepare.outline import outline_candidates

        # The cut was made for all cotangents. Whatever this program shares with that one is read, not recomputed.
        program = self._uncut_backward(self._cut.primal, used)
        saved = {self.forward.outputs[position].tensor: stored for position, stored in self._cut.saved.items()}
        if saved:  # Saved tensors are in the scheduler's form, so only that form of this program holds them.
            program = program.with_roots(traverse.replace(outline_candidates(program.roots), saved))
        return replace(program, inputs=(*program.inputs, *self._cut.saved.values()))

    def _uncut_backward(self, primal: Program, used: Collection[str]) -> Program:
        unused = {parameter.name for name, parameter in self._derivative.cotangents if name not in used}
        program = _differentiate(primal, self._derivative, self._parameters, unused, self._variant.facts)
        return _finish(program, self._variant, self._rewrite)

    def _make_cut(self, target: Target | None) -> _Cut:
        variant, rewrite = self._variant, self._rewrite
        primal = _before_derivative(_derive(self._source, variant, rewrite, later=1), variant, rewrite, 1)
        forward = _finish(primal, variant, rewrite)
        if target is None:
            return _Cut(primal, forward, None, {})
        from dragonc.schedule import split_for_training

        uncut = self._uncut_backward(primal, self._outputs)
        forward, backward = split_for_training(forward, uncut, target, variant.facts, variant.options)
        positions = {output.name: position for position, output in enumerate(forward.outputs)}
        saved = {positions[extra.name]: extra for extra in backward.inputs[len(uncut.inputs) :]}
        return _Cut(primal, forward, backward, saved)


def _parameters(source: Source, variant: Variant) -> dict[str, Parameter]:
    sizes = variant.sizes(source.signature)
    return {p.name: variant.parameter(p, sizes) for p in source.signature.parameters if not p.is_const}


def _derive(source: Source, variant: Variant, rewrite: bool, later: int = 0) -> Program:
    """Specialise the definition and take the pending derivatives. Gradient marks stay in place for `later` ones."""
    variant.signature(source.signature)  # Refuses fixed sizes that do not divide.
    parameters = _parameters(source, variant)
    unwanted = _constant_from_the_start(source, variant)
    program = _fill_defaults(_specialise(source, variant, parameters), parameters, unwanted)
    for taken, derivative in enumerate(source.derivatives):
        program = _before_derivative(program, variant, rewrite, len(source.derivatives) - taken + later)
        program = _differentiate(program, derivative, parameters, unwanted, variant.facts)
    return _fill_defaults(program, parameters, variant.absent)


def _constant_from_the_start(source: Source, variant: Variant) -> frozenset[str]:
    """An absent parameter whose gradient is wanted stays an input until the last derivative."""
    return variant.absent - {name for derivative in source.derivatives for _, name in derivative.wrt}


def _specialise(source: Source, variant: Variant, parameters: Mapping[str, Parameter]) -> Program:
    from dragonc.rewrite import stabilise_logarithms

    general = source.definition.program
    count = len(general.inputs)
    nodes: list[Tensor] = traverse.resize([*general.inputs, *general.roots], variant.sizes(source.signature))
    typed = {node: parameters[node.label].input for node in nodes[:count]}
    outputs = tuple(replace(output, dtype=variant.concrete(output.dtype)) for output in general.outputs)
    program = Program(tuple(typed.values()), outputs, variant.precision)
    roots = traverse.replace(nodes[count:], typed)
    roots = traverse.transform(roots, partial(_cast_to_precision, variant.precision))
    return program.with_roots(stabilise_logarithms(roots))


def _cast_to_precision(precision: DType, node: Node) -> Node | None:
    """`float(x)` rounds to the working precision."""
    if not (isinstance(node, Apply) and node.op == DType.FLOAT.value):
        return None
    return node.args[0] if precision is DType.F64 else Apply(precision.value, node.args)


def _fill_defaults(program: Program, parameters: Mapping[str, Parameter], absent: Collection[str]) -> Program:
    constants = {
        node: filled(node.shape, _PYTHON_TYPES[node.kind](parameters[node.name].default or 0), Note(node.name))
        for node in program.inputs
        if node.name in absent
    }
    if not constants:
        return program
    program = program.with_roots(traverse.replace(program.roots, constants))
    return replace(program, inputs=tuple(node for node in program.inputs if node not in constants))


def _differentiate(
    program: Program,
    derivative: Derivative,
    parameters: Mapping[str, Parameter],
    zero: Collection[str],
    facts: SizeFacts,
) -> Program:
    from dragonc.autodiff import differentiate

    wrt = [(result, parameters[name].input) for result, name in derivative.wrt]
    cotangents = {output: parameters[p.name].input for output, p in derivative.cotangents if p.name not in zero}
    return differentiate(program, wrt, cotangents, facts)


def _before_derivative(program: Program, variant: Variant, rewrite: bool, remaining: int) -> Program:
    from dragonc.rewrite import before_derivative

    return before_derivative(program, variant.facts, variant.options, variant.rates, remaining) if rewrite else program


def _finish(program: Program, variant: Variant, rewrite: bool) -> Program:
    from dragonc.autodiff import drop_gradient_marks
    from dragonc.rewrite import before_schedule

    program = drop_gradient_marks(program)
    return before_schedule(program, variant.facts, variant.options, variant.rates) if rewrite else program
