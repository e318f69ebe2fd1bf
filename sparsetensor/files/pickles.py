"""Files of `torch.save` and `numpy.savez`, read without running anything that they name."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

from ..base import text
from .container import require_file, unreadable_error

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
# Where training scripts and Lightning keep the weights, beside the optimizer's state.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model")


class _Dtype:
    """This is unpickled in place of NumPy's dtype, whose own state could declare pointers to objects."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[int, str, *tuple[object, ...]]) -> None:
        _version, byte_order, *_ = state
        self.code = byte_order + self.code


class _Array:
    """This is unpickled in place of NumPy's array. It holds only plain numbers, from the file's own bytes."""

    def __init__(self, *arguments: object) -> None:
        self.tensor = torch.empty(0)

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes]) -> None:
        _version, shape, dtype, fortran_order, data = state
        if not re.fullmatch(r"[<>|=][biuf][1248]", dtype.code):
            raise ValueError("it holds a NumPy array of something other than numbers")
        array = np.frombuffer(data, dtype.code).reshape(shape, order="F" if fortran_order else "C")
        self.tensor = _to_tensor(array)


def _plain_dict(factory: object = None) -> dict[object, object]:
    """This is unpickled in place of a defaultdict, such as a sparsifier's state, and of its factory."""
    return {}


# What is unpickled in place of each of these names.
_SAFE_SUBSTITUTES: list[Callable[..., object] | tuple[Callable[..., object], str]] = [
    (_plain_dict, "collections.defaultdict"),
    (_plain_dict, "builtins.dict"),
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (_Array, "numpy.core.multiarray._reconstruct"),
    (_Array, "numpy._core.multiarray._reconstruct"),
]


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array of any byte order and memory order into a contiguous tensor."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def read_torch(path: Path) -> Mapping[str, object]:
    """Return the dict of weights or masks in a `torch.save` file, or in a training checkpoint.

    Its keys and values are not checked. Its tensors are memory-mapped, where the format allows.

    Raises:
        ValueError: the file is damaged, holds no dict, or names something that could run code.
    """
    require_file(path)
    try:
        with torch.serialization.safe_globals(_SAFE_SUBSTITUTES), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            loaded = torch.load(
                str(path), map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
        stored = _arrays_to_tensors(loaded)
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise unreadable_error(
                path,
                f"it names {text.printable(named[1])}, and unpickling that could run code. If you trust "
                "the file, load it yourself and save only its tensors",
            ) from None
        raise unreadable_error(
            path, f"it is damaged, or torch.save did not write it ({_cause(error)})"
        ) from None
    if not isinstance(stored, Mapping):
        raise unreadable_error(path, f"it holds a {type(stored).__name__}, not a dict of tensors")
    is_training_state = any(not isinstance(value, Mapping | torch.Tensor | None) for value in stored.values())
    for key in _WEIGHTS_KEYS:
        # "model" could also be a module's name in a nested mask.
        is_wrapper = key != "model" or is_training_state or "optimizer" in stored
        if is_wrapper and isinstance(stored.get(key), Mapping):
            return stored[key]
    return stored


def _arrays_to_tensors(value: object) -> object:
    """Replace each unpickled array in nested dicts with its tensor."""
    if isinstance(value, Mapping):
        return {key: _arrays_to_tensors(item) for key, item in value.items()}
    return value.tensor if isinstance(value, _Array) else value


def read_npz(path: Path) -> dict[str, torch.Tensor]:
    """Return the arrays of a `numpy.savez` file as tensors, by name."""
    require_file(path)
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return {name: _to_tensor(arrays[name]) for name in arrays.files}
    except PermissionError:
        raise
    except Exception as error:
        raise unreadable_error(path, f"it is no .npz file of plain numbers ({_cause(error)})") from None


def _cause(error: Exception) -> str:
    """Describe an error in one short line, without torch's advice to turn the protection off."""
    message = "" if isinstance(error, pickle.UnpicklingError) else str(error).partition("\n")[0][:200]
    return text.printable(message or type(error).__name__)
