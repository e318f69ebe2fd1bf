"""A patch: the changed entries of a vector, as compressed bytes.

A patch holds the gaps between the changed positions, and the differences of the entries' bit patterns. A
small update moves a float to a neighbouring value, so most differences are 1 or -1. Both lists are split into
planes, the lowest bytes first, because zstd compresses a plane of similar bytes well.
"""

import numpy as np
import torch

from ..backends.interface import bits


def unsigned(vector: torch.Tensor) -> np.ndarray:
    """View the bit patterns of a CPU vector as unsigned integers."""
    return np.from_dlpack(bits(vector)).view(f"u{vector.itemsize}")


def changed_positions(old: torch.Tensor, new: torch.Tensor) -> np.ndarray:
    """Return where the bits of two CPU vectors differ."""
    return np.flatnonzero(unsigned(old) != unsigned(new))


def _gap_bytes(vector: torch.Tensor) -> int:
    return 4 if len(vector) <= 2**32 else 8


def encode(old: torch.Tensor, new: torch.Tensor, positions: np.ndarray) -> torch.Tensor:
    """Return the patch from `old` to `new`, which differ at these positions: at most half of all."""
    import zstandard

    gaps = (np.diff(positions, prepend=-1) - 1).astype(f"u{_gap_bytes(new)}")
    steps = unsigned(new)[positions] - unsigned(old)[positions]
    # Zigzag coding turns 0, -1, 1, -2 into 0, 1, 2, 3, so that a small step has zeros in its upper bytes.
    zigzag = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))
    frame, patch = zstandard.ZstdCompressor(level=1).compressobj(gaps.nbytes + zigzag.nbytes), bytearray()
    for numbers in (gaps, zigzag):
        for plane in numbers.view(np.uint8).reshape(-1, numbers.itemsize).T:
            # Ending the block gives each plane a Huffman code of its own.
            patch += frame.compress(plane.tobytes()) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return torch.frombuffer(patch + frame.flush(), dtype=torch.uint8)


def apply(patch: torch.Tensor, vector: torch.Tensor) -> None:
    """Change a vector on any device in place. Raise a ValueError first if the patch does not fit it."""
    import zstandard

    gap_bytes = _gap_bytes(vector)
    entry_bytes, frame = gap_bytes + vector.itemsize, unsigned(patch).tobytes()
    try:
        count, rest = divmod(zstandard.frame_content_size(frame), entry_bytes)
        if rest or not 0 < 2 * count <= len(vector):
            raise ValueError("its length does not fit the tensor")
        planes = np.frombuffer(zstandard.decompress(frame), np.uint8).reshape(entry_bytes, count)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    gaps, zigzag = (
        np.stack(list(part), axis=1).view(f"u{len(part)}")[:, 0] for part in np.split(planes, [gap_bytes])
    )
    positions = np.cumsum(gaps.astype(np.int64) + 1) - 1
    if positions.min() < 0 or positions.max() >= len(vector):
        raise ValueError("it changes an entry beyond the tensor's end")
    steps = torch.from_numpy(((zigzag >> 1) ^ -(zigzag & 1)).view(np.uint8)).view(bits(vector).dtype)
    bits(vector).index_add_(0, torch.from_numpy(positions).to(vector.device), steps.to(vector.device))
