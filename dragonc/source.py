"""Ops that version 0.1.0 pickled name these classes by this path."""

from dragonc.driver.source import Derivative, Source

__all__ = ["Derivative", "Source"]
