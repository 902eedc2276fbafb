"""Writes a command's output so that a failure names its cause, and leaves the earlier files whole."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from dragonc.errors import DragonError


class StandardOutput:
    """Stands for `sys.stdout`, so that its failures are told from those of other files."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._reporting():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._reporting():
            self._stream.flush()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise DragonError(f"cannot write to standard output: {error.strerror}") from None


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Nothing is replaced until every file has been written in full."""
    for name in contents:
        if (folder / name).is_dir():
            raise DragonError(f"cannot write {folder / name}: it is a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dragonc-", dir=folder) as staging:
            for name, data in contents.items():
                Path(staging, name).write_bytes(data)
            for name in contents:
                os.replace(Path(staging, name), folder / name)
    except FileExistsError:
        raise DragonError(f"cannot write into {folder}: it is a file, not a folder") from None
    except OSError as error:
        raise DragonError(f"cannot write into {folder}: {error.strerror}") from None
