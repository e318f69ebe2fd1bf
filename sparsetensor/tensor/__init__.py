"""The tensor subclass. Importing the modules below fills its tables of rules and overrides."""

from . import exporting, parameter, pickling, rules
from .subclass import SparseTensor

__all__ = ["SparseTensor", "exporting", "parameter", "pickling", "rules"]
