"""Bytes on disk by key, one file each. A fault of the disk makes a miss, and never an error."""

import hashlib
import os
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from dragonc.cache_folder import is_private

# Drafts match too, so that those of a killed process go in their turn. Nothing else in the folder is ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.draft)?")
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
# Listing a large folder is slow, so a trim leaves this share of it free, and the next comes when that is used up.
_FREE_SHARE = 0.1


class EntryStore:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._free_bytes = 0.0

    def read(self, key: str) -> bytes | None:
        """Return what was written under this key, if the file is whole and nobody else could have changed it."""
        path = self._folder / key
        try:
            with path.open("rb") as file:
                if not is_private(os.fstat(file.fileno())):
                    return None
                checksum, packed = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, packed):
            return None
        with suppress(OSError):
            os.utime(path)  # Most disks do not record reads.
        return zlib.decompress(packed)

    def write(self, key: str, data: bytes) -> None:
        """A reader sees a whole entry or none, however many processes write."""
        packed = zlib.compress(data, level=1)
        with suppress(OSError):
            descriptor, draft = tempfile.mkstemp(".draft", f"{key}.", self._folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(key, packed) + packed)
                os.replace(draft, self._folder / key)
            finally:
                Path(draft).unlink(missing_ok=True)
            self._free_bytes -= _on_disk(_CHECKSUM_BYTES + len(packed))
            if self._free_bytes < 0:
                self._trim()

    def _trim(self) -> None:
        """Delete the entries that were used least recently, until the rest fit."""
        files = []
        for entry in os.scandir(self._folder):
            if _OWN_FILE.fullmatch(entry.name):
                with suppress(OSError):  # Another process may be trimming too.
                    files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        self._free_bytes = self._most_bytes * _FREE_SHARE
        excess = sum(size for _, size, _ in files) + self._free_bytes - self._most_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            with suppress(OSError):
                os.unlink(path)
            excess -= size


def _checksum(key: str, packed: bytes) -> bytes:
    """It covers the key, so that an entry under another's name counts as damaged."""
    return hashlib.sha256(key.encode() + packed).digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
