"""The choice of a backend for each device. Numba and Triton are imported on first use."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

from . import torch_backend
from .interface import Backend
from .overrides import BackendName, Choices, forced_choices, forcing

_DEFAULTS = {"cpu": BackendName.CPU, "cuda": BackendName.TRITON}
_PACKAGES = {BackendName.TRITON: "triton", BackendName.CPU: "numba", BackendName.TORCH: "torch"}


@contextmanager
def backend(name: Literal["triton", "cpu", "torch"]) -> Iterator[None]:
    """Force one set of kernels, in this thread, while a `with` block runs.

    By default, CUDA and ROCm tensors use "triton", CPU tensors use "cpu", and other devices use "torch". A
    GPU or CPU falls back to "torch" if Triton or Numba is not installed. A GPU also falls back, with a
    warning, if Triton's first launch fails.

    Blocks may nest. A backward pass or a pipeline send that starts inside the block uses the forced backend
    on its other threads too.

    Args:
        name: "triton" for the GPU kernels, which also run on CPU tensors, slowly, if Python was started with
            TRITON_INTERPRET=1. "cpu" for the Numba kernels, which are compiled on first use and cached on
            disk. "torch" for plain torch ops, which run on any device.

    Raises:
        ValueError: The name is none of these.
        RuntimeError: The backend's package is not installed, or an op inside the block has tensors on a
            device that the backend does not support.

    Example:
        >>> with st.backend("torch"):
        ...     packed = st.SparseTensor.from_dense(torch.tensor([1.0, 2.0]), [True, False])
        ...     packed.to_dense()
        tensor([1., 0.])
    """
    if name not in list(BackendName):
        raise ValueError(f"unknown backend {name!r}: choose 'triton', 'cpu' or 'torch'")
    chosen = BackendName(name)
    if not _is_installed(chosen):
        raise RuntimeError(
            f"the {name!r} backend needs {_PACKAGES[chosen]}: install it, or use backend('torch')"
        )
    with forcing(Choices(backend=chosen)):
        yield


def backend_for(device: torch.device) -> Backend:
    """Return the backend that this thread forces, or else the device's default backend."""
    return _choose(forced_choices().backend, device)


@cache
def _choose(forced: BackendName | None, device: torch.device) -> Backend:
    name = _DEFAULTS.get(device.type, BackendName.TORCH)
    if forced is not None and device.type != "meta":
        _check_supports(forced, device)
        name = forced
    elif not _is_installed(name) or (name is BackendName.TRITON and not _triton_works(device)):
        name = BackendName.TORCH
    if name is BackendName.CPU:
        from . import cpu

        return cpu
    if name is BackendName.TRITON:
        from . import triton_backend

        return triton_backend
    return torch_backend


def _triton_works(device: torch.device) -> bool:
    """Try one launch, and warn if it fails. Triton needs a C compiler, and a GPU that it can compile for."""
    try:
        from . import triton_backend

        triton_backend.probe(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"Triton cannot launch a kernel on {device}, so the device uses the slower 'torch' backend. "
            f"Triton needs a C compiler and Python's headers. It raised {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _is_installed(name: BackendName) -> bool:
    return importlib.util.find_spec(_PACKAGES[name]) is not None


def _check_supports(name: BackendName, device: torch.device) -> None:
    """Raise if a forced backend cannot run on this device."""
    if name is BackendName.CPU and device.type != "cpu":
        raise RuntimeError(f"backend('cpu') cannot run on {device}: use 'triton' or 'torch'")
    if name is BackendName.TRITON and device.type != "cuda":
        from .triton_backend import INTERPRETED

        if not (INTERPRETED and device.type == "cpu"):
            raise RuntimeError(
                f"backend('triton') cannot run on {device}: move the model to a GPU, or start Python with "
                "TRITON_INTERPRET=1 to interpret the kernels on CPU tensors"
            )
