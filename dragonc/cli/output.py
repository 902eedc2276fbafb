"""Writes a command's files so that a failure leaves the earlier ones whole."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dragonc.errors import DragonError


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
