"""The tensor subclass. Importing the modules below fills its tables of rules and overrides."""

from . import (
    addresses,
    backward,
    convolutions,
    exporting,
    parameter,
    pickling,
    resuming,
    rules,
    sharding,
    shortcuts,
    tracing,
    transforms,
)
from .subclass import SparseTensor

__all__ = [
    "SparseTensor",
    "addresses",
    "backward",
    "convolutions",
    "exporting",
    "parameter",
    "pickling",
    "resuming",
    "rules",
    "sharding",
    "shortcuts",
    "tracing",
    "transforms",
]
