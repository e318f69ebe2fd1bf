"""The "cpu" backend: threaded Numba kernels, compiled on first use and cached on disk.

This package implements `Backend`, `SparseProducts` and `SparseLookups`, which `interface.py` documents. Start
with `launch.py`, which explains how a kernel is written and run.

    compiling and running       compiling, numba_private, launch
    copies                      scatter, gather, nonzeros, threshold_select, rows (embeddings)
    the choice of a product     products, costs
    products of a few tokens    few_tokens, few_token_kernels, token_groups
    products of many tokens     tiled, tiled_kernels, tiles, lists, list_products
    the dense route             vendor
    reading a mask              spans, bitmasks, line_starts
    SIMD and memory access      features, instructions, vectors, floats, memory, numba_types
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
