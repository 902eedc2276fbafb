"""An op as plain data: its source text and its options. It names no class, so the compiler's classes may change.

Version 1 is a dict with these keys:

    name         the op's name in the text
    files        the fields of each `SourceFile`, or none for a standard op
    released     in place of `files`, for an op that came from a pickle without text: see `released.py`
    batches      only under `vmap`, which no pickle is: for each, from the innermost, the parameters that gain an axis
    derivatives  for each `vjp`, the names in its `wrt`
    target, tune, options

A pickle holds that dict, and an exported program holds it as JSON.
"""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.errors import DragonError
from dragonc.frontend.files import recheck_definitions, standard_definitions
from dragonc.frontend.origin import SourceFile, WrittenDefinition
from dragonc.ir.batching import BatchedDefinition
from dragonc.ir.signature import Definition
from dragonc.pickling.released import ReleasedDefinition, describe_definition, rebuild_definition

VERSION = 1


class StoredOp(NamedTuple):
    source: Source
    tunes: bool
    options: Options
    target: str | None


def has_text(source: Source) -> bool:
    return isinstance(_unbatched(source.definition)[0], WrittenDefinition)


def to_json(op: StoredOp) -> str:
    """The op must have its text."""
    return json.dumps(describe_op(op))


def from_json(text: str) -> StoredOp:
    return rebuild_op(json.loads(text))


def describe_op(op: StoredOp) -> dict[str, Any]:
    definition, batches = _unbatched(op.source.definition)
    if isinstance(definition, WrittenDefinition):
        origin: dict[str, Any] = {"files": [asdict(file) for file in definition.files]}
    elif isinstance(definition, ReleasedDefinition):
        origin = {"released": definition.description}
    else:
        raise DragonError(f"{op.source.signature.name} has no source text, so it cannot be pickled")
    return {
        "version": VERSION,
        "name": definition.signature.name,
        **origin,
        **({"batches": batches} if batches else {}),
        "derivatives": _derivatives(op.source),
        "target": op.target,
        "tune": op.tunes,
        "options": asdict(op.options),
    }


def describe_released_op(source: Any, target: str | None, tunes: bool) -> dict[str, Any]:
    """Return what a pickle of version 0.1.0 holds, in version 1 of this format."""
    origin = {"name": source.definition.signature.name, "released": describe_definition(source.definition)}
    return {"version": 1, **origin, "derivatives": _derivatives(source), "target": target, "tune": tunes, "options": {}}


def _unbatched(definition: Definition) -> tuple[Definition, list[list[str]]]:
    batches: list[list[str]] = []
    while isinstance(definition, BatchedDefinition):
        batches.insert(0, list(definition.names))
        definition = definition.original
    return definition, batches


def _derivatives(source: Source) -> list[list[str]]:
    return [[name for _, name in derivative.wrt] for derivative in source.derivatives]


def rebuild_op(data: dict[str, Any]) -> StoredOp:
    if data["version"] > VERSION:
        raise DragonError(
            f"this op was saved in format {data['version']}, and this dragonc reads up to {VERSION}; upgrade dragonc"
        )
    source = Source.of(_definition(data))
    for names in data.get("batches", ()):
        source = source.batched(names)
    for wrt in data["derivatives"]:
        source = source.vjp(wrt)
    return StoredOp(source, data["tune"], Options(**data["options"]), data["target"])


def _definition(data: dict[str, Any]) -> Definition:
    if "released" in data:
        return rebuild_definition(data["released"])
    files = [SourceFile(**fields | {"imports": tuple(fields["imports"])}) for fields in data["files"]]
    return (recheck_definitions(files) if files else standard_definitions())[data["name"]]
