"""The tensor subclass. Importing the modules below fills its tables of rules and overrides."""

from . import backward, exporting, parameter, pickling, rules, shortcuts, tracing
from .subclass import SparseTensor

__all__ = ["SparseTensor", "backward", "exporting", "parameter", "pickling", "rules", "shortcuts", "tracing"]
