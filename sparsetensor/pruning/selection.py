"""Finding the highest scores across many tensors, without sorting or concatenating them.

Scores are compared through integer sort keys: the bits of a non-negative float, read as an integer, sort in
the same order as the float. A radix select then finds the threshold key. Each pass determines 16 of its bits
from a histogram. Histograms can be added up, so the keys need not be in memory together, or on one rank.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from ..tensor import SparseTensor

_DIGIT_BITS = 16
DIGITS = 2**_DIGIT_BITS
# The number of scores processed at once, which bounds the size of temporaries however large a layer is.
_CHUNK = 2**20
_SAMPLES = 2**14


def key_dtype_for(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """Return the integer dtype whose sort keys tell all values of these tensors apart."""
    return torch.int64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.int32


def sort_keys(scores: torch.Tensor, key_dtype: torch.dtype, what: str) -> torch.Tensor:
    """Return flat integers, in new memory, that are ordered as the magnitudes of the scores are.

    Raises:
        ValueError: a score is NaN. The message calls the scores `what`.
    """
    magnitudes = scores.to_dense().abs_() if isinstance(scores, SparseTensor) else scores.abs()
    if has_nan(magnitudes):
        raise ValueError(f"{what} holds NaN, so its weights cannot be ranked")
    return _bits_of(magnitudes, key_dtype)


def has_nan(values: torch.Tensor) -> bool:
    return bool(values.numel() and values.max().isnan())


def _bits_of(magnitudes: torch.Tensor, key_dtype: torch.dtype) -> torch.Tensor:
    float_dtype = torch.float64 if key_dtype == torch.int64 else torch.float32
    return magnitudes.to(float_dtype).reshape(-1).view(key_dtype)


def keep_highest(keys: torch.Tensor, count: int) -> torch.Tensor:
    """Return a mask that is true at the `count` highest of these sort keys, or at all if there are fewer.

    Among equal keys, the later ones are kept.
    """
    threshold, ties_to_drop = find_threshold(
        lambda prefix, shift: count_digits(keys, prefix, shift), max(0, len(keys) - count), keys.dtype
    )
    keep = keys >= threshold
    for chunk, kept in zip(keys.split(_CHUNK), keep.split(_CHUNK)):
        if ties_to_drop > 0:
            tied = (chunk == threshold).nonzero().view(-1)[:ties_to_drop]
            kept[tied] = False
            ties_to_drop -= len(tied)
    return keep


def keep_highest_in_rows(keys: torch.Tensor, counts: torch.Tensor | int) -> torch.Tensor:
    """Return a mask of each row's highest keys. `counts` is one number, or a column with one for each row."""
    keep = torch.empty_like(keys, dtype=torch.bool, memory_format=torch.contiguous_format)
    row_count, length = keys.shape
    columns = torch.arange(length, device=keys.device)
    counts = torch.as_tensor(counts, device=keys.device).expand(row_count, 1)
    at_once = 2**20 // max(1, length) + 1  # Sorting a few rows at a time bounds the temporaries.
    for rows, count, kept in zip(keys.split(at_once), counts.split(at_once), keep.split(at_once)):
        kept.scatter_(1, rows.argsort(dim=1, stable=True), columns >= length - count)
    return keep


def even_shares(count: int, parts: int) -> torch.Tensor:
    """Return `parts` whole numbers that add up to `count`. The first few may be one more than the rest."""
    share, remainder = divmod(count, max(1, parts))
    return share + (torch.arange(parts, device="cpu") < remainder)


def find_threshold(
    histogram_of: Callable[[int, int], torch.Tensor], count: int, key_dtype: torch.dtype
) -> tuple[int, int]:
    """Return the highest of the `count` lowest sort keys, and how many of those `count` are equal to it.

    Each pass finds one more digit of that key. `histogram_of(prefix, shift)` must return the sum of
    `count_digits` over all keys, which may be on many ranks.
    """
    prefix = 0
    for shift in range(8 * key_dtype.itemsize - _DIGIT_BITS, -1, -_DIGIT_BITS):
        histogram = histogram_of(prefix, shift)
        digit = int((histogram.cumsum(0) < count).sum())
        count -= int(histogram[:digit].sum())
        prefix = prefix << _DIGIT_BITS | digit
    return prefix, count


def count_digits(keys: torch.Tensor, prefix: int, shift: int) -> torch.Tensor:
    """Return a histogram, on the CPU, of the digit at bit `shift` of the keys that start with `prefix`."""
    histogram = torch.zeros(DIGITS, dtype=torch.int64, device=keys.device)
    for chunk in keys.split(_CHUNK):
        if shift + _DIGIT_BITS < 8 * keys.itemsize:
            digits = (chunk[chunk >> shift + _DIGIT_BITS == prefix] >> shift) & DIGITS - 1
        else:
            digits = chunk >> shift
        counts = torch.bincount(digits)
        histogram[: len(counts)] += counts
    return histogram.cpu()


def top_positions(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Return the ascending positions of the `count` highest positive scores in a flat tensor.

    If fewer scores are positive, it returns all positive ones. A sample gives a threshold that slightly more
    than `count` scores exceed, so the exact selection only has to consider those scores.
    """
    step = len(scores) // _SAMPLES | 1
    sample = scores[::step]
    # The sample's expected share of the highest scores, with a margin of five standard deviations and more.
    passing = min(len(sample), int(1.1 * count / step + 5 * (count / step) ** 0.5) + 16)
    floor = sample.kthvalue(len(sample) - passing + 1).values.item() if passing else 0
    positions = _positions_above(scores, floor)
    if len(positions) < count and floor > 0:
        positions = _positions_above(scores, 0)
    if len(positions) <= count:
        return positions
    return positions[keep_highest(_bits_of(scores[positions], key_dtype_for([scores])), count)]


def _positions_above(scores: torch.Tensor, floor: float) -> torch.Tensor:
    # When few entries pass, NumPy finds them in half of torch's time.
    if scores.is_cpu and scores.dtype in (torch.float32, torch.float64):
        return torch.from_numpy(np.flatnonzero(scores.detach().numpy() > floor))
    return (scores > floor).nonzero().view(-1)
