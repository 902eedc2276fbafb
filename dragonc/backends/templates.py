"""Loads a back end's Jinja templates."""

from functools import cache

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined

from dragonc.resources import TEMPLATES


@cache
def templates(folder: str, strip_indents: bool = True, keep_last_newline: bool = True) -> Environment:
    # Compiling the templates would take longer than compiling most ops.
    compiled = FileSystemBytecodeCache(pattern=f"dragonc-{folder}-%s.cache")
    return Environment(
        loader=FileSystemLoader(TEMPLATES / folder),
        bytecode_cache=compiled,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=strip_indents,
        keep_trailing_newline=keep_last_newline,
    )
