"""Kernels behind one interface, and the choice among them.

`interface.py` says what a backend provides. `cpu/`, `triton_backend.py` and `torch_backend.py` provide it.
`selection.py` chooses a device's backend, and `routes.py` the way that a product takes through it.
`overrides.py` holds what each thread forces instead.
"""

from .interface import Backend, Candidates, Matrix
from .positions import Positions
from .routes import route
from .selection import backend, backend_for

__all__ = ["Backend", "Candidates", "Matrix", "Positions", "backend", "backend_for", "route"]
