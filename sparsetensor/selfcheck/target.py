"""What the check runs on: a device, its backend, and the versions of the underlying libraries."""

import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends import backend, backend_for
from ..backends.selection import BackendName


class Target(NamedTuple):
    """A device and its backend.

    Attributes:
        interpreted: whether Triton's interpreter runs the kernels, in NumPy.
        note: why the device has fallen back to the "torch" backend, or "" if it has not.
    """

    device: torch.device
    backend: BackendName
    interpreted: bool
    note: str


def choose_device(name: str | None, forced: BackendName | None, local_rank: int = 0) -> torch.device:
    """Return the named device, or by default the accelerator. Without an index, `local_rank` selects one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or (None if forced is BackendName.CPU else accelerator) or "cpu")
    except RuntimeError:
        raise ValueError(f"--device must be one such as cpu, cuda or cuda:1, not {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"--device is {name!r}, but PyTorch sees {count} of that kind. Check that torch is a build for "
            "it, that its driver is loaded, and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    return torch.device(device.type, local_rank % count if device.index is None else device.index)


@contextmanager
def targeting(device: torch.device, forced: BackendName | None) -> Iterator[Target]:
    """Select the device, and force the backend if one is given. Otherwise the default backend is used."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                if forced is not None:
                    stack.enter_context(backend(forced.value))
                kernels = backend_for(device)
        except (RuntimeError, ImportError) as error:
            raise ValueError(f"the kernels cannot be loaded: {error}") from None
        name = BackendName(getattr(kernels, "__name__", "").rpartition(".")[2].removesuffix("_backend"))
        note = ""
        if forced is None and name is BackendName.TORCH and device.type in ("cpu", "cuda"):
            package = "Numba" if device.type == "cpu" else "Triton"
            reason = " ".join(str(warning.message) for warning in warned) or f"{package} is not installed."
            note = f"This device has fallen back to the slower 'torch' backend. {reason}"
        yield Target(device, name, interpreted=getattr(kernels, "INTERPRETED", False), note=note)


def device_name(device: torch.device) -> str:
    """Return a device's model name, and the instruction set that its kernels are compiled for."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, {gpu.gcnArchName if torch.version.hip else f'sm_{gpu.major}{gpu.minor}'}"
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"


def installed_version(package: str) -> str | None:
    """Return a package's version, or None if pip has not installed it."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    """Return the versions of the libraries that decide which code runs, with None for a missing library."""
    # Different builds of torch install Triton under different package names.
    tritons = map(installed_version, ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"))
    return {
        "sparsetensor": installed_version("sparsetensor"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": next(filter(None, tritons), None),
        "numba": installed_version("numba"),
    }
