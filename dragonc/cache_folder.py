"""Where dragonc keeps what it can make again, and whether that place can be trusted."""

import os
import stat
import sys
from pathlib import Path

from platformdirs import user_cache_path

CACHE_VARIABLE = "DRAGONC_CACHE_DIR"


def cache_root() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("dragonc"))


def private_folder(name: str) -> Path | None:
    """Return this folder of the cache, or None if it cannot be made or someone else could put code in it."""
    folder = cache_root() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if is_private(folder.stat()) else None
    except OSError:
        return None


def is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write the file. Windows keeps that in access lists, which are not read."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
