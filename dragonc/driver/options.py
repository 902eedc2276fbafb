"""The choices that a user makes about how an op is compiled."""

from dataclasses import dataclass

from dragonc.errors import ArgumentError

SCAN_CHOICES = ("auto", "sequential", "chunked")


@dataclass(frozen=True)
class Options:
    """`scans` forces the form of every scan, `rewrite` allows algebra, and `deterministic` fixes the order of sums.

    With `warn_only`, a sum whose order cannot be fixed draws a warning in place of an error.
    """

    scans: str = "auto"
    rewrite: bool = True
    deterministic: bool = False
    warn_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.scans, str) or self.scans not in SCAN_CHOICES:
            raise ArgumentError(f"scans is {self.scans!r}; choose from {', '.join(map(repr, SCAN_CHOICES))}")
        for name, value in (("rewrite", self.rewrite), ("deterministic", self.deterministic)):
            if not isinstance(value, bool):
                raise ArgumentError(f"{name} is {value!r}; it must be True or False")
        if self.scans == "chunked" and not self.rewrite:
            raise ArgumentError("scans='chunked' is a rewrite, which rewrite=False forbids; leave one of them out")


DEFAULT_OPTIONS = Options()
