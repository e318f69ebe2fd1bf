"""`prune`: choosing a trained model's mask and repairing its kept weights, one block at a time."""

from .entry import prune

__all__ = ["prune"]
