"""An op as plain data: its source text and its options. It names no class, so the compiler's classes may change.

Version 1 is a dict with these keys:

    name         the op's name in the text
    files        the fields of each `SourceFile`, or none for a standard op
    released     in place of `files`, for an op that came from a pickle without text: see `released.py`
    derivatives  for each `vjp`, the names in its `wrt`
    target, tune, options
"""

from dataclasses import asdict
from typing import Any

from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.errors import DragonError
from dragonc.frontend.files import recheck_definitions, standard_definitions
from dragonc.frontend.origin import SourceFile, WrittenDefinition
from dragonc.ir.signature import Definition
from dragonc.pickling.released import ReleasedDefinition, describe_definition, rebuild_definition
from dragonc.runtime.stages import Runtime

VERSION = 1


def describe_op(runtime: Runtime, target: str | None) -> dict[str, Any]:
    definition = runtime.source.definition
    if isinstance(definition, WrittenDefinition):
        origin: dict[str, Any] = {"files": [asdict(file) for file in definition.files]}
    elif isinstance(definition, ReleasedDefinition):
        origin = {"released": definition.description}
    else:
        raise DragonError(f"{runtime.name} has no source text, so it cannot be pickled")
    return {
        "version": VERSION,
        "name": definition.signature.name,
        **origin,
        "derivatives": _derivatives(runtime.source),
        "target": target,
        "tune": runtime.tunes,
        "options": asdict(runtime.options),
    }


def describe_released_op(source: Any, target: str | None, tunes: bool) -> dict[str, Any]:
    """Return what a pickle of version 0.1.0 holds, in version 1 of this format."""
    origin = {"name": source.definition.signature.name, "released": describe_definition(source.definition)}
    return {"version": 1, **origin, "derivatives": _derivatives(source), "target": target, "tune": tunes, "options": {}}


def _derivatives(source: Source) -> list[list[str]]:
    return [[name for _, name in derivative.wrt] for derivative in source.derivatives]


def rebuild_op(data: dict[str, Any]) -> tuple[Runtime, str | None]:
    if data["version"] > VERSION:
        raise DragonError(
            f"this op was pickled in format {data['version']}, and this dragonc reads up to {VERSION}; upgrade dragonc"
        )
    source = Source.of(_definition(data))
    for wrt in data["derivatives"]:
        source = source.vjp(wrt)
    return Runtime(source, data["tune"], Options(**data["options"])), data["target"]


def _definition(data: dict[str, Any]) -> Definition:
    if "released" in data:
        return rebuild_definition(data["released"])
    files = [SourceFile(**fields) for fields in data["files"]]
    return (recheck_definitions(files) if files else standard_definitions())[data["name"]]
