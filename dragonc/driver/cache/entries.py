"""Results of the compiler's stages, looked up by all that they depend on."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from dragonc.cache_folder import private_folder
from dragonc.driver.cache.encoding import EncodingError, decode, encode
from dragonc.driver.cache.fingerprint import COMPILER_DIGEST
from dragonc.driver.cache.store import EntryStore
from dragonc.errors import TargetError

T = TypeVar("T")

SIZE_VARIABLE = "DRAGONC_CACHE_MB"
_DEFAULT_MEGABYTES = 256

_store_at = cache(EntryStore)


def cached(key: tuple[Any, ...], compute: Callable[[], T]) -> T:
    """Return what `compute` gives, from the disk if any process has computed it.

    The key is a name for the stage, then all that `compute` reads. A hit gives no warning, so `compute` must not warn.
    """
    store = _current_store()
    if store is None:
        return compute()
    try:
        name = hashlib.sha256(encode((COMPILER_DIGEST, *key), merge_equal=True)).hexdigest()
        if (data := store.read(name)) is not None:
            return decode(data)  # type: ignore[no-any-return]
    except EncodingError:  # A user's own subclass of `str` or `int` can get this far.
        store = None
    value = compute()
    if store is not None:
        with suppress(EncodingError):
            store.write(name, encode(value))
    return value


def _current_store() -> EntryStore | None:
    size = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_MEGABYTES)
    if not size.isdecimal():
        raise TargetError(f"{SIZE_VARIABLE} is {size!r}; set it to a whole number of megabytes, or to 0 for no cache")
    folder = private_folder("plans") if int(size) else None
    return None if folder is None else _store_at(folder, int(size) * 10**6)
