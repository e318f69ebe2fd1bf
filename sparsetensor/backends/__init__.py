"""Kernels behind one interface, and the choice among them."""

from .interface import Backend, BucketPlan, Positions
from .selection import backend, backend_for

__all__ = ["Backend", "BucketPlan", "Positions", "backend", "backend_for"]
