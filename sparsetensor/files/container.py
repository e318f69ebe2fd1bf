"""Reading and writing safetensors files, which are the container of the packed format.

The safetensors library validates the header and reads tensors. Writing is implemented here, because the
library needs all tensors in memory at once.
"""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ..base import text
from .atomic import replacing

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_METADATA = "__metadata__"
# The safetensors library refuses a header that is longer than this.
_LONGEST_HEADER = 100_000_000


class Spec(NamedTuple):
    """A tensor's dtype and shape, as a file's header declares them."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Container(NamedTuple):
    """An open safetensors file, whose header has been checked against the file's length.

    Attributes:
        specs: each tensor's dtype and shape, by name.
        metadata: the header's free-form strings.
        read: reads the named tensor, for as long as the file is open.
    """

    specs: dict[str, Spec]
    metadata: dict[str, str]
    read: Callable[[str], torch.Tensor]


def unreadable_error(path: Path, problem: str) -> ValueError:
    """Return the error to raise for a file that cannot be read because of `problem`."""
    return ValueError(f"cannot read {str(path)!r}: {problem}")


def short_cause(error: Exception) -> str:
    """Describe an error in one short line."""
    return text.printable(str(error).partition("\n")[0][:200] or type(error).__name__)


def require_file(path: Path) -> None:
    if not path.is_file():
        if not path.exists():
            raise FileNotFoundError(f"cannot read {str(path)!r}: there is no such file")
        raise unreadable_error(path, "it is not a file")


def is_safetensors(path: Path) -> bool:
    """Recognise the format by a file's first bytes: the header's length, far below 2^32, and then JSON."""
    require_file(path)
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    """Open a safetensors file and check its header, without reading any tensor.

    Raises:
        ValueError: the file is damaged, is of another format, or has an unsupported dtype.
    """
    from safetensors import SafetensorError, safe_open

    @contextmanager
    def explaining_damage() -> Iterator[None]:
        try:
            yield
        except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:
            raise unreadable_error(
                path, f"it is cut short, damaged or not a safetensors file ({short_cause(error)})"
            ) from None

    require_file(path)
    # The file is not memory-mapped: every page that was read would count towards the process's memory, and
    # truncating a mapped file crashes the process.
    with explaining_damage():
        handle = safe_open(path, "pt", backend="pread")
    with handle as file:

        def read(name: str) -> torch.Tensor:
            with explaining_damage():
                return file.get_tensor(name)

        specs: dict[str, Spec] = {}
        for name in file.offset_keys():
            view = file.get_slice(name)
            if view.get_dtype() not in DTYPES:
                raise unreadable_error(path, f"{name!r} has dtype {view.get_dtype()}, which is not supported")
            specs[name] = Spec(DTYPES[view.get_dtype()], tuple(view.get_shape()))
        yield Container(specs, file.metadata() or {}, read)


def joined(files: Sequence[Container]) -> Container:
    """Combine several open files into one Container, with the first file's metadata."""
    file_by_name = {name: file for file in files for name in file.specs}
    specs = {name: file.specs[name] for name, file in file_by_name.items()}
    return Container(specs, files[0].metadata, lambda name: file_by_name[name].read(name))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the tensor's elements as bytes on the host, in row-major order, copying only if needed."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):  # Even a one-element slice keeps its parent's stride.
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8).numpy().data


def check_name(name: str) -> None:
    """Raise unless a safetensors file can have a tensor of this name."""
    if name == _METADATA or re.search("[\ud800-\udfff]", name):
        raise ValueError(f"a safetensors file cannot hold the name {name!r}: rename that tensor")


def write(
    path: str | os.PathLike[str],
    specs: Mapping[str, Spec],
    chunks: Iterable[tuple[str, torch.Tensor]],
    metadata: Callable[[], dict[str, str]],
) -> None:
    """Write a safetensors file atomically, holding one chunk of a tensor at a time.

    Args:
        path: the file to write.
        specs: every tensor that the file will hold, by name.
        chunks: pairs of a name and its data. Tensors may come in any order, each either whole or as
            consecutive flat chunks.
        metadata: returns the header's metadata. It is called once before the chunks are written, to reserve
            space, and once afterwards, so that it can include checksums. Its length must not change.
    """
    if sys.byteorder != "little":
        raise NotImplementedError("safetensors files can be written only on a little-endian machine")
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {os.fspath(path)!r}: it is a folder, so name a file in it")
    header: dict[str, object] = {}
    cursors, ends, end = {}, {}, 0
    # With the widest elements first, every tensor is aligned without padding.
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        spec = specs[name]
        check_name(name)
        if spec.dtype not in CODES:
            raise ValueError(f"a safetensors file cannot hold {name!r}, of dtype {spec.dtype}")
        cursors[name] = end
        ends[name] = end = end + spec.nbytes
        header[name] = {
            "dtype": CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (cursors[name], end),
        }

    def encoded_header() -> bytes:
        encoded = json.dumps({_METADATA: metadata(), **header}, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    start = len(encoded_header())
    if start > _LONGEST_HEADER:
        raise ValueError(f"cannot write {os.fspath(path)!r}: its tensors' names take over 100 MB")
    with replacing(path) as draft:
        if start + end > shutil.disk_usage(draft.parent).free > 0:  # Some mounts report no size at all.
            raise OSError(f"cannot write {os.fspath(path)!r}: its disk has no room for {text.size(end)}")
        with open(draft, "xb") as file:
            for name, chunk in chunks:
                file.seek(start + cursors[name])
                cursors[name] += file.write(raw_bytes(chunk))
            final = encoded_header()
            if len(final) != start or cursors != ends:
                raise RuntimeError(
                    f"cannot write {os.fspath(path)!r}: a tensor changed size during the write"
                )
            file.seek(0)
            file.write(final)
            file.flush()
            os.fsync(file.fileno())
