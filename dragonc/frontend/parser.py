"""Text to syntax tree."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from dragonc.cache_folder import private_folder
from dragonc.frontend import limits, syntax
from dragonc.frontend.diagnostics import Position, SourceError
from dragonc.frontend.syntax_errors import unexpected_character, unexpected_token
from dragonc.frontend.trampoline import Task, run
from dragonc.resources import GRAMMAR

_LONGEST_INTEGER = 100


class _Statements(PostLex):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return _mark_segments(_mark_inout(_mark_require(_drop_line_ends(stream))))


def _drop_line_ends(stream: Iterator[Token]) -> Iterator[Token]:
    """Keep only the line ends that end something."""
    depth, last = 0, None
    for token in stream:
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token.type != "_NL" or not (depth or (last and last.type == "_NL")):
            yield (last := token)


def _mark_require(stream: Iterator[Token]) -> Iterator[Token]:
    """An assignment's first name is followed by `[`, `,` or `=`, and no condition starts with those."""
    last = None
    for token in stream:
        if token == "require" and last in ("\n", "{"):
            following = next(stream)  # The text ends with a line end.
            yield token if following in ("[", ",", "=") else token.update("REQUIRE")
            token = following
        yield (last := token)


def _mark_inout(stream: Iterator[Token]) -> Iterator[Token]:
    """No name is followed by another."""
    last = None
    for token in stream:
        if token == "inout" and last in ("(", ","):
            following = next(stream)
            yield token.update("INOUT") if following.type == "NAME" else token
            token = following
        yield (last := token)


def _mark_segments(stream: Iterator[Token]) -> Iterator[Token]:
    """In a scan's first line, no name follows the end of an operand."""
    header: list[Token] = []
    for token in stream:
        if header and token == "by" and header[-1].type in ("NAME", "NUMBER", "RPAR", "RSQB"):
            token = token.update("_BY")
        elif token == "in" and len(header) > 1 and header[-2].type == "_BY":
            token = token.update("_IN")
        header = [*header[-1:], token] if token == "scan" or (header and token not in ("\n", "{")) else []
        yield token


@cache
def _lark() -> Lark:
    grammar = (GRAMMAR / "dragon.lark").read_text(encoding="utf-8")
    # The tables take longer to build than a file to parse. Lark rebuilds a cache that is stale, damaged or absent.
    folder = private_folder("parser")  # Lark unpickles them.
    tables = str(folder / "tables") if folder else False
    return Lark(grammar, parser="lalr", lexer="basic", postlex=_Statements(), cache=tables)


def split_lines(text: str) -> list[str]:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def parse(text: str, file: str) -> list[syntax.Item]:
    if len(text) > limits.SOURCE_CHARACTERS:
        message = f"the source is longer than the limit of {limits.SOURCE_CHARACTERS:,} characters"
        raise SourceError(Position(file, 1, 1), message, "split it into files and `import` them")
    lines = split_lines(text)
    builder = _TreeBuilder(file, lines)
    parser = _lark().parse_interactive("\n".join([*lines, ""]))
    opened: list[Token] = []
    last = None
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            parser.feed_token(token)
            _track_brackets(opened, last := token, builder)
        tree = parser.feed_eof(last)
    except UnexpectedCharacters as error:
        raise unexpected_character(error.char, Position(file, error.line, error.column, lines)) from None
    except UnexpectedToken as error:
        raise unexpected_token(error.token, last, opened, parser.accepts(), builder.at) from None
    return run(builder.build(tree))


def _track_brackets(opened: list[Token], token: Token, builder: "_TreeBuilder") -> None:
    if token in ("(", "[", "{"):
        opened.append(token)
    elif token in (")", "]", "}"):
        opened.pop()
    if len(opened) > limits.BRACKET_DEPTH:
        message = f"brackets are nested deeper than the limit of {limits.BRACKET_DEPTH}"
        raise SourceError(builder.at(token), message, "give inner parts statements of their own")


class _TreeBuilder:
    """One method for each rule of the grammar."""

    def __init__(self, file: str, lines: Sequence[str]) -> None:
        self._file, self._lines = file, lines

    def at(self, token: Token) -> Position:
        return Position(self._file, token.line or 1, token.column or 1, self._lines)

    def build(self, tree: Tree[Token]) -> Task[Any]:
        parts = []
        for child in tree.children:
            parts.append((yield self.build(child)) if isinstance(child, Tree) else child)
        return getattr(self, tree.data)(*parts)

    def start(self, *items: syntax.Item) -> list[syntax.Item]:
        return list(items)

    def block(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    parameters = dimensions = subscripts = block

    def import_(self, path: Token) -> syntax.Import:
        return syntax.Import(self.at(path), path[1:-1])

    def function(self, name: Token, *rest: Any) -> syntax.FunctionDeclaration:
        return syntax.FunctionDeclaration(self.at(name), str(name), tuple(map(self.name, rest[:-1])), rest[-1])

    def op(self, name: Token, *parts: Any) -> syntax.OpDeclaration:
        return syntax.OpDeclaration(self.at(name), str(name), *parts)

    def parameter(
        self, inout: Token | None, name: Token, type_: Token, dimensions: Any, default: Any
    ) -> syntax.ParameterDeclaration:
        declared = self.name(type_), dimensions or (), default, inout is not None
        return syntax.ParameterDeclaration(self.at(name), str(name), *declared)

    def dimension(self, packed: Token | None, size: syntax.Expression, other: Token | None) -> syntax.Dimension:
        if other is not None and other != "1":
            raise SourceError(self.at(other), "only 1 can follow `|`", "write `H|1` for an axis that may be broadcast")
        return syntax.Dimension(size.at, size, packed is not None, other is not None)

    def assignment(self, *parts: Any) -> syntax.Assignment:
        return syntax.Assignment(parts[0].at, parts[:-1], parts[-1])

    def target(self, name: Token, subscripts: Any) -> syntax.AssignmentTarget:
        return syntax.AssignmentTarget(self.at(name), str(name), tuple(map(syntax.as_index, subscripts or ())))

    def bare_call(self, name: Token, *arguments: syntax.CallArgument) -> syntax.Assignment:
        return syntax.Assignment(self.at(name), (), self.call(name, *arguments))

    def scan(
        self, counter: Token, length: Any, segments: Any, reverse: Token | None, body: Any
    ) -> syntax.ScanStatement:
        return syntax.ScanStatement(self.at(counter), str(counter), length, segments, reverse is not None, body)

    def segments(self, counter: Token, offsets: Token) -> syntax.SegmentClause:
        return syntax.SegmentClause(self.at(counter), str(counter), self.name(offsets))

    def require(self, word: Token, condition: syntax.Expression) -> syntax.Require:
        return syntax.Require(self.at(word), condition)

    def binary(self, left: syntax.Expression, operator: Token, right: syntax.Expression) -> syntax.Binary:
        return syntax.Binary(self.at(operator), str(operator), left, right)

    def unary(self, operator: Token, operand: syntax.Expression) -> syntax.Unary:
        return syntax.Unary(self.at(operator), str(operator), operand)

    def comparator(self, operator: Token) -> Token:
        return operator

    def comparison(self, *parts: Any) -> syntax.Comparison:
        return syntax.Comparison(self.at(parts[1]), tuple(map(str, parts[1::2])), parts[::2])

    def number(self, token: Token) -> syntax.Literal:
        is_integer = token.replace("_", "").isdigit()
        if is_integer and len(token) > _LONGEST_INTEGER:
            raise SourceError(self.at(token), "this integer does not fit i32", "end it with `.0` to make it a float")
        return syntax.Literal(self.at(token), int(token) if is_integer else float(token))

    def boolean(self, token: Token) -> syntax.Literal:
        return syntax.Literal(self.at(token), token == "true")

    def name(self, token: Token) -> syntax.Name:
        return syntax.Name(self.at(token), str(token))

    def read(self, name: Token, indices: Any) -> syntax.Subscript:
        return syntax.Subscript(self.at(name), str(name), indices)

    def reduction(self, name: Token, subscripts: Any, body: Any, rank: Any = None) -> syntax.ReductionExpression:
        return syntax.ReductionExpression(self.at(name), str(name), syntax.as_binders(subscripts), body, rank)

    def call(self, name: Token, *arguments: syntax.CallArgument) -> syntax.CallExpression:
        return syntax.CallExpression(self.at(name), str(name), arguments)

    def positional(self, value: syntax.Expression) -> syntax.CallArgument:
        return syntax.CallArgument(value.at, None, value)

    def keyword(self, name: Token, value: syntax.Expression) -> syntax.CallArgument:
        return syntax.CallArgument(self.at(name), str(name), value)
