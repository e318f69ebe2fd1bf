"""The "cpu" backend: threaded Numba kernels, compiled on first use and cached on disk.

This module implements `Backend`, `SparseProducts` and `SparseLookups`, which `interface.py` documents.
`launch.py` explains how a kernel is written and run.
"""

from .gather import gather
from .nonzeros import compress, count, expand, mark
from .products import multiply, prepare_product, sparse_pays
from .rows import look_up, sum_rows
from .scatter import scatter
from .threshold_select import threshold_select
from .vendor import dense_dtype, dense_linear

__all__ = [
    "compress",
    "count",
    "dense_dtype",
    "dense_linear",
    "expand",
    "gather",
    "look_up",
    "mark",
    "multiply",
    "prepare_product",
    "scatter",
    "sparse_pays",
    "sum_rows",
    "threshold_select",
]
