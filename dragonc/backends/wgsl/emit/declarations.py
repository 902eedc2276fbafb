"""What a shader declares outside its entry point: uniforms, storage arrays and workgroup memory."""

from typing import Any, NamedTuple

from dragonc.backends.wgsl.emit.library import reserved_names
from dragonc.backends.wgsl.emit.spelling import Precedence, Speller, Text, call, type_name
from dragonc.backends.wgsl.emit.storage import Bindings, Limits
from dragonc.backends.wgsl.lower.address import WORD_BYTES
from dragonc.backends.wgsl.lower.layout import VECTOR
from dragonc.backends.wgsl.lower.thread_ir import Words
from dragonc.ir.dims import Dim, format_dim, symbol_name
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Buffer
from dragonc.naming import Names


class Uniform(NamedTuple):
    """`source` is a size symbol, or a scalar argument."""

    source: str | Buffer
    field: str
    type: str


class Declarations:
    def __init__(self, storage: Bindings, slot_kind: Kind) -> None:
        self.storage, self._slot_kind = storage, slot_kind
        self.names = Names(reserved_names())
        self.speller = Speller()
        self.uniforms: dict[str | Buffer, Uniform] = {}
        self._fields = Names(reserved_names())
        for number in range(len(storage.arrays)):
            self.array_name(number)

    def array_name(self, number: int) -> str:
        array = self.storage.arrays[number]
        name_hint = array.members[0].name if len(array.members) == 1 else "written" if array.writable else "read_only"
        return self.names.of(("array", number), name_hint)

    def accessor(self, number: int, mode: str) -> str | None:
        """Return the function through which an array is used in this way, unless it can simply be indexed."""
        array = self.storage.arrays[number]
        if array.pages == 1 and not array.atomic and mode != "set_some":
            return None
        return self.names.of((mode, number), f"{mode}_{self.array_name(number)}")

    def load(self, words: Words, index: str) -> Text:
        function = self.accessor(words.array, "get")
        return Text(f"{function}({index})" if function else f"{self.array_name(words.array)}[{index}]", words.width)

    def slot(self, kind: Kind, index: str) -> Text:
        return self.slot_cast(Text(f"exchange[{index}]", VECTOR), self._slot_kind, kind)

    def slot_cast(self, vector: Text, given: Kind, wanted: Kind | None = None) -> Text:
        wanted = self._slot_kind if wanted is None else wanted
        return vector if given is wanted else call(f"bitcast<{type_name(wanted, VECTOR)}>", [vector], VECTOR)

    def agreed(self) -> Text:
        return Text("workgroupUniformLoad(&exchange[0]).x", binds=Precedence.UNARY)

    def _uniform(self, source: str | Buffer, name_hint: str, kind: Kind) -> str:
        if source not in self.uniforms:
            self.uniforms[source] = Uniform(source, self._fields.fresh(name_hint), type_name(kind, 1))
        return f"uniforms.{self.uniforms[source].field}"

    def size(self, dim: Dim) -> Text:
        def quotient(numerator: str, denominator: str) -> str:
            return self.speller.library("floordiv_i32", [Text(numerator), Text(denominator)]).code

        code = format_dim(dim, lambda name: self._uniform(name, name, Kind.INT), quotient)
        return Text(code, binds=Precedence.ATOM if symbol_name(dim) else Precedence.SUM)

    def number(self, buffer: Buffer) -> Text:
        field = self._uniform(buffer, buffer.name, max(buffer.dtype.kind, Kind.INT))
        return Text(f"{field} != 0", binds=Precedence.LOOSE) if buffer.dtype.kind is Kind.BOOL else Text(field)

    def arrays(self, limits: Limits) -> list[dict[str, Any]]:
        """Describe the arrays for the template. Binding 0 is the uniforms'."""
        described, binding = [], 1
        for number, array in enumerate(self.storage.arrays):
            name = self.array_name(number)
            pages = [name] if array.pages == 1 else [self.names.fresh(f"{name}_{page}") for page in range(array.pages)]
            modes = [
                mode
                for mode in sorted(array.modes | {"get"} | ({"set"} if array.writable else set()))
                if self.accessor(number, mode)
            ]
            described.append(
                {
                    "pages": pages,
                    "page_length": limits.binding_bytes // (WORD_BYTES * array.width),
                    "binding": binding,
                    "writable": array.writable,
                    "atomic": array.atomic,
                    "type": type_name(array.kind, array.width),
                    "members": [self._fields.of(member, member.name) for member in array.members],
                    "accessors": {mode: self.accessor(number, mode) for mode in modes},
                }
            )
            binding += array.pages
        return described
