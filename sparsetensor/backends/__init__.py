"""The kernels that read and write packed values, behind one interface for all devices.

A backend is a module of kernels: `cpu/` (Numba), `triton_backend.py` (GPUs) or `torch_backend.py` (plain
torch ops, for any device). Every backend has these kernels:

    scatter             copies packed values into a dense buffer
    gather              copies the kept entries of a dense buffer into packed values
    threshold_select    makes one pass of top-k gradient compression
    mark, count,        convert between a mostly zero tensor and its nonzeros plus a bitmask, for the
    compress, expand    messages between pipeline stages

All but `threshold_select` move elements bit for bit. Scatter and gather can also convert between
floating-point dtypes as they copy, so autocast needs no converted copy of the values. No kernel checks a
position, because positions come only from a mask or from a validated file, and users only get copies of them.

A matrix product takes one of two routes. The sparse route multiplies straight from the packed values. The
dense route scatters the weight into a short-lived dense copy, and calls the vendor's kernel, which is the one
that torch itself uses (cuBLAS, MKL or oneDNN).

`interface.py` defines what a backend provides, and `positions.py` how a mask is encoded. `selection.py`
chooses a device's backend, and `routes.py` a product's route. `overrides.py` records the choices that a user
forces with `backend(...)` and `route(...)`.
"""

from .interface import Backend, Candidates, Matrix
from .positions import Positions
from .routes import route
from .selection import backend, backend_for

__all__ = ["Backend", "Candidates", "Matrix", "Positions", "backend", "backend_for", "route"]
