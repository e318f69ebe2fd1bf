"""Optimizers."""

from .host_offload import HostOffload

__all__ = ["HostOffload"]
