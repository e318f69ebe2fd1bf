"""Threaded Numba kernels, compiled on first use and cached on disk."""

from .bucket import pack, unpack
from .gather import gather
from .scatter import scatter

__all__ = ["gather", "pack", "scatter", "unpack"]
