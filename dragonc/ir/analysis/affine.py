"""Takes the step of an element-wise recurrence apart into a form in which steps compose.

before: where(new, 0, s) * a + x                  maximum(m + f, i)
after:  keeps: not new, scale: a, offset: x       keeps: true, scale: f, offset: i
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from dragonc.ir.nodes import Apply, Const, Expr
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import FALSE, TRUE, all_of, any_of, apply, identity, promote, where, zero
from dragonc.ir.types import Kind

COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


def unit(op: str, kind: Kind) -> Expr:
    """Return the scale that changes nothing."""
    return promote(Const(1), kind) if op == "sum" else zero(kind)


@dataclass(frozen=True)
class AffineStep:
    """The next state is the sum, max or min of `offset` and, where `keeps` holds, the scaled state.

    A sum's state is multiplied by `scale`. To that of a max or a min, `scale` is added.
    """

    op: str
    keeps: Expr
    scale: Expr
    offset: Expr

    @staticmethod
    def idle(op: str, kind: Kind) -> "AffineStep":
        return AffineStep(op, TRUE, unit(op, kind), identity(op, kind))

    @property
    def parts(self) -> tuple[Expr, Expr, Expr]:
        return self.keeps, self.scale, self.offset

    @property
    def only_accumulates(self) -> bool:
        return self.keeps is TRUE and self.scale is unit(self.op, self.offset.kind)

    def map(self, change: Callable[[Expr], Expr]) -> "AffineStep":
        return AffineStep(self.op, *map(change, self.parts))

    def scaled(self, value: Expr) -> Expr:
        return value * self.scale if self.op == "sum" else value + self.scale

    def after(self, state: Expr) -> Expr:
        nothing = identity(self.op, state.kind)
        return _combined(self.op, where(self.keeps, self.scaled(state), nothing), self.offset)

    def then(self, later: "AffineStep") -> "AffineStep":
        """Return the one step that does this one and then `later`."""
        is_empty = self.offset is identity(self.op, self.offset.kind)
        offset = later.offset if is_empty else later.after(self.offset)
        return AffineStep(self.op, all_of([self.keeps, later.keeps]), later.scaled(self.scale), offset)

    def where(self, condition: Expr, otherwise: "AffineStep") -> "AffineStep":
        if self.keeps is FALSE or otherwise.keeps is FALSE:  # The scale of a step that keeps nothing is never used.
            scale = otherwise.scale if self.keeps is FALSE else self.scale
        else:
            scale = where(condition, self.scale, otherwise.scale)
        keeps = self.keeps
        if keeps is not otherwise.keeps:
            sides = all_of([condition, keeps]), all_of([apply("not", condition), otherwise.keeps])
            keeps = apply("or", *sides)
        return AffineStep(self.op, keeps, scale, where(condition, self.offset, otherwise.offset))


def affine_step(
    updated: Expr, state: Expr, depends: Callable[[Expr], bool], opened: Callable[[Expr], Expr | None] = lambda _: None
) -> AffineStep | None:
    """Return `updated` as a step from `state`, if it is one.

    `depends` says whether an expression depends on any entry of the state, and `opened` looks inside a read.
    """
    if state.kind is Kind.BOOL:
        return None

    @cache
    @any_depth
    def step_of(expr: Expr, op: str) -> AffineStep | None:
        if expr is state:
            return AffineStep.idle(op, state.kind)
        if not depends(expr):
            return AffineStep(op, FALSE, unit(op, state.kind), expr)
        if not isinstance(expr, Apply):
            inside = opened(expr)
            return None if inside is None else step_of(inside, op)
        conditions = expr.args[: expr.op == "where"]
        operands = expr.args[len(conditions) :]
        if any(map(depends, conditions)) or any(operand.kind is not state.kind for operand in operands):
            return None
        steps = [step for operand in operands if (step := step_of(operand, op))]
        if len(steps) < len(operands):
            return None
        if conditions:
            return steps[0].where(conditions[0], steps[1])
        return (_linear if op == "sum" else _extreme)(expr.op, steps)

    return next(filter(None, (step_of(updated, op) for op in COMBINE)), None)


def _linear(function: str, steps: Sequence[AffineStep]) -> AffineStep | None:
    a, b = steps[0], steps[-1]
    match function:
        case "add":
            return _joined(a, b)
        case "sub":
            return _joined(a, _through(b, lambda part: -part))
        case "neg":
            return _through(a, lambda part: -part)
        case "mul" | "div" if b.keeps is FALSE:
            return _through(a, lambda part: apply(function, part, b.offset))
        case "mul" if a.keeps is FALSE:
            return _through(b, lambda part: a.offset * part)
    return None


def _extreme(function: str, steps: Sequence[AffineStep]) -> AffineStep | None:
    a, b = steps[0], steps[-1]
    is_float = a.offset.kind is Kind.FLOAT  # An integer sum may wrap, and then does not keep its order.
    match function:
        case _ if function == COMBINE[a.op]:
            return _joined(a, b)
        case "relu" if a.op == "max":
            return replace(a, offset=_combined(a.op, a.offset, zero(a.offset.kind)))
        case "add" | "sub" if is_float and b.keeps is FALSE:
            return _through(a, lambda part: apply(function, part, b.offset))
        case "add" if is_float and a.keeps is FALSE:
            return _through(b, lambda part: a.offset + part)
    return None


def _through(step: AffineStep, function: Callable[[Expr], Expr]) -> AffineStep:
    """Apply a function that distributes over the step's `op`."""
    is_empty = step.offset is identity(step.op, step.offset.kind)
    return replace(step, scale=function(step.scale), offset=step.offset if is_empty else function(step.offset))


def _joined(a: AffineStep, b: AffineStep) -> AffineStep:
    offset = _combined(a.op, a.offset, b.offset)
    if a.keeps is FALSE or b.keeps is FALSE:
        return replace(b if a.keeps is FALSE else a, offset=offset)
    nothing = identity(a.op, offset.kind)
    scale = _combined(a.op, where(a.keeps, a.scale, nothing), where(b.keeps, b.scale, nothing))
    if a.op != "sum" and a.scale is b.scale:
        scale = a.scale
    return AffineStep(a.op, any_of([a.keeps, b.keeps]), scale, offset)


def _combined(op: str, a: Expr, b: Expr) -> Expr:
    nothing = identity(op, a.kind)
    return b if a is nothing else a if b is nothing else apply(COMBINE[op], a, b)
