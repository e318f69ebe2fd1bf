"""Which backend serves a device. Numba and Triton are imported on first use."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, cast

import torch

from .interface import Backend

_MODULES = {"triton": "triton_backend", "cpu": "cpu", "torch": "torch_backend"}
_NEEDS = {"triton": "triton", "cpu": "numba", "torch": "torch"}

# Process-wide, not per thread: autograd and the collectives run kernels on threads of their own.
_forced: str | None = None


@contextmanager
def backend(name: Literal["triton", "cpu", "torch"]) -> Iterator[None]:
    """Force one set of kernels, in every thread, while the block runs.

    By default CUDA tensors use "triton", CPU tensors use "cpu" (Numba), and all others use "torch".
    """
    global _forced
    if name not in _MODULES:
        raise ValueError(f"unknown backend {name!r}: choose 'triton', 'cpu' or 'torch'")
    if not _installed(name):
        raise RuntimeError(f"the {name!r} backend needs {_NEEDS[name]}: install it, or use backend('torch')")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def forced_backend() -> str | None:
    return _forced


def backend_for(device: torch.device) -> Backend:
    return _choose(_forced, device)


@cache
def _choose(forced: str | None, device: torch.device) -> Backend:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "torch")
    if forced is not None and device.type != "meta":
        _check_serves(forced, device)
        name = forced
    elif not _installed(name):
        name = "torch"
    return cast(Backend, importlib.import_module(f".{_MODULES[name]}", __package__))


def _installed(name: str) -> bool:
    return importlib.util.find_spec(_NEEDS[name]) is not None


def _check_serves(name: str, device: torch.device) -> None:
    if name == "cpu" and device.type != "cpu":
        raise RuntimeError(f"backend('cpu') cannot run on {device}: use 'triton' or 'torch'")
    if name == "triton" and device.type != "cuda":
        from .triton_backend import INTERPRETED

        if not (INTERPRETED and device.type == "cpu"):
            raise RuntimeError(
                f"backend('triton') cannot run on {device}: move the model to a GPU, or start Python with "
                "TRITON_INTERPRET=1 to interpret the kernels on CPU tensors"
            )
