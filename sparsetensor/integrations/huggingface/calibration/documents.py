"""Reading documents from a file or a data set, one at a time, so that a large one is never read whole."""

import glob
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from .records import Document, Record, document_reader

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".lz4")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".docx", ".pdf")
# The loader that `datasets` has for each suffix. Any other file is plain text.
_LOADERS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]+))?")
# The columns are chosen from this many records, since the first record may have empty cells.
_SAMPLED_RECORDS = 20


def is_saved_data_set(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def documents_in(source: str, columns: Sequence[str], characters: int) -> Iterator[Document]:
    """Yield the documents of a file, a saved data set, or a data set on the hub (OWNER/NAME[:SUBSET]).

    A plain text file is one document, of which at most `characters` characters are read.

    Raises:
        ValueError: the source cannot be read. The message gives only the cause, so the caller names the
            source.
    """
    path = Path(source)
    suffix = Path(path.stem if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    hub = None if suffix in (*_LOADERS, ".txt") or path.parent.is_dir() else _HUB_NAME.fullmatch(source)
    try:
        if hub:
            records = _training_records(_datasets().load_dataset(hub["name"], hub["subset"], streaming=True))
        elif not path.exists():
            raise ValueError("there is no such file or folder, and a data set on the hub is named OWNER/NAME")
        elif path.is_dir():
            records = _training_records(_datasets().load_from_disk(source))
        elif suffix in _ARCHIVES:
            raise ValueError("it is an archive or an office document: unpack it, or export it as text or CSV")
        elif suffix in _LOADERS:
            records = _table_records(path, _LOADERS[suffix])
        else:
            with _open_text(path) as file:
                content = file.read(characters)
            if re.match(r'\{".*\}\s*\n\{"', content):
                raise ValueError("it holds JSON records, so its name must end in .jsonl")
            yield content
            return
        rest = iter(records)
        if sample := list(islice(rest, _SAMPLED_RECORDS)):
            yield from map(document_reader(sample, columns), chain(sample, rest))
    except StopIteration:  # `datasets` raises this for an empty JSON file.
        return
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text: {error}") from None
    except Exception as error:  # Each format's library has errors of its own.
        raise ValueError(" ".join(str(error).split())[:500] or type(error).__name__) from None


def _open_text(path: Path) -> IO[str]:
    return LocalFileSystem().open(str(path), "rt", compression="infer", encoding="utf-8-sig")  # type: ignore[no-any-return]


def _table_records(path: Path, loader: str) -> Iterable[Record]:
    options: dict[str, object] = {}
    if loader == "csv":
        with _open_text(path) as file:
            separator = max(",;\t", key=file.readline(2**16).count)
        options = {"sep": separator, "chunksize": 256}
    files = glob.escape(str(path.absolute()))
    return _training_records(_datasets().load_dataset(loader, data_files=files, streaming=True, **options))


def _training_records(data: Any) -> Iterable[Record]:
    """Return the training split, or else the first, without decoding images or sound."""
    if isinstance(data, dict):
        data = data.get("train", next(iter(data.values())))
    streamed = data.to_iterable_dataset() if hasattr(data, "to_iterable_dataset") else data
    if not (features := streamed.features):
        return streamed  # type: ignore[no-any-return]
    streamed = streamed.decode(False)
    for name, feature in features.items():
        if "Json(" in repr(feature):  # Messages that differ in their keys or types are held as JSON.
            streamed = streamed.cast_column(name, feature)
    return streamed  # type: ignore[no-any-return]


def _datasets() -> ModuleType:
    if importlib.util.find_spec("datasets") is None:
        raise ValueError("only plain text can be read without the datasets library: pip install datasets")
    return importlib.import_module("datasets")
