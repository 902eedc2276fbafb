"""Programs written in Python. They become the parser's syntax tree and pass through the same checks."""

from dragonc.builder.builder import Builder
from dragonc.builder.values import Value

__all__ = ["Builder", "Value"]
