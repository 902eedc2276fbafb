"""The builder: one object that stands for one .dragon file."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dragonc.builder.callers import here
from dragonc.builder.recording import Recording
from dragonc.builder.types import ElementType, TensorType
from dragonc.builder.values import Function, Operand, Value, expression, identifier, named
from dragonc.builder.vocabulary import Vocabulary
from dragonc.frontend import syntax
from dragonc.frontend.diagnostics import SourceError, did_you_mean
from dragonc.frontend.files import check_items
from dragonc.frontend.parser import parse
from dragonc.frontend.unparse import format_items
from dragonc.ir.signature import Definition
from dragonc.op import Op


class Builder(Vocabulary):
    """Writes a program in Python. The language's types, functions and reductions are its attributes.

    b = Builder()
    N, i = b.names("N i")
    with b.op("norm"):
        x = b.parameter("x", b.float[N])
        y = b.result("y", b.float)
        y[...] = b.sqrt(b.sum[i](x[i] ** 2))
    norm = b.build()
    """

    def __init__(self) -> None:
        self._items: list[syntax.Item] = []
        self._recording = Recording()

    def name(self, name: str) -> Value:
        """Return a dimension, an index or a tensor. As in the text, its use decides which."""
        return Value(syntax.Name(here(), identifier(name)), self._recording)

    def names(self, names: str) -> tuple[Value, ...]:
        """Return several names, separated by spaces or commas."""
        return tuple(map(self.name, names.replace(",", " ").split()))

    @contextmanager
    def op(self, name: str) -> Iterator[Function]:
        """The `with` block declares an op and writes its body. `as` gives a function that calls it from other ops."""
        at, name = here(), identifier(name)
        with self._recording.op() as draft:
            yield Function(name)
        self._items.append(
            syntax.OpDeclaration(at, name, tuple(draft.parameters), tuple(draft.results), tuple(draft.statements))
        )

    def parameter(
        self, name: str, type: ElementType | TensorType, default: Operand | None = None, *, inout: bool = False
    ) -> Value:
        """With `inout`, the op may assign to it, and so writes in its caller's memory."""
        self._recording.draft.parameters.append(_declaration(name, type, default, bool(inout)))
        if inout:
            self._recording.draft.inout.add(name)
        return self.name(name)

    def result(self, name: str, type: ElementType | TensorType) -> Value:
        self._recording.draft.results.append(_declaration(name, type, None, False))
        return self.name(name)

    @contextmanager
    def scan(
        self, steps: Value, reverse: bool = False, *, by: Value | None = None, offsets: Value | None = None
    ) -> Iterator[None]:
        """`with b.scan(t < T):` runs its statements in order for each `t`.

        `b.scan(t < T, by=n, offsets=offsets)` runs them for each segment `n` on its own.
        """
        at, segments = here(), None
        if by is not None and offsets is not None:
            vector = syntax.Name(at, named(offsets, "the offsets")[0])
            segments = syntax.SegmentClause(at, named(by, "a counter")[0], vector)
        elif by is not None or offsets is not None:
            raise SourceError(at, "segments need a counter and offsets", "write `scan(t < T, by=n, offsets=offsets)`")
        match expression(steps):
            case syntax.Comparison(_, ("<",), (syntax.Name(_, counter), length)):
                with self._recording.block() as body:
                    yield
                self._recording.draft.statements.append(
                    syntax.ScanStatement(at, counter, length, segments, bool(reverse), tuple(body))
                )
            case _:
                raise SourceError(at, "a scan needs a counter and its range", "write `scan(t < T)`")

    def require(self, condition: Operand) -> None:
        """Write the statement `require condition`, on dimensions and consts."""
        self._recording.draft.statements.append(syntax.Require(here(), expression(condition)))

    def fn(self, function: Callable[..., Operand], name: str | None = None) -> Function:
        """As a decorator, make a scalar function, under the Python function's name and parameter names."""
        at = here()
        if name is None and function.__name__ == "<lambda>":
            raise SourceError(at, "a lambda has no name", 'give it one: `fn(lambda x: ..., name="f")`')
        name = identifier(name or function.__name__)
        parameters = inspect.signature(function).parameters
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD or p.default is not p.empty for p in parameters.values()):
            raise SourceError(at, "a `fn` takes plain parameters only", "drop defaults, `/`, `*` and `**`")
        declared = tuple(syntax.Name(at, identifier(parameter)) for parameter in parameters)
        self._items.append(
            syntax.FunctionDeclaration(at, name, declared, expression(function(*map(self.name, parameters))))
        )
        return Function(name)

    def call(self, name: str, /, *args: Operand, **kwargs: Operand) -> Value:
        """Call a standard op, an imported definition or one of this builder's, by name."""
        return Function(identifier(name))(*args, **kwargs)

    def assign(self, names: Sequence[Value], call: Value) -> None:
        """Write the statement `a, b = call`, for an op with several results."""
        at = here()
        targets = tuple(syntax.AssignmentTarget(at, named(name, "assigned")[0], ()) for name in names)
        if not targets:
            raise SourceError(at, "there is nothing to assign to", "give one name for each result")
        self._recording.assign(targets, expression(call))

    def run(self, call: Value) -> None:
        """Write a call as a statement, for an op that has `inout` parameters and no results."""
        node = expression(call)
        if not isinstance(node, syntax.CallExpression):
            raise SourceError(here(), "only the call of an op can be run", "assign the value to a name")
        self._recording.assign((), node)

    def import_(self, path: str | os.PathLike[str]) -> None:
        """Bring a file's definitions into scope. A relative path starts at the working directory."""
        path = os.fspath(path)
        if not set(path).isdisjoint('"\r\n'):
            raise SourceError(here(), "an imported path cannot hold a quote or a line end", "rename the file")
        self._items.append(syntax.Import(here(), path))

    def build(self, name: str | None = None) -> Op:
        """Check the whole program and return the op `name`, or the last one. `str` of it is the .dragon text."""
        definitions = check_items(self._items)
        if not definitions:
            raise SourceError(here(), "no op is complete yet", 'call `build` after a `with builder.op("name"):` block')
        name = [*definitions][-1] if name is None else name
        if name not in definitions:
            raise SourceError(here(), f"there is no op `{name}`", did_you_mean(name, definitions))
        return _BuiltOp(definitions[name], _as_text(self._items))


class _BuiltOp(Op):
    def __init__(self, definition: Definition, text: str) -> None:
        super().__init__(definition)
        self._text = text

    def __str__(self) -> str:
        return self._text


def _as_text(items: Sequence[syntax.Item]) -> str:
    text = format_items(items)
    try:
        parse(text, "<built>")
    except SourceError as error:  # Only the limits on length and nesting can fail.
        raise SourceError(here(), error.message, error.fix) from None
    return text


def _declaration(
    name: str, declared: ElementType | TensorType, default: Operand | None, inout: bool
) -> syntax.ParameterDeclaration:
    at = here()
    declared = declared[()] if isinstance(declared, ElementType) else declared
    if not isinstance(declared, TensorType):
        raise SourceError(at, f"{declared!r} is not a type", "use the builder's, as in `b.float[N]` or `b.const`")
    value = None if default is None else expression(default)
    return syntax.ParameterDeclaration(
        at, identifier(name), syntax.Name(at, declared.element), declared.dimensions, value, inout
    )
