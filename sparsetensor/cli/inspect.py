"""`sparsetensor inspect`: a table of a checkpoint's tensors, with their packed and dense sizes."""

import argparse
import re

from ..base import text
from ..checkpoint.repacking import as_packed
from ..files import packed
from ..files.contents import Entry
from ..model.summary import Row, Summary
from .conversion import add_source, opened, source_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)


def run(options: argparse.Namespace) -> None:
    """Read and check every tensor of the checkpoint, then print the table and the ties."""
    with opened(source_of(options)) as contents:
        entries = as_packed(contents, check_all=True).entries
    rows = [_row(name, entries[name]) for name in sorted(entries, key=_layer_order)]
    print(Summary.of(rows, counted="weights in a file"))
    for name, first in contents.ties.items():
        print(f"{text.printable(name)} is tied to {text.printable(first)}")


def _row(name: str, entry: Entry) -> Row:
    return Row(
        name=name,
        shape=entry.spec.shape,
        numel=entry.spec.numel,
        nnz=entry.spec.numel if entry.nnz is None else entry.nnz,
        packed_bytes=packed.stored_bytes(entry),
        dense_bytes=entry.spec.nbytes,
    )


def _layer_order(name: str) -> str:
    """Pad the numbers in a name with zeros, so that layer 2 sorts before layer 10."""
    return re.sub(r"\d+", lambda number: number.group().zfill(9), name)
