"""Files of `torch.save` and `numpy.savez`, read without running anything that they name."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base import text
from .container import require_file, unreadable

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
# Where training scripts and Lightning keep the weights, beside the optimizer's state.
_WEIGHTS_UNDER = ("state_dict", "model_state_dict", "model")


class _Dtype:
    """Unpickled in place of NumPy's, whose own state could declare pointers to objects."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _Array:
    """Unpickled in place of NumPy's. It holds only plain numbers, which the file's own bytes back."""

    def __init__(self, *arguments: Any) -> None:
        self.tensor = torch.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran_order, data = state
        if not re.fullmatch(r"[<>|=][biuf][1248]", dtype.code):
            raise ValueError("it holds a NumPy array of something other than numbers")
        array = np.frombuffer(data, dtype.code).reshape(shape, order="F" if fortran_order else "C")
        self.tensor = _tensor(array)


def _plain_dict(factory: Any = None) -> dict[Any, Any]:
    """Unpickled in place of a defaultdict, such as a sparsifier's state, and of its factory."""
    return {}


_STAND_INS: list[Any] = [
    (_plain_dict, "collections.defaultdict"),
    (_plain_dict, "builtins.dict"),
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (_Array, "numpy.core.multiarray._reconstruct"),
    (_Array, "numpy._core.multiarray._reconstruct"),
]


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def read_torch(path: Path) -> Mapping[Any, Any]:
    """The dict of weights or masks in the file. Its tensors are memory-mapped, where the format allows."""
    require_file(path)
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            stored = torch.load(str(path), "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        stored = _with_tensors(stored)
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise unreadable(
                path,
                f"it names {text.printable(named[1])}, and unpickling that could run code. If you trust "
                "the file, load it yourself and save only its tensors",
            ) from None
        raise unreadable(path, f"it is damaged, or torch.save did not write it ({_cause(error)})") from None
    if not isinstance(stored, Mapping):
        raise unreadable(path, f"it holds a {type(stored).__name__}, not a dict of tensors")
    is_training_state = any(not isinstance(value, Mapping | torch.Tensor | None) for value in stored.values())
    for key in _WEIGHTS_UNDER:
        # "model" could also be a module's name in a nested mask.
        is_wrapper = key != "model" or is_training_state or "optimizer" in stored
        if is_wrapper and isinstance(stored.get(key), Mapping):
            return stored[key]
    return stored


def _with_tensors(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tensors(item) for key, item in value.items()}
    return value.tensor if isinstance(value, _Array) else value


def read_npz(path: Path) -> dict[str, torch.Tensor]:
    require_file(path)
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return {name: _tensor(arrays[name]) for name in arrays.files}
    except PermissionError:
        raise
    except Exception as error:
        raise unreadable(path, f"it is no .npz file of plain numbers ({_cause(error)})") from None


def _cause(error: Exception) -> str:
    """Without torch's advice to turn the protection off."""
    message = "" if isinstance(error, pickle.UnpicklingError) else str(error).partition("\n")[0][:200]
    return text.printable(message or type(error).__name__)
