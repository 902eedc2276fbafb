"""Unique, safe identifiers that stay close to the user's names."""

import re
from collections.abc import Hashable, Iterable


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._next_suffix: dict[str, int] = {}
        self._given: dict[Hashable, str] = {}

    def fresh(self, name_hint: str) -> str:
        """Return an ASCII identifier that starts with a letter and has not been given out."""
        name = stem = re.sub(r"^(?![A-Za-z])", "v", re.sub(r"[^A-Za-z0-9]+", "_", name_hint))
        while name in self._taken:
            self._next_suffix[stem] = self._next_suffix.get(stem, 1) + 1
            name = f"{stem.rstrip('_')}_{self._next_suffix[stem]}"
        self._taken.add(name)
        return name

    def release(self, names: Iterable[str]) -> None:
        """Let names from `fresh` be given out again, once their scope has ended."""
        self._taken.difference_update(names)
        self._next_suffix.clear()

    def of(self, key: Hashable, name_hint: str) -> str:
        """Return the same name for the same key."""
        if key not in self._given:
            self._given[key] = self.fresh(name_hint)
        return self._given[key]
