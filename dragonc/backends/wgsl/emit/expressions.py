"""Prints packs of scalar expressions: as vector operations where their shapes agree, and each shared one once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from dragonc.backends.wgsl.emit.declarations import Declarations
from dragonc.backends.wgsl.emit.spelling import Precedence, Text, call, type_name, widened
from dragonc.backends.wgsl.lower.thread_ir import (
    BufferRead,
    Component,
    LibraryCall,
    Pack,
    Slot,
    ThreadProgram,
    Variable,
    Words,
)
from dragonc.ir.nodes import Apply, Const, Expr, Size
from dragonc.ir.scalars import zero
from dragonc.ir.traverse import postorder
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Role, TileValue

_COMPONENTS = "xyzw"
_LONGEST_INLINE = 100
_NAMES_BY_KIND = {Kind.BOOL: "ok", Kind.INT: "i", Kind.FLOAT: "v"}


class PackPrinter:
    """`let` is given each definition that the expression being printed needs first."""

    def __init__(self, declarations: Declarations, program: ThreadProgram, let: Callable[[str, str], None]) -> None:
        self._module, self._let = declarations, let
        self._name_hints, self._labels = program.name_hints, program.labels
        self._speller = declarations.speller
        self._resolved: dict[Expr, Expr] = {}
        self._parts: dict[Pack, tuple[Pack, ...]] = {}
        self._uses: Counter[Pack] = Counter()
        self._known: dict[Pack, Text] = {}

    def count_uses(self, roots: Iterable[Pack]) -> None:
        packs = [self._canonical(pack) for pack in roots]
        self._uses.update(packs)
        self._uses.update(part for pack in postorder(packs, self._parts_of) for part in self._parts_of(pack))

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._known)
        yield
        self._known = outer

    def define_shared(self, roots: Iterable[Pack]) -> None:
        """Define here whatever these packs share with others, so that a branch does not keep it to itself."""
        packs = [self._canonical(root) for root in roots]
        inner = self._unknown(packs)
        inside = Counter([*packs, *(part for pack in inner for part in self._parts_of(pack))])
        for pack in inner:
            if self._uses[pack] > inside[pack]:
                self.text(pack)

    def define_if_used(self, expr: Expr) -> None:
        if self._uses[expr,]:
            self.text((expr,))

    def text(self, root: Pack) -> Text:
        """Return the pack's text, which is a scalar if all of the pack's elements are one."""
        root = self._canonical(root)
        for pack in self._unknown([root]):
            text = self._spell(pack, [self._known[part] for part in self._parts_of(pack)])
            if self._deserves_a_name(pack, text, pack == root):
                name = self._module.names.fresh(self._name_hint(pack))
                self._let(name, text.code)
                text = Text(name, text.width)
            self._known[pack] = text
        return self._known[root]

    def code(self, pack: Pack) -> str:
        return widened(self.text(pack), pack[0].kind, len(pack)).code

    def _unknown(self, roots: list[Pack]) -> list[Pack]:
        def unknown(packs: Iterable[Pack]) -> list[Pack]:
            return [pack for pack in packs if pack not in self._known]

        return postorder(unknown(roots), lambda pack: unknown(self._parts_of(pack)))

    def _canonical(self, pack: Pack) -> Pack:
        first = pack[0]
        if len(pack) > 1 and pack.count(first) == len(pack):
            pack = (first,)
        elif len(pack) > 1 and isinstance(last := pack[-1], Apply) and last.op == "add" and last.args[0] is first:
            pack = (Apply("add", (first, zero(first.kind))), *pack[1:]) if first.kind is Kind.INT else pack
        return tuple([self._resolve(element) if isinstance(element, BufferRead) else element for element in pack])

    def _resolve(self, fetch: BufferRead) -> Expr:
        if fetch not in self._resolved:
            self._resolved[fetch] = fetch if fetch.buffer.role is Role.NUMBER else self._module.storage.read(fetch)
        return self._resolved[fetch]

    def _parts_of(self, pack: Pack) -> tuple[Pack, ...]:
        if pack not in self._parts:
            first = pack[0]
            parts: Iterable[Pack]
            if len(pack) == 1:
                parts = ((operand,) for operand in first.operands)
            elif _is_swizzle(pack):
                parts = [(first.operands[0],)]
            elif _is_one_operation(pack):
                parts = zip(*(element.operands for element in pack), strict=True)
            else:
                parts = ((element,) for element in pack)
            self._parts[pack] = tuple(map(self._canonical, parts))
        return self._parts[pack]

    def _spell(self, pack: Pack, parts: list[Text]) -> Text:
        first = pack[0]
        if _is_swizzle(pack):
            letters = "".join(_COMPONENTS[element.index.value] for element in pack)  # type: ignore[attr-defined]
            whole = letters == _COMPONENTS[: parts[0].width]
            return parts[0] if whole else Text(f"{parts[0].within(Precedence.ATOM)}.{letters}", len(pack))
        if len(pack) > 1 and not _is_one_operation(pack):
            return call(type_name(first.kind, len(pack)), parts, len(pack))
        match first:
            case LibraryCall("agreed"):
                return self._module.agreed()
            case Apply(op) | LibraryCall(op):
                return self._speller.operation(op, first.kind, self._parts_of(pack), parts)
            case Component():
                return Text(f"{parts[0].within(Precedence.ATOM)}[{parts[1].code}]")
            case Words():
                return self._module.load(first, parts[0].code)
            case Slot():
                return self._module.slot(first.kind, parts[0].code)
        return self._leaf(first)

    def _leaf(self, node: Expr) -> Text:
        match node:
            case Const(value):
                return self._speller.literal(value)
            case Size(dim):
                return self._module.size(dim)
            case BufferRead(buffer):
                return self._module.number(buffer)
        assert isinstance(node, Variable | TileValue)
        return Text(self._module.names.of(node, node.name), node.width if isinstance(node, Variable) else 1)

    def _deserves_a_name(self, pack: Pack, text: Text, is_root: bool) -> bool:
        if text.constant or text.code.replace(".", "_").isidentifier():
            return False
        is_long = len(text.code) > _LONGEST_INLINE and not is_root
        return self._uses[pack] > 1 or is_long or pack[0] in self._name_hints

    def _name_hint(self, pack: Pack) -> str:
        first = self._parts_of(pack)[0][0] if _is_swizzle(pack) else pack[0]
        if isinstance(first, Words):
            return f"{self._module.array_name(first.array)}_in"
        if isinstance(first, Slot):
            return "staged"
        return self._name_hints.get(first) or self._labels.get(first) or _NAMES_BY_KIND[first.kind]


def _is_swizzle(pack: Pack) -> bool:
    first = pack[0]
    return isinstance(first, Component) and all(
        isinstance(element, Component) and element.vector is first.vector and isinstance(element.index, Const)
        for element in pack
    )


def _is_one_operation(pack: Pack) -> bool:
    first = pack[0]
    return isinstance(first, Apply | LibraryCall) and all(
        isinstance(element, Apply | LibraryCall)
        and element.op == first.op
        and element.args[-1].kind is first.args[-1].kind
        for element in pack
    )
