"""The choices that a user makes about how an op is compiled."""

from dataclasses import dataclass

SCAN_CHOICES = ("auto", "sequential", "chunked")


@dataclass(frozen=True)
class Options:
    """`scans` forces the form of every scan, `rewrite` allows algebra, and `deterministic` forbids float atomics."""

    scans: str = "auto"
    rewrite: bool = True
    deterministic: bool = False
