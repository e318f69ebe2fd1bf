"""Writing a file or folder so that a crash never leaves a loadable mixture of old and new contents."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..base.interrupts import uninterrupted


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path next to `path`, at which the caller creates the new file or folder.

    The new file or folder replaces `path` if the block ends without an exception, and is deleted otherwise.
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
    """Yield an empty folder, whose files are moved into `folder` if the block ends without an exception.

    `folder` itself is never replaced, since it may be a mount point or the working directory. Its unrelated
    files are kept.

    Args:
        folder: the folder to update or to create.
        outdated: lists the files in `folder` to delete, in addition to the files that are overwritten.
        last: the name of a file without which the folder cannot be loaded. The old one is removed first and
            the new one is added last, so that a process killed during the renames never leaves a loadable
            mixture of old and new files.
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
    """Return the folders of new files that a killed `updating` had not finished moving, newest first."""
    return sorted(folder.glob(".*.partial/new"), key=lambda path: -path.stat().st_mtime_ns)
