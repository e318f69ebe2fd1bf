"""The `SparseTensor` subclass, and what PyTorch's functions and ops do with it.

A SparseTensor behaves as a strided view of a dense buffer, but that buffer is never stored. Three objects
make up the tensor:

    Object         Holds                                       Shared by
    Pattern        the flat positions of the kept entries      a weight, its gradient, its optimizer state
    PackedStorage  a pattern, the kept values, the background  a tensor and its views
    SparseTensor   a storage, a size, strides and an offset

The *background* is the one value that all pruned positions have. The storage of a parameter or of its
gradient is *mask-locked*: its background stays zero, and writes never change its pattern.

PyTorch passes every call on a SparseTensor to `__torch_function__`, above autograd, or to
`__torch_dispatch__`, below autograd. Each method looks the call up in a table (`tables.py`). Importing these
subpackages fills the tables:

- `rules/` implements each ATen op.
- `ops/` has faster paths for matrix products, embeddings and convolutions.
- `interop/` handles what involves no ATen op, such as `.data`, `.grad` and `.numpy()`.
- `guards/` stops code that would silently give a wrong result with a packed parameter.

No function of another library is replaced. Global hooks and kernels are registered when the first pattern or
packed parameter is created, so importing the package has no effect on other code.
"""

from . import pickling, rules
from .guards import derived_weights, module_conversion, resuming, stock_fsdp
from .interop import addresses, attributes, backward, data_parallel, exporting
from .ops import convolutions, recurrent, shortcuts
from .subclass import SparseTensor

__all__ = [
    "SparseTensor",
    "addresses",
    "attributes",
    "backward",
    "convolutions",
    "data_parallel",
    "derived_weights",
    "exporting",
    "module_conversion",
    "pickling",
    "recurrent",
    "resuming",
    "rules",
    "shortcuts",
    "stock_fsdp",
]
