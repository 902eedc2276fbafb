"""The library's layers, as attributes: `dragonc.layers.gated_delta`."""

from dragonc.errors import UnknownOpError as _UnknownOpError
from dragonc.frontend.library import library_ops as _library_ops
from dragonc.op import Op as _Op
from dragonc.op import load as _load

_FILES = _library_ops()

__all__ = list(_FILES)


def __getattr__(name: str) -> _Op:
    if name not in _FILES:
        raise _UnknownOpError(f"dragonc.layers has no layer {name!r}; it has {', '.join(_FILES)}")
    # Stored, so that the next look-up is an ordinary attribute and finds the same kernels.
    for own, op in _load(_FILES[name]).items():
        globals().setdefault(own, op)
    return globals()[name]  # type: ignore[no-any-return]


def __dir__() -> list[str]:
    return __all__
