"""Interprets a program at f32's range, with a tag beside each value that says where its fault began."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dragonc.debugging.blame import CLEAN, Blame, Traced, earliest
from dragonc.debugging.sites import Site
from dragonc.debugging.statements import turn
from dragonc.interpreter.evaluate import Order, evaluate_tensor, with_last_uses
from dragonc.interpreter.expressions import Frame, Grid, gather, lengths
from dragonc.interpreter.primitives import ELEMENT, Array, cast
from dragonc.interpreter.reductions import blocks, destinations
from dragonc.ir.nodes import (
    Apply,
    Carry,
    Compute,
    Const,
    Expr,
    Final,
    Input,
    Loop,
    Ranking,
    Read,
    Reduce,
    Scan,
    Scatter,
    Stack,
    Tensor,
    Update,
)
from dragonc.ir.program import Output, Program
from dragonc.ir.scatters import as_scatter
from dragonc.ir.scopes import Scopes
from dragonc.ir.traverse import postorder
from dragonc.ir.types import DType


class _Frame(Frame):
    """Rounds every operation to f32, as a kernel does."""

    def rounded(self, values: Array) -> Array:
        is_wide = self.precision is DType.F64 or values.dtype != np.float64
        return values if is_wide else cast(DType.F32, values)

    def node(self, node: Expr, grid: Grid, operands: list[Array]) -> Array:
        values = np.asarray(super().node(node, grid, operands))
        return self.rounded(values) if isinstance(node, Apply | Const) else values


class Tracer:
    """One run. It numbers its sites in the same way every time, and shows each to `visit` while its operands live."""

    def __init__(self, blame: Blame, arrays: Mapping[str, Array], visit: Callable[[Site], None]) -> None:
        self._blame, self._arrays, self._visit = blame, arrays, visit
        self._scopes = Scopes()
        self._orders: dict[object, Order] = {}
        self._of_writes: dict[Tensor, Array] = {}  # The tags of an update, without those of the elements it left alone.
        self._next = 0
        self._segment: int | None = None

    def results(self, program: Program) -> list[Traced]:
        """Return the outputs, as they are stored. The program's sizes are fixed."""
        frame, roots = _Frame({}, program.precision, {}), (*program.inputs, *program.roots)
        with np.errstate(all="ignore"):
            found = self._run(roots, None, frame, {})[len(program.inputs) :]
            return [self._stored(output, result, frame) for output, result in zip(program.outputs, found, strict=True)]

    def _run(
        self, roots: tuple[Tensor, ...], loop: Loop | None, frame: _Frame, known: Mapping[Tensor, Traced]
    ) -> list[Traced]:
        live = dict(known)
        frame.tensors = {tensor: traced.values for tensor, traced in known.items()}
        for group, dead in self._order(roots, loop):
            if isinstance(first := group[0], Final | Stack):
                live.update(self._scan(first.scan, group, frame, live))
            elif not isinstance(first, Carry):
                live[first] = self._tensor(first, frame, live)
            frame.tensors.update((tensor, live[tensor].values) for tensor in group)
            for tensor in dead:
                del live[tensor], frame.tensors[tensor]
        return [live[root] for root in roots]

    def _order(self, roots: tuple[Tensor, ...], loop: Loop | None) -> Order:
        """Tensors run in the order of their statements, so that the lowest number is the first fault."""
        if (roots, loop) not in self._orders:
            scopes = self._scopes
            own = dict.fromkeys(postorder(roots, scopes.needs) if loop is None else scopes.body(loop, roots))
            order = postorder(sorted(own, key=turn), lambda t: [need for need in scopes.needs(t) if need in own])
            self._orders[roots, loop] = with_last_uses(scopes.grouped(order), roots, scopes)
        return self._orders[roots, loop]

    def _scan(
        self, scan: Scan, results: list[Tensor], frame: _Frame, live: Mapping[Tensor, Traced]
    ) -> dict[Tensor, Traced]:
        stacks = [result for result in results if isinstance(result, Stack)]
        outside = {need: live[need] for result in results for need in self._scopes.needs(result)}
        roots = (*scan.updates, *(stack.value for stack in stacks))
        found = {result: Traced(np.zeros(frame.extents(result.shape), ELEMENT[result.kind])) for result in results}
        offsets = (
            live[scan.segments.offsets].values.tolist() if scan.segments else [0, *frame.extents((scan.loop.length,))]
        )
        for number, ends in enumerate(pairwise(offsets)):
            part, self._segment = ((number,), number) if scan.segments else ((), None)
            states = [_part(live[init], part) for init in scan.inits]
            for step in range(*ends)[:: -1 if scan.reverse else 1]:
                inner = replace(frame, steps={**frame.steps, scan.loop: step})
                values = self._run(roots, scan.loop, inner, outside | dict(zip(scan.carries, states, strict=True)))
                states = values[: len(states)]
                for stack, value in zip(stacks, values[len(states) :], strict=True):
                    found[stack] = _placed(found[stack], (step,), value)
            for final in results:
                if isinstance(final, Final):
                    found[final] = _placed(found[final], part, states[final.position])
        self._segment = None
        return found

    def _tensor(self, tensor: Tensor, frame: _Frame, live: Mapping[Tensor, Traced]) -> Traced:
        match tensor:
            case Compute(axes, Read(source, indices)) if indices == axes and source.shape == tensor.shape:
                return live[source]
        values = np.asarray(evaluate_tensor(tensor, frame, self._arrays))
        values = frame.rounded(values) if isinstance(tensor, Reduce | Scatter) else values
        inherits = any(live[need].tags is not CLEAN for need in self._scopes.needs(tensor))
        if not values.size or not self._blame.may_arise(tensor, values, inherits, frame):
            return Traced(values)
        site = self._site((as_scatter(tensor) if isinstance(tensor, Reduce) else None) or tensor, values, frame)
        tags = self._tags(site, live)
        return Traced(values) if (tags == CLEAN).all() else Traced(values, np.broadcast_to(tags, values.shape))

    def _site(self, tensor: Tensor, values: Array, frame: Frame, stored: Output | None = None) -> Site:
        site = Site(tensor, values, frame, self._segment, self._next, stored)
        self._next = site.stop
        self._visit(site)
        return site

    def _stored(self, output: Output, result: Traced, frame: Frame) -> Traced:
        if output.in_place:  # A cache may hold anything where it has not been written.
            return Traced(result.values, self._of_writes.get(output.tensor, CLEAN))
        if output.dtype not in (DType.F16, DType.BF16):
            return result
        values = cast(output.dtype, result.values)
        if not (np.isinf(values) & np.isfinite(result.values)).any():
            return result
        site = self._site(output.tensor, result.values, frame, output)
        passed = self._blame.of_term("sum", result, values)  # It overflows as a sum of one term would.
        return Traced(values, self._blame.of_total("sum", values, passed, site.elements))

    def _tags(self, site: Site, live: Mapping[Tensor, Traced]) -> Array:
        match tensor := site.tensor:
            case Input():
                return self._blame.of_argument(site.values, site.elements)
            case Compute(body=body):
                return self._expressions(site, site.grid, live)[body].tags
            case Ranking(body=body):
                tags = np.broadcast_to(self._expressions(site, site.grid, live)[body].tags, site.values.shape)
                return np.asarray(tags.min(-1, keepdims=True))
            case Reduce():
                return self._reduced(tensor, site, live)
            case Scatter():
                return self._scattered(tensor, site, live)
            case Update():
                return self._updated(tensor, site, live)
        raise AssertionError(type(tensor))

    def _reduced(self, tensor: Reduce, site: Site, live: Mapping[Tensor, Traced]) -> Array:
        total, over = site.values, tuple(range(len(tensor.axes), len(site.grid)))
        passed = self._blame.of_term(tensor.op, Traced(total), total)
        for block in blocks(site.grid, tensor.over):
            term = self._expressions(site, block, live)[tensor.body]
            for k, tags in enumerate(self._blame.of_term(tensor.op, term, np.expand_dims(total, over))):
                if tags is not CLEAN:
                    passed[k] = earliest([passed[k], np.broadcast_to(tags, lengths(block)).min(over)])
        return self._blame.of_total(tensor.op, total, passed, site.elements)

    def _scattered(self, tensor: Scatter, site: Site, live: Mapping[Tensor, Traced]) -> Array:
        total = site.values
        passed = [np.full(total.size, start) for start in self._blame.of_term("sum", Traced(total), total)]
        for positions, term in self._writes(tensor, site, live):
            for so_far, tags in zip(passed, self._blame.of_term("sum", term, total), strict=True):
                np.minimum.at(so_far, positions, tags)
        return self._blame.of_total("sum", total, [tags.reshape(total.shape) for tags in passed], site.elements)

    def _updated(self, tensor: Update, site: Site, live: Mapping[Tensor, Traced]) -> Array:
        tags = np.full(site.values.shape, live[tensor.base].tags)
        self._of_writes[tensor] = own = np.full(site.values.shape, self._of_writes.get(tensor.base, CLEAN))
        for positions, written in self._writes(tensor, site, live):
            tags.put(positions, written.tags)
            own.put(positions, written.tags)
        return tags

    def _writes(
        self, tensor: Scatter | Update, site: Site, live: Mapping[Tensor, Traced]
    ) -> Iterator[tuple[Array, Traced]]:
        """Yield the flat positions that are in range, with what is written there."""
        for block in blocks(site.grid, tensor.over):
            found = self._expressions(site, block, live)
            inside, position = destinations([found[i].values for i in tensor.indices], site.values.shape, block)
            parts = found[tensor.body].values, earliest([found[root].tags for root in site.roots])
            yield position[inside], Traced(*(np.broadcast_to(part, inside.shape)[inside] for part in parts))

    def _expressions(self, site: Site, block: Grid, live: Mapping[Tensor, Traced]) -> dict[Expr, Traced]:
        """Return the site's body and indices. Their parts are dropped after their last use."""
        found: dict[Expr, Traced] = {}
        last_reader = {operand: node for node in site.nodes for operand in node.operands if operand not in site.roots}
        for slot, node in enumerate(site.nodes):
            operands, own = [found[operand] for operand in node.operands], partial(site.points, slot, block)
            values = site.frame.node(node, block, [operand.values for operand in operands])
            if isinstance(node, Read):
                tags, inside = _tags_read(live[node.tensor], [index.values for index in operands])
                found[node] = Traced(values, self._blame.of_read(node, tags, inside, operands, own))
            else:
                found[node] = Traced(values, self._blame.of_node(node, values, operands, own))
            for operand in dict.fromkeys(node.operands):
                if last_reader.get(operand) is node:
                    del found[operand]
        return found


def _tags_read(source: Traced, indices: list[Array]) -> tuple[Array, Sequence[Array]]:
    """Return the tags at the indices, and where each index is in range."""
    inside = [(index >= 0) & (index < size) for index, size in zip(indices, source.values.shape, strict=True)]
    if source.tags is CLEAN:
        return CLEAN, inside
    tags = np.asarray(gather(source.tags, indices))
    for fits in inside:
        tags = np.where(fits, tags, CLEAN)
    return tags, inside


def _part(whole: Traced, at: tuple[int, ...]) -> Traced:
    return Traced(np.asarray(whole.values[at]), CLEAN if whole.tags is CLEAN else np.asarray(whole.tags[at]))


def _placed(whole: Traced, at: tuple[int, ...], part: Traced) -> Traced:
    """Write a part. The whole gets tags with the first part that has some."""
    whole.values[at] = part.values
    if part.tags is CLEAN:
        return whole
    tags = np.full(whole.values.shape, CLEAN) if whole.tags is CLEAN else whole.tags
    tags[at] = part.tags
    return Traced(whole.values, tags)
