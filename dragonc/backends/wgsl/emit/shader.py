"""Renders one kernel as a WGSL module."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dragonc.backends.wgsl.emit.declarations import Declarations, Uniform
from dragonc.backends.wgsl.emit.expressions import PackPrinter
from dragonc.backends.wgsl.emit.library import environment, functions, macros, vector_name, with_callees
from dragonc.backends.wgsl.emit.spelling import Precedence, type_name, widened
from dragonc.backends.wgsl.emit.storage import Bindings, Limits, StorageArray
from dragonc.backends.wgsl.lower.kernel import lower
from dragonc.backends.wgsl.lower.layout import VECTOR
from dragonc.backends.wgsl.lower.thread_ir import (
    Assign,
    Branch,
    BufferWrite,
    Declare,
    Exchange,
    Fence,
    Instruction,
    Pack,
    Put,
    Section,
    SetWords,
    ThreadLoop,
    ThreadProgram,
    Variable,
)
from dragonc.ir.dims import Dim, product
from dragonc.ir.nodes import Const
from dragonc.ir.scalars import zero
from dragonc.kernel_ir.kernel import Buffer, Kernel

MOST_WORKGROUPS = 65535


@dataclass(frozen=True)
class Shader:
    """With `checks_loops`, the binding after the arrays' is set to 1 if the driver ended a loop early."""

    entry_point: str
    source: str
    uniforms: tuple[Uniform, ...]
    arrays: tuple[StorageArray, ...]
    checks_loops: bool


def workgroup_counts(kernel: Kernel) -> tuple[Dim, ...]:
    return tuple(count for _, count in kernel.grid)


def emit_shader(kernel: Kernel, limits: Limits, sizes: Mapping[str, int], scores: Collection[Buffer]) -> Shader:
    program = lower(kernel, limits.subgroup_size, scores)
    storage = Bindings(kernel.name, program, limits, sizes)
    module = Declarations(storage, program.slot_kind)
    entry_point = module.names.fresh(kernel.name)
    workgroups = product(workgroup_counts(kernel))
    body = _Writer(module, program, limits.software_mesa).entry()
    surplus = None if isinstance(workgroups, int) and workgroups <= MOST_WORKGROUPS else module.size(workgroups).code
    arrays = module.arrays(limits)
    called = module.speller.called
    loops = program.has_loops or any(array.modes & {"add_to_bits", "exchange_part"} for array in storage.arrays)
    source = (
        environment()
        .get_template("module.wgsl.j2")
        .render(
            name=entry_point,
            threads=kernel.threads,
            thread=module.names.of(program.thread, "thread"),
            program=module.names.of(program.program, "program"),
            surplus_from=surplus,
            uniforms=list(module.uniforms.values()),
            arrays=arrays,
            alarm_binding=1 + sum(array.pages for array in storage.arrays) if limits.software_mesa and loops else None,
            slots=program.slots,
            slot_type=type_name(program.slot_kind, VECTOR),
            functions=with_callees(name for name, _ in called),
            vector_functions=[
                (vector_name(name, width), functions()[name], width) for name, width in called if width > 1
            ],
            body=body,
        )
    )
    checks_loops = limits.software_mesa and loops
    return Shader(entry_point, source + "\n", tuple(module.uniforms.values()), tuple(storage.arrays), checks_loops)


def _with_words(body: Sequence[Instruction], storage: Bindings) -> tuple[Instruction, ...]:
    """Replace each Write with what it does to the arrays."""
    result: list[Instruction] = []
    for instruction in body:
        if isinstance(instruction, BufferWrite):
            result += storage.write(instruction)
        elif isinstance(instruction, Branch | ThreadLoop | Exchange | Section):
            result.append(replace(instruction, body=_with_words(instruction.body, storage)))
        else:
            result.append(instruction)
    return tuple(result)


def _plain(fact: str | int) -> str:
    """Users' names reach comments only as letters and digits."""
    return re.sub(r"[^A-Za-z0-9, ]", "_", str(fact))


def _filled(values: Pack) -> Pack:
    return values if len(values) == 1 else values + (zero(values[0].kind),) * (VECTOR - len(values))


def _packs(body: Sequence[Instruction]) -> Iterator[Pack]:
    for instruction in body:
        match instruction:
            case Declare(values=values) | Assign(values=values):
                yield values
            case Put(index, values):
                yield from ((index,), _filled(values))
            case SetWords(target, _, arguments):
                yield from ((target.index,), *arguments)
            case Branch(condition):
                yield (condition,)
            case ThreadLoop(_, start, stop):
                yield from ((start,), (stop,))
        if isinstance(instruction, Branch | ThreadLoop | Exchange | Section):
            yield from _packs(instruction.body)


class _Writer:
    def __init__(self, module: Declarations, program: ThreadProgram, keeps_loops: bool) -> None:
        self._module, self._program, self._keeps_loops = module, program, keeps_loops
        self._macros = macros("statements.wgsl.j2")
        self._lines: list[str] = []
        self._printer = PackPrinter(module, program, self._let)

    def entry(self) -> str:
        body = _with_words(self._program.body, self._module.storage)
        self._printer.count_uses(_packs(body))
        for named in self._program.name_hints:
            self._printer.define_if_used(named)
        return "\n".join([*self._lines, self._block(body)])

    def _let(self, name: str, code: str) -> None:
        self._lines.append(self._macros.declare(name, code))

    def _block(self, body: Sequence[Instruction]) -> str:
        outer, self._lines = self._lines, []
        for instruction in body:
            line = self._instruction(instruction)
            self._lines.append(line)
        text, self._lines = "\n".join(self._lines), outer
        return text

    def _scoped(self, body: Sequence[Instruction]) -> str:
        with self._printer.scope():
            return self._block(body)

    def _instruction(self, instruction: Instruction) -> str:
        text, code, spell = self._printer.text, self._printer.code, self._macros
        match instruction:
            case Declare(variable, values):
                mutable = isinstance(variable, Variable) and variable.mutable
                return spell.declare(text((variable,)).code, code(values), mutable)
            case Assign(variable, values):
                return spell.assign(text((variable,)).code, code(values))
            case Put(index, values):
                vector = widened(text(_filled(values)), values[0].kind, VECTOR)
                return spell.put(code((index,)), self._module.slot_cast(vector, values[0].kind).code)
            case SetWords(target, mode, arguments):
                array, function = self._module.array_name(target.array), self._module.accessor(target.array, mode)
                return spell.set_words(array, function, [code(pack) for pack in ((target.index,), *arguments)])
            case Branch(condition, body):
                self._printer.define_shared(_packs(body))
                return spell.branch(code((condition,)), self._scoped(body))
            case ThreadLoop(counter, start, stop, body):
                head = code((counter,)), code((start,)), text((stop,)).within(Precedence.SUM)
                return spell.loop(*head, self._scoped(body), hidden=self._keeps_loops and isinstance(stop, Const))
            case Fence():
                return "storageBarrier();"
            case Exchange(in_use, body):
                return spell.exchange(in_use, self._block(body))
            case Section(construct, facts, body):
                return getattr(spell, construct)(self._block(body), **{key: _plain(fact) for key, fact in facts})
        raise AssertionError(instruction)
