"""Writing a version's file, and replaying a chain of such files one tensor at a time.

Each file is a packed checkpoint. A full copy holds the whole model. A delta holds a patch for each tensor
that changed a little, and the whole of each tensor that changed a lot or has a new mask. Every file names the
digest of the state that it leads to, and a delta also names the digest of the state that it starts from.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ..files import container, packed
from ..files.container import unreadable_error
from ..files.contents import Contents
from . import patches
from .folder import File, Folder
from .states import Digest, Flat, Layout, MisfitError

FORMAT_VERSION = 1
METADATA_KEY = "sparsetensor.deltas"
PATCH = ":patch"
# All files of a chain are open at once, and macOS allows a process 256.
LONGEST_CHAIN = 200


class Version(NamedTuple):
    """A version's number, and what identifies its weights."""

    number: int
    digest: str
    layout: Layout


def write(folder: Folder, contents: Contents, version: Version, base: Version | None) -> None:
    """Write a version as a delta from `base`, or without one as a full copy."""
    link = {"number": version.number, "digest": version.digest, "base": base and base.digest}
    with folder.writing(File(version.number, is_full=base is None)) as path:
        packed.write(
            path, contents, more_metadata={METADATA_KEY: json.dumps({"version": FORMAT_VERSION} | link)}
        )


def is_published(folder: Folder, files: set[File], version: Version) -> bool:
    """Return whether the folder has these weights under this number, as a new run in its place would not."""
    file = min((file for file in files if file.version == version.number), default=None)
    # `write` puts the digest at the very start of the header, as JSON inside a JSON string.
    return file is not None and json.dumps(f'"digest": "{version.digest}"')[
        1:-1
    ].encode() in folder.beginning(file)


class _Link(NamedTuple):
    path: Path
    contents: Contents


class Chain:
    """Open files that lead to the version `end`. Their headers have been checked, but not yet their data."""

    def __init__(self, links: list[_Link], end: Version) -> None:
        self._links, self.end = links, end

    def changes(self, name: str) -> bool:
        """Return whether any of the files has something for this tensor."""
        return any(key in link.contents.entries for link in self._links for key in (name, name + PATCH))

    def replay(self, name: str, start: Flat | None, *, in_place: bool = False) -> Flat:
        """Return a tensor at the chain's end. `start` is that tensor now, unless a full copy comes first."""
        patched: list[_Link] = []
        for link in reversed(self._links):
            if (whole := link.contents.entries.get(name)) is not None:
                start, in_place = Flat.of(whole.read(), whole.spec.dtype), True
                break
            if name + PATCH in link.contents.entries:
                patched.insert(0, link)
        assert start is not None
        flat = start if in_place or not patched else start.on_host(copy=True)
        for path, contents in patched:
            patch = contents.entries[name + PATCH].read()
            try:
                patches.apply(patch, flat.values)
            except ValueError as error:
                raise unreadable_error(path, f"the patch for {name!r} cannot be applied: {error}") from None
        return flat

    def verified(self, start: Callable[[str], Flat | None]) -> Iterator[tuple[str, Flat]]:
        """Yield each tensor at the chain's end, and then raise unless together they have the right digest."""
        digest = Digest(self.end.layout)
        for name in self.end.layout.specs:
            digest.add(flat := self.replay(name, start(name)))
            yield name, flat
        if str(digest) != self.end.digest:
            raise ValueError(
                f"the files do not give the weights that were published as version {self.end.number}. Either "
                "a file is damaged, or something else has changed the model since its last update, as "
                "batch norm does unless you call eval(). Call update again to start from a full copy"
            )


@contextmanager
def opened(folder: Folder, files: list[File], start: Version | None) -> Iterator[Chain]:
    """Open files that lead on from the version `start`, or from a full copy, and check that they link up."""
    links = []
    with ExitStack() as stack:
        for file in files:
            path = stack.enter_context(folder.reading(file))
            stored = stack.enter_context(container.opened(path))
            link, contents = _link_in(stored, path), packed.contents_in(stored, path)
            if link.get("number") != file.version or (link.get("base") is None) != file.is_full:
                raise unreadable_error(path, "its name does not match the version that it holds")
            if file.is_full:
                layout = Layout.of(contents)
            else:
                assert start is not None
                if link["base"] != start.digest:
                    raise unreadable_error(
                        path, f"it is a delta from other weights than version {start.number}"
                    )
                _check_delta(path, contents, layout := start.layout)
            start = Version(file.version, str(link.get("digest")), layout)
            links.append(_Link(path, contents))
        assert start is not None
        yield Chain(links, start)


def _link_in(stored: container.Container, path: Path) -> dict[str, object]:
    """Return the JSON that places a file in its chain, once its format version has been checked."""
    try:
        link = json.loads(stored.metadata.get(METADATA_KEY, ""))
    except (ValueError, RecursionError):
        link = None
    if not (isinstance(link, dict) and type(link.get("version")) is int and link["version"] >= 1):
        raise unreadable_error(path, "it is damaged, or no Publisher wrote it")
    if link["version"] > FORMAT_VERSION:
        raise MisfitError(
            f"{path.name} has format {link['version']}, and this release reads {FORMAT_VERSION}: upgrade "
            "sparsetensor"
        )
    return link


def _check_delta(path: Path, contents: Contents, layout: Layout) -> None:
    """Raise unless each entry is one of the model's tensors or a patch for one, which bounds its size."""
    for name, (spec, nnz, _) in contents.entries.items():
        is_bytes = spec.dtype is torch.uint8 and len(spec.shape) == 1 and nnz is None
        is_patch = is_bytes and name.endswith(PATCH) and name.removesuffix(PATCH) in layout.specs
        if not (is_patch or spec == layout.specs.get(name)):
            raise unreadable_error(path, f"it is damaged: {name!r} is not a tensor of this model")
