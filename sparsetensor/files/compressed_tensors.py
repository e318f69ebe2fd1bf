"""Reading the sparse-bitmask and sparse-24-bitmask formats of compressed-tensors, up to release 0.14.

Both replace `X.weight` with `X.compressed` (the values, row-major), `X.bitmask` (each row's bits, lowest
first and padded to a byte) and `X.shape`. sparse-bitmask also stores `X.row_offsets`, which is ignored
because the bitmask determines it.
"""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..tensor import SparseTensor
from ..tensor.checks import DTYPES
from . import packed
from .container import Spec, unreadable_error
from .contents import Contents, Entry

_NEEDED_PARTS = ("compressed", "bitmask", "shape")
PARTS = (*_NEEDED_PARTS, "row_offsets")


def with_parts_joined(contents: Contents, path: Path) -> Contents:
    """Replace the parts of each compressed weight with one packed entry."""
    entries = dict(contents.entries)
    for layer in [name.removesuffix(".compressed") for name in entries if name.endswith(".compressed")]:
        if all(f"{layer}.{part}" in entries for part in _NEEDED_PARTS):
            name = f"{layer}.weight"
            if name in entries:
                raise unreadable_error(path, f"it holds {name!r} both compressed and dense")
            values, bitmask, shape = (entries.pop(f"{layer}.{part}") for part in _NEEDED_PARTS)
            entries.pop(f"{layer}.row_offsets", None)
            entries[name] = _joined(path, name, values, bitmask, shape)
    ties = {name: first for name, first in contents.ties.items() if first in entries}
    if len(ties) < len(contents.ties):
        raise unreadable_error(path, "compressed weights share their parts: save it as safetensors")
    return Contents(entries, ties)


def _joined(path: Path, name: str, values: Entry, bitmask: Entry, stored_shape: Entry) -> Entry:
    if values.spec.dtype not in DTYPES:
        raise unreadable_error(
            path, f"{name!r} is quantized to {values.spec.dtype} as well as sparse, which is not supported"
        )
    is_list = stored_shape.spec.dtype == torch.int64 and 0 < stored_shape.spec.numel <= 64
    shape = tuple(stored_shape.read().flatten().tolist()) if is_list else (-1,)
    fits = min(shape) >= 0 and bitmask.spec == Spec(torch.uint8, (*shape[:-1], (shape[-1] + 7) // 8))
    if not fits or values.spec.numel > math.prod(shape):
        raise unreadable_error(path, f"it is damaged: the parts of {name!r} do not fit each other")
    read = partial(_read, path, name, values, bitmask, shape)
    return Entry(Spec(values.spec.dtype, shape), values.spec.numel, read)


def _read(path: Path, name: str, values: Entry, bitmask: Entry, shape: tuple[int, ...]) -> SparseTensor:
    bits = bitmask.read().numpy()
    if shape[-1] % 8:
        bits = np.packbits(np.unpackbits(bits, -1, shape[-1], bitorder="little"), bitorder="little")
    try:
        return packed.from_stored_parts(values.read().flatten(), torch.from_numpy(bits).flatten(), shape)
    except ValueError as error:
        raise unreadable_error(path, f"it is damaged: in {name!r}, {error}") from None
