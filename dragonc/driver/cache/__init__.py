"""The disk cache of programs, plans and generated code. docs/cache.md says what it promises."""

from dragonc.driver.cache.entries import cached
from dragonc.driver.cache.fingerprint import COMPILER_DIGEST

__all__ = ["COMPILER_DIGEST", "cached"]
