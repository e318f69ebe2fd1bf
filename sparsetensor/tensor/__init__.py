"""The tensor subclass, and what PyTorch's functions and ops do with it.

PyTorch hands every call on a SparseTensor to `__torch_function__` or `__torch_dispatch__`, and each of those
looks the call up in a table. Importing the modules below fills the two tables.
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
