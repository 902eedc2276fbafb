"""Maps a kernel's buffers onto WebGPU's few bindings, and its elements onto 32-bit words."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from dragonc.backends.wgsl.cost.target import STORAGE_BUFFERS
from dragonc.backends.wgsl.lower.address import WORD_BYTES, Address, form_a_run
from dragonc.backends.wgsl.lower.layout import VECTOR
from dragonc.backends.wgsl.lower.thread_ir import (
    BufferRead,
    BufferWrite,
    Component,
    Declare,
    Instruction,
    LibraryCall,
    Pack,
    SetWords,
    ThreadProgram,
    Variable,
    Words,
)
from dragonc.errors import TargetError
from dragonc.ir.dims import extent, symbol, symbols
from dragonc.ir.nodes import Const, Expr, Size
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import promote, truth
from dragonc.ir.types import I32_MAX, DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import buffer_bytes

VECTOR_BYTES = VECTOR * WORD_BYTES


@dataclass(frozen=True)
class Limits:
    """What a device allows: by default, what every WebGPU device does.

    Mesa's software driver ends a thread's loops after 65,535 iterations in all, and is very slow to compile the loops
    that it unrolls. With `software_mesa`, shaders report the first in one more binding, and prevent the second.

    Sums may use subgroups of `subgroup_size` neighbouring threads. `exact_halves` says that the driver's own conversion
    from f16 keeps subnormal values and infinities, which WGSL does not promise.
    """

    binding_bytes: int = 2**27
    storage_buffers: int = STORAGE_BUFFERS
    float_atomics: bool = False
    software_mesa: bool = False
    subgroup_size: int = 1
    exact_halves: bool = False


@dataclass(frozen=True)
class StorageArray:
    """A storage array. Several `members` lie end to end in it, and one that is too long takes several bindings."""

    members: tuple[Buffer, ...]
    writable: bool
    pages: int
    kind: Kind
    width: int
    modes: frozenset[str]

    @property
    def atomic(self) -> bool:
        return not self.modes <= {"set", "set_some"}


def start_symbol(buffer: Buffer) -> str:
    """Return the size that says how many vectors lie before a buffer that shares its array."""
    return f"{buffer.name}.start"


def _word_kind(buffer: Buffer) -> Kind:
    return Kind.FLOAT if buffer.dtype is DType.F32 else Kind.INT


def _mode(write: BufferWrite) -> str:
    """Part of a word is changed atomically, since another thread may own the rest.

    Several threads may write one element of an `inout` argument, and their bits must not mix, so that takes one step.
    """
    if write.masks:
        return "set_some"
    per_word = write.buffer.dtype.lanes
    words = (write.addresses[at : at + per_word] for at in range(0, len(write.addresses), per_word))
    whole = per_word == 1 or all(len(word) == per_word and form_a_run(word) for word in words)
    part = "exchange_part" if write.buffer.role is Role.ARGUMENT else "part"
    return "add" if write.accumulate else "set" if whole else part


def _mode_in(array_kind: Kind, write: BufferWrite) -> str:
    return "add_to_bits" if write.accumulate and array_kind is not _word_kind(write.buffer) else _mode(write)


def _fills_a_vector(write: BufferWrite) -> bool:
    whole = write.buffer.dtype.lanes == 1 and len(write.values) == VECTOR and _mode(write) == "set"
    return whole and form_a_run(write.addresses)


def _ends_a_vector(fetch: BufferRead) -> bool:
    word, _ = fetch.address.split(fetch.buffer.dtype.lanes)
    return word.is_aligned(VECTOR) and word.offset % VECTOR == VECTOR - 1


def _reinterpret(value: Expr, kind: Kind) -> Expr:
    return value if value.kind is kind else LibraryCall("bitcast", (value,), kind)


class Bindings:
    """`sizes` are those run-time sizes that are known. A buffer of unknown size is taken to fit one binding."""

    def __init__(self, name: str, program: ThreadProgram, limits: Limits, sizes: Mapping[str, int]) -> None:
        self._program, self._limits, self._sizes = program, limits, sizes
        self._serials = itertools.count(-1, -1)
        self._written = {write.buffer: None for write in program.writes}
        read = [fetch.buffer for fetch in program.fetches if fetch.buffer not in self._written]
        self.arrays = [self._array(group) for group in self._groups(name, [*dict.fromkeys(read), *self._written])]
        self._numbers = {buffer: number for number, array in enumerate(self.arrays) for buffer in array.members}

    def _bytes(self, buffer: Buffer) -> int:
        if any(name not in self._sizes for name in symbols(*buffer.shape)):
            return 0
        if prod(extent(dim, self._sizes) for dim in buffer.shape) > I32_MAX:
            raise TargetError(f"'{buffer.name}' has more than 2^31 - 1 elements, which WGSL cannot index")
        return -(-buffer_bytes(buffer, self._sizes) // VECTOR_BYTES) * VECTOR_BYTES

    def _pages(self, group: Sequence[Buffer]) -> int:
        return max(-(-sum(max(self._bytes(b), VECTOR_BYTES) for b in group) // self._limits.binding_bytes), 1)

    def _groups(self, kernel: str, buffers: Sequence[Buffer]) -> list[list[Buffer]]:
        """While bindings are short, the smallest buffers move into one array for reading and one for writing."""
        estimate = SizeFacts(self._sizes).elements
        by_size = sorted(buffers, key=lambda buffer: estimate(buffer.shape) * buffer.dtype.bits)
        for count in range(len(buffers) + 1):
            shared = [[b for b in by_size[:count] if (b in self._written) == written] for written in (False, True)]
            groups = [[buffer] for buffer in buffers if buffer not in by_size[:count]] + [g for g in shared if g]
            if sum(map(self._pages, groups)) <= self._limits.storage_buffers:
                return groups
        raise TargetError(
            f"the kernel {kernel} works on {sum(map(self._bytes, buffers)) >> 20} MiB, which does not fit "
            f"{self._limits.storage_buffers} bindings of {self._limits.binding_bytes >> 20} MiB; split the batch"
        )

    def _array(self, members: Sequence[Buffer]) -> StorageArray:
        writes = [write for write in self._program.writes if write.buffer in members]
        modes = set(map(_mode, writes))
        if writes:
            # WGSL may write a whole vector to change one component, so a vector must never be shared between threads.
            wide = all(map(_fills_a_vector, writes))
        else:
            wide = any(_ends_a_vector(fetch) for fetch in self._program.fetches if fetch.buffer in members)
        kind = Kind.INT if "add" in modes and not self._limits.float_atomics else min(map(_word_kind, members))
        used = frozenset(_mode_in(kind, write) for write in writes)
        return StorageArray(tuple(members), bool(writes), self._pages(members), kind, VECTOR if wide else 1, used)

    def _locate(self, buffer: Buffer, address: Address) -> tuple[Words, Expr, Expr]:
        """Return the array's entry with an element, the word in that entry and the element's place in that word."""
        number = self._numbers[buffer]
        array = self.arrays[number]
        word, part = address.split(buffer.dtype.lanes)
        if len(array.members) > 1:
            word = Address.total([Address.of(Size(symbol(start_symbol(buffer))), VECTOR), word])
        entry, component = word.split(array.width)
        return Words(array.kind, entry.expr, number, array.width), component, part

    def read(self, fetch: BufferRead) -> Expr:
        dtype = fetch.buffer.dtype
        entry, component, part = self._locate(fetch.buffer, fetch.address)
        word = _reinterpret(Component(entry, component) if entry.width > 1 else entry, _word_kind(fetch.buffer))
        if dtype.lanes == 1 or fetch.whole_word:
            return word
        if dtype is DType.BOOL:
            return truth(LibraryCall("u8_at", (word, part), Kind.INT))
        if dtype is DType.F16 and self._limits.exact_halves:
            return LibraryCall("native_f16_at", (word, part), Kind.FLOAT)
        return LibraryCall(f"{dtype}_at", (word, part), dtype.kind)

    def write(self, write: BufferWrite) -> list[Instruction]:
        buffer = write.buffer
        first, _, _ = self._locate(buffer, write.addresses[0])
        mode = _mode_in(first.kind, write)
        values = tuple(_encoded(value, buffer.dtype) for value in write.values)
        if first.width > 1 or write.masks:
            words = tuple(_reinterpret(value, first.kind) for value in values)
            return [SetWords(first, mode, (words, write.masks) if write.masks else (words,))]
        instructions: list[Instruction] = []
        if len(values) > 1:
            vector = Variable(values[0].kind, f"{buffer.name}_value", next(self._serials), len(values), False)
            instructions.append(Declare(vector, values))
            values = tuple(Component(vector, Const(at)) for at in range(len(values)))
        step = buffer.dtype.lanes if mode == "set" else 1
        for at in range(0, len(values), step):
            entry, _, part = self._locate(buffer, write.addresses[at])
            instructions.append(_set_word(entry, part, mode, buffer.dtype, values[at : at + step]))
        return instructions


def _encoded(value: Expr, dtype: DType) -> Expr:
    if dtype in (DType.F16, DType.BF16):
        return LibraryCall(f"{dtype}_bits", (value,), Kind.INT)
    return promote(value, Kind.INT)


def _set_word(entry: Words, part: Expr, mode: str, dtype: DType, values: Pack) -> SetWords:
    if mode in ("part", "exchange_part"):
        return SetWords(entry, mode, (values, (part * dtype.bits,), (Const(dtype.bits),)))
    if mode != "set":
        assert dtype.lanes == 1, "only whole words are added to"
        return SetWords(entry, mode, (values,))
    word = (
        values[0]
        if len(values) == 1
        else LibraryCall("pack_bytes" if dtype.bits == 8 else "pack_halves", values, Kind.INT)
    )
    return SetWords(entry, mode, ((_reinterpret(word, entry.kind),),))
