"""Ops that version 0.1.0 pickled name these classes by this path. They only hold the fields for `op._restore`."""

from typing import Any


class Derivative:
    wrt: tuple[tuple[str, str], ...]


class Source:
    definition: Any
    derivatives: tuple[Derivative, ...]
