"""What a run is measured on: the hardware, the versions of the libraries, and the commit."""

import importlib.metadata
import importlib.util
import platform
import subprocess
from pathlib import Path

import torch

from .results import Hardware
from .timing import DEVICE, usable_cores


def hardware() -> Hardware:
    """Return this machine's facts, as far as environment variables have not held its CPU back."""
    vector_path = None
    if importlib.util.find_spec("numba"):
        from sparsetensor.backends.cpu.features import PATH  # Loads Numba, which peak memory must count.

        vector_path = PATH.name
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {
        "cpu": facts.get("model name", platform.machine()),
        "generation": f"family {facts['cpu family']} model {facts['model']}"
        if "cpu family" in facts
        else None,
        "torch_capability": torch.backends.cpu.get_cpu_capability(),
        "vector_path": vector_path,
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "none",
    }


def describe(facts: Hardware) -> str:
    """Return the line that heads a run's output and captions its plots."""
    if facts["gpu"] != "none":
        return f"{facts['gpu']}, torch {torch.__version__}"
    cpu = ", ".join(filter(None, (facts["cpu"], facts["generation"])))
    return f"{cpu} ({facts['torch_capability']}), {facts['threads']} threads, torch {torch.__version__}"


def versions() -> dict[str, str | None]:
    """Return the versions that can move a figure. A library that is not installed is left out."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for library in ("torch", "triton", "numba", "transformers"):
        for installed in importlib.metadata.distributions(name=library):
            found.setdefault(library, installed.version)
    return found


def clean_commit(root: Path) -> str | None:
    """Return the commit that is checked out, or None if the tree differs from it or is not a clone."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=root, capture_output=True, text=True, check=True
        ).stdout

    try:
        return None if git("status", "--porcelain") else git("rev-parse", "--short", "HEAD").strip()
    except (OSError, subprocess.CalledProcessError):
        return None
