"""Reads source files and follows their imports."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from dragonc.errors import DragonError
from dragonc.frontend import library, limits, syntax
from dragonc.frontend.diagnostics import Position, SourceError, did_you_mean
from dragonc.frontend.modules import Declared, Module
from dragonc.frontend.origin import SourceFile, WrittenDefinition, move_to_places, places_of
from dragonc.frontend.parser import parse, split_lines
from dragonc.frontend.unparse import format_items
from dragonc.ir.signature import Definition

_STANDARD_OPS = Path(__file__).with_name("standard_ops.dragon")


def load_definitions(path: str | os.PathLike[str]) -> Mapping[str, Definition]:
    """Return the ops that a file defines, all checked."""
    if os.fspath(path).startswith(library.PREFIX):
        path = library.library_file(os.fspath(path))
    try:
        text = _read(Path(path))
    except (OSError, ValueError) as error:
        raise DragonError(_cannot_read(Path(path), error)) from None
    return parse_definitions(text, os.fspath(path))


def parse_definitions(text: str, filename: str = "<text>") -> Mapping[str, Definition]:
    """Return the ops that a text defines, all checked. Its imports are relative to the folder of `filename`."""
    filename = os.fspath(filename)
    return _Importer().module(parse(text, filename), filename, text)


def check_items(items: Sequence[syntax.Item], filename: str = "<text>") -> Mapping[str, Definition]:
    """The ops of a syntax tree that has no text."""
    return _Importer().module(items, filename, None)


def recheck_definitions(files: Sequence[SourceFile]) -> Module:
    """The ops of the last file, from the `files` of one of them. Nothing is read from the disk."""
    modules: list[Module] = []
    for file in files:
        items, imports = parse(file.text, file.name), iter(file.imports)
        if file.places:
            move_to_places(items, file.places)
        module = Module(_standard_module)
        for item in items:
            if isinstance(item, syntax.Import):
                module.include(modules[next(imports)], item)
            else:
                module.add(item)
        modules.append(module)
    modules[-1].files = tuple(files)
    return modules[-1]


def exposed_definition(definition: Definition) -> Definition:
    """Return the op with one more output for each assignment, after its own. It is checked again from its text."""
    name = definition.signature.name
    if not isinstance(definition, WrittenDefinition):
        raise DragonError(f"{name} came from a pickle without its source text; load it from its file to debug it")
    module = recheck_definitions(definition.files) if definition.files else _standard_module()
    return module.definitions[name].exposed


def standard_definitions() -> Mapping[str, Definition]:
    return _standard_module()


@cache
def _standard_module() -> Module:
    """Return the module cut into its definitions, so that a command parses only those that it uses."""
    module, text = Module(standard=None), _read(_STANDARD_OPS)
    for found in re.finditer(r"(?ms)^(op|fn) (\w+).*?(?=^(?:op|fn) |\Z)", text):
        at_its_line = "\n" * text.count("\n", 0, found.start()) + found[0]
        module.definitions[found[2]] = Declared(module, found[1] == "op", partial(_parse_standard, at_its_line))
    return module


def _parse_standard(text: str) -> syntax.OpDeclaration | syntax.FunctionDeclaration:
    (item,) = parse(text, _STANDARD_OPS.name)
    assert not isinstance(item, syntax.Import)
    return item


class _Importer:
    """Loads each file once, however many others import it."""

    def __init__(self) -> None:
        self._loaded: dict[str, Module] = {}
        self._loading: dict[str, str] = {}
        self._files: list[SourceFile] = []

    def module(self, items: Sequence[syntax.Item], filename: str, text: str | None) -> Module:
        identity = os.path.realpath(filename)
        self._loading[identity] = filename
        imports = []
        try:
            module = Module(_standard_module)
            for item in items:
                if isinstance(item, syntax.Import):
                    module.include(imported := self._follow(item, Path(filename).parent), item)
                    imports.append(len(imported.files) - 1)
                else:
                    module.add(item)
            module.check()
        finally:
            del self._loading[identity]
        text, places = (format_items(items), places_of(items)) if text is None else (text, {})
        self._files.append(SourceFile(filename, text, tuple(imports), places))
        module.files = tuple(self._files)
        self._loaded[identity] = module
        return module

    def _follow(self, item: syntax.Import, folder: Path) -> Module:
        path = _imported_path(item, folder)
        try:
            identity = os.path.realpath(path)
            if identity in self._loaded:
                return self._loaded[identity]
            text = _read(path)
        except (OSError, ValueError) as error:
            fix = did_you_mean(path.name, _neighbours(path)) or "the path is relative to the importing file"
            raise SourceError(item.at, _cannot_read(path, error), fix) from None
        if identity in self._loading:
            cycle = [*self._loading.values()][[*self._loading].index(identity) :]
            message = f"the imports form a cycle: {' -> '.join([*cycle, cycle[0]])}"
            raise SourceError(item.at, message, "move what they share into a file of its own")
        if len(self._loading) > limits.IMPORT_DEPTH:
            raise SourceError(item.at, f"imports are nested deeper than the limit of {limits.IMPORT_DEPTH}")
        return self.module(parse(text, str(path)), str(path), text)


def _imported_path(item: syntax.Import, folder: Path) -> Path:
    try:
        return library.library_file(item.path) if item.path.startswith(library.PREFIX) else folder / item.path
    except DragonError as error:
        raise SourceError(item.at, str(error)) from None


def _read(path: Path) -> str:
    with path.open("rb") as file:
        # A character takes at most four bytes, so this is enough to tell that a file is too long.
        data = file.read(most_bytes := 4 * (limits.SOURCE_CHARACTERS + 1))
    try:
        return data.decode("utf-8", errors="replace" if len(data) == most_bytes else "strict")
    except UnicodeDecodeError as error:
        before = split_lines(data[: error.start].decode("utf-8"))
        at = Position(str(path), len(before), len(before[-1]) + 1, split_lines(data.decode("utf-8", "replace")))
        raise SourceError(
            at, f"the byte 0x{data[error.start]:02X} is not valid UTF-8", "save the file as UTF-8"
        ) from None


def _cannot_read(path: Path, error: Exception) -> str:
    return f"cannot read {path}: {getattr(error, 'strerror', None) or error}"


def _neighbours(path: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(path.parent) if name.endswith(".dragon") and name != path.name)
    except (OSError, ValueError):
        return []
