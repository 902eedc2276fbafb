"""Checks an op's body and lowers it, statement by statement."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dragonc.frontend import syntax
from dragonc.frontend.calls import inline_call
from dragonc.frontend.conditions import ONLY_SIZES, add_condition, lower_require
from dragonc.frontend.diagnostics import SourceError, counted, did_you_mean
from dragonc.frontend.exposing import Exposed, called_from
from dragonc.frontend.expressions import bind_indices, check_distinct, lower_expression, lower_size
from dragonc.frontend.quotations import quote_op
from dragonc.frontend.ranges import RangeEvidence
from dragonc.frontend.scope import Scope, check_rank
from dragonc.frontend.signatures import check_rank_limit, declare
from dragonc.frontend.sizes import format_shape, same_shape, same_size
from dragonc.frontend.steps import Counter, Slice, counters_on, move_axis, stack
from dragonc.frontend.storing import check_fits, conform, convert
from dragonc.frontend.updates import lower_update, overwrite
from dragonc.ir.conditions import Condition, dim_term
from dragonc.ir.dims import Dim, Shape, never_negative
from dragonc.ir.nodes import Carry, Compute, Expr, Final, Loop, Note, Read, Scan, Segments, Step, Tensor, Update
from dragonc.ir.program import Output, Program
from dragonc.ir.scan_forms import AS_WRITTEN
from dragonc.ir.segments import clamped_segments
from dragonc.ir.signature import Definition
from dragonc.ir.tensors import compute, read
from dragonc.ir.traverse import postorder
from dragonc.ir.types import COMPUTE_DTYPE, DType, Kind

_DISCARD = "_"


def lower_op(op: syntax.OpDeclaration, scope: Scope, exposed: Exposed | None = None) -> Definition:
    """`scope` is empty, and is filled as the op is read. So is `exposed`, whose values become further outputs."""
    return _Body(op, scope, exposed).lower()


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
    def __init__(self, op: syntax.OpDeclaration, scope: Scope, exposed: Exposed | None) -> None:
        self.op, self.scope, self.names, self.exposed = op, scope, scope.names, exposed
        self.signature = declare(op, scope)
        self.given = frozenset(self.names)
        if exposed:
            exposed.pass_over(self.names)
        self.results = {result.name: result for result in self.signature.results}
        self.writable = {
            parameter.name: parameter.dtype for parameter in self.signature.parameters if parameter.is_inout
        }
        self.quotations = dict.fromkeys(quote_op(op))
        self.read_free: set[Expr] = set()
        self._known_segments: dict[tuple[Tensor, Dim], Segments] = {}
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
                if self.exposed:
                    self.exposed.add_new(self.names)
        requirements, conditions = tuple(self.scope.requirements), tuple(self.scope.conditions)
        signature = replace(self.signature, requirements=requirements, conditions=conditions)
        signature = replace(signature, quotations=tuple(self.quotations))
        inputs = tuple(parameter.input for parameter in signature.parameters if not parameter.is_const)
        written = (
            Output(name, last, dtype, in_place=True)
            for name, dtype in self.writable.items()
            if isinstance(last := self.names[name], Update)
        )
        further = self.exposed.outputs() if self.exposed else ()
        return Definition(signature, Program(inputs, (*map(self._output, self.op.results), *written, *further)))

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
            if target.name in self.writable:
                continue
            self._check_assignable(target)
            if target.name in self.names:
                fix = "give the new value another name; only a scan can assign to a name again"
                raise SourceError(target.at, f"`{target.name}` is already defined", fix)
        if call := self._op_call(node):
            self._call(node.targets, *call)
            return
        target = node.targets[0]
        if dtype := self.writable.get(target.name):
            scope = replace(self.scope, note=self._note(target.name, target))
            self.names[target.name] = lower_update(target, node.value, dtype, scope)
            return
        result = self.results.get(target.name)
        tensor = self._tensor(target, target.binders, node.value, self.scope, result.shape if result else None)
        self._define(target, tensor)

    def _check_assignable(self, target: syntax.AssignmentTarget) -> None:
        check_rank_limit(target, len(target.indices))
        if target.name in self.given:
            is_parameter = any(parameter.name == target.name for parameter in self.op.parameters)
            what = "parameter" if is_parameter else "dimension"
            can_be_inout = isinstance(self.names[target.name], Tensor | Slice)
            fix = "use a new name" + ", or declare it `inout` to write in the caller's memory" * can_be_inout
            raise SourceError(target.at, f"the {what} `{target.name}` cannot be assigned", fix)

    def _op_call(self, node: syntax.Assignment) -> tuple[syntax.CallExpression, Definition] | None:
        value = node.value
        if isinstance(value, syntax.CallExpression) and not any(target.indices for target in node.targets):
            callee = self.scope.module.resolve(value)
            if callee is not None and callee.is_op:
                return value, called_from(callee.exposed, value.at) if self.exposed else callee.definition
        if not node.targets:
            fix = "assign it to a name; only an op without results is called alone"
            raise SourceError(node.at, "the value of this call is not used", fix)
        if len(node.targets) > 1:
            message = "several names can be assigned at once only by the call of an op, and without indices"
            raise SourceError(node.targets[1].at, message, "write one statement for each name")
        return None

    def _call(
        self, targets: Sequence[syntax.AssignmentTarget], call: syntax.CallExpression, callee: Definition
    ) -> None:
        check_distinct([target for target in targets if target.name != _DISCARD or _DISCARD in self.results], "name")
        names = [result.name for result in callee.signature.results]
        first = targets[0] if targets else call
        if len(targets) != len(names):
            left = f"{', '.join(names)} = " if names else ""
            message = f"`{call.name}` has {counted(len(names), 'result')}, but the left side names {len(targets)}"
            raise SourceError(first.at, message, f"write `{left}{call.name}(...)`")
        scope = replace(self.scope, note=self._note(first.name, call))
        tensors, written = inline_call(call, callee, scope, self.writable)
        if self.exposed:
            self.exposed.add_call(callee, tensors)
        self.names.update(written)
        self.quotations.update(dict.fromkeys(callee.signature.quotations))
        for target, tensor in zip(targets, tensors[: len(names)], strict=True):
            if dtype := self.writable.get(target.name):
                base = _at_this_step(self.names[target.name])
                self._check_shape(target, tensor.shape, base.shape, "is declared with")
                self.names[target.name] = overwrite(base, tensor, target, dtype, self._note(target.name, target))
                continue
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
        if self.exposed and tensor not in self.scope.plain_integers:
            return Compute(inner.axes, body, inner.note, False)  # Even a plain copy has a line: it may overflow.
        return tensor

    def _type_of(self, name: str) -> DType | None:
        if name in self.results:
            return self.results[name].dtype
        earlier = self.names.get(name)
        return COMPUTE_DTYPE[_at_this_step(earlier).kind] if earlier else None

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
        loop, note = Loop.fresh(node.counter, lower_size(node.length, self.scope)), self._note(node.counter, node)
        counters, segments = [Counter(loop.name, loop.length, Step(loop), True)], None
        if node.segments:
            segments = self._segments(node.segments, loop, note)
            counters.append(Counter(node.segments.counter, segments.count, read(segments.numbers, [Step(loop)]), False))
        scope = replace(self.scope, indices={counter.name: counter.value for counter in counters})
        targets = {target.name: target for target in _targets(node.body)}
        before = {name: init for name in targets if isinstance(init := self.names.get(name), Tensor)}
        inits: dict[str, Tensor] = {}
        carries: dict[str, Carry] = {}
        for target in _targets(node.body):
            self._check_step_target(target, counters)
            if (name := target.name) not in before:
                continue
            on_left = counters_on(target, counters)
            init = self._init(target, before[name], counters, on_left)
            if name not in carries:
                inits[name] = init
                carries[name] = carry = Carry(loop, len(carries), init.shape[len(on_left) :], init.kind, name)
                self.names[name] = Slice(carry, on_left) if on_left else carry
        assigned: list[tuple[Note, Expr | Tensor | Slice]] = []
        for statement in node.body:
            if isinstance(statement, syntax.ScanStatement):
                fix = "run one scan after the other, or flatten them: `scan k < M * N`"
                raise SourceError(statement.at, "scans do not nest", fix)
            if isinstance(statement, syntax.Require):
                lower_require(statement, replace(scope, advice=ONLY_SIZES))
            elif self._op_call(statement):
                fix = "call it before, or use a `fn`"
                raise SourceError(statement.value.at, "an op cannot be called inside a scan", fix)
            else:
                self._step(target := statement.targets[0], statement.value, counters, scope)
                assigned.append((self._note(target.name, target), self.names[target.name]))
        last = {name: self.names.pop(name) for name in targets}
        updates = tuple(_at_this_step(last[name]) for name in carries)
        scan = Scan(
            loop, node.reverse, tuple(carries.values()), tuple(inits.values()), updates, note, AS_WRITTEN, segments
        )
        for name, value in last.items():
            own = self._note(name, targets[name])
            if name in carries:
                final: Tensor = Final(scan, carries[name].slot)
                if isinstance(value, Slice):
                    final = move_axis(final, 0, min(value.counters), own)
                    final = conform(final, before[name].shape, COMPUTE_DTYPE[final.kind], own)
                self.names[name] = final
            elif isinstance(value, Slice) and counters[0] in value.counters.values():
                self._define(targets[name], stack(scan, value, own))
            else:
                self.scope.absent[name] = (
                    f"it lived for one step of the scan on line {node.at.line}; {_keep(loop.name)}"
                )
        if self.exposed:
            self.exposed.add_steps(scan, counters[0], assigned)
            self.exposed.pass_over(self.names)

    def _segments(self, node: syntax.SegmentClause, loop: Loop, note: Note) -> Segments:
        name, at, offsets = node.offsets.name, node.offsets.at, self.scope.lookup(node.offsets)
        if node.counter == loop.name:
            raise SourceError(node.at, f"the index `{loop.name}` appears twice", "rename one of them")
        if not isinstance(offsets, Tensor) or len(offsets.shape) != 1 or offsets.kind is not Kind.INT:
            fix = f"declare it as `{name}: i32[N + 1]`, for N segments"
            raise SourceError(at, f"the offsets `{name}` must be a vector of integers", fix)
        count = offsets.shape[0] - 1
        if not never_negative(count):
            size = dim_term(offsets.shape[0])
            text = f"{offsets.shape[0]} >= 1 for the length of the offsets '{name}'"
            add_condition(self.scope, Condition(("le", 1, size), text, at.file, at.line, ()), at)
        segments = clamped_segments(lambda number: read(offsets, [number]), count, loop, note)
        # Scans by the same offsets share their tables.
        return self._known_segments.setdefault((offsets, loop.length), segments)

    def _check_step_target(self, target: syntax.AssignmentTarget, counters: Sequence[Counter]) -> None:
        if target.name in self.writable:
            fix = "carry or stack the values under another name, and write them after the scan"
            raise SourceError(target.at, f"the `inout` parameter `{target.name}` cannot be assigned inside a scan", fix)
        self._check_assignable(target)
        check_distinct(target.binders, "index")
        if any(target.name == counter.name for counter in counters):
            raise SourceError(target.at, f"the scan's counter `{target.name}` cannot be assigned", "use a new name")

    def _init(
        self, target: syntax.AssignmentTarget, init: Tensor, counters: Sequence[Counter], on_left: dict[int, Counter]
    ) -> Tensor:
        """Return the value from which a carried name starts, with the axis of the segments first."""
        name, (step, *segment) = target.name, counters
        if step in on_left.values():
            fix = f"carry it without `{step.name}`, and stack its values under another name"
            raise SourceError(target.at, f"`{name}` cannot be both carried and stacked", fix)
        if not segment:
            return init
        number, count, note = segment[0].name, segment[0].size, self._note(name, target)
        if not on_left:
            message = f"`{name}` is carried, so it needs `{number}` on its left side: each segment has its own"
            raise SourceError(target.at, message, f"define it with an axis `{number} < {count}`, and read it there")
        check_rank(target, init.shape, len(target.indices))
        (axis,) = on_left
        if not same_size(init.shape[axis], count, self.scope.requirements):
            message = f"`{number}` runs over {count} segments, but over {init.shape[axis]} in `{name}`"
            raise SourceError(target.indices[axis].at, message, "N segments have N + 1 offsets")
        init = move_axis(init, axis, 0, note)
        return conform(init, (count, *init.shape[1:]), COMPUTE_DTYPE[init.kind], note)

    def _step(
        self,
        target: syntax.AssignmentTarget,
        value: syntax.Expression,
        counters: Sequence[Counter],
        scope: Scope,
    ) -> None:
        name, step, on_left, earlier = (
            target.name,
            counters[0],
            counters_on(target, counters),
            self.names.get(target.name),
        )
        assert not isinstance(earlier, Expr)
        if earlier is not None and on_left != (earlier.counters if isinstance(earlier, Slice) else {}):
            raise SourceError(target.at, f"`{name}` was first assigned with other indices", "use a new name")
        if earlier is None and name in self.results and step not in on_left.values():
            raise SourceError(target.at, f"the result `{name}` would live for one step only", _keep(step.name))
        known = earlier or self.results.get(name)
        binders = [binder for axis, binder in enumerate(target.binders) if axis not in on_left]
        tensor = self._tensor(target, binders, value, scope, known.shape if known else None)
        if earlier is not None:
            shape = _at_this_step(earlier).shape
            self._check_shape(target, tensor.shape, shape, "keeps")
            tensor = conform(tensor, shape, COMPUTE_DTYPE[tensor.kind], self._note(name, target))
        self.names[name] = Slice(tensor, on_left) if on_left else tensor


def _at_this_step(named: Expr | Tensor | Slice) -> Tensor:
    """Outside a scan, that is the whole tensor."""
    assert not isinstance(named, Expr)
    return named.value if isinstance(named, Slice) else named


def _keep(counter: str) -> str:
    return f"define it before the scan to carry it, or put `{counter}` on its left side to stack it"
