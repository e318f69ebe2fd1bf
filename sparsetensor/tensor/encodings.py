"""Conversions of a mask between a bool tensor, a list of indices and a bitmask.

Large masks are processed in pieces, which keeps the temporary tensors small.
"""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ..backends.positions import PIECE

_ENTRIES_PER_CHUNK = 2**16


def checksum(numel: int, pieces: Iterable[torch.Tensor], kind: bytes = b"") -> bytes:
    """Return the SHA-256 of the buffer's size, the label `kind` of the encoding, and the mask's bytes."""
    digest = hashlib.sha256(numel.to_bytes(8, "little") + kind)
    for piece in pieces:
        digest.update(piece.cpu().numpy().data)
    return digest.digest()


def mask_from_indices(indices: torch.Tensor, numel: int) -> torch.Tensor:
    """Return a flat bool tensor that is true at these indices."""
    mask = indices.new_zeros(numel, dtype=torch.bool)
    for piece in indices.split(PIECE):  # Indexing widens them to int64.
        mask[piece] = True
    return mask


def bitmask_from_mask(mask: torch.Tensor) -> torch.Tensor:
    """Pack a flat bool tensor into a bitmask on the CPU: eight entries per byte, lowest bit first."""
    pieces = (
        np.packbits(piece.to("cpu", copy=True).numpy(), bitorder="little") for piece in mask.split(PIECE)
    )
    bitmask = mask.new_empty((len(mask) + 7) // 8, dtype=torch.uint8, device="cpu")
    return join_pieces(map(torch.from_numpy, pieces), bitmask)


def bitmask_of_nonzeros(floats: torch.Tensor) -> torch.Tensor:
    """Return `bitmask_from_mask(floats != 0)` for a CPU vector, computed in chunks that fit the cache."""
    words = np.from_dlpack(floats.detach().view(torch.uint8)).view(f"u{floats.itemsize}")
    bitmask = np.empty((len(words) + 7) // 8, np.uint8)
    for first in range(0, len(words), _ENTRIES_PER_CHUNK):
        magnitudes = words[first : first + _ENTRIES_PER_CHUNK]
        is_nonzero = magnitudes + magnitudes != 0  # Doubling drops the sign bit.
        bitmask[first // 8 : (first + _ENTRIES_PER_CHUNK) // 8] = np.packbits(is_nonzero, bitorder="little")
    return torch.from_numpy(bitmask)


def indices_from_bitmask(bitmask: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yield the positions of the set bits, ascending, a piece at a time and on the host."""
    for number, piece in enumerate(bitmask.split(PIECE // 8)):
        flags = np.unpackbits(piece.to("cpu", copy=True).numpy(), bitorder="little").view(bool)
        yield torch.from_numpy(np.flatnonzero(flags)).to(dtype).add_(number * PIECE)


def join_pieces(pieces: Iterable[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """Concatenate the pieces into `out` and return it. Unlike `torch.cat`, this holds one piece at a time."""
    filled = 0
    for piece in pieces:
        out[filled : filled + len(piece)] = piece
        filled += len(piece)
    return out
