"""Batches of packed documents."""

import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    tokens: Tensor
    labels: Tensor
    offsets: Tensor


def read_documents(files: Sequence[Path]) -> list[bytes]:
    """Two blank lines end a document. Without files, the text is the source of Python's standard library."""
    files = files or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = (part for file in files for part in file.read_text("utf-8-sig").split("\n\n\n"))
    return [document for part in parts if len(document := part.encode()) > 1]


def batches(documents: Sequence[bytes], sequences: int, length: int) -> Iterator[Batch]:
    """Each sequence is filled with random documents, of which the last is cut. All are joined into one row."""
    draw = random.Random(0)
    while True:
        tokens, labels, offsets = bytearray(), bytearray(), [0]
        while len(tokens) < sequences * length:
            document = draw.choice(documents)[: length - len(tokens) % length + 1]
            tokens += document[:-1]
            labels += document[1:]
            offsets.append(len(tokens))
        yield Batch(torch.tensor(list(tokens)), torch.tensor(list(labels)), torch.tensor(offsets, dtype=torch.int32))
