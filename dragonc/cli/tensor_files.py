"""Named arrays in .safetensors and .npz files."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import safetensors.numpy

from dragonc.cli.output import write_files
from dragonc.errors import DragonError

_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise DragonError(f"{path}: a tensor file's name must end in .safetensors or .npz")


def read_tensors(path: Path) -> Mapping[str, np.ndarray]:
    """Each tensor is read when it is asked for, so the others may be of any size or type."""
    check_format(path)
    return _TensorFile(path)


class _TensorFile(Mapping[str, np.ndarray]):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as archive:
            self._names = list(archive.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        with self._opened() as archive:
            read = _member if isinstance(archive, np.lib.npyio.NpzFile) else _safetensor
            return read(self._path, archive, name)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        path = self._path
        try:
            with path.open("rb") as file:
                is_npz = path.suffix.lower() == ".npz"
                yield np.lib.npyio.NpzFile(file, allow_pickle=False) if is_npz else safetensors.safe_open(path, "np")
        except OSError as error:
            raise DragonError(f"cannot read {path}: {error.strerror or error}") from None
        except _DAMAGE as error:
            raise DragonError(f"{path} is truncated, damaged or not a {path.suffix} file: {error}") from None


def _safetensor(path: Path, archive: Any, name: str) -> np.ndarray:
    try:
        return archive.get_tensor(name)
    except (AttributeError, TypeError):
        stored = archive.get_slice(name).get_dtype()
        raise DragonError(f"{path}: '{name}' has the element type {stored}, which dragonc does not take") from None


def _member(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        array = archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise DragonError(f"{path}: '{name}' holds pickled Python objects, which are never loaded") from None
    if not isinstance(array, np.ndarray):
        raise DragonError(f"{path}: '{name}' is not an array")
    # The format has no code for bfloat16, so MLX and NumPy save it as two untyped bytes.
    return array.view("bfloat16") if array.dtype == "V2" else array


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
