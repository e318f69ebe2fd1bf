"""Locating the pickle and the tensor data in a `torch.save` file (zip or legacy) or in a plain pickle."""

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .limits import ByteBudget
from .placeholders import name_of, unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# A zip member's local header. It ends with the lengths of the file name and the extra field, which come
# between the header and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.QInt8Storage": torch.qint8,
    "torch.QUInt8Storage": torch.quint8,
    "torch.QInt32Storage": torch.qint32,
    "torch.storage.UntypedStorage": torch.uint8,
}


class UnsupportedError(ValueError):
    """The file's format is recognised but cannot be read. The message says what to do."""


@dataclass(eq=False)
class Storage:
    """The memory behind one or more tensors. `data` holds its bytes once `fill` has been called."""

    dtype: torch.dtype
    numel: int
    data: torch.Tensor | None = None

    def __setstate__(self, state: object) -> None:
        raise ValueError("its pickle tries to change a tensor's storage")

    def fill(self, data: memoryview) -> None:
        """Set `data` to a view of these bytes, or to a copy if they are not aligned for every dtype."""
        if len(data) != self.numel * self.dtype.itemsize:
            raise ValueError("a tensor's data is not of its declared length")
        tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        self.data = tensor.clone() if tensor.data_ptr() % 16 else tensor


def parse(stream: Any, data: memoryview, budget: ByteBudget) -> object:
    """Unpickle a file into built-in values, placeholders and Storages. A damaged file can raise anything.

    Args:
        stream: the open file, positioned at its start.
        data: the file's bytes, which must be writable. Storages are views of them where possible.
        budget: is charged for the uncompressed size of each zip member that is read.
    """
    if data[:4] == b"PK\3\4":
        return _parse_zip(stream, data, budget)
    if data[257:262] == b"ustar" or data[:2] == b"\x1f\x8b":
        raise UnsupportedError("it is a tar or gzip archive: extract the checkpoint from it first")
    if data[:23] == b"version https://git-lfs":
        raise UnsupportedError("it is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    storages: dict[str, Storage] = {}
    persistent = partial(_declare, storages)
    first = unpickle(stream, persistent)
    if first != _LEGACY_MAGIC:
        return first
    _version, _system, stored, keys = (unpickle(stream, persistent) for _ in range(4))
    start = stream.tell()
    for key in keys:
        storage = storages.pop(key)
        if int.from_bytes(data[start : start + 8], "little") != storage.numel:
            raise ValueError("a tensor's data is not of its declared length")
        end = start + 8 + storage.numel * storage.dtype.itemsize
        storage.fill(data[start + 8 : end])
        start = end
    if storages:
        raise ValueError("a tensor has no data")
    return stored


def _declare(storages: dict[str, Storage], saved: object) -> object:
    """Return the Storage that a pickle refers to, which is added to `storages` at its first mention."""
    match saved:
        case ["module", module_class, *_]:  # The legacy format stores a module's class with its source.
            return module_class
        case ["storage", kind, str(key), str(_device), int(numel), *part] if not any(part):
            dtype = _STORAGE_DTYPES[str(name_of(kind)).replace("torch.cuda.", "torch.")]
            storage = storages.setdefault(key, Storage(dtype, numel))
            if (storage.dtype, storage.numel) == (dtype, numel):
                return storage
            if numel == storage.numel == 0:  # Empty tensors of several dtypes can share a key.
                return Storage(dtype, 0, torch.empty(0, dtype=torch.uint8))
    raise ValueError("a tensor's storage is malformed")


def _parse_zip(stream: Any, data: memoryview, budget: ByteBudget) -> object:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def read(name: str) -> memoryview:
            info = members[name]
            budget.spend(info.file_size)
            with archive.open(info) as member:  # This checks the member's header.
                if info.compress_type == zipfile.ZIP_DEFLATED:
                    return memoryview(bytearray(member.read(info.file_size)))
            start = info.header_offset + _LOCAL_HEADER.size
            start += sum(_LOCAL_HEADER.unpack_from(data, info.header_offset))
            found = data[start : start + info.file_size]
            # torch can be told to skip checksums, and then stores zero.
            is_intact = len(found) == info.file_size and info.CRC in (0, zlib.crc32(found))
            if not is_intact or info.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name} does not match its checksum")
            return found

        if "constants.pkl" in members:
            raise UnsupportedError(
                "it is a TorchScript program. If you trust it, save torch.jit.load(path).state_dict()"
            )
        if "byteorder" in members and read("byteorder") != b"little":
            raise UnsupportedError("it was written on a big-endian machine: save it there as safetensors")
        storages: dict[str, Storage] = {}
        stored = unpickle(io.BytesIO(read("data.pkl")), partial(_declare, storages))
        for key, storage in storages.items():
            storage.fill(read(f"data/{key}"))
        return stored
