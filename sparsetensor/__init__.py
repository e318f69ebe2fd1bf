"""Train pruned PyTorch models with packed weights, gradients, optimizer state and traffic."""

import sys

from . import distributed, optim, pipeline, pruning
from .backends import backend, route
from .checkpoint import load, save
from .errors import MaskError, SparsityWarning
from .model.convert import densify, sparsify
from .model.fallbacks import fallbacks
from .model.summary import summary
from .pruning.blockwise import prune
from .tensor import SparseTensor

__all__ = [
    "MaskError",
    "SparseTensor",
    "SparsityWarning",
    "backend",
    "densify",
    "distributed",
    "fallbacks",
    "load",
    "optim",
    "pipeline",
    "prune",
    "pruning",
    "route",
    "save",
    "sparsify",
    "summary",
]

# A pickle names a class or a function by its module, and earlier releases had these modules elsewhere.
sys.modules.update(
    {
        f"{__name__}.{old}": sys.modules[f"{__name__}.{new}"]
        for old, new in {
            "bare_values": "model.bare_values",
            "convert": "model.convert",
            "report": "model.summary",
            "slow_spots": "model.fallbacks",
        }.items()
    }
)
