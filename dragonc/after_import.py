"""Imports one module as soon as another has been imported, without importing that one."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    if sys.modules.get(trigger) is None:
        sys.meta_path.insert(0, _Finder(trigger, follower))
    else:
        import_module(follower)


class _Finder:
    """It stays installed, since removing it could make an import in another thread skip a finder."""

    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger, self._follower, self._is_searching = trigger, follower, False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._trigger or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True  # Python holds its import lock while it asks a finder.
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._follower)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands for a module's own loader until that runs."""

    def __init__(self, spec: ModuleSpec, follower: str) -> None:
        self._spec, self._follower = spec, follower
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        import_module(self._follower)
