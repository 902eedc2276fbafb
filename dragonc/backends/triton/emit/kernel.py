"""Writes one kernel. A tile is computed in the outermost block that has all it needs, once for each orientation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from dragonc.backends.triton.emit import operations
from dragonc.backends.triton.emit.operations import ATOM, COMPARISON, KIND_TYPES, PRODUCT, SUM, UNARY
from dragonc.backends.triton.passes.descriptors import TmaTile, find_tma_tiles
from dragonc.backends.triton.passes.peephole import Intrinsic, with_cheaper_arithmetic
from dragonc.backends.triton.passes.prefetch import pipelines_all_loads, with_early_vectors
from dragonc.backends.triton.workarounds.accumulators import shares_an_accumulator
from dragonc.backends.triton.workarounds.alignment import Alignments
from dragonc.backends.triton.workarounds.lookalikes import Lookalikes
from dragonc.backends.triton.workarounds.waits import awaited_results
from dragonc.ir.dims import Dim, Shape, format_dim, never_negative, product, symbol_name
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Size
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import TRUE, is_const
from dragonc.ir.traverse import postorder, subexpressions, substitute
from dragonc.ir.types import I32_MAX, STORAGE_NAMES, DType, Kind
from dragonc.kernel_ir.kernel import (
    Buffer,
    For,
    Kernel,
    LaneReduce,
    Load,
    MatMul,
    Relabel,
    Role,
    Statement,
    Store,
    SwapPairs,
    TileValue,
    all_statements,
    expressions_of,
)
from dragonc.naming import Names

# An expression longer than this gets a name and a line of its own.
_LONGEST_INLINE = 56

Order = tuple[Axis, ...]


class Code(NamedTuple):
    text: str
    precedence: int = ATOM

    def inside(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    tiles: dict[tuple[Expr, Order], Code] = field(default_factory=dict)
    loads: dict[tuple[Expr, Order], str] = field(default_factory=dict)
    narrowed: dict[Store, str] = field(default_factory=dict)
    awaited: set[TileValue] = field(default_factory=set)


class KernelWriter:
    """`is_wide` says which buffers need 64-bit offsets. `functions` collects the helpers that the kernel calls."""

    def __init__(
        self, kernel: Kernel, macros: Any, names: Names, is_wide: Callable[[Buffer], bool], functions: set[str]
    ) -> None:
        kernel = with_cheaper_arithmetic(with_early_vectors(kernel))
        self.kernel, self.macros, self.names, self.is_wide, self.functions = kernel, macros, names, is_wide, functions
        self.buffers = list(dict.fromkeys(kernel.reads + kernel.writes))
        self.tma_tiles = find_tma_tiles(kernel)
        self.descriptors = list(dict.fromkeys(tma_tile.descriptor for tma_tile in self.tma_tiles.values()))
        self.parameters = [names.of(buffer, buffer.name) for buffer in self.buffers]
        self.parameters += [names.of(size, size) for size in kernel.sizes]
        self.parameters += [
            names.of(descriptor, f"{descriptor.buffer.name}_tma_tiles") for descriptor in self.descriptors
        ]
        loops = [statement for statement in all_statements(kernel.body) if isinstance(statement, For)]
        self.takes_stages = any(pipelines_all_loads(loop, kernel) for loop in loops)
        self.blocks = [_Block()]
        self.depths: dict[Expr, int] = {}
        self.values: dict[Expr, str] = {}
        self.alignments, self.lookalikes = Alignments(), Lookalikes(kernel)
        roots = [expr for statement in all_statements(kernel.body) for expr in expressions_of(statement)]
        self.uses = Counter([*roots, *(operand for part in subexpressions(*roots) for operand in part.operands)])

    def body(self) -> str:
        self.write_coordinates()
        self.write(self.kernel.body)
        return "\n".join(self.blocks[0].lines)

    def dim(self, dim: Dim) -> Code:
        signed = "({} // {})"
        if isinstance(dim, int) or not _has_signed_quotient(dim):
            text = format_dim(dim, lambda name: self.names.of(name, name), signed.format)
        else:
            self.functions.add("floordiv")
            text = format_dim(dim, lambda name: self.names.of(name, name), "floordiv({}, {})".format)
        return Code(
            text, ATOM if text.isdigit() or symbol_name(dim) else SUM if " + " in text or "-" in text else PRODUCT
        )

    def write_coordinates(self) -> None:
        grid, lines = self.kernel.grid, self.blocks[0].lines
        far = any(isinstance(dim, int) and dim > I32_MAX for buffer in self.buffers for dim in buffer.shape)
        program = "tl.program_id(0).to(tl.int64)" if far else "tl.program_id(0)"
        if len(grid) > 1:
            lines.append(f"{(name := self.names.fresh('program'))} = {program}")
            program = name
        for position, (coordinate, count) in enumerate(grid):
            faster = product(tuple(size for _, size in grid[position + 1 :]))
            text = program if faster == 1 else f"{program} // {self.dim(faster).inside(ATOM)}"
            lines.append(
                f"{self.define(coordinate)} = {text}{f' % {self.dim(count).inside(ATOM)}' if position else ''}"
            )
        self.far = far

    # --- Statements

    def define(self, value: TileValue) -> str:
        self.values[value] = name = self.names.fresh(value.name)
        self.depths[value] = len(self.blocks) - 1
        return name

    def write(self, statements: Sequence[Statement]) -> None:
        for _, run in groupby(statements, type):
            alike = list(run)
            stores = [statement for statement in alike if isinstance(statement, Store)]
            if len(stores) > 1:
                # Nothing moves past a store, so wide values would otherwise wait in registers for those before them.
                self.load_ahead([expr for store in stores for expr in expressions_of(store)])
                for store in filter(self.tma_tiles.__contains__, stores):
                    self.narrowed(store)
            for statement in alike:
                self.blocks[-1].lines.append(self.statement(statement))

    def statement(self, statement: Statement) -> str:
        match statement:
            case MatMul(result, left, right, over, addend, dtype):
                m, n = result.lanes
                operands = self.operand(left, (m, over), dtype), self.operand(right, (over, n), dtype)
                total = None if is_const(addend, 0) else self.full(addend, result.lanes)
                waits = result in self.blocks[-1].awaited
                self.functions.update(["finished"] * waits)
                return str(self.macros.product(self.define(result), *operands, total, dtype.value, waits))
            case LaneReduce(result, op, operand):
                order = self.order(operand)
                axes = [position for position, lane in enumerate(order) if lane not in result.lanes]
                function = f"reduce_{op}" if op != "sum" and operand.kind is Kind.FLOAT else f"tl.{op}"
                self.functions.add(function)
                tile = self.tile(operand, order)
                hides = self.lookalikes.is_mistaken(statement, order, in_loop=len(self.blocks) > 1)
                text = f"{tile.inside(SUM)} + 0.0" if hides else tile.text
                return str(self.macros.reduce(self.define(result), function, text, axes[::-1]))
            case Relabel(result, source, lanes):
                text = self.full(source, lanes)
                return f"{self.define(result)} = {text}"
            case SwapPairs(result, source, lane):
                order = (*(other for other in result.lanes if other is not lane), lane)
                self.functions.add("swap_pairs")
                pairs = (*(other.size for other in order[:-1]), lane.size // 2, 2)
                text = f"swap_pairs({self.tile(source, order).text}, {pairs})"
                return f"{self.define(result)} = {_permuted(text, order, result.lanes)}"
            case Store():
                return self.store(statement)
        return self.loop(statement)

    def loop(self, loop: For) -> str:
        start, stop = (self.bound(end, name_hint) for end, name_hint in ((loop.start, "first"), (loop.stop, "count")))
        for entry in loop.carried:
            initial = self.full(entry.initial, entry.inside.lanes)
            self.blocks[-1].lines.append(f"{self.define(entry.final)} = {initial}")
        products = [statement for statement in loop.body if isinstance(statement, MatMul)]
        self.blocks.append(_Block(awaited=awaited_results(loop, self.tma_tiles)))
        counter = self.define(loop.counter)
        for entry in loop.carried:
            self.values[entry.inside], self.depths[entry.inside] = self.values[entry.final], len(self.blocks) - 1
        if self.far:
            self.blocks[-1].lines.append(f"{(wide := self.names.fresh(counter))} = tl.cast({counter}, tl.int64)")
            self.values[loop.counter] = wide
        if loop.loads_first:
            used = [expr for statement in loop.body for expr in expressions_of(statement)]
            self.load_ahead([*used, *(entry.updated for entry in loop.carried)])
        self.load_ahead([entry.updated for entry in loop.carried if isinstance(entry.updated, Load)])
        self.write(loop.body)
        updates = [(self.values[e.inside], self.full(e.updated, e.inside.lanes)) for e in loop.carried]
        body = "\n".join(self.blocks.pop().lines)
        options = pipelines_all_loads(loop, self.kernel), shares_an_accumulator(loop)
        text = str(self.macros.loop(counter, start, stop, body, updates, *options))
        # Where a branch can skip a pipelined loop, ptxas 12.8 may read its products before it has waited for them.
        # Inside an explicit test, the wait comes before the paths meet.
        pipelined = any(product.operand_type.bits < 32 for product in products)
        if pipelined and not (isinstance(loop.start, Const) and isinstance(loop.stop, Const)):
            return str(self.macros.unless_empty(start, stop, text))
        return text

    def load_ahead(self, used: Sequence[Expr]) -> None:
        """A load cannot pass a store, so otherwise each would wait for memory in turn."""
        for part in subexpressions(*used):
            if isinstance(part, Load) and part.buffer.role is not Role.NUMBER and self.is_ready(part):
                self.load(part, self.order(part))

    def is_ready(self, expr: Expr) -> bool:
        return all(part in self.values for part in subexpressions(expr) if isinstance(part, TileValue))

    def bound(self, end: Expr, name_hint: str) -> str:
        code = self.tile(end, ())
        return code.text if _is_plain(end) else self.named(code, name_hint, len(self.blocks) - 1).text

    def store(self, store: Store) -> str:
        if tma_tile := self.tma_tiles.get(store):
            tile = _permuted(self.narrowed(store), self.order(*store.indices), tma_tile.lanes)
            return str(self.macros.store_tma_tile(*self.place_of(tma_tile), tile, tma_tile.descriptor.block))
        order = self.order(store.value, store.mask, *store.indices)
        pointer = self.pointer(store.buffer, store.indices, order, len(self.blocks) - 1)
        value = self.broadcast(store.value, order).text
        if isinstance(store.value, Const):
            value = self.full(store.value, ())
        mask = None if store.mask is TRUE else self.broadcast(store.mask, order).text
        if mask and isinstance(store.mask, Const):  # An atomic takes no Python bool.
            mask = self.full(store.mask, ())
        return str(self.macros.store(pointer, value, mask, store.accumulate))

    def narrowed(self, store: Store) -> str:
        known = self.blocks[-1].narrowed
        if store not in known:
            tile = self.full(store.value, self.order(*store.indices))
            code = Code(f"tl.cast({tile}, tl.{STORAGE_NAMES[store.buffer.dtype]})")
            known[store] = self.named(code, f"{store.buffer.name}_tma_tile", len(self.blocks) - 1).text
        return known[store]

    # --- Tiles

    def order(self, *exprs: Expr) -> Order:
        return tuple(lane for lane in self.kernel.lanes if any(lane in expr.free for expr in exprs))

    def depth(self, expr: Expr) -> int:
        if expr not in self.depths:
            for part in postorder([expr], lambda part: () if part in self.depths else part.operands):
                if part not in self.depths:
                    self.depths[part] = max([self.depths[operand] for operand in part.operands], default=0)
        return self.depths[expr]

    def named(self, code: Code, name_hint: str, depth: int) -> Code:
        if code.text.isidentifier():
            return code
        name = self.names.fresh(name_hint)
        self.blocks[depth].lines.append(f"{name} = {code.text}")
        return Code(name)

    def tile(self, expr: Expr, order: Order) -> Code:
        """The tile with just its own lanes, in the order that they have in `order`."""
        order = tuple(lane for lane in order if lane in expr.free)
        depth = self.depth(expr)
        known = self.blocks[depth].tiles
        if (expr, order) not in known:
            code = self.spell(expr, order)
            hoisted = depth < len(self.blocks) - 1 and bool(expr.free)
            if isinstance(expr, Apply | Intrinsic) and (
                self.uses[expr] > 1 or hoisted or len(code.text) > _LONGEST_INLINE
            ):
                code = self.named(code, self.kernel.labels.get(expr, ("mask", "index", "value")[expr.kind]), depth)
            known[expr, order] = code
        return known[expr, order]

    def broadcast(self, expr: Expr, order: Order) -> Code:
        """The tile, ready to combine with tiles over all of `order`."""
        code = self.tile(expr, order)
        if order and not expr.free and expr.kind is Kind.BOOL and not isinstance(expr, Const):
            # Triton's interpreter would spread a scalar comparison in the type of its operands.
            return Code(f"tl.where({code.text}, True, False)")
        if not expr.free or len(expr.free) == len(order):
            return code
        if not self.alignments.is_sound(expr):
            self.functions.add("unaligned")
            code = Code(f"unaligned({code.text})")
        return Code(f"{code.inside(ATOM)}[{', '.join(':' if lane in expr.free else 'None' for lane in order)}]")

    def full(self, expr: Expr, order: Order) -> str:
        """The tile as a Triton tensor of exactly the shape of `order`."""
        if not expr.free and (order or _is_plain(expr)):
            return f"tl.full({_shape(order)}, {self.tile(expr, ()).text}, {KIND_TYPES[expr.kind]})"
        text = self.broadcast(expr, order).text
        return text if len(expr.free) == len(order) else f"tl.broadcast_to({text}, {_shape(order)})"

    @any_depth
    def spell(self, expr: Expr, order: Order) -> Code:
        match expr:
            case Const(value):
                return Code(text := operations.literal(value), UNARY if text.startswith("-") else ATOM)
            case Size(dim):
                return self.dim(dim)
            case Axis(name, size):
                return self.named(Code(f"tl.arange(0, {size})"), self.kernel.labels.get(expr, f"{name}_lanes"), 0)
            case TileValue(lanes=lanes):
                return Code(_permuted(self.values[expr], lanes, order))
            case Load(buffer) if buffer.role is Role.NUMBER:
                name = self.names.of(buffer, buffer.name)
                return (
                    Code(f"{name} != 0", COMPARISON)
                    if expr.kind is Kind.BOOL
                    else Code(f"tl.cast({name}, {KIND_TYPES[expr.kind]})")
                )
            case Load(buffer):
                loaded = self.load(expr, order)
                narrow = buffer.dtype.bits < 32 and expr.kind is not Kind.BOOL
                return Code(f"{loaded}.to({KIND_TYPES[expr.kind]})" if narrow else loaded)
        if isinstance(expr, Intrinsic):
            self.functions.add(expr.function)
            return Code(f"{expr.function}({', '.join(self.broadcast(arg, order).text for arg in expr.args)})")
        assert isinstance(expr, Apply)
        return self.application(expr, order)

    def application(self, node: Apply, order: Order) -> Code:
        args = [self.broadcast(arg, order) for arg in node.args]
        spelled = operations.infix(node)
        # Python would evaluate an operation on numbers itself, by its own rules.
        needs_tensors = spelled is None and node.op not in ("where", "maximum", "minimum")
        for position, arg in enumerate(node.args):
            if _is_plain(arg) and (all(map(_is_plain, node.args)) or (needs_tensors and arg.kind is Kind.FLOAT)):
                args[position] = Code(self.full(arg, ()))
        may_wrap = node.op in ("add", "sub", "mul") and node.kind is Kind.INT and node.bounds.low is None
        may_wrap &= not self.far  # Its positions are 64 bits wide.
        if not node.free and (may_wrap or node.op == "not") and isinstance(node.args[0], TileValue | Apply):
            # On Triton's interpreter a loop's counter is a Python integer, which never wraps, and `~True` is -2.
            args[0] = Code(f"tl.cast({args[0].text}, {KIND_TYPES[node.kind]})")
        if spelled:
            symbol, precedence = spelled
            left = args[0].inside(precedence + (precedence == COMPARISON))
            return Code(f"{left} {symbol} {args[1].inside(precedence + 1)}", precedence)
        if node.op in ("neg", "not"):
            # Triton negates by subtracting from 0, which loses the sign of a zero.
            flip = "~" if node.op == "not" else "-" if node.kind is Kind.INT else "-1.0 * "
            return Code(f"{flip}{args[0].inside(ATOM)}", PRODUCT)
        text, function = operations.call(node)
        if function:
            self.functions.add(function)
        return Code(text.format(*(arg.text for arg in args)))

    def operand(self, expr: Expr, order: Order, dtype: DType) -> str:
        """A load goes to the matrix instruction as it lies in memory, so one copy serves both orientations."""
        if not isinstance(expr, Load):
            code = self.tile(expr, order)
            return code.text if dtype is DType.F32 else f"{code.inside(ATOM)}.to(tl.{STORAGE_NAMES[dtype]})"
        stored = (*(lane for index in expr.indices for lane in order if lane in index.free), *order)
        natural = tuple(dict.fromkeys(stored))
        text = _permuted(self.load(expr, natural), natural, order)
        return text if expr.buffer.dtype is dtype else f"{text}.to(tl.{STORAGE_NAMES[dtype]})"

    def load(self, load: Load, order: Order) -> str:
        """The name of the loaded tile, in the buffer's own type."""
        depth = self.depth(load)
        # Loads that differ only in what they call their lanes are one.
        known = self.blocks[depth].loads
        anonymous = {lane: Axis("", lane.size, position) for position, lane in enumerate(order)}
        # A Value keeps its own lanes, so a load that depends on one must keep its order too.
        key = (renamed := substitute(load, anonymous), () if renamed.free.isdisjoint(order) else order)
        if key not in known:
            if tma_tile := self.tma_tiles.get(load):
                text = _permuted(
                    str(self.macros.load_tma_tile(*self.place_of(tma_tile), _shape(tma_tile.lanes))),
                    tma_tile.lanes,
                    order,
                )
            else:
                pointer = self.pointer(load.buffer, load.indices, order, depth)
                text = str(
                    self.macros.load(pointer, None if load.mask is TRUE else self.broadcast(load.mask, order).text)
                )
            known[key] = self.names.fresh(f"{load.buffer.name}_{'tile' if order else 'value'}")
            self.blocks[depth].lines.append(f"{known[key]} = {text}")
        return known[key]

    def place_of(self, tma_tile: TmaTile) -> tuple[str, list[str]]:
        return self.names.of(tma_tile.descriptor, ""), [self.tile(start, ()).text for start in tma_tile.corner]

    def pointer(self, buffer: Buffer, indices: Sequence[Expr], order: Order, depth: int) -> str:
        """Scalar offsets come first, so that they are added once and not for each lane."""
        used = [pair for pair in zip(indices, buffer.strides, strict=True) if pair[1] != 0 and not is_const(pair[0], 0)]
        terms = [self.names.of(buffer, buffer.name)]
        for index, stride in sorted(used, key=lambda pair: len(pair[0].free)):
            code = self.broadcast(index, order)
            if self.is_wide(buffer) and stride != 1:
                code = Code(f"tl.cast({code.text}, tl.int64)")
            terms.append(
                code.inside(PRODUCT) if stride == 1 else f"{code.inside(PRODUCT)} * {self.dim(stride).inside(PRODUCT)}"
            )
        text = " + ".join(terms)
        if not all(any(lane in index.free for index, _ in used) for lane in order):
            text = f"{text} + tl.zeros({_shape(order)}, tl.int32)"
        return self.named(Code(text), f"{buffer.name}_at", depth).text if len(text) > _LONGEST_INLINE else text


def _is_plain(expr: Expr) -> bool:
    """Whether Triton may see a Python number here. It turns an integer argument of 1 into one too."""
    return isinstance(expr, Const | Size)


def _shape(order: Sequence[Axis]) -> str:
    sizes: Shape = tuple(lane.size for lane in order)
    return str(sizes)


def _permuted(text: str, have: Order, want: Order) -> str:
    if have == want:
        return text
    return f"tl.trans({text})" if len(have) == 2 else f"tl.permute({text}, {tuple(map(have.index, want))})"


def _has_signed_quotient(dim: Dim) -> bool:
    """Whether truncating division could be wrong for it, or could divide by 0."""
    quotients = (
        [] if isinstance(dim, int) else [a for monomial, _ in dim.terms for a in monomial if not isinstance(a, str)]
    )
    return any(not (never_negative(q.numerator) and never_negative(q.denominator - 1)) for q in quotients)
