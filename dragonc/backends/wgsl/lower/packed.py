"""Four 8-bit operands as the one word that a packed dot product takes."""

from collections.abc import Sequence
from typing import NamedTuple

from dragonc.backends.wgsl.lower.address import WORD_BYTES
from dragonc.backends.wgsl.lower.thread_ir import BufferRead, LibraryCall
from dragonc.ir.nodes import Apply, Const, Expr
from dragonc.ir.scalars import all_of, apply, guarded
from dragonc.ir.types import Kind

_BYTE_VALUES = 256


class _Byte(NamedTuple):
    """Byte `place` of `word` where `mask` holds, and 0 elsewhere."""

    word: Expr
    place: int
    mask: Expr


def word_of(four: Sequence[Expr]) -> Expr:
    """Bytes that come from one word, in order, are never taken out of it."""
    found = [byte for byte in map(_low_byte, four) if byte is not None]
    if len(found) < WORD_BYTES or any(byte[:2] != (found[0].word, place) for place, byte in enumerate(found)):
        return LibraryCall("pack_bytes", tuple(four), Kind.INT)
    if all(byte.mask is found[0].mask for byte in found):
        return guarded(found[0].mask, found[0].word)
    kept = LibraryCall("pack_bytes", tuple(guarded(byte.mask, Const(-1)) for byte in found), Kind.INT)
    return apply("bit_and", found[0].word, kept)


def _low_byte(element: Expr) -> _Byte | None:
    """Look through masks, and through the arithmetic that extends a sign, which leaves the low bits alone."""
    masks: list[Expr] = []
    added = 0
    while True:
        match element:
            case Apply("where", (mask, inner, Const(0))) if added % _BYTE_VALUES == 0:
                masks.append(mask)
            case Apply("add" | "sub" as op, (inner, Const(value))):
                added += int(value if op == "add" else -value)
            case Apply("mod", (inner, Const(256))) | Apply("bit_and", (inner, Const(255))):
                pass
            case _:
                break
        element = inner
    word, place = _source(element)
    while isinstance(word, Apply) and word.op == "where" and word.args[2] is Const(0):
        masks.append(word.args[0])
        word = word.args[1]
    return None if added % _BYTE_VALUES else _Byte(word, place, all_of(masks))


def _source(element: Expr) -> tuple[Expr, int]:
    match element:
        case Apply("shift_right", (word, Const(8 | 16 | 24 as bits))):
            return word, int(bits) // 8
        case BufferRead(buffer, address, False) if buffer.dtype.bits == 8 and address.is_aligned(WORD_BYTES):
            place = address.offset % WORD_BYTES
            return BufferRead(buffer, address.moved(-place), True), place
    return element, 0
