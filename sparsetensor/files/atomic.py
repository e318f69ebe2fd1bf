"""Writing a file or folder so that a crash leaves either the old one or the new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
