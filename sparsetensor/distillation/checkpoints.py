"""The file from which an interrupted distillation continues. docs/reference/formats.md defines it."""

import math
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..base.formats import check_version
from ..files.atomic import replacing
from ..model.weight import kept_values

_VERSION = 1


def fingerprint(tensors: Iterable[torch.Tensor]) -> float:
    """Return a number that tells these tensors from others, and is nearly the same on any device."""
    parts = (part for tensor in tensors for part in kept_values(tensor).split(2**22))
    sums = (part.double().abs().sum().item() for part in parts)
    return math.fsum((1 + number % 7) * total for number, total in enumerate(sums))


def is_same(stored: object, own: object) -> bool:
    """Compare two settings or fingerprints."""
    return (
        math.isclose(stored, own) if isinstance(stored, float) and isinstance(own, float) else stored == own
    )


class Checkpoint:
    """A run's file, which only a run with the same `settings` may continue or replace."""

    def __init__(self, path: str | os.PathLike[str], settings: dict[str, object]) -> None:
        self._path, self._settings = Path(path), settings
        if self._path.is_dir():
            raise IsADirectoryError(f"the checkpoint must be a file, and {str(path)!r} is a folder")
        if not self._path.absolute().parent.is_dir():
            raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")

    def read(self, student: float) -> dict[str, Any] | None:
        """Return the stored state, or None if there is no file. `student` is the student's fingerprint."""
        if not self._path.exists():
            return None
        name = str(self._path)
        try:
            state: dict[str, Any] = torch.load(self._path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError):
            raise ValueError(f"{name!r} is damaged, or is not a checkpoint of distill") from None
        if not isinstance(state, dict) or "students" not in state:
            raise ValueError(f"{name!r} is not a checkpoint of distill: name another file")
        check_version(state, _VERSION, "distillation")
        changed = [
            key for key, value in self._settings.items() if not is_same(state["settings"].get(key), value)
        ]
        if not any(is_same(known, student) for known in state["students"]):
            changed.insert(0, "student")
        if changed:
            raise ValueError(
                f"{name!r} belongs to a run that differs in its {' and '.join(changed)}. Repeat the "
                "original call to continue that run, or delete the file to start again"
            )
        return state

    def write(self, state: dict[str, Any]) -> None:
        with replacing(self._path) as draft:
            torch.save({"version": _VERSION, "settings": self._settings, **state}, draft)
