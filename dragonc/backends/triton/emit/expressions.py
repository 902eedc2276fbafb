"""Spells the tiles of a kernel. Each is computed in the outermost block that has all it needs, once an orientation."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dragonc.backends.triton.emit import operations
from dragonc.backends.triton.emit.code import ATOM, COMPARISON, PRODUCT, UNARY, Code, Line, Placement
from dragonc.backends.triton.emit.hints import NameHints
from dragonc.backends.triton.emit.operations import KIND_TYPES
from dragonc.backends.triton.emit.sizes import SizeHints, SizeWriter, floor_operator
from dragonc.backends.triton.passes.descriptors import TmaTile, find_tma_tiles
from dragonc.backends.triton.passes.pairs import pairs_of
from dragonc.backends.triton.passes.peephole import Intrinsic
from dragonc.backends.triton.workarounds.alignment import Alignments
from dragonc.ir.dims import Dim, Poly, Quotient, is_multiple, never_negative
from dragonc.ir.nodes import Apply, Axis, Const, Expr, Size
from dragonc.ir.recursion import any_depth
from dragonc.ir.scalars import TRUE, is_const
from dragonc.ir.traverse import postorder, subexpressions, substitute
from dragonc.ir.types import I32_MAX, STORAGE_NAMES, DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Kernel, Load, Role, TileValue, all_statements, expressions_of
from dragonc.kernel_ir.repeats import SHORTEST_RUN, repeats_in
from dragonc.naming import Names

# An expression longer than this gets a name and a line of its own.
_LONGEST_INLINE = 56
# Triton turns any number among the operands of these into a tensor itself.
_TAKE_NUMBERS = ("where", "maximum", "minimum")
_CONVERSIONS = ("to_float", "to_int")
# Triton compiles in whether an integer argument is a multiple of this.
_TRACKED_MULTIPLE = 16

Order = tuple[Axis, ...]


@dataclass(frozen=True)
class ModuleContext:
    """What the kernels of one op share. `functions` collects the helper functions that they call."""

    macros: Any
    functions: set[str]
    size_hints: SizeHints
    counters: tuple[str, ...]  # Those of the host's loops.
    is_wide: Callable[[Buffer], bool]  # Whether a buffer needs 64-bit offsets.


@dataclass
class Block:
    """The kernel's top level or a loop's body, with what has been computed in it and the names that this took."""

    lines: list[Line] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    tiles: dict[tuple[Expr, Order], Code] = field(default_factory=dict)
    loads: dict[tuple[Expr, Order], str] = field(default_factory=dict)
    elementwise_loads: set[tuple[Expr, Order]] = field(default_factory=set)
    conversions: dict[str, Code] = field(default_factory=dict)


class ExpressionWriter:
    def __init__(self, kernel: Kernel, context: ModuleContext, names: Names) -> None:
        self.kernel, self.context, self.macros, self.names = kernel, context, context.macros, names
        self.tma_tiles = find_tma_tiles(kernel)
        self.hints, self.alignments = NameHints(kernel), Alignments()
        self.sizes = SizeWriter(names, self.divide_sizes, context.size_hints, context.counters)
        shapes = (buffer.shape for buffer in kernel.reads + kernel.writes)
        self.has_wide_positions = any(isinstance(dim, int) and dim > I32_MAX for shape in shapes for dim in shape)
        self.wide_strides: dict[Poly, str] = {}
        self.stride_parameters: dict[Poly, str] = {}
        self.blocks = [Block()]
        self.depths: dict[Expr, int] = {}
        self.values: dict[Expr, Code] = {}
        roots = [expr for statement in all_statements(kernel.body) for expr in expressions_of(statement)]
        self.uses = Counter([*roots, *(operand for part in subexpressions(*roots) for operand in part.operands)])

    def call(self, function: str, *arguments: object) -> Code:
        """Call a function of Triton, or a helper, which the module then defines."""
        self.context.functions.add(function)
        return Code(f"{function}({', '.join(map(str, arguments))})")

    def divide_sizes(self, quotient: Quotient, numerator: Code, denominator: Code) -> Code:
        """Triton's `//` truncates, and is undefined for a denominator of 0."""
        if never_negative(quotient.numerator) and never_negative(quotient.denominator - 1):
            return floor_operator(numerator, denominator)
        return self.call("floordiv", numerator.text, denominator.text)

    # --- Names

    @property
    def innermost(self) -> int:
        return len(self.blocks) - 1

    def variable(self, name_hint: str, depth: int) -> str:
        self.blocks[depth].names.append(name := self.names.fresh(name_hint))
        return name

    def assign(self, text: str, name_hint: str, depth: int, placement: Placement = Placement.HERE) -> Code:
        self.blocks[depth].lines.append(Line(text, name := self.variable(name_hint, depth), placement))
        return Code(name)

    def named(self, code: Code, name_hint: str, depth: int) -> Code:
        return code if code.text.isidentifier() else self.assign(code.text, name_hint, depth)

    def converted(self, text: str, name_hint: str, depth: int) -> Code:
        """Return a conversion, which gets a name if it turns out to be needed more than once."""
        known = self.blocks[depth].conversions
        if text not in known:
            known[text] = self.assign(text, name_hint, depth, Placement.ONLY_IF_SHARED)
        return known[text]

    # --- Shapes, which Gluon spells in its own way

    def shape(self, order: Sequence[Axis]) -> tuple[object, ...]:
        return shape_of(order)

    def lane_numbers(self, lane: Axis) -> str:
        return f"tl.arange(0, {lane.size})"

    def filled(self, value: str, kind_type: str, order: Order) -> str:
        return f"tl.full({shape_of(order)}, {value}, {kind_type})"

    def expanded(self, code: Code, lanes: frozenset[Axis], order: Order) -> Code:
        return Code(f"{code.inside(ATOM)}[{', '.join(':' if lane in lanes else 'None' for lane in order)}]")

    def repeated_pointer(self, text: str, order: Order) -> str:
        return self.call("repeat_pointer", text, shape_of(order)).text

    # --- Tiles

    def order(self, *exprs: Expr) -> Order:
        return tuple(lane for lane in self.kernel.lanes if any(lane in expr.free for expr in exprs))

    def depth(self, expr: Expr) -> int:
        if expr not in self.depths:
            for part in postorder([expr], lambda part: () if part in self.depths else part.operands):
                if part not in self.depths:
                    self.depths[part] = max([self.depths[operand] for operand in part.operands], default=0)
        return self.depths[expr]

    def tile(self, expr: Expr, order: Order) -> Code:
        """Return the tile with just its own lanes, in the order that they have in `order`."""
        order = tuple(lane for lane in order if lane in expr.free)
        depth = self.depth(expr)
        known = self.blocks[depth].tiles
        if (expr, order) not in known:
            code = self.spell(expr, order)
            if isinstance(expr, Apply | Intrinsic) and not code.text.isidentifier():
                is_hoisted = depth < self.innermost and expr.free
                if self.uses[expr] > 1 or is_hoisted or len(code.text) > _LONGEST_INLINE:
                    code = self.assign(code.text, self.hints.of(expr), depth)
                elif self.hints.is_named_by_user(expr):
                    code = self.assign(code.text, self.hints.of(expr), depth, Placement.AT_FIRST_USE)
            known[expr, order] = code
        return known[expr, order]

    def condition(self, expr: Expr, order: Order) -> Code:
        """Return the tile, ready to be the mask of an access or the condition of a choice over all of `order`."""
        code = self.tile(expr, order)
        if not expr.free or len(expr.free) == len(order):
            return code
        if not self.alignments.is_sound(expr):
            code = self.call("unaligned", code.text)
        return self.expanded(code, expr.free, order)

    def broadcast(self, expr: Expr, order: Order) -> Code:
        """Return the tile, ready to combine with tiles over all of `order`."""
        code = self.condition(expr, order)
        is_scalar_test = not expr.free and expr.kind is Kind.BOOL and not isinstance(expr, Const)
        return self.call("spreadable", code.text) if order and is_scalar_test else code

    def full(self, expr: Expr, order: Order) -> str:
        """Return the tile as a Triton tensor of exactly the shape of `order`."""
        code = self.condition(expr, order)
        if not expr.free and (order or (isinstance(expr, Const | Size) and code.may_be_number)):
            return self.filled(code.text, KIND_TYPES[expr.kind], order)
        return code.text if len(expr.free) == len(order) else f"tl.broadcast_to({code.text}, {self.shape(order)})"

    @any_depth
    def spell(self, expr: Expr, order: Order) -> Code:
        match expr:
            case Const(value):
                return Code(text := operations.literal(value), UNARY if text.startswith("-") else ATOM, True)
            case Size(dim):
                return self.sizes.spell(dim)
            case Axis():
                return self.assign(self.lane_numbers(expr), self.hints.of(expr), 0)
            case TileValue(lanes=lanes):
                return self.values[expr]._replace(text=permuted(self.values[expr].text, lanes, order))
            case Load(buffer) if buffer.role is Role.NUMBER:
                name = self.parameter(buffer)
                if expr.kind is Kind.BOOL:
                    return Code(f"{name} != 0", COMPARISON, True)
                return self.converted(f"tl.cast({name}, {KIND_TYPES[expr.kind]})", _widened(name, expr.kind), 0)
            case Load(buffer):
                wider = self.repeated_load(expr, order) or self.paired_load(expr, order)
                name = wider or self.turned_load(expr, order) or self.load(expr, order)
                self.blocks[self.depth(expr)].elementwise_loads.add(_load_key(expr, order))
                if buffer.dtype.bits >= 32 or expr.kind is Kind.BOOL:
                    return Code(name)
                text = f"{name}.to({KIND_TYPES[expr.kind]})"
                return self.converted(text, _widened(name, expr.kind), self.depth(expr))
        if isinstance(expr, Intrinsic):
            return self.call(expr.function, *(self.broadcast(arg, order).text for arg in expr.args))
        assert isinstance(expr, Apply)
        return self.application(expr, order)

    def application(self, node: Apply, order: Order) -> Code:
        args = self.operands(node, order)
        may_be_number = all(arg.may_be_number for arg in args)
        if node.op in ("f32", "float"):
            return args[0]
        if node.op in ("neg", "not"):
            # Triton negates by subtracting from 0, which loses the sign of a zero.
            flip = "~" if node.op == "not" else "-" if node.kind is Kind.INT else "-1.0 * "
            return Code(f"{flip}{args[0].inside(ATOM)}", PRODUCT, may_be_number)
        if spelled := operations.infix(node):
            symbol, precedence = spelled
        elif on_bits := operations.bit_operator(node):
            symbol, precedence, right = on_bits
            args[1] = args[1] if right is None else Code(str(right))
        else:
            text, function = operations.call(node)
            self.context.functions.update([function] if function else [])
            return Code(text.format(*(arg.text for arg in args)))
        left = args[0].inside(precedence + (precedence == COMPARISON))
        return Code(f"{left} {symbol} {args[1].inside(precedence + 1)}", precedence, may_be_number)

    def operands(self, node: Apply, order: Order) -> list[Code]:
        """Spell the operands, as tensors wherever Python would otherwise apply its own rules to numbers."""
        is_choice = node.op == "where"
        args = [(self.condition if is_choice and not n else self.broadcast)(a, order) for n, a in enumerate(node.args)]
        if node.op in _CONVERSIONS or (node.op in _TAKE_NUMBERS and node.kind is Kind.INT):
            return args
        is_literal = [
            isinstance(arg, Const | Size) and code.may_be_number for arg, code in zip(node.args, args, strict=True)
        ]
        is_infix = operations.infix(node) is not None
        takes_numbers = is_infix or node.op in _TAKE_NUMBERS
        for position, arg in enumerate(node.args):
            is_only_numbers = all(is_literal) and not (position and is_infix and arg.kind is Kind.INT)
            if is_only_numbers or (is_literal[position] and arg.kind is Kind.FLOAT and not takes_numbers):
                args[position] = Code(self.full(arg, ()))
        may_wrap = node.op in ("add", "sub", "mul") and node.kind is Kind.INT and node.bounds.low is None
        if ((may_wrap and not self.has_wide_positions) or node.op == "not") and all(a.may_be_number for a in args):
            # On Triton's interpreter a loop's counter is a Python integer, which never wraps, and `~True` is -2.
            position = int(isinstance(node.args[0], Const))
            args[position] = Code(f"tl.cast({args[position].text}, {KIND_TYPES[node.kind]})")
        return args

    def matrix_operand(self, expr: Expr, order: Order, dtype: DType) -> str:
        """A load goes to the matrix instruction as it lies in memory, so one copy serves both orientations."""
        dtype = DType.F32 if dtype is DType.TF32 else dtype  # The instruction itself drops the last digits.
        if isinstance(expr, Load):
            stored = (*(lane for index in expr.indices for lane in order if lane in index.free), *order)
            natural = tuple(dict.fromkeys(stored))
            code, has_type = Code(permuted(self.load(expr, natural), natural, order)), expr.buffer.dtype is dtype
        else:
            code, has_type = self.tile(expr, order), dtype is DType.F32
        if has_type:
            return code.text
        text = f"{code.inside(ATOM)}.to(tl.{STORAGE_NAMES[dtype]})"
        return self.converted(text, f"{self.hints.of(expr)}_{dtype.value}", self.innermost).text

    # --- Memory

    def parameter(self, buffer: Buffer) -> str:
        """A pointer leaves the tensor's own name to its tiles."""
        return self.names.of(buffer, buffer.name if buffer.role is Role.NUMBER else f"{buffer.name}_ptr")

    def load(self, load: Load, order: Order) -> str:
        """Return the name of the loaded tile, in the buffer's own type."""
        depth = self.depth(load)
        known, key = self.blocks[depth].loads, _load_key(load, order)
        if key not in known:
            if tma_tile := self.tma_tiles.get(load):
                shape = shape_of(tma_tile.lanes)
                text = str(self.macros.load_tma_tile(*self.place_of(tma_tile), tma_tile.descriptor.block, shape))
                text = permuted(text, tma_tile.lanes, order)
            else:
                pointer = self.pointer(load.buffer, load.indices, order, depth)
                mask = None if load.mask is TRUE else self.condition(load.mask, order).text
                text = str(self.macros.load(pointer, mask))
            known[key] = self.assign(text, self.hints.of(load), depth).text
        return known[key]

    def repeated_load(self, load: Load, order: Order) -> str | None:
        """Load each element once, if whole runs of a lane share it."""
        repeats = repeats_in(load.indices, set(order)) if len(order) == 2 else None
        if repeats is None or not isinstance(size := repeats.axis.size, int) or size < SHORTEST_RUN:
            return None
        lane, run = repeats.axis, min(repeats.run, size)
        column, within = Axis(f"{lane.name}_run", size // run, lane.tag), Axis("within", run, -1)
        once = substitute(load, {lane: column * run + within})
        (row,) = set(order) - {lane}
        if not isinstance(once, Load) or not {row} <= once.free <= {row, column}:
            return None
        if column not in once.free:
            spread = ", ".join(":" if side is row else "None" for side in order)
            text = f"tl.broadcast_to({self.load(once, (row,))}[{spread}], {shape_of(order)})"
        else:
            text = permuted(self.call("repeat_columns", self.load(once, (row, column)), run).text, (row, lane), order)
        return self.assign(text, f"{self.hints.of(load)}_repeated", self.depth(load)).text

    def paired_load(self, load: Load, order: Order) -> str | None:
        if not (pairs := pairs_of(load)) or load.buffer.dtype is DType.BOOL or load.buffer in self.kernel.writes:
            return None
        others = tuple(lane for lane in order if lane is not pairs.lane)
        both, shape = self.load(pairs.both, (*others, pairs.doubled)), (*shape_of(others), pairs.lane.size, 2)
        picked = self.call("member_of_pairs", both, shape, self.full(pairs.member, ())).text
        text = permuted(picked, (*others, pairs.lane), order)
        if pairs.mask is not TRUE:
            text = f"tl.where({self.condition(pairs.mask, order).text}, {text}, 0)"
        return self.assign(text, self.hints.of(load), self.depth(load)).text

    def turned_load(self, load: Load, order: Order) -> str | None:
        """Return the transpose of a tile that has been loaded the other way round. A second load takes a buffer too."""
        block, key, turned = self.blocks[self.depth(load)], _load_key(load, order), _load_key(load, order[::-1])
        if len(order) != 2 or key in block.loads or turned not in block.elementwise_loads or load in self.tma_tiles:
            return None
        block.loads[key] = self.assign(f"tl.trans({block.loads[turned]})", self.hints.of(load), self.depth(load)).text
        return block.loads[key]

    def place_of(self, tma_tile: TmaTile) -> tuple[str, list[str]]:
        descriptor = self.names.of(tma_tile.descriptor, f"{tma_tile.descriptor.buffer.name}_desc")
        return descriptor, [self.tile(start, ()).text for start in tma_tile.corner]

    def pointer(self, buffer: Buffer, indices: Sequence[Expr], order: Order, depth: int) -> str:
        """Scalar offsets come first, so that they are added once and not for each lane."""
        used = [pair for pair in zip(indices, buffer.strides, strict=True) if pair[1] != 0 and not is_const(pair[0], 0)]
        terms = [self.parameter(buffer)]
        for index, stride in sorted(used, key=lambda pair: len(pair[0].free)):
            code = self.broadcast(index, order)
            if stride == 1:
                terms.append(code.inside(PRODUCT))
            elif self.context.is_wide(buffer):
                wide = self.converted(_as_i64(code).text, f"{self.hints.of(index)}_i64", self.depth(index))
                terms.append(f"{wide.text} * {self.wide_stride(buffer, stride)}")
            else:
                factors = (code, self.sizes.spell(stride))
                terms.append(" * ".join(factor.inside(PRODUCT) for factor in factors if factor.text != "1"))
        text = " + ".join(terms)
        if not all(any(lane in index.free for index, _ in used) for lane in order):
            text = self.repeated_pointer(text, order)
        return self.assign(text, f"{buffer.name}_at", depth).text if len(text) > _LONGEST_INLINE else text

    def wide_stride(self, buffer: Buffer, stride: Dim) -> str:
        """Spell a stride to follow `index * `, where the index has 64 bits, so that no product of sizes overflows."""
        code = self.sizes.spell(stride)
        if isinstance(stride, int) or code.precedence == ATOM or (code.may_be_number and code.precedence == PRODUCT):
            return code.text
        if stride not in self.wide_strides:
            name_hint = f"{buffer.name}_stride_{buffer.strides.index(stride)}"
            if is_multiple(stride, _TRACKED_MULTIPLE):
                # An argument has 32 bits whenever it fits them, which saves registers, and Triton sees its alignment.
                name = self.stride_parameters[stride] = self.names.fresh(name_hint)
            else:
                widened = self.sizes.spell_widened(stride, _as_i64)
                name = self.assign(widened.text, name_hint, 0, Placement.AT_FIRST_USE).text
            self.wide_strides[stride] = name
        return self.wide_strides[stride]


def _load_key(load: Load, order: Order) -> tuple[Expr, Order]:
    """Loads that differ only in what they call their lanes are one."""
    renamed = substitute(load, {lane: Axis("", lane.size, position) for position, lane in enumerate(order)})
    # A TileValue keeps its own lanes, so a load that depends on one must keep its order too.
    return renamed, () if renamed.free.isdisjoint(order) else order


def shape_of(order: Sequence[Axis]) -> tuple[object, ...]:
    return tuple(lane.size for lane in order)


def permuted(text: str, have: Order, want: Order) -> str:
    if have == want:
        return text
    return f"tl.trans({text})" if len(have) == 2 else f"tl.permute({text}, {tuple(map(have.index, want))})"


def _as_i64(code: Code) -> Code:
    return Code(f"tl.cast({code.text}, tl.int64)")


def _widened(name: str, kind: Kind) -> str:
    return f"{name}_{'f32' if kind is Kind.FLOAT else 'i32'}"
