"""The text of an op's statements, which generated code quotes."""

from collections.abc import Iterator, Sequence

from dragonc.frontend import syntax
from dragonc.frontend.diagnostics import Position
from dragonc.ir.signature import Quotation

_MOST_LINES = 40
_MOST_CHARACTERS = 1000


def quote_op(op: syntax.OpDeclaration) -> list[Quotation]:
    """Quote each line that a tensor's note can name. Where the text is not known, it is empty."""
    # Many statements or parameters can start on one line.
    places = {(at.file, at.line): at for at in (*(parameter.at for parameter in op.parameters), *_places(op.body))}
    return [Quotation(file, line, _statement_at(at)) for (file, line), at in places.items()]


def _places(statements: Sequence[syntax.Statement]) -> Iterator[Position]:
    for statement in statements:
        yield statement.at
        if isinstance(statement, syntax.ScanStatement):
            yield from _places(statement.body)
        elif isinstance(statement, syntax.Assignment):
            yield from (node.at for node in (*statement.targets, statement.value))


def _statement_at(at: Position) -> str:
    """Join the lines up to where their brackets close. Comments and layout go, so they cannot change the output."""
    words: list[str] = []
    depth = 0
    for line in at.file_lines[at.line - 1 : at.line - 1 + _MOST_LINES]:
        code = line.partition("#")[0]
        words += code.split()
        depth += code.count("(") + code.count("[") - code.count(")") - code.count("]")
        if depth <= 0:
            break
    return " ".join(words).replace("( ", "(").replace(" )", ")")[:_MOST_CHARACTERS]
