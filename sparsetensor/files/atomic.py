"""Writing a file or folder so that a crash leaves either the old one or the new one."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..base.interrupts import uninterrupted


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary name beside `path`, under which to make the new file or folder.

    It replaces `path` if the block ends without an exception, and is deleted otherwise.
    """
    target = Path(os.path.realpath(path))  # A link is followed, not replaced.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)!r}: its folder does not exist")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        yield draft
        if draft.is_file() and target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


@contextmanager
def updating(folder: Path, outdated: Callable[[Path], Iterable[Path]], *, last: str) -> Iterator[Path]:
    """Yield an empty folder, whose files go into `folder` together if the block ends without an exception.

    The folder itself stays, with its other files, since it may be a mount or the working directory.

    Args:
        folder: the folder to change or to make.
        outdated: lists the files of a folder that must go, beside those that are replaced.
        last: the name of a file without which the rest cannot be used. It leaves first and comes last, so
            that a kill among the renames leaves no usable mixture.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as draft:
            draft.mkdir()
            yield draft
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot write the folder {str(folder)!r}: a file has that name")
    work = folder / f".{secrets.token_hex(4)}.partial"
    draft, new, old = work / "draft", work / "new", work / "old"
    moved: list[tuple[Path, Path]] = []
    try:
        old.mkdir(parents=True)
        draft.mkdir()
        yield draft
        names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
        draft.rename(new)
        leaving = dict.fromkeys([*(folder / name for name in reversed(names)), *outdated(folder)])
        moves = [(path, old / path.name) for path in leaving if path.is_symlink() or path.is_file()]
        with uninterrupted():
            for source, target in (*moves, *((new / name, folder / name) for name in names)):
                source.rename(target)
                moved.append((source, target))
            moved.clear()
        for waiting in unfinished_updates(folder):
            shutil.rmtree(waiting.parent, ignore_errors=True)
    finally:
        for source, target in reversed(moved):
            target.rename(source)
        shutil.rmtree(work, ignore_errors=True)


def unfinished_updates(folder: Path) -> list[Path]:
    """Return the folders of complete files that `updating` was killed before it had moved, newest first."""
    return sorted(folder.glob(".*.partial/new"), key=lambda path: -path.stat().st_mtime_ns)
