"""The tensor subclass. Importing the modules below fills its tables of rules and overrides."""

from . import func_grad, parameter, pickling, rules, tracing
from .interop import addresses, backward, exporting, resuming, stock_fsdp
from .ops import convolutions, shortcuts
from .subclass import SparseTensor

__all__ = [
    "SparseTensor",
    "addresses",
    "backward",
    "convolutions",
    "exporting",
    "func_grad",
    "parameter",
    "pickling",
    "resuming",
    "rules",
    "shortcuts",
    "stock_fsdp",
    "tracing",
]
