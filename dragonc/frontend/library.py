"""Where the package's own layers lie. A path such as `dragonc:kda` names one of their files from anywhere."""

import re
from pathlib import Path

from dragonc.errors import DragonError
from dragonc.resources import LAYERS

PREFIX = "dragonc:"


def _files() -> dict[str, Path]:
    return {PREFIX + path.stem: path for path in sorted(LAYERS.glob("*.dragon"))}


def library_file(name: str) -> Path:
    files = _files()
    if name not in files:
        raise DragonError(f"the library has no file {name}; it has {', '.join(files)}")
    return files[name]


def library_ops() -> dict[str, str]:
    """Return the file of each op, without parsing any."""
    return {op: name for name, path in _files().items() for op in re.findall(r"(?m)^op (\w+)", path.read_text("utf-8"))}
