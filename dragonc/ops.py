"""The standard ops, as attributes: `dragonc.ops.relu_lowrank`."""

from dragonc.frontend import standard_definitions as _standard_definitions
from dragonc.op import Op as _Op
from dragonc.op import Ops as _Ops

_STANDARD = _Ops(_standard_definitions(), "dragonc.ops")

__all__ = list(_STANDARD)


def __getattr__(name: str) -> _Op:
    # Stored, so that the next look-up is an ordinary attribute.
    op = globals()[name] = _STANDARD[name]
    return op


def __dir__() -> list[str]:
    return __all__
