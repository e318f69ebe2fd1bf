"""Reading the files, folders and data sets that the user passes with `--text` into rows of tokens."""

import os
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeVar

import torch
from transformers import PreTrainedTokenizerBase

from ....base import text
from .documents import documents_in, is_saved_data_set
from .tokens import cut_into_rows, first_tokens, render_chat

_Item = TypeVar("_Item")
# No usable text has more characters than this for each token.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_REPORTED_FILES = 5


class TextReader:
    """Reads the first rows of files, folders and data sets.

    Args:
        tokenizer: the model's tokenizer.
        context: how many tokens a row has.
        columns: the columns that the user has named, for data sets.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: int, columns: Sequence[str] = ()) -> None:
        self._tokenizer, self._context, self._columns = tokenizer, context, columns

    def rows(self, source: str, most: int) -> torch.Tensor:
        """Return the first rows of a source: at least one, and at most `most`.

        Raises:
            ValueError: the source cannot be read, holds no usable text, or is shorter than a row.
        """
        path = Path(source)
        count = (most + 1) * self._context
        is_folder = bool(source) and path.is_dir() and not is_saved_data_set(path)
        try:
            ids = self._folder_tokens(path, count) if is_folder else self._tokens(source, count)
        except ValueError as error:
            raise ValueError(f"cannot read {source!r}: {error}") from None
        if not len(rows := cut_into_rows(self._tokenizer, ids, self._context)):
            raise ValueError(
                f"{source!r} has {len(ids):,} tokens, and one row takes {self._context:,}. Give more text, "
                "or a shorter --context"
            )
        return rows[:most]

    def _tokens(self, source: str, count: int) -> list[int]:
        """Return the first tokens of one file or data set."""
        ids: list[int] = []
        for document in documents_in(source, self._columns, count * _MAX_CHARACTERS_PER_TOKEN):
            if isinstance(document, str):
                content = document + "\n\n" if document.strip() else ""
            else:
                content = render_chat(self._tokenizer, document) if document else ""
            if "\0" in content:
                raise ValueError("it is not usable text, since it holds NUL characters. Save it as UTF-8")
            ids += first_tokens(self._tokenizer, content.replace("\r\n", "\n"), count - len(ids))
            if len(ids) >= count:
                break
        if not ids:
            raise ValueError("it is not usable text, since it is empty or holds only white space")
        return ids

    def _folder_tokens(self, folder: Path, count: int) -> list[int]:
        """Return tokens from the folder's files, interleaved in chunks of one row's length."""
        files = sorted(_visible_files(folder))
        random.Random(0).shuffle(files)  # If only some are read, they come from all over the folder.
        chunks: list[list[list[int]]] = []
        problems = []
        for path in files:
            try:
                ids = self._tokens(str(path), count)
            except ValueError as error:
                problems.append(f"{str(path)!r}: {error}")
                continue
            chunks.append([ids[first : first + self._context] for first in range(0, len(ids), self._context)])
            if sum(len(of_file[0]) for of_file in chunks) >= count:
                break
        if not chunks:
            raise ValueError(
                f"none of its files is usable, such as {problems[0]}" if files else "it has no files"
            )
        for problem in problems[:_MAX_REPORTED_FILES]:
            print(f"left out {text.printable(problem)}", file=sys.stderr)
        if len(problems) > _MAX_REPORTED_FILES:
            print(f"left out {len(problems) - _MAX_REPORTED_FILES} more files", file=sys.stderr)
        return list(chain.from_iterable(interleave(chunks)))[:count]


def _visible_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, without hidden ones and Python's caches."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        yield from filter(Path.is_file, (Path(parent, name) for name in files if not name.startswith(".")))


def interleave(groups: Iterable[Iterable[_Item]]) -> list[_Item]:
    """Return the first item of each group, then the second of each, and so on."""
    return [item for items in zip_longest(*groups) for item in items if item is not None]
