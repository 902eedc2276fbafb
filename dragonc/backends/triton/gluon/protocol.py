"""Plans how one producer warp hands tiles to two consumers, each of which computes half of a kernel's rows.

before:   for s: score = MatMul(q, Load(k, s)); y = MatMul(exp(score), Load(v, s), y)
producer: for s: send k; send v
consumer: for s: Receive k; start score; Await score; Release k; Receive v; start y; Await y; Release v

Tiles pass through rings of buffers in shared memory. Both roles follow one list of steps, and a consumer releases each
tile in the iteration that received it, so neither can wait for the other for ever.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from dragonc.backends.triton.gluon.overlap import with_deferred_products
from dragonc.backends.triton.passes.descriptors import Descriptor, TmaTile, find_tma_tiles, vector_tile
from dragonc.backends.triton.passes.peephole import with_cheaper_arithmetic
from dragonc.ir.nodes import Axis, Expr
from dragonc.ir.traverse import postorder, subexpressions
from dragonc.kernel_ir.kernel import (
    For,
    Kernel,
    LaneReduce,
    Load,
    MatMul,
    Relabel,
    Statement,
    Store,
    TileValue,
    all_statements,
    expressions_of,
)

CONSUMERS = 2
# Each buffer starts at a multiple of this, and so do a ring's barriers.
_ALIGNMENT_BYTES = 1024
_SMALLEST_BUFFER = 128


class SharedTile(NamedTuple):
    """A TMA tile, whatever its lanes are called. If it has a `split_axis`, each consumer gets its half along that."""

    descriptor: Descriptor
    corner: tuple[Expr, ...]
    split_axis: int | None

    @property
    def parts(self) -> int:
        return 1 if self.split_axis is None else CONSUMERS


class Ring(NamedTuple):
    """`number` tells apart the rings of one descriptor. Loops that follow each other use the same ones."""

    descriptor: Descriptor
    parts: int
    depth: int
    number: int


class Receive(NamedTuple):
    """Waits for the tile, and reads it into registers for `loads`."""

    tile: SharedTile
    ring: Ring
    loads: tuple[Load, ...]


class Release(NamedTuple):
    rings: tuple[Ring, ...]


class Await(NamedTuple):
    """Waits for these products, while so many later ones may go on `running`."""

    products: tuple[MatMul, ...]
    running: int


Step = Statement | Receive | Release | Await


class Protocol:
    """`steps` has those of each loop's body by its counter, and those of the top level by None."""

    def __init__(self, kernel: Kernel) -> None:
        kernel = with_cheaper_arithmetic(kernel)
        kernel = with_deferred_products(kernel) if kernel.defers_products else kernel
        self.statements = list(all_statements(kernel.body))
        self.products = [statement for statement in self.statements if isinstance(statement, MatMul)]
        self.row = self.products[0].result.lanes[0]
        self.kernel = replace(kernel, lanes=tuple(dict.fromkeys([self.row, *kernel.lanes])))
        self.loops = [statement for statement in self.statements if isinstance(statement, For)]
        self.aligned_tiles = find_tma_tiles(kernel)
        by_pointers = {statement for statement in kernel.body if isinstance(statement, Store)} | self._held_operands()
        self.tma_tiles = {access: tile for access, tile in self.aligned_tiles.items() if access not in by_pointers}
        self.tma_tiles.update(dict(self._moving_vectors()))
        self.shared = {access: self._shared_tile(tile) for access, tile in self.tma_tiles.items()}
        self.steps: dict[TileValue | None, list[Step]] = {}
        self.rings: dict[Ring, None] = {}
        self._plan(None, kernel.body, (), {})

    def is_direct(self, side: Expr, product: MatMul) -> bool:
        """Return whether the product reads this operand straight from shared memory."""
        return isinstance(side, Load) and side in self.shared and side.buffer.dtype is product.operand_type

    @property
    def staged_stores(self) -> list[Store]:
        return [access for access in self.shared if isinstance(access, Store)]

    @property
    def shared_bytes(self) -> int:
        buffers = [(ring.descriptor, ring.parts * ring.depth) for ring in self.rings]
        buffers += [(self.shared[store].descriptor, CONSUMERS) for store in self.staged_stores]
        return _ALIGNMENT_BYTES + sum(count * prod(d.block) * d.buffer.dtype.bits // 8 for d, count in buffers)

    def _held_operands(self) -> set[Load | Store]:
        """Return the left operands that stay in registers throughout the loops that use them."""
        counters = {loop.counter for loop in self.loops}
        lefts = [p.left for p in self.products if self.kernel.holds_operands and p not in self.kernel.body]
        return {left for left in lefts if isinstance(left, Load) and counters.isdisjoint(subexpressions(left))}

    def _moving_vectors(self) -> Iterator[tuple[Load, TmaTile]]:
        """Yield the vectors that loops move on. A consumer that loaded one itself would wait in each iteration."""
        counters = {loop.counter for loop in self.loops}
        for load in subexpressions(*(expr for statement in self.statements for expr in expressions_of(statement))):
            if isinstance(load, Load) and (tile := vector_tile(load)):
                values = {part for part in subexpressions(*tile.corner) if isinstance(part, TileValue)}
                size = prod(self._shared_tile(tile).descriptor.block) * load.buffer.dtype.bits // 8
                if values & counters and values <= self._known_to_all and size % _SMALLEST_BUFFER == 0:
                    yield load, tile

    @property
    def _known_to_all(self) -> set[TileValue]:
        return {*(loop.counter for loop in self.loops), *(coordinate for coordinate, _ in self.kernel.grid)}

    def _shared_tile(self, tile: TmaTile) -> SharedTile:
        if self.row not in tile.lanes:
            return SharedTile(tile.descriptor, tile.corner, None)
        block, axis = list(tile.descriptor.block), tile.lanes.index(self.row) - len(tile.lanes)
        block[axis] //= CONSUMERS
        return SharedTile(tile.descriptor._replace(block=tuple(block)), tile.corner, axis)

    # --- What statements read

    def computed(self, roots: Iterable[Expr]) -> list[Expr]:
        """Return the tiles that a consumer holds in registers to get these."""
        return postorder(list(roots), lambda part: () if part in self.shared else part.operands)

    def in_registers(self, statement: Statement) -> list[Expr]:
        if isinstance(statement, MatMul):
            sides = [side for side in (statement.left, statement.right) if not self.is_direct(side, statement)]
            return self.computed([*sides, statement.addend])
        if isinstance(statement, Store) and statement in self.shared:
            return self.computed([statement.value])
        return self.computed(expressions_of(statement))

    def _operand_tiles(self, statements: Iterable[Statement]) -> list[SharedTile]:
        sides = [(side, p) for p in statements if isinstance(p, MatMul) for side in (p.left, p.right)]
        return [self.shared[side] for side, p in sides if isinstance(side, Load) and self.is_direct(side, p)]

    # --- The order of the steps

    def _plan(
        self, counter: TileValue | None, body: Sequence[Statement], last: Sequence[Expr], outer: dict[SharedTile, Ring]
    ) -> None:
        """`last` is what an iteration hands to the next, and `outer` holds the tiles of the enclosing blocks."""
        nested = [list(all_statements([statement])) for statement in body]
        reads = [[part for each in inner for part in self.in_registers(each)] for inner in nested]
        reads.append(self.computed(last))
        operands = [*map(self._operand_tiles, nested), []]
        loads = [[part for part in parts if isinstance(part, Load) and part in self.shared] for parts in reads]
        wanted = [[*direct, *map(self.shared.__getitem__, own)] for direct, own in zip(operands, loads, strict=True)]
        rings = self._rings([tile for tiles in wanted for tile in tiles if tile not in outer], counter, body)
        steps = self.steps[counter] = []
        unsent, held = dict(rings), list[SharedTile]()
        running: list[MatMul] = []

        def release(position: int) -> None:
            busy = {*self._operand_tiles(running), *(tile for tiles in operands[position:] for tile in tiles)}
            if done := [tile for tile in held if tile not in busy]:
                held[:] = [tile for tile in held if tile in busy]
                steps.append(Release(tuple(map(rings.__getitem__, done))))

        for position, statement in enumerate([*body, None]):
            needs_all = statement is None or isinstance(statement, For)
            needed = [n for n, product in enumerate(running, 1) if needs_all or product.result in reads[position]]
            if needed:
                steps.append(Await(tuple(running[: needed[-1]]), len(running) - needed[-1]))
                del running[: needed[-1]]
            release(position)
            for tile in wanted[position]:
                if ring := unsent.pop(tile, None):
                    own = dict.fromkeys(load for each in loads for load in each if self.shared[load] == tile)
                    steps.append(Receive(tile, ring, tuple(own)))
                    held.append(tile)
            release(position)
            if isinstance(statement, For):
                self._plan(statement.counter, statement.body, [e.updated for e in statement.carried], outer | rings)
            if isinstance(statement, MatMul):
                running.append(statement)
            steps += [statement] if statement else []

    def _rings(
        self, tiles: Sequence[SharedTile], counter: TileValue | None, body: Sequence[Statement]
    ) -> dict[SharedTile, Ring]:
        """Return those of the tiles that no inner loop moves on. Only an innermost loop has several under way."""
        inner = {statement.counter for statement in all_statements(body) if isinstance(statement, For)}
        depth = self.kernel.stages if counter and not inner else 1
        # An enclosing block still holds its own tiles, so a ring of depth 1 serves one block alone.
        numbers = Counter(ring[:-1] for ring in self.rings if ring.depth == 1)
        rings = {}
        for tile in dict.fromkeys(tiles):
            if inner.isdisjoint(subexpressions(*tile.corner)):
                kind = (tile.descriptor, tile.parts, depth)
                rings[tile] = Ring(*kind, numbers[kind])
                numbers[kind] += 1
        self.rings.update(dict.fromkeys(rings.values()))
        return rings

    # --- What can run this way

    def obstacles(self) -> Iterator[str]:
        """Yield what keeps the kernel from running with specialised warps."""
        kernel, row = self.kernel, self.row
        others = [s for s in self.statements if not isinstance(s, MatMul | LaneReduce | Store | For)]
        if not all(isinstance(s, Relabel) and s.lanes == s.result.lanes for s in others):
            yield "a statement that moves values between threads"
        if set(kernel.reads) & set(kernel.writes) or any(s.accumulate for s in self.statements if isinstance(s, Store)):
            yield "a buffer that it both reads and writes"
        if any(p.result.lanes[0] is not row or p.operand_type.bits != 16 for p in self.products):
            yield "a product with other rows, or not of 16-bit floats"
        if not all(self.is_direct(product.right, product) for product in self.products):
            yield "a right operand that is no TMA tile"
        if any(row not in s.result.lanes for s in self.statements if isinstance(s, LaneReduce)):
            yield "a reduction that both consumers would have to share"
        if any(row not in self._lanes(s) for s in self.statements if isinstance(s, Store)):
            yield "a store that both consumers would make"
        tiles = {part for statement in self.statements for part in self.in_registers(statement)}
        matrices = [tile for tile in tiles if len(tile.free) > 1]
        if any(len(tile.free) > 2 or getattr(tile, "lanes", [row])[0] not in {row} & tile.free for tile in matrices):
            yield "a matrix that does not have the products' rows"
        if any(isinstance(tile, Load) and tile not in self.aligned_tiles for tile in matrices):
            yield "a matrix that is no TMA tile"
        if any(tile.descriptor.is_cut and tile.lanes[0] is row for tile in self.tma_tiles.values()):
            yield "rows that data cuts short"
        places = [*(at for tile in self.shared.values() for at in tile.corner)]
        places += [end for loop in self.loops for end in (loop.start, loop.stop)]
        if not {part for part in subexpressions(*places) if isinstance(part, TileValue)} <= self._known_to_all:
            yield "a place or a bound that only the consumers know"

    @staticmethod
    def _lanes(store: Store) -> set[Axis]:
        return {lane for index in store.indices for lane in index.free}
