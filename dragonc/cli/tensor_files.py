"""Named arrays in .safetensors and .npz files."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import safetensors.numpy

from dragonc.cli.output import write_files
from dragonc.errors import DragonError

_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise DragonError(f"{path}: a tensor file's name must end in .safetensors or .npz")


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    check_format(path)
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".safetensors":
                return safetensors.numpy.load_file(path)
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            return {name: _member(path, archive, name) for name in archive.files}
    except OSError as error:
        raise DragonError(f"cannot read {path}: {error.strerror or error}") from None
    except (AttributeError, TypeError) as error:
        raise DragonError(f"{path} holds an element type that dragonc does not take: {error}") from None
    except _DAMAGE as error:
        raise DragonError(f"{path} is truncated, damaged or not a {path.suffix} file: {error}") from None


def _member(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        array = archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise DragonError(f"{path}: '{name}' holds pickled Python objects, which are never loaded") from None
    if not isinstance(array, np.ndarray):
        raise DragonError(f"{path}: '{name}' is not an array")
    return array


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    check_format(path)
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    data = safetensors.numpy.save(dense) if path.suffix.lower() == ".safetensors" else _npz(path, dense)
    write_files(path.parent, {path.name: data})


def _npz(path: Path, tensors: Mapping[str, np.ndarray]) -> bytes:
    # np.savez takes the names as keywords, so it cannot store a tensor called `file`.
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in tensors.items():
            if array.dtype.name == "bfloat16":
                raise DragonError(f"{path}: '{name}' is bf16, which .npz cannot hold; write a .safetensors file")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return data.getvalue()
