"""The framing of the wire format, version 4. `encoder.py` defines how each tensor is encoded.

Every message begins with an envelope of 512 bytes. Because the size is fixed, a receive can be posted before
anything is known about the message. The integers in an envelope are little-endian:

    offset  type       field
    0       4 bytes    "SpTn"
    4       uint32     the version
    8       uint32     the length of the description in bytes, at most 2**28
    12      uint32     the CRC-32 of the description
    16      496 bytes  the start of the description, padded with zeros

The description is JSON. If it is longer than 496 bytes, the rest follows in a second buffer. Then come the
parts of each tensor, in order and one buffer each. Empty parts are not sent. The checksum does not cover the
parts.

The description of a message is `[tree, tensors, evicted]`:

- `tree` is the structure of the message, as `trees.py` defines it.
- `tensors` lists the description of each tensor, as `encoder.py` defines it.
- `evicted` lists the keys of the cached masks that the receiver must drop after it has read this message.

A farewell is the last thing that a rank sends to a peer, and it has no parts. Its description is null if the
rank has closed its channel normally, and otherwise a string that says why the rank failed. The peer answers
with its own farewell, which completes the receive that the first rank still has posted.

All ranks must use the same version. An envelope of any other version is refused.
"""

import json
import struct
import zlib
from typing import NamedTuple

import torch

VERSION = 4
SIZE = 512

_HEADER = struct.Struct("<4sIII")  # Magic, version, the description's length, and its CRC-32.
_MAGIC = b"SpTn"
# A description of up to this many bytes fits into the envelope.
_INLINE_BYTES = SIZE - _HEADER.size
_MAX_DESCRIPTION_BYTES = 2**28
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Envelope(NamedTuple):
    """A received envelope.

    Attributes:
        start: the first bytes of the description, which the envelope itself holds.
        missing: how many more bytes of the description follow.
        checksum: the CRC-32 of the whole description.
    """

    start: bytearray
    missing: int
    checksum: int

    def description(self, rest: bytearray) -> object:
        """Return the parsed description, given its `missing` bytes. Raise ValueError if it is damaged."""
        text = self.start + rest
        require(zlib.crc32(text) == self.checksum, "its description does not match its checksum")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("its description is not JSON") from None


def require(condition: object, problem: str) -> None:
    """Refuse a malformed message: raise ValueError with `problem` unless the condition holds."""
    if not condition:
        raise ValueError(problem)


def encode(description: object) -> list[torch.Tensor]:
    """Return the bytes of an envelope, followed by the rest of the description if it does not fit."""
    text = _to_json(description).encode()
    require(
        len(text) <= _MAX_DESCRIPTION_BYTES,
        "the message has over 256 MiB of strings, numbers and structure: put large data into tensors",
    )
    header = _HEADER.pack(_MAGIC, VERSION, len(text), zlib.crc32(text))
    whole = torch.frombuffer(bytearray((header + text).ljust(SIZE, b"\0")), dtype=torch.uint8)
    return [whole] if len(text) <= _INLINE_BYTES else [whole[:SIZE], whole[SIZE:]]


def decode(block: bytearray) -> Envelope:
    """Parse the bytes of an envelope. Raise ValueError if they are invalid or have another version."""
    magic, version, length, checksum = _HEADER.unpack_from(block)
    require(magic == _MAGIC, "it is not a sparsetensor message")
    require(version == VERSION, f"it has format {version}, not {VERSION}: install one release on all ranks")
    require(length <= _MAX_DESCRIPTION_BYTES, "its envelope is invalid")
    return Envelope(block[_HEADER.size :][:length], max(0, length - _INLINE_BYTES), checksum)
