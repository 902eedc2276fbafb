"""What tuning chose, on disk: one small file for each program, class of sizes, device and set of versions."""

import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import triton

from dragonc.backends.triton import Card
from dragonc.cache_folder import CACHE_VARIABLE, cache_root
from dragonc.driver.cache import COMPILER_DIGEST
from dragonc.driver.variant import Variant
from dragonc.ir.printer import format_program
from dragonc.ir.program import Program

FOLDER_VARIABLE = "DRAGONC_TUNING_DIR"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def entry_path(name: str, program: Program, variant: Variant, card: Card, device: torch.device) -> Path:
    facts, layouts = variant.facts, variant.layouts
    key = [
        [name, format_program(program), program.precision.value, repr(variant.options)],
        [facts.typical, facts.limit, sorted(layouts.numbers), layouts.strides, layouts.far],
        [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, repr(card)],
        [COMPILER_DIGEST, torch.__version__, triton.__version__],
    ]
    folder = Path(os.environ.get(FOLDER_VARIABLE) or cache_root() / "tuning")
    return folder / f"{digest(json.dumps(key, sort_keys=True))}.json"


def read_entry(path: Path) -> Any:
    """Return whatever JSON the file holds, or None."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_entry(path: Path, entry: Any) -> None:
    """A reader sees a whole entry or none, however many processes write."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_text(json.dumps(entry))
            draft.replace(path)
    except OSError as error:
        problem = f"dragonc cannot save what it tuned in {path.parent}: {error.strerror}"
        variable = FOLDER_VARIABLE if os.environ.get(FOLDER_VARIABLE) else CACHE_VARIABLE
        warnings.warn(f"{problem}; set {variable} to a folder that it can write", stacklevel=1)
