"""Takes a state's update apart into its decay, its plain writes, and the writes that depend on read-outs of the state.

    u[j] = beta * (v[j] - sum[i](k[i] * s[i, j]))          decay 1, and the write k[i] * u[j] with
    s[i, j] = s[i, j] + k[i] * u[j]                 ->     u[j] = sum[i](probe[i] * s[i, j]) + rest[j],
                                                           probe[i] = -beta * k[i], rest[j] = beta * v[j]

Every such write comes out as one probe of the state that the step found, whatever the step wrote before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonc.ir.nodes import Axis, Carry, Const, Expr, Note, Read
from dragonc.ir.scalars import TRUE, conjuncts, promote, sum_of
from dragonc.ir.tensors import open_reduction, outline, reduction
from dragonc.ir.types import Kind
from dragonc.rewrite.products import ProductChain, expand, is_float_sum
from dragonc.rewrite.scatter import gather_pinned_axes


class NotAffine(Exception):
    """Its message says why, in the user's terms."""


@dataclass(frozen=True)
class Feedback:
    """For each point of `over`, it adds `key` times the sum over the key axes of `probe * state`, plus `key * rest`."""

    key: Expr
    probe: ProductChain
    rest: Expr
    over: tuple[Axis, ...]


@dataclass(frozen=True)
class Update:
    """The state times the sum of `decays`, plus `added`, plus `feedback`.

    With `probes_decayed`, the probes read the state after this step's decay.
    """

    decays: tuple[ProductChain, ...]
    added: tuple[ProductChain, ...]
    feedback: tuple[Feedback, ...]
    probes_decayed: bool


@dataclass(frozen=True)
class _Linear:
    """The sum over the key axes of each of `probes` times the state, plus `rest`."""

    probes: tuple[ProductChain, ...] = ()
    rest: Expr = Const(0.0)  # noqa: RUF009  (Nodes are immutable.)

    def __add__(self, other: "_Linear") -> "_Linear":
        return _Linear(self.probes + other.probes, self.rest + other.rest)


class _ProbesUndecayed(Exception):
    pass


def analyse_update(before: Read, after: Expr, keys: frozenset[Axis], note: Note) -> Update:
    """`before` reads the state that the step finds. `keys` are the axes that the update's own read-outs sum over."""
    terms = _Terms(before, keys, note)
    terms.sort(ProductChain((after,)), ())
    decay = terms.decays[0] if len(terms.decays) == 1 else None
    try:
        return terms.update(decay)
    except _ProbesUndecayed:
        return terms.update(None)


class _Terms:
    def __init__(self, before: Read, keys: frozenset[Axis], note: Note) -> None:
        assert isinstance(before.tensor, Carry)
        self.before, self.history, self.keys, self.note = before, before.tensor, keys, note
        self.scope = [index for index in before.indices if isinstance(index, Axis)]
        self.decays: list[ProductChain] = []
        self.added: list[ProductChain] = []
        self.fed_back: list[tuple[ProductChain, tuple[Axis, ...]]] = []
        self.known: dict[tuple[Expr, ProductChain | None], _Linear] = {}

    def is_stateful(self, expr: Expr) -> bool:
        return self.history.loop in expr.loops

    def stateful_factor(self, term: ProductChain) -> Expr | None:
        stateful = [part for part in term.parts if self.is_stateful(part)]
        if stateful[1:] or any(part not in term.factors for part in stateful):
            raise self.not_linear()
        return stateful[0] if stateful else None

    def not_linear(self) -> NotAffine:
        return NotAffine(f"the update of {self.history.name} is not linear in {self.history.name}")

    def not_low_rank(self) -> NotAffine:
        return NotAffine(
            f"each entry of {self.history.name} is updated from other entries of it, not by outer products"
        )

    def total(self, over: Sequence[Axis], body: Expr, around: Sequence[Axis], role: str) -> Expr:
        scope = (self.scope[0], *around, *self.scope[1:])
        return reduction("sum", over, promote(body, Kind.FLOAT), scope, self.note.renamed(f"{self.note.name}_{role}"))

    # --- The terms of the update

    def sort(self, product: ProductChain, over: tuple[Axis, ...]) -> None:
        """Files each term of the sum of `product` over `over`."""

        def opens(expr: Expr) -> bool:
            if self.is_stateful(expr):
                return not self.keys or not expr.free.isdisjoint(self.keys)
            return not expr.free.isdisjoint(self.keys) and not expr.free.isdisjoint(over)  # A transition matrix.

        for term in expand(product.value, opens):
            term, remaining = gather_pinned_axes(term, over) if over else (term, ())
            factor = self.stateful_factor(term)
            if factor is None:
                self.added.append(
                    ProductChain((self.total(remaining, term.value, (), "write"),)) if remaining else term
                )
            elif factor is self.before and not remaining:
                self.decays.append(term.without(factor))
            elif self.keys and factor.free.isdisjoint(self.keys):
                self.fed_back.append(self.with_readout_summed(term, factor, remaining))
            elif isinstance(factor, Read) and is_float_sum(factor.tensor) and self.keys:
                inside, more, body = open_reduction(factor, [*self.scope, *over])
                self.sort(term.without(factor) * ProductChain((body,), tuple(conjuncts(inside))), (*remaining, *more))
            else:
                raise self.not_low_rank() if isinstance(factor, Read) else self.not_linear()

    def with_readout_summed(
        self, term: ProductChain, factor: Expr, over: tuple[Axis, ...]
    ) -> tuple[ProductChain, tuple[Axis, ...]]:
        """In `sum[m](k[i] * k[m] * s[m, j])`, the axis `m` belongs to a read-out and counts no writes."""
        key, value = term.partition(lambda part: not part.free.isdisjoint(self.keys))
        counted = tuple(axis for axis in over if axis in key.free)
        summed = [axis for axis in over if axis not in counted]
        if isinstance(factor, Read) and factor.tensor is self.history and not factor.free.isdisjoint(counted):
            raise self.not_low_rank()
        return (key * ProductChain((self.total(summed, value.value, counted, "readout"),)) if summed else term), counted

    def update(self, decay: ProductChain | None) -> Update:
        """With `decay`, every probe must hold it as a factor, which is then taken out."""
        writes: dict[tuple[Expr, tuple[Axis, ...]], _Linear] = {}
        for term, over in self.fed_back:
            key, value = self.key_and_value(term)
            writes[key, over] = writes.get((key, over), _Linear()) + self.linear(value, over, decay)
        added = []
        for term in self.added:
            key, value = self.key_and_value(term)
            if (key, ()) in writes:
                writes[key, ()] += _Linear(rest=value)
            else:
                added.append(term)
        feedback = (
            Feedback(key, self.one_probe(value.probes, over), promote(value.rest, Kind.FLOAT), over)
            for (key, over), value in writes.items()
        )
        return Update(tuple(self.decays), tuple(added), tuple(feedback), decay is not None)

    def key_and_value(self, term: ProductChain) -> tuple[Expr, Expr]:
        """Both keep the guards, or a NaN that these hide on one side would meet a 0 from the other."""
        key, value = term.partition(lambda part: not part.free.isdisjoint(self.keys))
        guards = tuple(guard for guard in value.guards if guard.free <= key.free)
        return promote((key * ProductChain(guards=guards)).value, Kind.FLOAT), value.value

    def one_probe(self, probes: Sequence[ProductChain], around: Sequence[Axis]) -> ProductChain:
        if len(probes) == 1:
            return probes[0]
        total = promote(sum_of(probe.value for probe in probes), Kind.FLOAT)
        scope = (self.scope[0], *around, *self.scope[1:])
        return ProductChain((outline(total, scope, self.note.renamed(f"{self.note.name}_probe")),))

    # --- Values that are linear in read-outs

    def linear(self, expr: Expr, around: tuple[Axis, ...], decay: ProductChain | None) -> _Linear:
        """`around` are the axes, beside the state's own, that `expr` may vary along."""
        if (expr, decay) not in self.known:
            self.known[expr, decay] = self.summed(expr, (), around, decay)
        return self.known[expr, decay]

    def summed(
        self, body: Expr, over: tuple[Axis, ...], around: tuple[Axis, ...], decay: ProductChain | None
    ) -> _Linear:
        result = _Linear()
        for term in expand(body, lambda e: self.is_stateful(e) and not (over and e.free.isdisjoint(over))):
            factor = self.stateful_factor(term)
            if factor is None:
                result += _Linear(rest=self.total(over, term.value, around, "rest"))
            elif isinstance(factor, Read) and factor.tensor is self.history:
                result += _Linear((self.probe(term.without(factor), factor, over, around, decay),))
            elif over and factor.free.isdisjoint(over):  # It is the value of an earlier write.
                overlap, value = (
                    self.total(over, term.without(factor).value, around, "overlap"),
                    self.linear(factor, around, decay),
                )
                result += self.scaled(ProductChain((overlap,)), value, around)
            elif isinstance(factor, Read) and is_float_sum(factor.tensor):
                inside, more, inner = open_reduction(factor, [*self.scope, *around, *over])
                outside = term.without(factor) * ProductChain(guards=tuple(conjuncts(inside)))
                if over:
                    result += self.summed((outside * ProductChain((inner,))).value, (*over, *more), around, decay)
                else:
                    result += self.scaled(outside, self.summed(inner, more, around, decay), around)
            else:
                raise self.not_linear()
        return result

    def scaled(self, scale: ProductChain, value: _Linear, around: tuple[Axis, ...]) -> _Linear:
        return _Linear((scale * self.one_probe(value.probes, around),), (scale * ProductChain((value.rest,))).value)

    def probe(
        self,
        weight: ProductChain,
        state: Read,
        over: tuple[Axis, ...],
        around: tuple[Axis, ...],
        decay: ProductChain | None,
    ) -> ProductChain:
        """Return the weight over the state's own key axes. Its other axes must be read where they are written."""
        at: dict[Axis, Expr] = {}
        for index, own in zip(state.indices, self.before.indices, strict=True):
            is_summed = isinstance(index, Axis) and index in over and index not in at
            if isinstance(index, Axis) and is_summed and own in self.keys and index.bounds == own.bounds:
                at[index] = own
            elif own in self.keys or index is not own:
                raise self.not_low_rank()
        weight = weight.at(at)
        weight = _without_decay(weight, decay) if decay else weight
        others = [axis for axis in over if axis not in at]
        return ProductChain((self.total(others, weight.value, around, "probe"),)) if others else weight


def _without_decay(weight: ProductChain, decay: ProductChain) -> ProductChain:
    if decay.divisors or not set(decay.guards) <= {*weight.guards, TRUE}:
        raise _ProbesUndecayed
    for factor in decay.factors:
        if factor not in weight.factors:
            raise _ProbesUndecayed
        weight = weight.without(factor)
    return replace(weight, guards=tuple(guard for guard in weight.guards if guard not in decay.guards))
