"""Train pruned PyTorch models with packed weights, gradients, optimizer state and traffic."""

from . import deltas, distributed, optim, pipeline, pruning
from .backends import backend, route
from .base import migrations
from .checkpoint import load, save
from .distillation import distill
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
    "deltas",
    "densify",
    "distill",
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

migrations.register_moved_classes()
