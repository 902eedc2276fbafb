"""From .dragon text to checked definitions in the tensor IR."""

from dragonc.frontend.diagnostics import SourceError
from dragonc.frontend.files import load_definitions, parse_definitions, standard_definitions

__all__ = ["SourceError", "load_definitions", "parse_definitions", "standard_definitions"]
