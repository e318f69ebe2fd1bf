"""Wrappers that run any elementwise optimizer on the kept values, on the device or in host memory."""

from .host_offload import HostOffload
from .on_values import OnValues

__all__ = ["HostOffload", "OnValues"]
