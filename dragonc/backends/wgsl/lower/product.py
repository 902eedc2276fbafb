"""Lowers matrix products. Operands pass through workgroup memory in slices, and each thread sums a block."""

from collections.abc import Sequence

from dragonc.backends.wgsl.lower.address import WORD_BYTES, Address, contiguous_lane
from dragonc.backends.wgsl.lower.builder import Place, ThreadBuilder, Tile
from dragonc.backends.wgsl.lower.evaluate import Evaluator, values_in
from dragonc.backends.wgsl.lower.exchange import SLOTS, SharedTile
from dragonc.backends.wgsl.lower.layout import VECTOR, Layout, Spread, coalesced_layout, size_of
from dragonc.backends.wgsl.lower.layout_assignment import elements, lanes_of, loads_in
from dragonc.backends.wgsl.lower.packed import word_of
from dragonc.backends.wgsl.lower.thread_ir import Instruction, LibraryCall
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.scalars import TRUE, all_of, apply, promote
from dragonc.ir.traverse import substitute
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Load, MatMul


class _Operand:
    """One side of a product, seen through a window of `depth` positions of the summed lane.

    A *term* is what one multiplication takes from it: a float, or a word of four bytes.
    """

    def __init__(self, evaluator: Evaluator, statement: MatMul, expr: Expr, lane: Axis, depth: int) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._over, self.lane = statement.over, lane
        self._expr = _rounded(expr, statement.operand_type)
        self._per_term = WORD_BYTES if statement.operand_type is DType.I8 else 1
        self._window = Axis(self._over.name, depth, -1 - self._builder.serial())
        self.terms = Axis(self._over.name, depth // self._per_term, -1 - self._builder.serial())
        # Registers cannot be indexed, so a tile that lies in them is written whole, each part when its turn comes.
        self._in_registers = any(self._over in value.free for value in values_in(expr))
        self._layout = self._choose_layout()
        self.staged = self._in_terms(self._layout, self.terms)

    def _choose_layout(self) -> Layout:
        lanes = [self._over, self.lane]
        held = self._evaluator.held_layout([self._expr], lanes)
        if held is not None and held.spread(self._over).run >= self._per_term:
            return held
        loads = sorted(loads_in(self._expr), key=lambda load: -elements(lanes_of(load.indices)))
        found = (contiguous_lane(load.buffer, load.indices) for load in loads)
        first = next((lane for lane in found if lane is not None), self._over)
        window = {self._over: self._window}
        order = [window.get(lane, lane) for lane in sorted(lanes, key=lambda lane: lane is not first)]
        preferred_runs = {
            self._window: self._per_term,
            order[0]: VECTOR * (self._per_term if first is self._over else 1),
        }
        layout = coalesced_layout(order, preferred_runs, self._builder.threads)
        return layout.renamed({self._window: self._over}) if self._in_registers else layout

    def _in_terms(self, layout: Layout, terms: Axis) -> Layout:
        def counted(spread: Spread) -> Spread:
            return Spread(terms, min(spread.run // self._per_term, size_of(terms)), spread.threads, spread.stride)

        return Layout(tuple(spread if spread.lane is self.lane else counted(spread) for spread in layout.spreads))

    @property
    def slots(self) -> int:
        assert self.staged.vector is not None
        return elements(self.staged.lanes) // self.staged.vector.width

    def prepare(self) -> None:
        """Move the Values that it uses to where they will be needed."""
        for value in values_in(self._expr):
            self._evaluator.bring(value, self._layout)

    def stage(self, name: str, shared: SharedTile, turn: Expr) -> list[tuple[Expr, Instruction]]:
        """Return the instructions that write the slice `turn`, each with its condition."""
        builder, depth = self._builder, size_of(self.terms)
        if self._in_registers:
            tile = self._terms(self._expr, self._over)
        else:
            seen = substitute(self._expr, {self._over: turn * size_of(self._window) + self._window})
            # Loading ahead of the barrier lets the loads overlap the other threads' last slice.
            tile = builder.hold(name, self._terms(seen, self._window))
        along = next(lane for lane in tile.lanes if lane is not self.lane)
        vector = self.staged.vector
        assert vector is not None
        owns, puts = builder.owns(tile.layout), []
        for pack in tile.layout.packs(along if vector.lane is self.terms else self.lane, vector.width):
            position = builder.position(tile.layout, pack[0])
            own_turn, term = position[along].split(depth)
            due = apply("eq", turn, own_turn.expr) if self._in_registers else TRUE
            _, put = shared.put({self.lane: position[self.lane], self.terms: Address.of(term)}, tile.pack(pack))
            puts.append((all_of([owns, due]), put))
        return list(puts)

    def _terms(self, expr: Expr, along: Axis) -> Tile:
        tile = self._evaluator.tile(expr, self._layout)
        if self._per_term == 1:
            return tile
        words = Axis(along.name, size_of(along) // WORD_BYTES, -1 - self._builder.serial())

        def word(place: Place) -> Expr:
            first = place[words] * WORD_BYTES
            return word_of([tile.at({**place, along: first + byte}) for byte in range(WORD_BYTES)])

        return Tile.of(self._in_terms(self._layout, words), word)


def _rounded(expr: Expr, dtype: DType) -> Expr:
    exact = dtype in (DType.F32, DType.I8) or (isinstance(expr, Load) and expr.buffer.dtype is dtype)
    return promote(expr, dtype.kind) if exact else apply(dtype.value, expr)


def _sliced_operands(evaluator: Evaluator, statement: MatMul) -> list[_Operand]:
    """Return both operands, in the deepest slices that fit together."""
    sides = [(expr, next(iter(expr.free - {statement.over}))) for expr in (statement.left, statement.right)]
    depth = size_of(statement.over)
    while True:
        operands = [_Operand(evaluator, statement, expr, lane, depth) for expr, lane in sides]
        if sum(operand.slots for operand in operands) <= SLOTS:
            return operands
        depth //= 2


def lower_product(evaluator: Evaluator, statement: MatMul, sums: Tile | None = None) -> Tile:
    """`sums`, if given, are variables that hold the addend and that nothing else needs."""
    builder, result = evaluator.builder, statement.result
    if sums is None:
        addend = evaluator.tile(promote(statement.addend, result.kind), evaluator.layouts.of(result.free))
        sums = builder.hold(result.name, addend, mutable=True)
    operands = _sliced_operands(evaluator, statement)
    for operand in operands:
        operand.prepare()
    kind = statement.operand_type.kind
    shared_tiles = [
        SharedTile(builder, kind, o.staged, sums.layout, at)
        for o, at in zip(operands, (0, operands[0].slots), strict=True)
    ]
    terms = size_of(operands[0].terms)
    slices = size_of(statement.over) // (terms * (WORD_BYTES if kind is Kind.INT else 1))
    shape = " x ".join(f"{lane.size} {lane.name}" for lane in result.lanes)
    facts = {"name": result.name, "over": statement.over.name, "shape": shape, "block": sums.layout.registers}
    with builder.section("product", **facts), builder.repeat(f"{statement.over.name}_slice", slices) as turn:  # type: ignore[arg-type]
        staging = zip(("left", "right"), operands, shared_tiles, strict=True)
        builder.exchange([put for name, operand, shared in staging for put in operand.stage(name, shared, turn)])
        step = min(terms, VECTOR)
        with builder.repeat(f"{statement.over.name}_step", terms // step) as counter:
            at = [Address.of(counter * step + term) for term in range(step)]
            factors = [
                _read(builder, o, shared, sums.layout, at) for o, shared in zip(operands, shared_tiles, strict=True)
            ]
            _accumulate(builder, sums, *factors)
    return sums


def _read(
    builder: ThreadBuilder, operand: _Operand, shared: SharedTile, block: Layout, terms: Sequence[Address]
) -> list[Tile]:
    """Return, for each term, the operand's elements that a thread's block needs."""
    spread = block.spread(operand.lane)

    def element(offset: int, term: Address) -> Expr:
        return shared.read({operand.lane: builder.along(spread, offset), operand.terms: term})[1]

    return [Tile(Layout((spread,)), {(offset,): element(offset, term) for offset in spread.offsets}) for term in terms]


def _accumulate(builder: ThreadBuilder, sums: Tile, left: Sequence[Tile], right: Sequence[Tile]) -> None:
    def total(place: Place) -> Expr:
        factors = (side.at(place) for pair in zip(left, right, strict=True) for side in pair)
        return LibraryCall("add_products", (sums.at(place), *factors), sums.kind)

    builder.assign(sums, Tile.of(sums.layout, total))
