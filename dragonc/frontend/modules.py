"""One file's definitions: how its names resolve, and in what order they are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice

from dragonc.frontend import builtins, library, limits, syntax
from dragonc.frontend.diagnostics import SourceError, did_you_mean
from dragonc.frontend.exposing import Exposed
from dragonc.frontend.expressions import check_distinct, lower_expression
from dragonc.frontend.origin import SourceFile, WrittenDefinition
from dragonc.frontend.scope import Scope
from dragonc.frontend.statements import lower_op
from dragonc.frontend.trampoline import Task, run
from dragonc.ir.nodes import Const, Expr
from dragonc.ir.signature import Definition
from dragonc.ir.traverse import postorder

_USUAL_NAMES = {"pow": "write `x ** y`", "clip": "did you mean `clamp`?", "int": "did you mean `i32`?"}


class Declared:
    """An op or a `fn`, with the module in which its names resolve."""

    def __init__(
        self, module: Module, is_op: bool, parse: Callable[[], syntax.OpDeclaration | syntax.FunctionDeclaration]
    ) -> None:
        self.module, self.is_op, self._parse = module, is_op, parse
        self._inlined_size: int | None = None
        self._callees: list[Declared] = []
        self._is_checked = False
        self._definition: Definition | None = None
        self._exposed: Definition | None = None

    @cached_property
    def item(self) -> syntax.OpDeclaration | syntax.FunctionDeclaration:
        return self._parse()

    @property
    def definition(self) -> Definition:
        self.check()
        assert self._definition is not None
        return self._definition

    @property
    def exposed(self) -> Definition:
        """Return the op with one more output for each assignment in it, and in the ops that it calls."""
        self.measure()
        for declared in postorder([self], lambda caller: () if caller._exposed else caller._callees):
            if not declared._exposed and isinstance(declared.item, syntax.OpDeclaration):
                declared._exposed = lower_op(declared.item, Scope(declared.module), Exposed())
        assert self._exposed is not None
        return self._exposed

    def check(self) -> None:
        """Callees come first, so that a long chain of calls needs no recursion."""
        self.measure()
        for declared in postorder([self], lambda caller: () if caller._is_checked else caller._callees):
            if not declared._is_checked:
                declared._lower()
                declared._is_checked = True

    def measure(self) -> None:
        """Refuse recursion and runaway inlining from the syntax alone, before any work is spent on them."""
        run(self._measure({}))

    def _measure(self, callers: dict[Declared, None]) -> Task[int]:
        if self._inlined_size is not None:
            return self._inlined_size
        callers[self] = None
        size, callees = 0, []
        for node in islice(syntax.walk(self.item), limits.INLINED_SIZE + 1):
            size += 1
            if isinstance(node, syntax.CallExpression) and (callee := self.module.resolve(node)):
                if callee in callers:
                    raise _recursion(node, [*callers][[*callers].index(callee) :])
                callees.append(callee)
                size += yield callee._measure(callers)
        if size > limits.INLINED_SIZE:
            message = (
                f"with its calls inlined, `{self.item.name}` is larger than the limit of {limits.INLINED_SIZE:,} terms"
            )
            raise SourceError(
                self.item.at, message, "write repeated work as a scan, or split it into ops called from Python"
            )
        del callers[self]
        self._inlined_size, self._callees = size, callees
        return size

    def _lower(self) -> None:
        if isinstance(self.item, syntax.OpDeclaration):
            self._definition = lower_op(self.item, Scope(self.module))
        else:
            _check_function(self.item, self.module)


def _check_function(function: syntax.FunctionDeclaration, module: Module) -> None:
    """A constant integer fits wherever any value does, so only faults that every call would have are found."""
    check_distinct(function.parameters, "parameter")
    parameters: dict[str, Expr] = {parameter.name: Const(1) for parameter in function.parameters}
    advice = "a `fn` sees only its parameters; pass it as one"
    lower_expression(function.body, Scope(module, indices=parameters, advice=advice, inlines_functions=False))


def _recursion(call: syntax.CallExpression, cycle: list[Declared]) -> SourceError:
    path = " -> ".join(declared.item.name for declared in [*cycle, cycle[0]])
    fix = "if it should call the built-in or standard definition that it shadows, rename it; otherwise use a scan"
    return SourceError(call.at, f"recursion is not allowed: {path}", fix)


class Module(Mapping[str, Definition]):
    """As a mapping it holds the file's own ops, each lowered when it is first asked for."""

    def __init__(self, standard: Callable[[], Module] | None) -> None:
        self.definitions: dict[str, Declared] = {}
        self._imported: dict[str, list[Declared]] = {}
        self._passed_on: dict[str, list[Declared]] = {}
        self._load_standard = standard
        self.files: tuple[SourceFile, ...] = ()

    def add(self, item: syntax.OpDeclaration | syntax.FunctionDeclaration) -> None:
        if earlier := self.definitions.get(item.name):
            message = f"`{item.name}` is already defined on line {earlier.item.at.line}"
            raise SourceError(item.at, message, "rename one of them")
        self.definitions[item.name] = Declared(self, isinstance(item, syntax.OpDeclaration), lambda: item)

    def include(self, other: Module, item: syntax.Import) -> None:
        """The library's names are not passed on, so a file can start to use them without clashing in its importers."""
        visible = other._passed_on | {name: [declared] for name, declared in other.definitions.items()}
        for table in [self._imported] if item.path.startswith(library.PREFIX) else [self._imported, self._passed_on]:
            for name, candidates in visible.items():
                table[name] = list(dict.fromkeys([*table.get(name, ()), *candidates]))

    def check(self) -> None:
        for declared in self.definitions.values():
            declared.measure()
        for declared in self.definitions.values():
            declared.check()

    def resolve(self, call: syntax.CallExpression) -> Declared | None:
        """Return what is called. None is a built-in function."""
        name = call.name
        if name in self.definitions:
            return self.definitions[name]
        if candidates := self._imported.get(name):
            if len(candidates) > 1:
                files = " and ".join(candidate.item.at.file for candidate in candidates)
                raise SourceError(call.at, f"`{name}` is imported from both {files}", "rename one of them")
            return candidates[0]
        if name in builtins.FUNCTIONS:
            return None
        if name not in self._standard_ops:
            raise SourceError(call.at, f"there is no function or op `{name}`", self._fix_for_unknown(name))
        return self._standard_ops[name]

    @cached_property
    def _standard_ops(self) -> dict[str, Declared]:
        return self._load_standard()._ops() if self._load_standard else {}

    def _fix_for_unknown(self, name: str) -> str:
        if name in builtins.REDUCTIONS:
            pairwise = f", or `{name}imum(a, b)` for two values" if name in ("max", "min") else ""
            return f"write `{builtins.usage(name)}` to reduce over `i`{pairwise}"
        if file := library.library_ops().get(name):
            return f'add `import "{file}"`'
        known = [*builtins.FUNCTIONS, *self._standard_ops, *self._imported, *self.definitions]
        return (
            _USUAL_NAMES.get(name)
            or did_you_mean(name, known)
            or f"define it, as in `fn {name}(x) = ...`, or import it"
        )

    def _ops(self) -> dict[str, Declared]:
        return {name: declared for name, declared in self.definitions.items() if declared.is_op}

    def __getitem__(self, name: str) -> Definition:
        if name not in self:
            raise KeyError(name)
        return WrittenDefinition(**vars(self.definitions[name].definition), files=self.files)

    def __contains__(self, name: object) -> bool:
        return name in self.definitions and self.definitions[name].is_op

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops())

    def __len__(self) -> int:
        return len(self._ops())
