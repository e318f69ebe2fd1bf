"""The folder that holds the versions' files, on a local disk or at any URL that fsspec can open."""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_NAME = r"([0-9]{8,18})\.(full|delta)\.safetensors"
# What a publisher leaves behind if it is killed while writing.
_UNFINISHED = rf"\.{_NAME}\.[0-9a-f]{{8}}\.partial"
# While a file of this name exists, no version is removed.
_KEEP_ALL = "keep-all-versions"


class File(NamedTuple):
    """A version's full copy, or its delta from the version before. A version may have both."""

    version: int
    is_full: bool

    @property
    def name(self) -> str:
        return f"{self.version:08}.{'full' if self.is_full else 'delta'}.safetensors"


def deltas_between(start: int, end: int, files: set[File]) -> list[File] | None:
    """Return the deltas that lead from version `start` to version `end`, or None if one is missing."""
    deltas = sorted(file for file in files if not file.is_full and start < file.version <= end)
    return deltas if len(deltas) == end - start else None


def from_last_full_copy(version: int, files: set[File]) -> list[File] | None:
    """Return the files that make a version from nothing, or None if one is missing."""
    full = max((file for file in files if file.is_full and file.version <= version), default=None)
    if full is None or (deltas := deltas_between(full.version, version, files)) is None:
        return None
    return [full, *deltas]


@contextmanager
def _without_the_url(file: File) -> Iterator[None]:
    """Replace fsspec's error for a missing file, whose URL may hold a password."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{file.name} has just been removed, so try again") from None


class Folder:
    """Lists, reads, writes and removes the files of versions. It never touches any other file."""

    def __init__(self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> None:
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        self._system, root = url_to_fs(os.fspath(path), **(storage_options or {}))
        self._root, self._is_local = root.rstrip("/") + "/", isinstance(self._system, LocalFileSystem)

    def __str__(self) -> str:
        """Describe the folder for a message. A URL is left out, since it may hold a password."""
        return repr(self._root) if self._is_local else "this URL"

    def _names(self) -> list[str]:
        if self._is_local and Path(self._root).is_file():
            raise NotADirectoryError(f"versions need a folder, and {self._root[:-1]!r} is a file")
        self._system.invalidate_cache()
        try:
            return [path.rpartition("/")[2] for path in self._system.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []

    def files(self) -> set[File]:
        matches = (re.fullmatch(_NAME, name) for name in self._names())
        return {File(int(match[1]), match[2] == "full") for match in matches if match}

    def beginning(self, file: File) -> bytes:
        """Return the first kilobyte of a file, without downloading the rest."""
        with _without_the_url(file), self._system.open(self._root + file.name, block_size=4096) as stream:
            return bytes(stream.read(1024))

    @contextmanager
    def reading(self, file: File) -> Iterator[Path]:
        """Yield a local path of the file. A remote file is downloaded to a temporary folder."""
        if self._is_local:
            yield Path(self._root, file.name)
            return
        with tempfile.TemporaryDirectory() as temporary:
            with _without_the_url(file):
                self._system.get_file(self._root + file.name, os.path.join(temporary, file.name))
            yield Path(temporary, file.name)

    @contextmanager
    def writing(self, file: File) -> Iterator[Path]:
        """Yield a local path, which the caller writes atomically. The file appears whole, or not at all."""
        # An object store needs no folders, and would create a mistyped bucket.
        if not self._system.async_impl:
            self._system.makedirs(self._root, exist_ok=True)
        for name in self._names():
            if re.fullmatch(_UNFINISHED, name):
                self._system.rm_file(self._root + name)
        if self._is_local:
            yield Path(self._root, file.name)
            return
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary, file.name)
            unfinished = f"{self._root}.{file.name}.{secrets.token_hex(4)}.partial"
            self._system.put_file(os.path.join(temporary, file.name), unfinished)
            self._system.mv(unfinished, self._root + file.name)

    def remove_old(self, keep: int | None) -> None:
        """Remove the versions before the newest `keep` full copies, unless any publisher has kept all."""
        if _KEEP_ALL in self._names():
            return
        if keep is None:
            self._system.touch(self._root + _KEEP_ALL)
            return
        files = sorted(self.files(), reverse=True)
        full_copies = [file.version for file in files if file.is_full]
        # The newest go first, so that the versions which remain after a kill can all be read.
        for file in files if len(full_copies) >= keep else ():
            if file.version < full_copies[keep - 1]:
                self._system.rm_file(self._root + file.name)
