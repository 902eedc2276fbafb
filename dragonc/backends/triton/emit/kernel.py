"""Writes the statements of one kernel.

A new kind of statement needs a case in `KernelWriter.statement`, which spells its operands with `tile`, `broadcast` or
`full`, and then hands its result to `define`, or its effect to `perform`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from dragonc.backends.triton.emit.code import (
    UNARY,
    Code,
    Line,
    block_text,
    loop_body,
    variables_in,
    without_needless_names,
)
from dragonc.backends.triton.emit.expressions import Block, ExpressionWriter, ModuleContext, Order, permuted, shape_of
from dragonc.backends.triton.passes.descriptors import Descriptor
from dragonc.backends.triton.passes.halving import sums_by_halves
from dragonc.backends.triton.passes.pairs import pairs_of
from dragonc.backends.triton.passes.peephole import with_cheaper_arithmetic
from dragonc.backends.triton.passes.prefetch import pipelines_all_loads, with_early_vectors
from dragonc.backends.triton.workarounds.accumulators import shares_an_accumulator
from dragonc.backends.triton.workarounds.lookalikes import Lookalikes
from dragonc.backends.triton.workarounds.waits import awaited_results
from dragonc.ir.analysis.affine import unit
from dragonc.ir.dims import Poly, product
from dragonc.ir.nodes import Const, Expr, Size
from dragonc.ir.scalars import TRUE, identity, is_const
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import STORAGE_NAMES, DType, Kind
from dragonc.kernel_ir.kernel import (
    Barrier,
    Buffer,
    Carried,
    For,
    Kernel,
    LaneReduce,
    LaneScan,
    Load,
    MatMul,
    Relabel,
    Role,
    Statement,
    Store,
    SwapPairs,
    TileValue,
    expressions_of,
)
from dragonc.naming import Names

# A kernel takes buffers, then sizes by their symbols, then descriptors, then strides that are multiples of 16.
KernelParameter = Buffer | str | Descriptor | Poly


@dataclass(frozen=True)
class KernelSource:
    """`parameters` are those that `body` uses, with their names. With `takes_stages`, `num_stages` follows them.

    `roles` defines the functions that a kernel with specialised warps starts.
    """

    parameters: dict[KernelParameter, str]
    takes_stages: bool
    body: str
    roles: str = ""


def write_kernel(kernel: Kernel, context: ModuleContext, names: Names) -> KernelSource:
    return KernelWriter(with_cheaper_arithmetic(with_early_vectors(kernel)), context, names).source()


class KernelWriter(ExpressionWriter):
    def __init__(self, kernel: Kernel, context: ModuleContext, names: Names) -> None:
        super().__init__(kernel, context, names)
        self.lookalikes = Lookalikes(kernel)
        self.takes_stages = False
        self.awaited: set[TileValue] = set()
        self.carried: set[Expr] = set()
        self.narrowed: dict[Store, str] = {}

    def source(self) -> KernelSource:
        kernel = self.kernel
        sizes = {size: self.names.of(size, size) for size in kernel.sizes}
        parameters: dict[KernelParameter, str] = {b: self.parameter(b) for b in kernel.reads + kernel.writes}
        parameters.update(sizes.items())
        for descriptor in self.descriptors():
            parameters[descriptor] = self.names.of(descriptor, f"{descriptor.buffer.name}_desc")
        self.write_coordinates()
        self.write_body()
        body = block_text(without_needless_names([*self.sizes.definitions, *self.blocks[0].lines]))
        parameters.update(self.stride_parameters.items())
        used = set(variables_in(body))
        return KernelSource({key: name for key, name in parameters.items() if name in used}, self.takes_stages, body)

    def descriptors(self) -> list[Descriptor]:
        return [tma_tile.descriptor for tma_tile in self.tma_tiles.values()]

    def write_body(self) -> None:
        self.write(self.kernel.body)

    def write_coordinates(self) -> None:
        grid = self.kernel.grid
        program = "tl.program_id(0).to(tl.int64)" if self.has_wide_positions else "tl.program_id(0)"
        if len(grid) > 1:
            program = self.assign(program, "program", 0).text
        for position, (coordinate, count) in enumerate(grid):
            faster = product(tuple(size for _, size in grid[position + 1 :]))
            text = program if faster == 1 else f"{program} // {self.sizes.spell(faster).inside(UNARY)}"
            self.define(coordinate, f"{text} % {self.sizes.spell(count).inside(UNARY)}" if position else text)

    def define(self, value: TileValue, text: str) -> None:
        self.bind(value, self.named(Code(text), self.hints.of(value), self.innermost))

    def bind(self, value: TileValue, code: Code) -> None:
        self.values[value], self.depths[value] = code, self.innermost

    def perform(self, text: str) -> None:
        self.blocks[-1].lines.append(Line(str(text)))

    def write(self, statements: Sequence[Statement]) -> None:
        for _, run in groupby(statements, type):
            alike = list(run)
            stores = [statement for statement in alike if isinstance(statement, Store)]
            if len(stores) > 1:
                # Nothing moves past a store, so wide values would otherwise wait in registers for those before them.
                self.load_ahead([expr for store in stores for expr in expressions_of(store)])
                self.narrowed = {store: self.narrow(store) for store in stores if store in self.tma_tiles}
            for statement in alike:
                self.statement(statement)
            self.narrowed = {}

    def statement(self, statement: Statement) -> None:
        match statement:
            case MatMul(result, left, right, over, addend, dtype):
                m, n = result.lanes
                operands = self.matrix_operand(left, (m, over), dtype), self.matrix_operand(right, (over, n), dtype)
                total = None if is_const(addend, 0) else self.full(addend, result.lanes)
                text = str(self.macros.product(*operands, total, dtype.value))
                self.define(result, self.call("finished", text).text if result in self.awaited else text)
            case LaneReduce(result):
                self.define(result, self.reduction(statement))
            case LaneScan(result):
                self.define(result, self.scan(statement))
            case Barrier():
                self.perform("tl.debug_barrier()")
            case Relabel(result, source, lanes):
                self.define(result, self.full(source, lanes))
            case SwapPairs(result, source, lane):
                order = (*(other for other in result.lanes if other is not lane), lane)
                pairs = (*shape_of(order[:-1]), lane.size // 2, 2)
                swapped = self.call("swap_pairs", self.tile(source, order).text, pairs)
                self.define(result, permuted(swapped.text, order, result.lanes))
            case Store():
                self.perform(self.store(statement))
            case For():
                self.perform(self.loop(statement))

    def reduction(self, reduction: LaneReduce) -> str:
        result, op, operand = reduction.result, reduction.op, reduction.operand
        order = self.order(operand)
        code = self.tile(operand, order)
        if self.lookalikes.is_mistaken(reduction, order, in_loop=self.innermost > 0):
            code = self.call("disguised", code.text)
        function = f"reduce_{op}" if op != "sum" and operand.kind is Kind.FLOAT else f"tl.{op}"
        shape = [lane.size for lane in order if isinstance(lane.size, int)]
        for axis in reversed([position for position, lane in enumerate(order) if lane not in result.lanes]):
            if op == "sum" and axis == len(order) - 1 and sums_by_halves(self.kernel, shape):
                halves = (*shape[:-1], *[2] * (shape[-1].bit_length() - 1))
                code = self.call("sum_by_halves", code.text, halves, axis)
            else:
                code = self.call(function, code.text, f"axis={axis}")
        return code.text

    def scan(self, scan: LaneScan) -> str:
        """Triton's own reverse scan passes every element between threads, so a reverse one flips its tiles."""
        step, order, kind = scan.step, scan.result.lanes, scan.result.kind
        op, axis, position = step.op, order.index(scan.lane), self.broadcast(scan.lane, order).text
        parts = {"": step.offset, "_scaled": step.scale, "_reset": step.keeps}
        if step.keeps is TRUE:
            del parts["_reset"]
        if step.scale is unit(op, kind):
            del parts["_scaled"]
        elif op == "sum" and is_const(step.offset, 0) and step.keeps is TRUE:  # An infinite factor must meet no 0.
            op, parts = "product", {"": step.scale}

        def oriented(text: str) -> str:
            return self.call("flipped", text, position, axis).text if scan.reverse else text

        arguments = [self.broadcast(scan.initial, order).text, *(oriented(self.full(p, order)) for p in parts.values())]
        if scan.exclusive:
            # Adding -0.0 changes no float, so a compiler drops it.
            nothing = Const(-0.0) if (op, kind) == ("sum", Kind.FLOAT) else identity(step.op, kind)
            arguments.append("1" if op == "product" else self.tile(nothing, ()).text)
        self.context.functions.update({"max": ["maximum"], "min": ["minimum"]}.get(op, []))
        name = f"scan_{op}{''.join(parts)}{'_before' * scan.exclusive}"
        return oriented(self.call(name, *arguments, position, axis).text)

    # --- Loops

    def loop(self, loop: For) -> str:
        start, stop = map(self.bound, (loop.start, loop.stop))
        variables = [self.start_carrying(entry) for entry in loop.carried]
        self.blocks.append(Block())
        counter = self.variable(self.hints.of(loop.counter), self.innermost)
        self.bind(loop.counter, Code(counter, may_be_number=True))
        if self.has_wide_positions:
            self.bind(loop.counter, self.assign(f"tl.cast({counter}, tl.int64)", f"{counter}_i64", self.innermost))
        for entry in loop.carried:
            self.bind(entry.inside, self.values[entry.final])
        self.iteration(loop)
        updated = [self.full(entry.updated, entry.inside.lanes) for entry in loop.carried]
        body = block_text(loop_body(self.leave_block(), list(map(Line, updated, variables))))
        return self.loop_text(loop, counter, start, stop, body)

    def iteration(self, loop: For) -> None:
        self.awaited |= awaited_results(loop)
        if loop.loads_first:
            used = [expr for statement in loop.body for expr in expressions_of(statement)]
            self.load_ahead([*used, *(entry.updated for entry in loop.carried)])
        self.load_ahead([entry.updated for entry in loop.carried if isinstance(entry.updated, Load)])
        self.write(loop.body)

    def loop_text(self, loop: For, counter: str, start: str, stop: str, body: str) -> str:
        is_staged = pipelines_all_loads(loop, self.kernel)
        self.takes_stages |= is_staged
        text = str(self.macros.loop(counter, start, stop, body, is_staged, shares_an_accumulator(loop), loop.is_rare))
        # Where a branch can skip a pipelined loop, ptxas 12.8 may read its products before it has waited for them.
        # Inside an explicit test, the wait comes before the paths meet.
        pipelined = any(isinstance(inner, MatMul) and inner.operand_type is not DType.F32 for inner in loop.body)
        if pipelined and not (isinstance(loop.start, Const) and isinstance(loop.stop, Const)):
            return str(self.macros.unless_empty(start, stop, text))
        return text

    def bound(self, end: Expr) -> str:
        code = self.tile(end, ())
        return code.text if isinstance(end, Const | Size) else self.named(code, self.hints.of(end), self.innermost).text

    def start_carrying(self, entry: Carried) -> str:
        """Return the variable of a carried value. It goes on with that of another loop, if nothing else reads that."""
        initial, text = entry.initial, self.full(entry.initial, entry.inside.lanes)
        is_spent = initial in self.carried and self.uses[initial] == 1 and self.depths[initial] == self.innermost
        if not (is_spent and text.isidentifier()):
            text = self.assign(text, self.hints.of(entry.final), self.innermost).text
        self.bind(entry.final, Code(text, may_be_number=not entry.final.lanes))
        self.carried.update((entry.inside, entry.final))
        return text

    def leave_block(self) -> list[Line]:
        """Names are free again only after an outermost loop, since a later tile may be hoisted above an inner one."""
        block = self.blocks.pop()
        if self.innermost:
            self.blocks[-1].names += block.names
        else:
            self.names.release(block.names)
        return block.lines

    def load_ahead(self, used: Sequence[Expr]) -> None:
        """A load cannot pass a store, so otherwise each would wait for memory in turn."""
        for part in subexpressions(*used):
            if isinstance(part, Load) and part.buffer.role is not Role.NUMBER and self.is_ready(part):
                self.load(part, self.order(part))

    def is_ready(self, expr: Expr) -> bool:
        return all(part in self.values for part in subexpressions(expr) if isinstance(part, TileValue))

    # --- Stores

    def store(self, store: Store) -> str:
        if tma_tile := self.tma_tiles.get(store):
            tile = permuted(self.narrowed.get(store) or self.narrow(store), self.order(*store.indices), tma_tile.lanes)
            shapes = tma_tile.descriptor.block, shape_of(tma_tile.lanes)
            return str(self.macros.store_tma_tile(*self.place_of(tma_tile), tile, *shapes))
        order = self.order(store.value, store.mask, *store.indices)
        pointer = self.pointer(store.buffer, store.indices, order, self.innermost)
        value = self.copied(store, order) or self.broadcast(store.value, order).text
        if isinstance(store.value, Const):
            value = self.full(store.value, ())
        mask = None if store.mask is TRUE else self.condition(store.mask, order).text
        if mask and isinstance(store.mask, Const):  # An atomic takes no Python bool.
            mask = self.full(store.mask, ())
        return str(self.macros.store(pointer, value, mask, store.accumulate))

    def copied(self, store: Store, order: Order) -> str | None:
        """Return the name of a whole loaded tile that is stored in the type that it has, and so is never widened."""
        value = store.value
        if not isinstance(value, Load) or value.buffer.role is Role.NUMBER or len(value.free) < len(order):
            return None
        return self.load(value, order) if value.buffer.dtype is store.buffer.dtype and not pairs_of(value) else None

    def narrow(self, store: Store) -> str:
        """Return the name of the stored tile in the buffer's own type, which a descriptor needs."""
        order, buffer = self.order(*store.indices), store.buffer
        if name := self.copied(store, order):
            return name
        text = self.full(store.value, order)
        if buffer.dtype is not DType.F32:
            text = f"tl.cast({text}, tl.{STORAGE_NAMES[buffer.dtype]})"
        return self.named(Code(text), f"{buffer.name}_{buffer.dtype.value}", self.innermost).text
