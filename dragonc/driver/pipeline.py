"""The order of the passes, from an op's source to a plan."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from dragonc.autodiff import differentiate, drop_gradient_marks
from dragonc.driver.source import Derivative, Source
from dragonc.driver.variant import Variant
from dragonc.ir import traverse
from dragonc.ir.nodes import Apply, Input, Node, Note, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.signature import Parameter
from dragonc.ir.tensors import filled
from dragonc.ir.types import DType
from dragonc.kernel_ir.plan import Plan
from dragonc.kernel_ir.target import Target
from dragonc.rewrite import before_derivative, before_schedule, scan_forms, stabilise_logarithms
from dragonc.schedule import schedule, split_for_training
from dragonc.schedule.prepare.outline import outline_candidates

_PYTHON_TYPES = (bool, int, float)  # By kind.


def as_written(source: Source, variant: Variant) -> Program:
    """The program that the interpreter runs: specialised and differentiated, but not rewritten."""
    return _finish(_derive(source, variant, rewrite=False), variant, rewrite=False)


def optimised(source: Source, variant: Variant) -> Program:
    """The program that the scheduler gets. Its inputs are the parameters of `variant.signature`, in order."""
    return _finish(_derive(source, variant, rewrite=True), variant, rewrite=True)


def plan(source: Source, variant: Variant, target: Target) -> Plan:
    program = optimised(source, variant)
    return schedule(program, source.signature.name, target, variant.facts, variant.layouts, variant.options)


def forms_of_scans(source: Source, variant: Variant) -> list[tuple[Note, str]]:
    """The form that each scan in the source takes. A quadratic one leaves no scan in the plan to show it."""
    primal = replace(variant, absent=_constant_from_the_start(source, variant))
    return scan_forms(_derive(Source.of(source.definition), primal, rewrite=False), variant.facts, variant.options)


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
        self._variant, self._rewrite = variant, rewrite
        self._primal = _before_derivative(_derive(source, variant, rewrite), variant, rewrite)
        self._outputs = tuple(name for name, _ in self._derivative.cotangents)
        self._whole_backward: Program | None = None
        self._saved: dict[int, Input] = {}
        self.forward = _finish(self._primal, variant, rewrite)
        if cut_for is not None:
            self._cut(cut_for)
        self.kept = tuple(self._saved)

    def backward(self, used: tuple[str, ...]) -> Program:
        """The gradients when only the results `used` have cotangents."""
        if used == self._outputs and self._whole_backward is not None:
            return self._whole_backward
        # The cut was made for all cotangents. Whatever this program shares with that one is read, not recomputed.
        program = self._uncut_backward(used)
        saved = {self.forward.outputs[position].tensor: stored for position, stored in self._saved.items()}
        if saved:  # Saved tensors are in the scheduler's form, so only that form of this program holds them.
            program = program.with_roots(traverse.replace(outline_candidates(program.roots), saved))
        return replace(program, inputs=(*program.inputs, *self._saved.values()))

    def _uncut_backward(self, used: Collection[str]) -> Program:
        unused = {parameter.name for name, parameter in self._derivative.cotangents if name not in used}
        program = _differentiate(self._primal, self._derivative, self._parameters, unused, self._variant.facts)
        return _finish(program, self._variant, self._rewrite)

    def _cut(self, target: Target) -> None:
        uncut = self._uncut_backward(self._outputs)
        facts, options = self._variant.facts, self._variant.options
        self.forward, self._whole_backward = split_for_training(self.forward, uncut, target, facts, options)
        positions = {output.name: position for position, output in enumerate(self.forward.outputs)}
        self._saved = {positions[extra.name]: extra for extra in self._whole_backward.inputs[len(uncut.inputs) :]}


def _parameters(source: Source, variant: Variant) -> dict[str, Parameter]:
    sizes = variant.sizes(source.signature)
    return {p.name: variant.parameter(p, sizes) for p in source.signature.parameters if not p.is_const}


def _derive(source: Source, variant: Variant, rewrite: bool) -> Program:
    """Specialises the definition and takes the pending derivatives. Gradient marks stay in place."""
    variant.signature(source.signature)  # Refuses fixed sizes that do not divide.
    parameters = _parameters(source, variant)
    unwanted = _constant_from_the_start(source, variant)
    program = _fill_defaults(_specialise(source, variant, parameters), parameters, unwanted)
    for derivative in source.derivatives:
        program = _before_derivative(program, variant, rewrite)
        program = _differentiate(program, derivative, parameters, unwanted, variant.facts)
    return _fill_defaults(program, parameters, variant.absent)


def _constant_from_the_start(source: Source, variant: Variant) -> frozenset[str]:
    """An absent parameter whose gradient is wanted stays an input until the last derivative."""
    return variant.absent - {name for derivative in source.derivatives for _, name in derivative.wrt}


def _specialise(source: Source, variant: Variant, parameters: Mapping[str, Parameter]) -> Program:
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
    wrt = [(result, parameters[name].input) for result, name in derivative.wrt]
    cotangents = {output: parameters[p.name].input for output, p in derivative.cotangents if p.name not in zero}
    return differentiate(program, wrt, cotangents, facts)


def _before_derivative(program: Program, variant: Variant, rewrite: bool) -> Program:
    return before_derivative(program, variant.facts, variant.options) if rewrite else program


def _finish(program: Program, variant: Variant, rewrite: bool) -> Program:
    program = drop_gradient_marks(program)
    return before_schedule(program, variant.facts, variant.options) if rewrite else program
