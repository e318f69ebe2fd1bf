"""Rewriting a checkpoint between dense and packed, one tensor at a time, with a progress bar."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from ..files import container, packed
from ..files.contents import Contents, Entry
from ..masks.zeros import looks_pruned
from ..tensor import SparseTensor


def _progress_bar(title: str, names: Iterable[str]) -> Iterable[str]:
    return tqdm(names, title, unit="tensor", leave=False, disable=None)


def as_packed(contents: Contents, *, check_all: bool = False) -> Contents:
    """Return the same contents, with each dense entry that looks pruned replaced by a packed entry.

    This reads every dense entry once. With `check_all` the packed entries are read too, so that a damaged
    entry raises an error.
    """
    entries = {}
    for name in _progress_bar("reading", contents.entries):
        entry = contents.entries[name]
        if check_all and entry.nnz is not None:
            entry.read()
        entries[name] = packed_if_pruned(entry)
    return Contents(entries, contents.ties)


def packed_if_pruned(entry: Entry) -> Entry:
    """Return a packed version of a dense entry that looks pruned, and any other entry unchanged."""
    if entry.nnz is None and looks_pruned(tensor := entry.read()) and not _is_zeros_and_ones(tensor):
        return Entry(entry.spec, int(tensor.count_nonzero()), partial(_read_nonzeros, entry))
    return entry


def _is_zeros_and_ones(tensor: torch.Tensor) -> bool:
    """Recognise a buffer such as a causal attention mask, since a file does not mark its buffers."""
    return bool(((tensor == 0) | (tensor == 1)).all())


def _read_nonzeros(entry: Entry) -> SparseTensor:
    dense = entry.read()
    return SparseTensor.from_dense(dense, dense != 0)


def write_packed(contents: Contents, path: Path) -> None:
    """Write a packed file, in which every weight that looks pruned is packed.

    Raises:
        ValueError: no weight is pruned.
    """
    contents = as_packed(contents)
    if all(entry.nnz is None for entry in contents.entries.values()):
        raise ValueError("no weight matrix in the checkpoint is pruned, so there is nothing to pack")
    packed.write(path, contents, partial(_progress_bar, "packing"))


def write_dense(contents: Contents, path: Path) -> None:
    """Write an ordinary safetensors file. That format has no ties, so each name gets a copy."""
    entries = contents.by_every_name()

    def chunks() -> Iterator[tuple[str, torch.Tensor]]:
        for name in _progress_bar("unpacking", entries):
            for chunk in entries[name].read().reshape(-1).split(2**22):
                yield name, chunk.to_dense()

    container.write(path, {name: e.spec for name, e in entries.items()}, chunks(), lambda: {"format": "pt"})
