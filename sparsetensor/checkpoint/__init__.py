"""Saving a model to a packed file, loading it from one, and converting files."""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
