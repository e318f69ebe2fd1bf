"""Reading and writing the packed checkpoint format, which docs/reference/formats.md defines.

A packed file is a safetensors file that stores the kept values and the mask of each pruned tensor. A JSON
description in its metadata gives the dense shapes, the ties and the checksums. Files are not trusted, so the
reader validates all of these.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from ..backends.positions import index_dtype
from ..tensor import SparseTensor, raw
from ..tensor.checks import DTYPES
from ..tensor.geometry import format_strides
from ..tensor.packing import pattern_in
from ..tensor.pattern import Pattern
from . import container
from .container import Container, Spec, raw_bytes, unreadable_error
from .contents import Contents, Entry

FORMAT_VERSION = 1
METADATA_KEY = "sparsetensor"

# These suffixes are appended to an entry's name to store its values, and its mask in one of two encodings.
_VALUES, _BITMASK, _INDICES = "", ":bitmask", ":indices"
MASK_SUFFIXES = (_BITMASK, _INDICES)


def _mask_specs(numel: int, nnz: int) -> dict[str, Spec]:
    """Return the tensor that each encoding of a mask would be stored as, by its suffix."""
    return {_BITMASK: Spec(torch.uint8, ((numel + 7) // 8,)), _INDICES: Spec(index_dtype(numel), (nnz,))}


def _stored_as(entry: Entry) -> dict[str, Spec]:
    """Return the tensors that store an entry, by suffix. The mask uses whichever encoding is smaller."""
    if entry.nnz is None:
        return {_VALUES: entry.spec}
    masks = _mask_specs(entry.spec.numel, entry.nnz)
    smaller = min(masks, key=lambda suffix: masks[suffix].nbytes)
    return {_VALUES: Spec(entry.spec.dtype, (entry.nnz,)), smaller: masks[smaller]}


def stored_bytes(entry: Entry) -> int:
    """Return how many bytes an entry's values and mask take in a packed file."""
    return sum(spec.nbytes for spec in _stored_as(entry).values())


def write(
    path: str | os.PathLike[str],
    contents: Contents,
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
    more_metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a packed file atomically. Each entry is read once, and only one is held at a time.

    `progress` wraps the loop over the entries' names, as `tqdm` does. `more_metadata` opens the header.
    """
    entries, ties = contents
    specs: dict[str, Spec] = {}
    for name, entry in entries.items():
        if name.endswith(MASK_SUFFIXES):
            raise ValueError(f"cannot store {name!r}: its suffix is reserved for masks, so rename it")
        specs.update({name + suffix: spec for suffix, spec in _stored_as(entry).items()})
    for name in ties:
        container.check_name(name)
    checksums = dict.fromkeys(entries, 0)

    def chunks() -> Iterator[tuple[str, torch.Tensor]]:
        for name in progress(entries):
            tensor = entries[name].read()
            for suffix in _stored_as(entries[name]):
                chunk = _encode(tensor, suffix).cpu()
                checksums[name] = zlib.crc32(raw_bytes(chunk), checksums[name])
                yield name + suffix, chunk

    def metadata() -> dict[str, str]:
        tensors = {
            name: {"crc32": f"{checksums[name]:08x}"}
            | ({} if entry.nnz is None else {"dense_shape": entry.spec.shape})
            for name, entry in entries.items()
        }
        description = {"version": FORMAT_VERSION, "tensors": tensors, "ties": ties}
        return {**(more_metadata or {}), METADATA_KEY: json.dumps(description, separators=(",", ":"))}

    container.write(path, specs, chunks(), metadata)


def _encode(tensor: torch.Tensor, suffix: str) -> torch.Tensor:
    """Return the part of a tensor that is stored under this suffix. Positions are in row-major order."""
    if not isinstance(tensor, SparseTensor):
        return tensor
    if suffix == _BITMASK:
        return pattern_in(tensor, format_strides(tensor.shape, torch.contiguous_format)).to_bitmask()
    return tensor.indices() if suffix == _INDICES else tensor.values()


def is_packed(file: Container) -> bool:
    """Return whether a file is in the packed format. Masks identify it even if its description is lost."""
    masks = (name for name in file.specs if name.endswith(MASK_SUFFIXES))
    return METADATA_KEY in file.metadata or any(name.rpartition(":")[0] in file.specs for name in masks)


def contents_in(file: Container, path: Path) -> Contents:
    """Describe an open packed file, after checking its description against its header.

    Each tensor's checksum and mask are verified later, when the tensor is read.

    Raises:
        ValueError: the file is damaged, or of a newer format.
    """
    description = _description(file, path)
    tensors, ties = description.get("tensors"), description.get("ties")
    if not (isinstance(tensors, dict) and isinstance(ties, dict)):
        raise _damaged(path, "its description is incomplete")
    entries = {name: _entry(file, path, name, record) for name, record in tensors.items()}
    expected = {key for name, entry in entries.items() for key in _stored_names(file, name, entry.nnz)}
    _require(expected == file.specs.keys(), path, "it holds tensors that its description lacks")
    for name, first in ties.items():
        _require(name not in entries and isinstance(first, str) and first in entries, path, "a tie is broken")
    return Contents(entries, ties)


def _description(file: Container, path: Path) -> dict[str, object]:
    """Return the JSON description in the file's metadata, once its format version has been checked."""
    try:
        description = json.loads(file.metadata.get(METADATA_KEY, ""))
    except (ValueError, RecursionError):
        description = None
    version = description.get("version") if isinstance(description, dict) else None
    _require(type(version) is int and version >= 1, path, "its description has no format version")
    if version != FORMAT_VERSION:
        raise unreadable_error(
            path, f"it has format {version}, and this release reads {FORMAT_VERSION}: upgrade sparsetensor"
        )
    return description


def _stored_names(file: Container, name: str, nnz: int | None) -> list[str]:
    """Return the names of the tensors that store an entry in this file, in the order of its checksum."""
    return [name] if nnz is None else [name, name + _mask_suffix(file, name)]


def _mask_suffix(file: Container, name: str) -> str:
    return _BITMASK if name + _BITMASK in file.specs else _INDICES


def _entry(file: Container, path: Path, name: str, record: object) -> Entry:
    """Check one tensor's record in the description against the header, and return its entry."""
    if not (isinstance(record, dict) and name in file.specs):
        raise _damaged(path, f"{name!r} is missing")
    spec, nnz = file.specs[name], None
    if "dense_shape" in record:
        shape = record["dense_shape"]
        _require(_is_shape(shape), path, f"the shape of {name!r} is invalid")
        _require(spec.dtype in DTYPES and len(spec.shape) == 1, path, f"{name!r} is not a vector of floats")
        spec, nnz = Spec(spec.dtype, tuple(shape)), spec.numel
        suffix = _mask_suffix(file, name)
        fits = nnz <= spec.numel and file.specs.get(name + suffix) == _mask_specs(spec.numel, nnz)[suffix]
        _require(fits, path, f"the mask of {name!r} does not fit its declared shape and its values")
    return Entry(spec, nnz, partial(_read, file, path, name, spec, nnz, record.get("crc32")))


def _is_shape(shape: object) -> bool:
    """Return whether this is a list of sizes whose strides and bytes fit in 64 bits."""
    if not (isinstance(shape, list) and len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape)):
        return False
    return Spec(torch.float64, tuple(max(n, 1) for n in shape)).nbytes < 2**63


def _read(file: Container, path: Path, name: str, spec: Spec, nnz: int | None, crc32: object) -> torch.Tensor:
    """Read an entry, and check its checksum and its mask."""
    if nnz is None:
        return _read_verified(file, path, [name], crc32)[0]
    # The final buffer is allocated first, so that the temporary tensors leave no holes in the heap.
    values = torch.zeros(nnz + (nnz < spec.numel), dtype=spec.dtype, device="cpu")
    kept, mask = _read_verified(file, path, _stored_names(file, name, nnz), crc32)
    values[:nnz] = kept
    try:
        return _assemble(values, nnz, mask, spec.shape)
    except ValueError as error:
        raise _damaged(path, f"in {name!r}, {error}") from None


def _read_verified(file: Container, path: Path, names: list[str], crc32: object) -> list[torch.Tensor]:
    """Read the tensors that store one entry, and check their joint checksum."""
    tensors, checksum = list(map(file.read, names)), 0
    for tensor in tensors:
        checksum = zlib.crc32(raw_bytes(tensor), checksum)
    _require(f"{checksum:08x}" == crc32, path, f"{names[0]!r} does not match its checksum")
    return tensors


def from_stored_parts(values: torch.Tensor, mask: torch.Tensor, shape: Sequence[int]) -> SparseTensor:
    """Build a SparseTensor from stored values and a stored mask: a uint8 bitmask, or else indices.

    Raises:
        ValueError: the mask does not fit the shape and the values.
    """
    background = values.new_zeros(int(values.numel() < math.prod(shape)))
    return _assemble(torch.cat([values, background]), values.numel(), mask, shape)


def _assemble(values: torch.Tensor, nnz: int, mask: torch.Tensor, shape: Sequence[int]) -> SparseTensor:
    """Validate a stored mask, and wrap `values`: `nnz` kept values, and a zero if any entry is pruned."""
    if mask.dtype == torch.uint8:
        pattern = Pattern.from_bitmask(mask, math.prod(shape), nnz)
    elif (pattern := Pattern.from_untrusted(mask, math.prod(shape))).nnz != nnz:
        raise ValueError("a SparseTensor's mask does not fit its values")
    return raw.assemble(pattern, values, shape, format_strides(shape, torch.contiguous_format))


def _require(condition: bool, path: Path, problem: str) -> None:
    if not condition:
        raise _damaged(path, problem)


def _damaged(path: Path, problem: str) -> ValueError:
    return unreadable_error(path, f"it is damaged: {problem}")
