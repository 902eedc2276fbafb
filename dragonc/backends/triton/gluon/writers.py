"""Writes the two roles of a kernel with specialised warps, and the function that starts them.

Gluon wants a layout for every tile. Here it follows from the lanes: a matrix lies as the result of a product of its
width does, and a vector as one row or column of that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from dragonc.backends.templates import templates
from dragonc.backends.triton.emit.code import ATOM, SUM, Code, variables_in
from dragonc.backends.triton.emit.expressions import ModuleContext, Order
from dragonc.backends.triton.emit.kernel import KernelSource, KernelWriter
from dragonc.backends.triton.emit.operations import KIND_TYPES
from dragonc.backends.triton.gluon.overlap import LeftOperand
from dragonc.backends.triton.gluon.protocol import CONSUMERS, Await, Protocol, Receive, Release, Ring, SharedTile, Step
from dragonc.backends.triton.passes.descriptors import Descriptor
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.scalars import is_const
from dragonc.ir.traverse import subexpressions
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.kernel import For, Kernel, LaneReduce, Load, MatMul, Relabel, Statement, Store, TileValue
from dragonc.naming import Names

# What templates/triton/rings.py.j2 defines or imports for kernels.
ROLE_NAMES = (
    "gl", "gluon", "hopper", "tma", "COLUMN", "matrix_layout", "row_layout", "as_column", "across", "as_left_operand",
    "as_matrix", "as_vector", "allocate_tiles", "allocate_ring", "start_store", "send", "receive", "release",
    "still_needed",
)  # fmt: skip


def write_roles(kernel: Kernel, context: ModuleContext, new_names: Callable[[], Names], name: str) -> KernelSource:
    """The functions of the roles are called after `name`."""
    protocol, macros = Protocol(kernel), _macros()
    consumer, producer = (
        _ConsumerWriter(protocol, context, new_names()),
        _ProducerWriter(protocol, context, new_names()),
    )
    sources = {f"{name}_consumer": consumer.source(), f"{name}_producer": producer.source()}
    parameters = {key: own for source in sources.values() for key, own in source.parameters.items()}
    rings = [(consumer.ring(r), parameters[r.descriptor], r.depth, r.parts) for r in protocol.rings]
    stages = [(consumer.stage(s), parameters[protocol.shared[s].descriptor]) for s in protocol.staged_stores]
    roles = [
        (role, [*source.parameters.values(), *(n for n, *_ in rings + stages if n in variables_in(source.body))])
        for role, source in sources.items()
    ]
    context.functions.add("allocate_ring")
    functions = [
        macros.role(role, arguments, half, sources[role].body)
        for (role, arguments), half in zip(roles, (consumer.half, None), strict=True)
    ]
    return KernelSource(parameters, False, str(macros.start_roles(rings, stages, *roles)), "\n\n\n".join(functions))


def _macros() -> Any:
    return templates("triton").get_template("roles.j2").module


def _left_operand(tile: str, dtype: DType, columns: object) -> str:
    return f"as_left_operand({tile}.to(tl.{STORAGE_NAMES[dtype]}), {columns})"


class _RoleWriter(KernelWriter):
    def __init__(self, protocol: Protocol, context: ModuleContext, names: Names) -> None:
        super().__init__(protocol.kernel, context, names)
        self.protocol, self.row, self.roles = protocol, protocol.row, _macros()
        self.tma_tiles = protocol.tma_tiles

    def descriptors(self) -> list[Descriptor]:
        return [tile.descriptor for tile in self.protocol.shared.values()]

    def descriptor(self, tile: SharedTile) -> str:
        return self.names.of(tile.descriptor, f"{tile.descriptor.buffer.name}_desc")

    def ring(self, ring: Ring) -> str:
        return self.names.of(ring, f"{ring.descriptor.buffer.name}_ring")

    def count(self, ring: Ring) -> str:
        """Return the variable that counts the tiles which have gone through the ring."""
        return self.names.of((ring, "count"), f"{ring.descriptor.buffer.name}_count")

    def corner(self, tile: SharedTile, half: str) -> list[str]:
        starts = [self.tile(start, ()) for start in tile.corner]
        if (axis := tile.split_axis) is not None and half != "0":
            offset = str(tile.descriptor.block[axis]) + ("" if half == "1" else f" * {half}")
            starts[axis] = Code(f"{starts[axis].inside(SUM)} + {offset}")
        return [start.text for start in starts]

    def write_body(self) -> None:
        for ring in self.protocol.rings:
            self.ring(ring)  # Both roles must give it the same name.
        for ring in self.protocol.rings:
            self.perform(f"{self.count(ring)} = 0")
        self.write_steps(self.protocol.steps[None])

    def iteration(self, loop: For) -> None:
        self.write_steps(self.protocol.steps[loop.counter])

    def write_steps(self, steps: Sequence[Step]) -> None:
        raise NotImplementedError

    def loop_text(self, loop: For, counter: str, start: str, stop: str, body: str) -> str:
        return str(self.macros.loop(counter, start, stop, body))

    def filled(self, value: str, kind_type: str, order: Order) -> str:
        return f"gl.full((), {value}, {kind_type})"


class _ProducerWriter(_RoleWriter):
    def write_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Receive):
                corners = [self.corner(step.tile, str(half)) for half in range(step.tile.parts)]
                ring, count = self.ring(step.ring), self.count(step.ring)
                self.perform(self.roles.send(ring, count, self.descriptor(step.tile), corners))
            elif isinstance(step, For):
                self.statement(replace(step, carried=()))


class _ConsumerWriter(_RoleWriter):
    def __init__(self, protocol: Protocol, context: ModuleContext, names: Names) -> None:
        super().__init__(protocol, context, names)
        self.half = names.fresh("half")
        self.buffers: dict[SharedTile, str] = {}
        self.received: dict[Load, str] = {}
        # For each running product: its name, and then that of a left operand whose registers it is still reading.
        self.running: dict[TileValue, list[str]] = {}
        # By depth, the left operands that the loop which is being written there keeps in registers.
        self.hoisted: dict[int, dict[str, str]] = {}

    def stage(self, store: Store) -> str:
        return self.names.of(store, f"{store.buffer.name}_stages")

    def write_body(self) -> None:
        super().write_body()
        if self.protocol.staged_stores:
            self.perform("tma.store_wait(0)")

    def iteration(self, loop: For) -> None:
        # No wait lets a load pass, so those that the consumer makes itself start first.
        parts = [part for s in loop.body if not isinstance(s, For) for part in self.protocol.in_registers(s)]
        own = [part for part in parts if isinstance(part, Load) and len(part.free) < 2]
        self.load_ahead([load for load in own if self.protocol.shared.keys().isdisjoint(subexpressions(load))])
        super().iteration(loop)

    def write_steps(self, steps: Sequence[Step]) -> None:
        for is_staged, run in groupby(steps, lambda step: isinstance(step, Store) and step in self.protocol.shared):
            if is_staged:
                self.copy_out([step for step in run if isinstance(step, Store)])
                continue
            for step in run:
                if isinstance(step, Receive):
                    self.receive(step)
                elif isinstance(step, Release):
                    self.perform(self.roles.release([(self.ring(ring), self.count(ring)) for ring in step.rings]))
                elif isinstance(step, Await):
                    self.wait(step)
                else:
                    self.statement(step)

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, MatMul):
            self.start(statement)
        elif isinstance(statement, LaneReduce):
            self.define(statement.result, f"as_column({self.reduction(statement)})")
        elif isinstance(statement, Relabel):  # A line of its own keeps its arithmetic ahead of the next wait.
            text, result = self.full(statement.source, statement.lanes), statement.result
            self.bind(result, self.assign(text, self.hints.of(result), self.innermost))
        else:
            super().statement(statement)
            for operand in self.hoisted.pop(self.innermost, {}).values():
                self.perform(f"still_needed({operand})")

    # --- Layouts

    def shape(self, order: Sequence[Axis]) -> tuple[object, ...]:
        return tuple(lane.size // CONSUMERS if lane is self.row else lane.size for lane in order)

    def layout(self, order: Order) -> str:
        if len(order) == 2:
            return f"matrix_layout({order[1].size})"
        return "COLUMN" if order[0] is self.row else f"row_layout({order[0].size})"

    def lane_numbers(self, lane: Axis) -> str:
        (size,) = self.shape([lane])
        return f"{self.half} * {size} + " * (lane is self.row) + f"gl.arange(0, {size}, {self.layout((lane,))})"

    def filled(self, value: str, kind_type: str, order: Order) -> str:
        if not order:
            return super().filled(value, kind_type, order)
        return f"gl.full({self.shape(order)}, {value}, {kind_type}, {self.layout(order)})"

    def full(self, expr: Expr, order: Order) -> str:
        if isinstance(expr, LeftOperand):
            return _left_operand(self.full(expr.tile, order), expr.dtype, expr.columns)
        return super().full(expr, order)

    def expanded(self, code: Code, lanes: frozenset[Axis], order: Order) -> Code:
        if self.row in lanes:
            return Code(f"across({code.text}, {order[1].size})")
        return super().expanded(code, lanes, order)

    def repeated_pointer(self, text: str, order: Order) -> str:
        return f"{text} + {self.filled('0', 'tl.int32', order)}"

    # --- Shared memory

    def view(self, buffer: str, access: Load | Store, order: Order) -> str:
        is_turned = self.tma_tiles[access].lanes != order
        return f"{buffer}.permute((1, 0))" if is_turned else buffer

    def receive(self, step: Receive) -> None:
        half = self.half if step.tile.parts > 1 else "0"
        name = self.variable(f"{step.ring.descriptor.buffer.name}_shared", self.innermost)
        view = "as_vector" if step.ring.descriptor.row_axis is None else "as_matrix"
        self.perform(f"{name} = {view}(receive({self.ring(step.ring)}, {self.count(step.ring)}, {half}))")
        self.buffers[step.tile] = name
        for load in step.loads:
            order = self.order(load)
            text = f"{self.view(name, load, order)}.load({self.layout(order)})"
            self.received[load] = self.assign(text, self.hints.of(load), self.innermost).text

    def load(self, load: Load, order: Order) -> str:
        return self.received[load] if load in self.protocol.shared else super().load(load, order)

    def paired_load(self, load: Load, order: Order) -> None:
        """A vector's neighbours lie in other threads here."""

    def copy_out(self, stores: Sequence[Store]) -> None:
        copies = []
        for store in stores:
            tile, stage = self.protocol.shared[store], f"{self.stage(store)}.index({self.half})"
            view = self.view(f"as_matrix({stage})", store, self.order(*store.indices))
            copies.append((self.narrow(store), view, stage, self.descriptor(tile), self.corner(tile, self.half)))
        self.perform(self.roles.copy_out(copies))

    # --- Products

    def start(self, product: MatMul) -> None:
        row, column = lanes = product.result.lanes
        right = self.operand(product.right, (product.over, column))
        if self.protocol.is_direct(product.left, product):
            left, reading = self.operand(product.left, (row, product.over)), []
        else:
            left = self.operand_in_registers(product)
            reading = [left] * (self.depth(product.left) == self.innermost)
        adds = not is_const(product.addend, 0)
        total = self.full(product.addend, lanes) if adds else self.filled("0.0", KIND_TYPES[product.result.kind], lanes)
        name = self.variable(f"{self.hints.of(product.result)}_running", self.innermost)
        self.perform(self.roles.start_product(name, left, right, total, adds))
        self.running[product.result] = [name, *reading]

    def operand(self, side: Expr, order: Order) -> str:
        assert isinstance(side, Load)
        return self.view(self.buffers[self.protocol.shared[side]], side, order)

    def operand_in_registers(self, product: MatMul) -> str:
        left, order = product.left, (self.row, product.over)
        code = Code(self.load(left, order)) if isinstance(left, Load) else self.tile(left, order)
        text = _left_operand(code.inside(ATOM), product.operand_type, product.result.lanes[1].size)
        own = self.hoisted.setdefault(self.depth(left), {}) if self.depth(left) < self.innermost else {}
        if text not in own:
            own[text] = self.assign(text, f"{self.hints.of(left)}_operand", self.depth(left)).text
        return own[text]

    def wait(self, step: Await) -> None:
        waited, names = [], []
        for product in step.products:
            running, *operands = self.running.pop(product.result)
            self.bind(product.result, Code(name := self.variable(self.hints.of(product.result), self.innermost)))
            waited += [running, *operands]
            names += [name, *operands]
        self.perform(self.roles.wait(names, step.running, waited))
