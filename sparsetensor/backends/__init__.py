"""Kernels behind one interface, and the choice among them."""

from .interface import Backend, BucketPlan, Candidates, Matrix
from .positions import Positions
from .routes import route
from .selection import backend, backend_for

__all__ = ["Backend", "BucketPlan", "Candidates", "Matrix", "Positions", "backend", "backend_for", "route"]
