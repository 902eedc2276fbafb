"""Checks an op's body and lowers it, statement by statement."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dragonc.frontend import syntax
from dragonc.frontend.calls import inline_call
from dragonc.frontend.conditions import ONLY_SIZES, lower_require
from dragonc.frontend.diagnostics import SourceError, counted, did_you_mean
from dragonc.frontend.expressions import bind_indices, check_distinct, lower_expression, lower_size
from dragonc.frontend.quotations import quote_op
from dragonc.frontend.ranges import RangeEvidence
from dragonc.frontend.scope import Scope, Stacked, check_rank
from dragonc.frontend.signatures import check_rank_limit, declare
from dragonc.frontend.sizes import format_shape, same_shape
from dragonc.frontend.storing import check_fits, conform, convert
from dragonc.ir.dims import Shape
from dragonc.ir.nodes import Axis, Carry, Compute, Expr, Final, Loop, Note, Read, Scan, Stack, Step, Tensor
from dragonc.ir.program import Output, Program
from dragonc.ir.scan_forms import AS_WRITTEN
from dragonc.ir.signature import Definition
from dragonc.ir.tensors import axes_of, carry_like, compute, fresh_axes, read
from dragonc.ir.traverse import postorder
from dragonc.ir.types import COMPUTE_DTYPE, DType, Kind

_DISCARD = "_"


def lower_op(op: syntax.OpDeclaration, scope: Scope) -> Definition:
    """`scope` is empty, and is filled as the op is read."""
    return _Body(op, scope).lower()


def _parts(statements: Sequence[syntax.Statement]) -> Iterator[tuple[syntax.SyntaxNode, ...]]:
    """Yield, for each statement in turn, those of its nodes that give a tensor its note."""
    for statement in statements:
        if isinstance(statement, syntax.Assignment):
            yield (*statement.targets, statement.value)
        elif isinstance(statement, syntax.ScanStatement):
            yield (statement,)
            yield from _parts(statement.body)


def _targets(statements: Sequence[syntax.Statement]) -> list[syntax.AssignmentTarget]:
    assigning = (s for s in statements if not isinstance(s, syntax.Require))
    nested = (s.targets if isinstance(s, syntax.Assignment) else _targets(s.body) for s in assigning)
    return [target for targets in nested for target in targets]


class _Body:
    def __init__(self, op: syntax.OpDeclaration, scope: Scope) -> None:
        self.op, self.scope, self.names = op, scope, scope.names
        self.signature = declare(op, scope)
        self.given = frozenset(self.names)
        self.results = {result.name: result for result in self.signature.results}
        self.quotations = dict.fromkeys(quote_op(op))
        self.read_free: set[Expr] = set()
        self._numbers = {node: number for number, nodes in enumerate(_parts(op.body), 1) for node in nodes}
        for target in reversed(_targets(op.body)):
            scope.absent[target.name] = f"it gets its value on line {target.at.line}; define it before it is read"

    def lower(self) -> Definition:
        for statement in self.op.body:
            if isinstance(statement, syntax.ScanStatement):
                self._scan(statement)
            elif isinstance(statement, syntax.Require):
                lower_require(statement, replace(self.scope, advice=ONLY_SIZES))
            else:
                self._assignment(statement)
        requirements, conditions = tuple(self.scope.requirements), tuple(self.scope.conditions)
        signature = replace(self.signature, requirements=requirements, conditions=conditions)
        signature = replace(signature, quotations=tuple(self.quotations))
        inputs = tuple(parameter.input for parameter in signature.parameters if not parameter.is_const)
        return Definition(signature, Program(inputs, tuple(map(self._output, self.op.results))))

    def _note(self, name: str, node: syntax.SyntaxNode) -> Note:
        return Note(name, ((node.at.file, node.at.line),), ((self.op.name, self._numbers[node]),))

    def _output(self, node: syntax.ParameterDeclaration) -> Output:
        tensor, result = self.names.get(node.name), self.results[node.name]
        if not isinstance(tensor, Tensor):
            close = did_you_mean(node.name, [name for name in self.names if name not in {*self.given, *self.results}])
            raise SourceError(
                node.at, f"the result `{node.name}` is never defined", close or "assign to it in the body"
            )
        return Output(result.name, tensor, result.dtype, result.packed_axis)

    # --- Statements outside a scan

    def _assignment(self, node: syntax.Assignment) -> None:
        for target in node.targets:
            self._check_assignable(target)
            if target.name in self.names:
                fix = "give the new value another name; only a scan can assign to a name again"
                raise SourceError(target.at, f"`{target.name}` is already defined", fix)
        if call := self._op_call(node):
            self._call(node.targets, *call)
            return
        target = node.targets[0]
        result = self.results.get(target.name)
        tensor = self._tensor(target, target.binders, node.value, self.scope, result.shape if result else None)
        self._define(target, tensor)

    def _check_assignable(self, target: syntax.AssignmentTarget) -> None:
        check_rank_limit(target, len(target.binders))
        if target.name in self.given:
            is_parameter = any(parameter.name == target.name for parameter in self.op.parameters)
            what = "parameter" if is_parameter else "dimension"
            raise SourceError(target.at, f"the {what} `{target.name}` cannot be assigned", "use a new name")

    def _op_call(self, node: syntax.Assignment) -> tuple[syntax.CallExpression, Definition] | None:
        value = node.value
        if isinstance(value, syntax.CallExpression) and not any(target.binders for target in node.targets):
            callee = self.scope.module.resolve(value)
            if callee is not None and callee.is_op:
                return value, callee.definition
        if len(node.targets) > 1:
            message = "several names can be assigned at once only by the call of an op, and without indices"
            raise SourceError(node.targets[1].at, message, "write one statement for each name")
        return None

    def _call(
        self, targets: Sequence[syntax.AssignmentTarget], call: syntax.CallExpression, callee: Definition
    ) -> None:
        check_distinct([target for target in targets if target.name != _DISCARD or _DISCARD in self.results], "name")
        names = [result.name for result in callee.signature.results]
        if len(targets) != len(names):
            message = f"`{call.name}` has {counted(len(names), 'result')}, but the left side names {len(targets)}"
            raise SourceError(targets[0].at, message, f"write `{', '.join(names)} = {call.name}(...)`")
        tensors = inline_call(call, callee, replace(self.scope, note=self._note(targets[0].name, call)))
        self.quotations.update(dict.fromkeys(callee.signature.quotations))
        for target, tensor in zip(targets, tensors, strict=True):
            if result := self.results.get(target.name):
                self._check_shape(target, tensor.shape, result.shape, "is declared with")
                check_fits(
                    tensor.kind, result.dtype, f"`{target.name}`", target.at, "cast it in a statement of its own"
                )
            if result or target.name != _DISCARD:
                self._define(target, tensor)

    def _check_shape(self, target: syntax.AssignmentTarget, given: Shape, wanted: Shape, verb: str) -> None:
        if not same_shape(given, wanted, self.scope.requirements):
            message = f"`{target.name}` {verb} the shape {format_shape(wanted)}, but is given {format_shape(given)}"
            raise SourceError(target.at, message, "dimensions are equal by name; use the same names, in the same order")

    def _tensor(
        self,
        target: syntax.AssignmentTarget,
        binders: Sequence[syntax.Binder],
        value: syntax.Expression,
        scope: Scope,
        shape: Shape | None,
    ) -> Tensor:
        """Return `value` over `binders`. `shape` is the whole target's, if it is declared or was assigned before."""
        declared = {}
        if shape is not None:
            check_rank(target, shape, len(target.binders))
            pairs = zip(target.binders, shape, strict=True)
            declared = {binder.name: RangeEvidence(size, f"`{target.name}`", binder.at) for binder, size in pairs}
        inner = bind_indices(binders, value, replace(scope, note=self._note(target.name, target)), declared)
        body = lower_expression(value, inner)
        if dtype := self._type_of(target.name):
            first_value = f"start it as {('', 'an integer, such as `0`', 'a float, such as `0.0`')[body.kind]}"
            fix = None if target.name in self.results else f"a name keeps its first type; {first_value}"
            check_fits(body.kind, dtype, f"`{target.name}`", target.at, fix)
            body = convert(body, dtype)
        tensor = compute(inner.axes, body, inner.note)
        self._remember_if_plain(tensor)
        return tensor

    def _type_of(self, name: str) -> DType | None:
        if name in self.results:
            return self.results[name].dtype
        earlier = self.names.get(name)
        return COMPUTE_DTYPE[(earlier.value if isinstance(earlier, Stacked) else earlier).kind] if earlier else None

    def _remember_if_plain(self, tensor: Tensor) -> None:
        if isinstance(tensor, Compute) and not tensor.shape and tensor.kind is not Kind.FLOAT:
            parts = postorder([tensor.body], lambda part: () if part in self.read_free else part.operands)
            if not any(isinstance(part, Read) for part in parts):
                self.read_free.update(parts)
                self.scope.plain_integers[tensor] = tensor.body

    def _define(self, target: syntax.AssignmentTarget, tensor: Tensor) -> None:
        if result := self.results.get(target.name):
            tensor = conform(tensor, result.shape, result.dtype, self._note(target.name, target))
        self.names[target.name] = tensor

    # --- Scans

    def _scan(self, node: syntax.ScanStatement) -> None:
        loop = Loop.fresh(node.counter, lower_size(node.length, self.scope))
        targets = {target.name: target for target in _targets(node.body)}
        inits = {name: init for name in targets if isinstance(init := self.names.get(name), Tensor)}
        carries = {name: carry_like(init, loop, slot, name) for slot, (name, init) in enumerate(inits.items())}
        self.names.update(carries)
        for statement in node.body:
            if isinstance(statement, syntax.ScanStatement):
                fix = "run one scan after the other, or flatten them: `scan k < M * N`"
                raise SourceError(statement.at, "scans do not nest", fix)
            if isinstance(statement, syntax.Require):
                lower_require(statement, replace(self.scope, indices={loop.name: Step(loop)}, advice=ONLY_SIZES))
                continue
            self._check_step(statement, loop, carries)
            self._step(statement.targets[0], statement.value, loop)
        last = {name: self.names.pop(name) for name in targets}
        updates = tuple(value for name, value in last.items() if name in carries and isinstance(value, Tensor))
        note = self._note(node.counter, node)
        scan = Scan(loop, node.reverse, tuple(carries.values()), tuple(inits.values()), updates, note, AS_WRITTEN)
        for name, value in last.items():
            if name in carries:
                self.names[name] = Final(scan, carries[name].slot)
            elif isinstance(value, Stacked):
                self._define(targets[name], _stack(scan, value, self._note(name, targets[name])))
            else:
                self.scope.absent[name] = f"it lived for one step of the scan on line {node.at.line}; {_keep(loop)}"

    def _check_step(self, node: syntax.Assignment, loop: Loop, carries: dict[str, Carry]) -> None:
        if self._op_call(node):
            raise SourceError(node.value.at, "an op cannot be called inside a scan", "call it before, or use a `fn`")
        target = node.targets[0]
        name, axis, earlier = target.name, _step_axis(target, loop), self.names.get(target.name)
        self._check_assignable(target)
        check_distinct(target.binders, "index")
        if name == loop.name:
            raise SourceError(target.at, f"the scan's counter `{name}` cannot be assigned", "use a new name")
        if axis is not None and name in carries:
            fix = f"carry it without `{loop.name}`, and stack its values under another name"
            raise SourceError(target.at, f"`{name}` cannot be both carried and stacked", fix)
        if earlier is not None and axis != (earlier.axis if isinstance(earlier, Stacked) else None):
            raise SourceError(target.at, f"`{name}` was first assigned with other indices", "use a new name")
        if axis is None and earlier is None and name in self.results:
            raise SourceError(target.at, f"the result `{name}` would live for one step only", _keep(loop))

    def _step(self, target: syntax.AssignmentTarget, value: syntax.Expression, loop: Loop) -> None:
        axis, earlier = _step_axis(target, loop), self.names.get(target.name)
        assert not isinstance(earlier, Expr)
        known = earlier or self.results.get(target.name)
        binders = [binder for binder in target.binders if binder.name != loop.name]
        scope = replace(self.scope, indices={loop.name: Step(loop)})
        tensor = self._tensor(target, binders, value, scope, known.shape if known else None)
        if earlier is not None:
            shape = (earlier.value if isinstance(earlier, Stacked) else earlier).shape
            self._check_shape(target, tensor.shape, shape, "keeps")
            tensor = conform(tensor, shape, COMPUTE_DTYPE[tensor.kind], self._note(target.name, target))
        self.names[target.name] = tensor if axis is None else Stacked(tensor, axis, loop)


def _keep(loop: Loop) -> str:
    return f"define it before the scan to carry it, or put `{loop.name}` on its left side to stack it"


def _step_axis(target: syntax.AssignmentTarget, loop: Loop) -> int | None:
    for axis, binder in enumerate(target.binders):
        if binder.name == loop.name:
            if binder.limit is not None:
                raise SourceError(binder.at, f"the scan already gives `{loop.name}` its range", "drop the `< ...`")
            return axis
    return None


def _stack(scan: Scan, stacked: Stacked, note: Note) -> Tensor:
    step, *others = fresh_axes([Axis(scan.loop.name, scan.loop.length, 0), *axes_of(stacked.value)], ())
    axes = [*others[: stacked.axis], step, *others[stacked.axis :]]
    return compute(axes, read(Stack(scan, stacked.value), [step, *others]), note)
