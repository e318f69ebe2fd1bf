"""The fixed-size block that opens every message, so that a receive can be posted before anything is known.

It holds the start of a JSON description. What does not fit follows, and then the tensors' bytes.
"""

import json
import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

import torch

VERSION = 3
SIZE = 512

_HEAD = struct.Struct("<4sHHII")  # Magic, version, kind, the description's length, and its CRC-32.
_MAGIC = b"SpTn"
# A description of up to this many bytes fits into its envelope.
_ROOM = SIZE - _HEAD.size
_LONGEST = 2**28
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Kind(IntEnum):
    """What an envelope opens. After a farewell, its sender sends nothing more."""

    MESSAGE = 0
    FAREWELL = 1


_KINDS = frozenset(Kind)


class Envelope(NamedTuple):
    """A received envelope.

    Attributes:
        kind: the number of its `Kind`.
        start: as much of the description as fitted into it.
        missing: how many more bytes of the description follow.
        checksum: the CRC-32 of the whole description.
    """

    kind: int
    start: bytearray
    missing: int
    checksum: int

    def description(self, rest: bytearray) -> object:
        """Return the parsed description, given its `missing` bytes. Raise ValueError if it is damaged."""
        text = self.start + rest
        require(zlib.crc32(text, self.kind) == self.checksum, "its description does not match its checksum")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("its description is not JSON") from None


def require(condition: object, problem: str) -> None:
    """Refuse a malformed message: raise ValueError with `problem` unless the condition holds."""
    if not condition:
        raise ValueError(problem)


def encode(kind: Kind, description: object) -> list[torch.Tensor]:
    """Return the bytes of an envelope, followed by the rest of the description if it does not fit."""
    text = _to_json(description).encode()
    require(len(text) <= _LONGEST, "the message holds too much besides tensors")
    head = _HEAD.pack(_MAGIC, VERSION, kind, len(text), zlib.crc32(text, kind))
    whole = torch.frombuffer(bytearray((head + text).ljust(SIZE, b"\0")), dtype=torch.uint8)
    return [whole] if len(text) <= _ROOM else [whole[:SIZE], whole[SIZE:]]


def decode(block: bytearray) -> Envelope:
    """Parse the bytes of an envelope. Raise ValueError if they are not one of this version."""
    magic, version, kind, length, checksum = _HEAD.unpack_from(block)
    require(magic == _MAGIC, "it is not a sparsetensor message")
    require(version == VERSION, f"it has format {version}, not {VERSION}: install one release on all ranks")
    require(kind in _KINDS and length <= _LONGEST, "its envelope is invalid")
    return Envelope(kind, block[_HEAD.size :][:length], max(0, length - _ROOM), checksum)
