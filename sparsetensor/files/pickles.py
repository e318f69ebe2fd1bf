"""Reading files of `torch.save`, `pickle.dump` and `numpy.savez` without running any code from them.

A pickle is read in three steps. `archives.py` locates the pickle and the tensor data, `placeholders.py`
unpickles it into inert placeholders, and `rebuilding.py` turns the known placeholders into tensors and dicts.
"""

import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from ..base import text
from . import archives
from .container import require_file, short_cause, unreadable_error
from .limits import ByteBudget, TooLargeError, plausible_size
from .rebuilding import Rebuilder, Skipped, array_to_tensor

# Where training scripts and Lightning keep the weights, beside the optimizer's state.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model")


def read_pickle(path: Path, *, extra_bytes: int = 0) -> object:
    """Return what a file of `torch.save` or `pickle.dump` holds.

    Arrays become tensors, and tensors are memory-mapped where the format allows. Any object that is not a
    built-in value becomes a Skipped. `extra_bytes` raises the limit on the size that the file may unpack to.

    Raises:
        ValueError: the file is damaged, holds only a Skipped, or declares far more data than it has.
    """
    require_file(path)
    if not (size := path.stat().st_size):
        raise unreadable_error(path, "it is empty")
    budget = ByteBudget(plausible_size(size) + extra_bytes)
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        try:
            # zipfile needs a real file. A plain pickle is read from the memory map, whose `read` never
            # allocates more than the file's size.
            stream = file if mapped[:2] == b"PK" else mapped
            stored = Rebuilder(budget).value(archives.parse(stream, memoryview(mapped), budget))
        except (TooLargeError, archives.UnsupportedError) as error:
            raise unreadable_error(path, str(error)) from None
        except Exception as error:  # A damaged pickle can raise anything.
            raise unreadable_error(
                path, f"it is damaged, or neither torch.save nor safetensors wrote it ({short_cause(error)})"
            ) from None
    if isinstance(stored, Skipped):
        raise skipped_error(path, "it", stored)
    return stored


def skipped_error(path: Path, what: str, skipped: Skipped) -> ValueError:
    """Return the error to raise if `what`, which is needed from the file, has been skipped."""
    return unreadable_error(
        path,
        f"{what} needs {text.printable(skipped.name)}, and unpickling that could run code. If you trust the "
        "file, load it yourself and save only plain tensors, such as a model's state_dict()",
    )


def read_torch(path: Path) -> Mapping[str, object]:
    """Return the possibly nested dict of masks in a `torch.save` file or a training checkpoint.

    Raises:
        ValueError: as for `read_pickle`, or it holds no dict, or a value could be made only by running code.
    """
    stored = read_pickle(path)
    if not isinstance(stored, Mapping):
        raise unreadable_error(path, f"it holds a {type(stored).__name__}, not a dict of tensors")
    is_training_state = any(not isinstance(value, Mapping | torch.Tensor | None) for value in stored.values())
    for key in _WEIGHTS_KEYS:
        # "model" could also be a module's name in a nested mask.
        is_wrapper = key != "model" or is_training_state or "optimizer" in stored
        if is_wrapper and isinstance(inner := stored.get(key), Mapping):
            stored = inner
            break
    # A chain of dicts that each hold the next one twice expands exponentially. In a real file every key takes
    # at least one byte, so the file's size bounds the number of keys.
    waiting, keys_left = [stored], max(path.stat().st_size, 100_000)
    while waiting:
        if (keys_left := keys_left - len(waiting[-1])) < 0:
            raise unreadable_error(
                path, "its nested dicts repeat each other far more often than a model's do"
            )
        for name, value in waiting.pop().items():
            if isinstance(value, Skipped):
                raise skipped_error(path, repr(name), value)
            if isinstance(value, Mapping):
                waiting.append(value)
    return stored  # The caller checks the keys.


def read_npz(path: Path) -> dict[str, torch.Tensor]:
    """Return the arrays of a `numpy.savez` file as tensors, by name."""
    require_file(path)
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                assert arrays.zip is not None
                members = arrays.zip.infolist()
                if sum(info.file_size for info in members) > plausible_size(path.stat().st_size):
                    raise ValueError("it declares far more data than it has")
                # A damaged length field hides entries: it turns the next ones into a comment, which NumPy
                # never writes, or it cuts the first ones off the list.
                has_first = any(info.header_offset == 0 for info in members)
                if not has_first or any(info.comment.startswith(b"PK") for info in members):
                    raise ValueError("its list of arrays is damaged")
                # If damage has shrunk a shape, NumPy stops reading before the checksum is verified.
                if damaged := arrays.zip.testzip():
                    raise ValueError(f"{damaged} does not match its checksum")
                return {name: array_to_tensor(arrays[name]) for name in arrays.files}
        except Exception as error:
            raise unreadable_error(
                path, f"it is no .npz file of plain numbers ({short_cause(error)})"
            ) from None
