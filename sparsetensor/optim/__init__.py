"""Optimizers that keep their state off the device."""

from .host_offload import HostOffload

__all__ = ["HostOffload"]
