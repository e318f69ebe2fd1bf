"""The tensor subclass. Importing the modules below fills its tables of rules and overrides."""

from . import backward, convolutions, exporting, parameter, pickling, rules, shortcuts, tracing
from .subclass import SparseTensor

__all__ = [
    "SparseTensor",
    "backward",
    "convolutions",
    "exporting",
    "parameter",
    "pickling",
    "rules",
    "shortcuts",
    "tracing",
]
