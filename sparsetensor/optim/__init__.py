"""Wrappers that run any elementwise optimizer on the kept values: in place, or in host memory."""

from .host_offload import HostOffload
from .on_values import OnValues

__all__ = ["HostOffload", "OnValues"]
